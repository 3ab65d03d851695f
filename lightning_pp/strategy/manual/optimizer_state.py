"""What a whole step under a pipeline may do with `optimizer.state`, besides using its tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError
from lightning_pp.multibatch.lane import refuse
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.sharding.groups import state_tables
from lightning_pp.sharding.param_shard import ParamState
from lightning_pp.sharding.state_entry import StateEntry, StateTensor
from lightning_pp.utils.torch_compat import version_of
from lightning_pp.utils.trees import tensors_in


def check_not_held(module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """A step whose update is put off is seen to use the state only when it takes it from the optimizer."""
    states = {id(optimizer.state) for optimizer in optimizers}
    for name in (name for name, value in vars(module).items() if id(value) in states):
        raise UnsupportedError(
            f"`self.{name}` is an optimizer's `state`, and a step that is pipelined or cut could find it out of date. "
            "Take `self.optimizers().state` where you use it."
        )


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


def _identities(values: ParamState | None) -> dict[str, int]:
    return {key: id(value) for key, value in (values or {}).items()}


def _versions(entry: StateEntry) -> dict[int, int]:
    """Of the whole tensors that the step may have views of, by `id`."""
    wholes = (value.source.kept for value in (entry.shown() or {}).values() if isinstance(value, StateTensor))
    return {id(whole): version_of(whole) for whole in wholes if whole is not None}
