"""Several whole batches in a pipeline at once: one from each rank, or those that follow in an evaluation."""
