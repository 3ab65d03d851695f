"""Work out which ranks hold the tensors of a checkpoint.

Rank 0's dict decides what is saved. The user's hooks may rearrange it, so a tensor in it is traced by its identity
if the planner handed it out, and otherwise by looking under the same keys on the other ranks of its pipeline.
Every rank derives the same plan from the same exchanged listings, so an error here is raised on all of them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp.checkpoint.agreement import agree, require_plain, share, share_records
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import Part, PartReport, ShardedTensorSpec, gather, is_dense, locate_parts
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import CheckpointError
from lightning_pp.sharding.param_shard import ParamShard
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.sharded_weight import is_sharded, source_of
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path

EXTRA_STATE = "_extra_state"


class TensorInfo(NamedTuple):
    """What a rank has under `keys` in its own copy of a checkpoint or a state dict."""

    keys: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_value: bool
    parameter: str | None  # The name of the parameter whose memory it has.
    spec_index: int | None  # If the planner handed the tensor out, the spec that it stands for.


Listing = dict[Path, TensorInfo]
Plan = dict[Path, ShardedTensorSpec]
"""Where the value of each tensor is, by the tensor's keys in rank 0's dict."""


def is_absent(tensor: Tensor) -> bool:
    if isinstance(tensor, LazyTensor):
        return is_placeholder(tensor.value)
    return is_placeholder(tensor) or tensor.is_meta


class SavePlanner:
    """What one checkpoint is made of. It refers to live tensors, so it must not outlast the save."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._specs: list[ShardedTensorSpec] = []
        self._spec_index: dict[int, int] = {}  # By a tensor's `id`.
        self._handed_out: list[Tensor] = []  # Kept alive, so that their `id`s stay theirs.

    def remember(self, spec: ShardedTensorSpec, tensor: Tensor | None) -> None:
        """Let `tensor` stand for the spec. All ranks must remember the same specs in the same order."""
        if tensor is not None:
            self._spec_index[id(tensor)] = len(self._specs)
            self._handed_out.append(tensor)
        self._specs.append(spec)

    def model_state(self, module: nn.Module, shards: Sequence[ParamShard], action: str) -> tuple[dict[str, Any], Plan]:
        """Give the module's own state dict, and where the value of each tensor in it is."""
        mesh, group = self.mesh, self.mesh.world_host
        state = agree(group, action, module.state_dict)
        parameters = dict(module.named_parameters())

        def own_masters() -> Iterator[tuple[PartReport, Tensor]]:
            for shard in shards:
                if (name := shard.name) not in parameters:
                    raise CheckpointError(f"The optimizer updates `{name}`, which the module lacks. Register it there.")
                shape = tuple(parameters[name].shape)
                yield PartReport((name,), name, shape, shard.master.dtype, shard.start, shard.stop), shard.master
            for name, parameter in parameters.items() if mesh.replicate_group.rank() == 0 else ():
                if (source := source_of(parameter)) is not None and (part := source.untrained_part()) is not None:
                    start, stop, values = part
                    yield PartReport((name,), name, tuple(parameter.shape), values.dtype, start, stop), values

        def own_extra_states() -> dict[str, Any]:
            keys = _extra_keys(module, state) if mesh.rank and not mesh.replica else []
            return {key: require_plain(trees.to_host(state[key]), f"`{key}`") for key in keys}

        weights = {key: value for key, value in state.items() if not _is_extra(key)}
        found, listings = self._share_listings(weights, parameters, action)
        extra_states = share(group, action, own_extra_states)
        by_name = {spec.name: spec for spec in locate_parts(group, action, own_masters).values()}
        plan = {}
        for keys in listings[0]:
            rank, info = _holder(keys, listings)
            plan[keys] = self._whole(info, rank, found)
            if info.parameter is not None:  # A trained weight is saved from its masters, and a tied one only once.
                plan[keys] = by_name.setdefault(info.parameter, plan[keys])
            self.remember(plan[keys], found.get(keys))
        if mesh.rank == 0:
            own = _extra_keys(module, state)
            for states in reversed(extra_states):
                state.update({key: value for key, value in states.items() if key in state and key not in own})
        return state, plan

    def locate(self, checkpoint: dict[str, Any], action: str, *, everything: bool) -> Plan:
        """Find the tensors that rank 0 lacks. With `everything`, also weights, and whatever some other rank lacks."""
        found, listings = self._share_listings(checkpoint, {}, action)
        plan = {}
        for keys, first in listings[0].items():
            if first.spec_index is not None:
                plan[keys] = self._specs[first.spec_index]
                continue
            divided = any(keys in listing and not listing[keys].has_value for listing in listings)
            weight = len(keys) == 2 and keys[0] == "state_dict" and not _is_extra(keys[1])
            if first.has_value and not (everything and (divided or weight)):
                continue
            rank, info = _holder(keys, listings)
            if info.spec_index is not None:
                raise CheckpointError(
                    f"Cannot {action}: a hook computed `{trees.dotted(keys)}` on rank 0 alone, but its value is on "
                    f"rank {rank}. Run that part of the hook on every rank."
                )
            plan[keys] = self._whole(info, rank, found)
        return plan

    def complete_modules(self, checkpoint: dict[str, Any], action: str) -> dict[str, Any]:
        """On rank 0, replace each module that has placeholders by a copy that has their values.

        `save_hyperparameters` leaves a module in the checkpoint when it is given a backbone.
        """
        group = self.mesh.world_host
        held = {
            trees.dotted(keys): dict([*module.named_parameters(), *module.named_buffers()])
            for keys, module in trees.leaves_by_path(checkpoint, nn.Module).items()
        }
        if not (plan := self.locate(held, action, everything=False)):
            return checkpoint
        whole = gather(plan.values(), group, action)

        def complete() -> dict[str, Any]:
            memo: dict[int, Tensor] = {}
            for (module, name), spec in plan.items():
                old, value = held[module][name], whole[spec]
                memo[id(old)] = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
            return trees.map_paths(checkpoint, lambda _, x: copy.deepcopy(x, memo) if isinstance(x, nn.Module) else x)

        return agree(group, action, lambda: complete() if group.rank() == 0 else checkpoint)

    def _share_listings(
        self, tree: dict[str, Any], parameters: dict[str, nn.Parameter], action: str
    ) -> tuple[dict[Path, Tensor], list[Listing]]:
        """This rank's tensors in `tree`, and every rank's listing of its own. Only the first replica lists any."""
        found: dict[Path, Tensor] = {}

        def own_listing() -> Iterator[TensorInfo]:
            # State-dict hooks rename entries, so a parameter is recognised by its memory.
            names: dict[Hashable, str] = {_memory(p): name for name, p in parameters.items() if _memory(p)}
            for keys, tensor in trees.leaves_by_path({} if self.mesh.replica else tree, Tensor).items():
                # Rank 0's sparse and quantized tensors cannot be cut into parts, and are saved as they stand.
                if self.mesh.rank or is_dense(tensor):
                    found[keys] = tensor
                    name = names.get(_memory(tensor)) if names else None
                    index = self._spec_index.get(id(tensor))
                    yield TensorInfo(keys, tuple(tensor.shape), tensor.dtype, not is_absent(tensor), name, index)

        reports = share_records(self.mesh.world_host, action, TensorInfo, own_listing)
        return found, [{info.keys: info for info in report} for report in reports]

    def _whole(self, info: TensorInfo, rank: int, found: dict[Path, Tensor]) -> ShardedTensorSpec:
        local = {0: found[info.keys]} if rank == self.mesh.rank else {}
        parts = [Part(0, math.prod(info.shape), rank)]
        return ShardedTensorSpec(trees.dotted(info.keys), info.shape, info.dtype, parts, local)


def _memory(tensor: Tensor) -> Hashable:
    if is_sharded(tensor):
        return source_of(tensor)
    if is_absent(tensor) or isinstance(tensor, LazyTensor) or not is_dense(tensor) or not tensor.data_ptr():
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _holder(keys: Path, listings: Sequence[Listing]) -> tuple[int, TensorInfo]:
    """The first rank that has the value of rank 0's tensor."""
    wanted = listings[0][keys]
    for rank, listing in enumerate(listings):
        if (info := listing.get(keys)) and info.has_value and (info.shape, info.dtype) == (wanted.shape, wanted.dtype):
            return rank, info
    raise CheckpointError(
        f"Cannot save `{trees.dotted(keys)}`: rank 0 has only its shape, and no other rank has its value under that "
        "key. Run the hook that adds or changes it on every rank. Under state_dict_type='sharded', a hook can move "
        "or drop the optimizer's tensors but cannot compute with them."
    )


def _is_extra(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == EXTRA_STATE


def _extra_keys(module: nn.Module, state: dict[str, Any]) -> list[str]:
    """Name the extra states of this rank's blocks: only a rank that runs a block keeps its attributes current."""
    modules = dict(module.named_modules(remove_duplicate=False))
    keys = []
    for key in filter(_is_extra, state):
        name = key
        held: list[Tensor] = []
        while name and not held:
            name = name.rpartition(".")[0]
            held = [*modules[name].parameters(), *modules[name].buffers()] if name in modules else []
        if not any(map(is_absent, held)):
            keys.append(key)
    return keys
