"""Pipeline parallelism and a sharded optimizer for an unchanged LightningModule.

Importing this package registers the alias for ``Trainer(strategy="pp_sharding")``.
"""

from lightning_pp.checkpoint import consolidate
from lightning_pp.commands.checking import check
from lightning_pp.commands.planning import plan
from lightning_pp.errors import CheckpointError, PipelineError, UnsupportedError
from lightning_pp.strategy.strategy import PipelineShardingStrategy, register

__all__ = [
    "CheckpointError",
    "PipelineError",
    "PipelineShardingStrategy",
    "UnsupportedError",
    "check",
    "consolidate",
    "plan",
]

register()
del register
