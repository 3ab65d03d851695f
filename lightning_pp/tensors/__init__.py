"""Tensors that have a shape but no values on this rank."""
