"""Finding blocks, balancing them and placing their weights."""
