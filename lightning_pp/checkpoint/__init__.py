"""Checkpoints that load under any parallel layout. `docs/checkpoints.md` describes the formats."""

from lightning_pp.checkpoint.formats import consolidate

__all__ = ["consolidate"]
