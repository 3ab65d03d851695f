"""Translate between the ranks' pieces and the state dict of an ordinary `torch.optim` optimizer."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.checkpoint.agreement import require_plain, share
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import Part, ShardedTensorSpec
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import CheckpointError
from lightning_pp.sharding.param_shard import ParamShard
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path

# For a parameter without dimensions, only the name tells a counter from an elementwise tensor.
_COUNTERS = {"step", "mu_product", "eta", "mu"}
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
_SCHEDULER_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def pack(module: nn.Module, optimizer: Optimizer, states: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Build what `Optimizer.state_dict` would give, from each parameter's state by name."""
    state, groups, count = {}, [], 0
    for group, names in zip(optimizer.param_groups, parameter_names(module, optimizer), strict=True):
        settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        groups.append({**settings, "params": list(range(count, count + len(names)))})
        state.update({index: states[name] for index, name in enumerate(names, count) if name and states.get(name)})
        count += len(names)
    return {"state": state, "param_groups": groups}


def locate_states(module: nn.Module, pieces: Sequence[ParamShard], mesh: Mesh) -> dict[str, dict[str, Any]]:
    """Each parameter's state by name, on every rank, with a `ShardedTensorSpec` for each tensor that has dimensions."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    local: dict[tuple[str, int], dict[Path, Tensor]] = {}

    def outline(piece: ParamShard) -> tuple:
        large = {keys: tensor for keys, tensor in trees.leaves_by_path(piece.state, Tensor).items() if tensor.dim()}
        local[piece.name, piece.start] = large
        small = trees.to_host(trees.replace(dict(piece.state), dict.fromkeys(large)))
        entries = {}
        for keys, tensor in large.items():
            if piece.whole:
                entries[keys] = (tuple(tensor.shape), tensor.dtype, 0, tensor.numel())
            elif tensor.shape == piece.master.shape:
                entries[keys] = (shapes[piece.name], tensor.dtype, piece.start, piece.stop)
            else:
                raise CheckpointError(
                    f"`{trees.dotted(keys)}` of `{piece.name}` is not elementwise. Use sharding_layout='parameter'."
                )
        return piece.name, piece.start, require_plain(small, f"the state of `{piece.name}`"), entries

    reports = share(mesh.world_host, "collect the optimizer's state", lambda: [outline(p) for p in pieces if p.state])
    states: dict[str, dict[str, Any]] = {}
    spreads: dict[str, dict[Path, ShardedTensorSpec]] = {}
    for rank, report in enumerate(reports):
        for name, offset, small, entries in report:
            states.setdefault(name, small)
            found = spreads.setdefault(name, {})
            for keys, (shape, dtype, start, stop) in entries.items():
                spread = found.setdefault(keys, ShardedTensorSpec(f"{trees.dotted(keys)} of {name}", shape, dtype))
                spread.parts.append(Part(start, stop, rank))
                if rank == mesh.rank:
                    spread.local[start] = local[name, offset][keys]
    for found in spreads.values():
        for spread in found.values():
            spread.require_whole()
    return {name: trees.replace(state, spreads[name]) for name, state in states.items()}


def unpack(saved: dict[str, Any], module: nn.Module, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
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
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update(copy.deepcopy({key: value for key, value in saved_group.items() if key != "params"}))
    # As in `load_state_dict`, this lets the optimizer enforce its own settings, such as AdamW's decoupled decay.
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


class SavedStates:
    """A `StateReader` over a loaded checkpoint. It runs no collective, and may give views that the caller must copy."""

    def __init__(self, states: dict[str, dict[str, Any]], module: nn.Module) -> None:
        self.states = states
        self._shapes = {name: parameter.shape for name, parameter in module.named_parameters()}

    def __call__(self, piece: ParamShard) -> dict[str, Any]:
        state = dict(self.states.get(piece.name, {}))
        return trees.map_paths(state, lambda keys, leaf: self._read(piece, keys[0], leaf) if keys else leaf)

    def _read(self, piece: ParamShard, key: str | int, saved: Any) -> Any:
        if not isinstance(saved, Tensor):
            return saved
        shape = self._shapes[piece.name]
        if piece.whole or (saved.dim() == 0 and (len(shape) > 0 or key in _COUNTERS)):
            return saved.read() if isinstance(saved, LazyTensor) else saved
        if saved.shape != shape:
            raise CheckpointError(
                f"The saved `{key}` of `{piece.name}` is not elementwise. Resume with sharding_layout='parameter'."
            )
        if isinstance(saved, LazyTensor):
            return saved.read_flat(piece.start, piece.stop)
        return saved.reshape(-1)[piece.start : piece.stop]
