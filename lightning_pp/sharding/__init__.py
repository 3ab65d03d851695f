"""Gradient reduction, master weights and optimizer state, divided between the replicas of a stage."""

from lightning_pp.sharding.config import DEFAULT_BUCKET_CAP_MB, ShardingConfig, check_optimizer, is_elementwise
from lightning_pp.sharding.first_step import Interim
from lightning_pp.sharding.loss_scaler import LossScale
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import Piece, StateReader

__all__ = [
    "DEFAULT_BUCKET_CAP_MB",
    "Interim",
    "LossScale",
    "Piece",
    "ShardedOptimizer",
    "ShardingConfig",
    "StateReader",
    "check_optimizer",
    "is_elementwise",
]
