"""Translate between the ranks' shards and the state dict of an ordinary `torch.optim` optimizer."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_pp.checkpoint.agreement import require_plain, share
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import PartReport, locate_parts
from lightning_pp.errors import CheckpointError
from lightning_pp.sharding.groups import nested, state_tables
from lightning_pp.sharding.param_shard import SCALAR_STATE, WRAPPER_STATES, ParamShard, ParamState
from lightning_pp.sharding.state_entry import SavedEntry
from lightning_pp.utils import trees
from lightning_pp.utils.torch_compat import has_state_dict_hooks

_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
_SCHEDULER_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def pack(module: nn.Module, optimizer: Optimizer, states: dict[str, ParamState]) -> dict[str, Any]:
    """Build what `Optimizer.state_dict` would give, from each parameter's state by name."""
    state, groups, count = {}, [], 0
    for group, names in zip(optimizer.param_groups, parameter_names(module, optimizer), strict=True):
        settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        groups.append({**settings, "params": list(range(count, count + len(names)))})
        state.update({index: states[name] for index, name in enumerate(names, count) if name and states.get(name)})
        count += len(names)
    rest = _without_parameters(optimizer)
    return {**rest, "state": {**rest.get("state", {}), **state}, "param_groups": groups}


def _without_parameters(optimizer: Optimizer) -> dict[str, Any]:
    """What the optimizer's own `state_dict` has besides the parameters' states, such as a count of its steps."""
    if type(optimizer).state_dict is Optimizer.state_dict and not has_state_dict_hooks(optimizer):
        return {}
    hidden = [
        (state, {key: state.pop(key) for key in list(state) if isinstance(key, Tensor)})
        for state, _ in state_tables(optimizer)
    ]
    try:
        rest = dict(optimizer.state_dict())
    finally:
        for state, entries in hidden:
            state.update(entries)
    # A rank keeps such tensors up to date only for the parameters that it updates.
    if partial := [key for key, value in rest.items() if key != "param_groups" and _has_large_tensors(value)]:
        warnings.warn(
            f"The checkpoint lacks {partial} of {type(optimizer).__name__}'s state dict, whose tensors no rank has "
            "whole, so it cannot be resumed exactly. Keep such tensors in `optimizer.state[parameter]`.",
            stacklevel=1,
        )
    return {key: value for key, value in rest.items() if key not in partial}


def _has_large_tensors(value: Any) -> bool:
    return any(tensor.numel() > 1 and tensor.is_floating_point() for tensor in trees.tensors_in(value))


def locate_states(
    module: nn.Module, shards: Sequence[ParamShard], group: ProcessGroup, action: str
) -> dict[str, ParamState]:
    """Each parameter's state by name, on every rank, with a `ShardedTensorSpec` for each tensor that has dimensions."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}

    def large_tensors(shard: ParamShard) -> dict[trees.Path, Tensor]:
        return {keys: tensor for keys, tensor in trees.leaves_by_path(shard.state, Tensor).items() if tensor.dim()}

    def own_parts() -> Iterator[tuple[PartReport, Tensor]]:
        for shard in shards:
            for keys, tensor in large_tensors(shard).items():
                if shard.whole:
                    shape, start, stop = tuple(tensor.shape), 0, tensor.numel()
                elif tensor.shape == shard.master.shape:
                    shape, start, stop = shapes[shard.name], shard.start, shard.stop
                else:
                    raise CheckpointError(
                        f"`{trees.dotted(keys)}` of `{shard.name}` is not elementwise. Use sharding_layout='parameter'."
                    )
                name = f"{trees.dotted(keys)} of {shard.name}"
                yield PartReport((shard.name, *keys), name, shape, tensor.dtype, start, stop), tensor

    def small_values(shard: ParamShard) -> ParamState:
        rest = trees.replace(dict(shard.state), dict.fromkeys(large_tensors(shard)))
        return require_plain(trees.to_host(rest), f"the state of `{shard.name}`")

    specs = locate_parts(group, action, own_parts)
    states: dict[str, ParamState] = {}
    for report in share(group, action, lambda: {shard.name: small_values(shard) for shard in shards if shard.state}):
        states.update({name: state for name, state in report.items() if name not in states})
    return trees.replace(states, specs)


def unpack(saved: dict[str, Any], module: nn.Module, optimizer: Optimizer) -> dict[str, ParamState]:
    """Check that a saved state dict fits the optimizer, and give each parameter's state by name."""
    remedy = "Resume with the model and optimizer that wrote it, or load the weights alone."
    ours, theirs = ([len(group["params"]) for group in gs] for gs in (optimizer.param_groups, saved["param_groups"]))
    if ours != theirs:
        raise CheckpointError(f"its parameter groups have sizes {theirs}, but this optimizer's have {ours}. {remedy}")
    states = {}
    groups = zip(optimizer.param_groups, saved["param_groups"], parameter_names(module, optimizer), strict=True)
    for group, saved_group, names in groups:
        # Another version of an optimizer adds or drops settings; only another optimizer does both.
        missing = sorted(optimizer.defaults.keys() - saved_group.keys())
        unknown = sorted(saved_group.keys() - group.keys() - _SCHEDULER_SETTINGS)
        if missing and unknown:
            raise CheckpointError(f"it is another optimizer's: it has {unknown} and lacks {missing}. {remedy}")
        for parameter, index, name in zip(group["params"], saved_group["params"], names, strict=True):
            if not (state := saved["state"].get(index)):
                continue
            if name is None:
                raise CheckpointError("it has state for a parameter that the module lacks. Register it there.")
            for key in _ELEMENTWISE & state.keys():
                if isinstance(state[key], Tensor) and state[key].numel() not in (1, parameter.numel()):
                    raise CheckpointError(
                        f"its `{key}` for `{name}` has shape {tuple(state[key].shape)}, but the parameter has "
                        f"{tuple(parameter.shape)}. {remedy}"
                    )
            states[name] = state
    return states


def restore_settings(saved: dict[str, Any], optimizer: Optimizer) -> None:
    """All but the parameters' states."""
    shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    if shared or saved.keys() - {"state", "param_groups"}:
        optimizer.load_state_dict(trees.to_host({**saved, "state": shared}))
        return
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update(copy.deepcopy({key: value for key, value in saved_group.items() if key != "params"}))
    # As in `load_state_dict`, this lets the optimizer enforce its own settings, such as AdamW's decoupled decay.
    for each in filter(has_state_dict_hooks, nested(optimizer)):
        each.__setstate__({"state": each.state, "param_groups": each.param_groups})


class SavedStates:
    """A `StateReader` over a loaded checkpoint. It runs no collective, and may give views that the caller must copy."""

    def __init__(self, states: dict[str, ParamState], module: nn.Module) -> None:
        self.states = states
        self._parameters = dict(module.named_parameters())
        self._shown: dict[str, tuple[MutableMapping[Any, Any], SavedEntry]] = {}

    def show_in(self, optimizer: Optimizer) -> None:
        """Hooks that run before the first step can then read, change or remove a parameter's state."""
        tables = state_tables(optimizer)
        for name, state in self.states.items():
            parameter = self._parameters[name]
            table = next(table.state for table in tables if id(parameter) in table.tensors)
            table[parameter] = SavedEntry(parameter, {key: state[key] for key in state if key != WRAPPER_STATES})
            self._shown[name] = table, table[parameter]

    def _is_superseded(self, name: str) -> bool:
        if name not in self._shown:
            return False
        table, entry = self._shown[name]
        return not entry.is_taken and (table.get(entry.tensor) is not entry or entry.shown() is not None)

    def __call__(self, shard: ParamShard) -> ParamState:
        state = dict(self.states.get(shard.name, {}))
        if self._is_superseded(shard.name):
            state = {key: value for key, value in state.items() if key == WRAPPER_STATES}
        return trees.map_paths(state, lambda keys, leaf: self._read(shard, keys[0], leaf) if keys else leaf)

    def _read(self, shard: ParamShard, key: str | int, saved: object) -> object:
        if not isinstance(saved, Tensor):
            return saved
        shape = self._parameters[shard.name].shape
        if shard.whole or (saved.dim() == 0 and (len(shape) > 0 or key in SCALAR_STATE)):
            return saved.read() if isinstance(saved, LazyTensor) else saved
        if saved.shape != shape:
            raise CheckpointError(
                f"The saved `{key}` of `{shard.name}` is not elementwise. Resume with sharding_layout='parameter'."
            )
        if isinstance(saved, LazyTensor):
            return saved.read_flat(shard.start, shard.stop)
        return saved.reshape(-1)[shard.start : shard.stop]
