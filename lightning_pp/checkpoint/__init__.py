"""Checkpoints that belong to no layout and no path. `docs/checkpoints.md` describes the formats."""

from lightning_pp.checkpoint.formats import consolidate

__all__ = ["consolidate"]
