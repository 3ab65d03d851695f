"""Gradient reduction, master weights and optimizer state, divided between the replicas of a stage."""

from lightning_pp.sharding.config import DEFAULT_BUCKET_CAP_MB, ShardingConfig, check_optimizer, is_elementwise
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import ParamShard, StateReader

__all__ = [
    "DEFAULT_BUCKET_CAP_MB",
    "FirstStepReducer",
    "LossScaler",
    "ParamShard",
    "ShardedOptimizer",
    "ShardingConfig",
    "StateReader",
    "check_optimizer",
    "is_elementwise",
]
