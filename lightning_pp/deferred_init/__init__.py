"""Building a model in `configure_model` without ever holding all of it."""
