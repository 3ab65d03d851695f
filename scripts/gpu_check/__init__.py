"""What `scripts/gpu-check` runs. The main process only starts ranks and prints, and never imports torch."""
