"""State that is followed from call to call shows the same changes as state that is walked anew each time."""

import random
import weakref
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_pp.replay.lasting import LastingState
from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.state import State, follow
from lightning_pp.replay.tracking import TrackedState
from lightning_pp.utils import contents
from lightning_pp.utils.python_state import FOLLOWED


@pytest.fixture(autouse=True, params=sorted({False, contents.HAS_VERSIONS}))
def has_versions(request, monkeypatch):
    monkeypatch.setattr(contents, "HAS_VERSIONS", request.param)


class Slotted:
    __slots__ = ("a", "b", "c")


class Notes:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)


def new_value(draw):
    makers = [draw.random, lambda: None, lambda: torch.zeros(1), list, dict, deque, set, SimpleNamespace, Slotted]
    return draw.choice([*makers, nn.Identity, lambda: np.zeros(2), lambda: ([], torch.zeros(1))])()


def change_something(root, draw):
    """Go down a random path, and change what is at its end."""
    value = root
    while draw.random() < 0.75:
        if isinstance(value, (list, deque, tuple, dict)):
            inner = list(value.values() if isinstance(value, dict) else value)
        else:
            inner = [getattr(value, name, None) for name in "abc"]
        if not (inner := [item for item in inner if not isinstance(item, (float, type(None), torch.Tensor))]):
            break
        value = draw.choice(inner)
    name, action = draw.choice("abc"), draw.random()
    if isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, set):
        value.add(draw.random())
    elif isinstance(value, (list, deque)):
        value.pop() if value and action < 0.3 else value.append(new_value(draw))
    elif isinstance(value, dict):
        value[name] = value.popitem()[1] if value and action < 0.3 else new_value(draw)
    elif not isinstance(value, tuple) and not isinstance(getattr(value, name, None), nn.Module):
        setattr(value, name, new_value(draw))


def described(changes):
    return sorted(repr((change.path, change.edit, change.key, type(change.value))) for change in changes)


@pytest.mark.parametrize("seed", range(20))
def test_tracked_state_equals_a_new_walk(seed):
    draw, scopes = random.Random(seed), Scopes()
    roots = {"root": SimpleNamespace(a=[], b={}, c=nn.Identity())}
    tracked, found = TrackedState(roots, scopes), 0
    for _ in range(40):
        for _ in range(draw.randrange(3)):
            change_something(list(vars(roots["root"]).values())[draw.randrange(3)], draw)
        tracked.refresh()
        walked = State(roots, scopes)
        assert set(map(id, tracked.tensors())) == {id(held.tensor) for held in walked.tensors}
        assert all(follow(roots, path, scopes) is tensor for path, tensor in tracked.paths())
        for _ in range(draw.randrange(3)):
            change_something(list(vars(roots["root"]).values())[draw.randrange(3)], draw)
        changes = tracked.changes()
        assert described(changes) == described(walked.changes())
        found += len(changes)
    assert found > 5


@pytest.mark.parametrize("seed", range(10))
def test_lasting_state_that_is_kept_equals_a_new_one(seed):
    def seen(state):
        held = sorted((held.path, held.key, held.identity) for held in state.iterators())
        return set(state.places), [path for path, _ in state.settings], held

    draw, scopes = random.Random(seed), Scopes()
    root = SimpleNamespace(a=[], b={}, c=nn.Identity(), table=dict.fromkeys(map(str, range(FOLLOWED))))
    kept = LastingState({"root": root}, scopes)
    for _ in range(40):
        if draw.random() < 0.3:  # Beyond the items that are followed, and back.
            root.table.popitem() if "last" in root.table else root.table.update(last=draw.choice([1, iter(())]))
        else:
            change_something(getattr(root, draw.choice("abc")), draw)
        kept.refresh()
        assert seen(kept) == seen(LastingState({"root": root}, scopes))


@pytest.mark.parametrize(
    "bind",
    [
        lambda notes: notes.items.append,
        lambda notes: notes.add,
        lambda notes: partial(Notes.add, notes),
        lambda notes: partial(lambda item, to: to.add(item), to=notes),
        lambda notes: lambda item, to=notes: to.add(item),
        lambda notes: partial(lambda ref, item: ref().add(item), weakref.ref(notes)),
    ],
)
def test_state_behind_a_callable_is_followed(bind):
    notes, scopes = Notes(), Scopes()
    roots = {"root": SimpleNamespace(call=bind(notes))}
    tracked = TrackedState(roots, scopes)
    roots["root"].call(1)
    (change,) = tracked.changes()
    assert follow(roots, change.path, scopes) is notes.items


def test_an_object_that_gets_another_dict_is_still_followed():
    holder = SimpleNamespace(inner=nn.Identity())
    tracked = TrackedState({"root": holder}, Scopes())
    holder.inner.__dict__ = {**vars(holder.inner), "seen": []}
    tracked.refresh()
    holder.inner.seen.append(1)
    assert [(change.path, change.value) for change in tracked.changes()] == [(("root", "inner", "seen"), [1])]


@pytest.mark.parametrize("in_an_object", [False, True])
def test_a_key_that_replaces_another_with_the_same_value_is_a_change(in_an_object):
    seen = vars(holder := SimpleNamespace(old=None))
    tracked = TrackedState({"root": holder if in_an_object else seen}, Scopes())
    seen["new"] = seen.pop("old")
    assert {change.key for change in tracked.changes()} == {"old", "new"}
