"""A snapshot that is refreshed follows what can still be reached, and keeps nothing else alive."""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric, MetricCollection

from lightning_pp.microbatch.side_effects import Snapshot


def buffered(tensor):
    module = nn.Identity()
    module.register_buffer("held", tensor)
    return module


HOLDERS = [
    lambda tensor: tensor,
    lambda tensor: {"held": tensor},
    lambda tensor: (1, {"held": tensor}),
    lambda tensor: [SimpleNamespace(held=tensor)],
    lambda tensor: SimpleNamespace(inner=SimpleNamespace(held=tensor), array=np.zeros(2)),
    lambda tensor: lambda: tensor,
    lambda tensor: [buffered(tensor)],
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_what_is_replaced_in_each_batch_is_freed(hold):
    model, refs = nn.Identity(), []
    snapshot = Snapshot([("", model)])
    for _ in range(3):
        refs.append(weakref.ref(tensor := torch.zeros(1)))
        model.last = hold(tensor)
        snapshot.refresh()
    assert [ref() is not None for ref in refs] == [False, False, True]


def test_what_leaves_a_list_is_freed():
    model = nn.Identity()
    model.queue = [SimpleNamespace(held=torch.zeros(1))]
    snapshot, ref = Snapshot([("", model)]), weakref.ref(model.queue[0].held)
    model.queue.clear()
    snapshot.refresh()
    assert ref() is None


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("moved", [False, True])
def test_what_has_another_name_is_still_restored(hold, moved):
    model, tensor = nn.Identity(), torch.zeros(1)
    model.previous, model.current = None, hold(tensor)
    if not moved:
        model.previous = model.current
    snapshot = Snapshot([("", model)])
    model.previous, model.current = model.current, None
    snapshot.refresh()
    tensor += 1
    assert snapshot.changes()
    snapshot.restore()
    assert tensor.item() == 0


COUNTS = {"calls": [torch.zeros(1)]}


class Varied(nn.Module):
    shared = [{"calls": 0}]  # noqa: RUF012

    def __init__(self):
        super().__init__()
        notes = {"seen": torch.zeros(1)}
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.layers.register_forward_hook(lambda *_: notes.clear())
        self.metrics = MetricCollection([MeanMetric()])
        self.held = [hold(torch.zeros(1)) for hold in HOLDERS]
        self.generator, self.call, self.last = torch.Generator(), partial(self.forward, [1]), torch.zeros(1)

    def forward(self, x):
        COUNTS["calls"].append(x)


@pytest.mark.parametrize("thorough", [False, True])
def test_all_that_is_not_dropped_is_still_followed(thorough):
    def followed(snapshot):
        places = [at.name for at, _ in (*snapshot.mappings(), *snapshot.sequences())]
        return sorted(places), set(snapshot.tensors), snapshot.metrics

    model = Varied()
    snapshot = Snapshot([("", model)], thorough=thorough)
    model.last = torch.zeros(1)
    snapshot.refresh()
    assert followed(snapshot) == followed(Snapshot([("", model)], thorough=thorough))
    torch.rand(1, generator=model.generator)
    assert [change.name for change in snapshot.changes()] == ["`generator`"]
