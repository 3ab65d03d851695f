import pytest
import torch
from torch import nn, optim

from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.config import ShardingConfig, check_optimizer, is_elementwise


class Renamed(optim.AdamW):
    pass


class Custom(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class NeedsClosure(optim.SGD):
    def step(self, closure):
        return closure()


class ZeroRedundancyOptimizer(optim.SGD):
    pass


def make(kind):
    return kind([nn.Parameter(torch.ones(2, 2))])


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, Renamed, Custom, optim.Adafactor, optim.Muon])
def test_flat_needs_an_elementwise_optimizer(kind):
    optimizer = make(kind)
    optim.lr_scheduler.StepLR(optimizer, 1)
    check_optimizer(optimizer, ShardingConfig())
    assert is_elementwise(optimizer) == (kind in (optim.SGD, optim.AdamW, Renamed))
    if not is_elementwise(optimizer):
        with pytest.raises(UnsupportedError, match="sharding_layout='parameter'"):
            check_optimizer(optimizer, ShardingConfig(sharding_layout="flat"))


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.SparseAdam, NeedsClosure, ZeroRedundancyOptimizer])
def test_refused_optimizers(kind):
    with pytest.raises(UnsupportedError, match=kind.__name__):
        check_optimizer(make(kind), ShardingConfig())
