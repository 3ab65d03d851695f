"""Manual optimization. `fitting.py` tells how a step runs."""
