"""A snapshot that is refreshed follows what can still be reached, and keeps nothing else alive."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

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
