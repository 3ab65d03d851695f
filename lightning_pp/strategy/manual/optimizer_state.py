"""What a manual step may do with `optimizer.state`, besides using its tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError
from lightning_pp.multibatch.lane import refuse
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.sharding.groups import state_tables
from lightning_pp.sharding.param_shard import ParamState
from lightning_pp.sharding.state_entry import StateEntry, StateTensor
from lightning_pp.utils.torch_compat import version_of
from lightning_pp.utils.trees import tensors_in


def check_entries_not_held(optimizers: Sequence[Optimizer]) -> None:
    """Before the first step, which replaces the plain dicts that are there. One that is kept would never change."""

    def references(table: Mapping[Any, Any]) -> list[int]:
        return [sys.getrefcount(entry) for entry in table.values() if type(entry) is dict]

    (alone,) = references({None: {}})
    for table in (table for optimizer in optimizers for table in state_tables(optimizer)):
        if max(references(table.state), default=0) > alone:
            raise UnsupportedError(
                "An entry of `optimizer.state` has been kept from before the first step, and would not follow the "
                "updates. Look it up as `optimizer.state[parameter]` at each use, or keep a `copy.deepcopy` of it."
            )


class StateTables:
    """The optimizers' `state` in a step whose updates are put off. The step may hold it, and not take it from them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._tables = {id(optimizer): state_tables(optimizer) for optimizer in optimizers}
        states = {id(table.state): table.state for tables in self._tables.values() for table in tables}
        self._saved = [(state, dict(state)) for state in states.values()]
        self._expected = {id(state): dict(saved) for state, saved in self._saved}

    def pretend_update(self, optimizer: Optimizer) -> None:
        """Give each trained parameter a `StateEntry`, as the update will. The use of one is seen."""
        for state, tensors in self._tables.get(id(optimizer), ()):
            for tensor in tensors.values():
                if not isinstance(found := state.get(tensor, {}), StateEntry) and tensor.requires_grad:
                    state[tensor] = self._expected[id(state)][tensor] = _entry_with(tensor, found)

    def restore(self) -> bool:
        """Returns whether the step has added, replaced or removed an entry."""
        changed = any(_identities(state) != _identities(self._expected[id(state)]) for state, _ in self._saved)
        for state, saved in self._saved:
            state.clear()
            state.update(saved)
        return changed


def _entry_with(tensor: Tensor, values: ParamState) -> StateEntry:
    return StateEntry(tensor, (0, 0), lambda _: values)


def check_values(optimizer: Optimizer, step: StepRecorder) -> None:
    """Before an update, which would take them over."""
    entries = (entry for table in state_tables(optimizer) for entry in table.state.values())
    values = [entry.shown() if isinstance(entry, StateEntry) else entry for entry in entries]
    if any(map(step.activations.own, tensors_in(values))):
        raise UnsupportedError(
            "The step puts a tensor that it has computed into `optimizer.state`, but only one pipeline rank has its "
            "values. Change the state's tensor in place, as by `zero_()`, or replace it in `on_train_batch_end`."
        )


@contextlib.contextmanager
def without_repeated_changes(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around a lane's turn. The lanes share the state, and only a change to one of its tensors is made just once."""
    before = {id(entry): (entry.shown(), _versions(entry)) for entry in _opened(optimizers)}
    yield
    for entry in _opened(optimizers):
        values, versions = before.get(id(entry), (entry.as_filled, {}))
        replaced = _identities(entry.shown()) != _identities(values)
        if replaced or any(version != versions.get(key, 0) for key, version in _versions(entry).items()):
            refuse(
                "the step replaces a value in `optimizer.state`, or changes it through a view, which would happen "
                "once for each",
                "Do that in a hook such as `on_train_batch_end`",
            )


def _opened(optimizers: Sequence[Optimizer]) -> Iterator[StateEntry]:
    entries = (entry for optimizer in optimizers for table in state_tables(optimizer) for entry in table.state.values())
    return (entry for entry in entries if isinstance(entry, StateEntry) and entry.shown())


def _identities(values: Mapping[Any, Any] | None) -> dict[Any, int]:
    return {key: id(value) for key, value in (values or {}).items()}


def _versions(entry: StateEntry) -> dict[int, int]:
    """Of the whole tensors that the step may have views of, by `id`."""
    wholes = (value.source.kept for value in (entry.shown() or {}).values() if isinstance(value, StateTensor))
    return {id(whole): version_of(whole) for whole in wholes if whole is not None}
