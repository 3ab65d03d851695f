"""Cutting a batch into micro-batches so that the step gives what it gives on the whole batch."""
