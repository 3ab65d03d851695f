"""What the `lightning-pp` command does: plan a run, and check a model's gradients."""
