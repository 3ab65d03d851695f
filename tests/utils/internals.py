"""The few internals that integration tests look at, so that a change to them is followed in one place."""

from lightning_pp.engine.model import PartitionedModel
from tests.utils import sharding_rig


def pipeline_plan(trainer):
    return trainer.strategy._state.engine.plan


def why_batches_stay_whole(trainer):
    return trainer.strategy._state.fitting.cutting.whole


def sharded_optimizer(model):
    return PartitionedModel.of(model).optimizer


def held_bytes(model):
    return sharding_rig.held_bytes(sharded_optimizer(model))


def transport(model):
    return PartitionedModel.of(model).runtime.transport


def recorded_spans(model):
    return PartitionedModel.of(model).timeline.spans
