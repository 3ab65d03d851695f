"""Work out which ranks hold the tensors of a checkpoint.

Rank 0's dict decides what is saved. The user's hooks may rearrange it, so a tensor in it is traced by its identity
if the catalog handed it out, and otherwise by looking under the same keys on the other ranks of its pipeline.
Every rank derives the same plan from the same exchanged listings, so an error here is raised on all of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.checkpoint.agreement import agree, require_plain, share
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import Part, ShardedTensorSpec, is_dense
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import CheckpointError
from lightning_pp.sharding.param_shard import ParamShard
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path

EXTRA_STATE = "_extra_state"


def is_absent(tensor: Tensor) -> bool:
    if isinstance(tensor, LazyTensor):
        return is_placeholder(tensor.value)
    return is_placeholder(tensor) or tensor.is_meta


class SavePlanner:
    """What one checkpoint is made of. It refers to live tensors, so it must not outlast the save."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._spreads: list[ShardedTensorSpec] = []
        self._known: dict[int, tuple[Tensor, int]] = {}

    def remember(self, spread: ShardedTensorSpec, *tensors: Tensor) -> None:
        """Let these tensors stand for the spread. All ranks must remember the same spreads in the same order."""
        self._known.update({id(tensor): (tensor, len(self._spreads)) for tensor in tensors})
        self._spreads.append(spread)

    def model_state(
        self, module: nn.Module, pieces: Sequence[ParamShard]
    ) -> tuple[dict[str, Any], dict[Path, ShardedTensorSpec]]:
        """Give the module's own state dict, and where the value of each tensor in it is."""
        mesh, action = self.mesh, "collect the model's state"
        state = agree(mesh.world_host, action, module.state_dict)
        found = {keys: tensor for keys, tensor in self._tensors(state).items() if not _is_extra(keys[0])}
        parameters = dict(module.named_parameters())
        masters = {(piece.name, piece.start): piece.master for piece in pieces}

        def report() -> tuple[dict[Path, tuple], list[tuple], dict[str, Any]]:
            held = [(piece.name, piece.start, piece.stop, piece.master.dtype) for piece in pieces]
            if mesh.replica:
                return {}, held, {}
            # State-dict hooks rename entries, so a parameter is recognised by its memory.
            names = {_memory(parameter): name for name, parameter in parameters.items()}
            names.pop(None, None)
            listing = {keys: (*_outline(tensor), names.get(_memory(tensor))) for keys, tensor in found.items()}
            extra = {key: trees.to_host(state[key]) for key in _extra_keys(module, state) if mesh.rank}
            return listing, held, {key: require_plain(value, f"`{key}`") for key, value in extra.items()}

        listings, held, extra_states = zip(*share(mesh.world_host, action, report), strict=True)
        by_name: dict[str, ShardedTensorSpec] = {}
        for rank, rank_pieces in enumerate(held):
            for name, start, stop, dtype in rank_pieces:
                if name not in parameters:
                    raise CheckpointError(f"The optimizer updates `{name}`, which the module lacks. Register it there.")
                spread = by_name.setdefault(name, ShardedTensorSpec(name, tuple(parameters[name].shape), dtype))
                spread.parts.append(Part(start, stop, rank))
                if rank == mesh.rank:
                    spread.local[start] = masters[name, start]
        for spread in by_name.values():
            spread.require_whole()

        plan = {}
        for keys in listings[0]:
            rank = _holder(keys, listings)
            name = listings[rank][keys][3]
            plan[keys] = by_name.get(name) or self._whole(keys, listings[rank][keys], rank, found)
            if name is not None:
                by_name[name] = plan[keys]
            self.remember(plan[keys], *([found[keys]] if keys in found else []))
        if mesh.rank == 0:
            own = _extra_keys(module, state)
            for states in reversed(extra_states):
                state.update({key: value for key, value in states.items() if key in state and key not in own})
        return state, plan

    def locate(self, checkpoint: dict[str, Any], action: str, *, everything: bool) -> dict[Path, ShardedTensorSpec]:
        """Find the tensors that rank 0 lacks; with `everything`, also its share of those that are divided up."""
        mesh = self.mesh
        found: dict[Path, Tensor] = {}

        def report() -> dict[Path, tuple]:
            found.update({} if mesh.replica else self._tensors(checkpoint))
            return {keys: (*_outline(t), self._known.get(id(t), (t, None))[1]) for keys, t in found.items()}

        listings = share(mesh.world_host, action, report)
        plan = {}
        for keys, (_, _, real, index) in listings[0].items():
            if index is not None:
                plan[keys] = self._spreads[index]
                continue
            divided = any(keys in listing and not listing[keys][2] for listing in listings)
            weight = len(keys) == 2 and keys[0] == "state_dict" and not _is_extra(keys[1])
            if real and not (everything and (divided or weight)):
                continue
            rank = _holder(keys, listings)
            if listings[rank][keys][3] is not None:
                raise CheckpointError(
                    f"Cannot {action}: a hook computed `{trees.dotted(keys)}` on rank 0 alone, but its value is on "
                    f"rank {rank}. Run that part of the hook on every rank."
                )
            plan[keys] = self._whole(keys, listings[rank][keys], rank, found)
        return plan

    def _tensors(self, tree: Any) -> dict[Path, Tensor]:
        """Rank 0's sparse and quantized tensors cannot be cut into parts, and are saved as they stand."""
        return {keys: t for keys, t in trees.leaves_by_path(tree, Tensor).items() if self.mesh.rank or is_dense(t)}

    def _whole(self, keys: Path, outline: tuple, rank: int, found: dict[Path, Tensor]) -> ShardedTensorSpec:
        shape, dtype = outline[:2]
        local = {0: found[keys]} if rank == self.mesh.rank else {}
        return ShardedTensorSpec(trees.dotted(keys), shape, dtype, [Part(0, math.prod(shape), rank)], local)


def _outline(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype, bool]:
    return tuple(tensor.shape), tensor.dtype, not is_absent(tensor)


def _memory(tensor: Tensor) -> tuple | None:
    if is_absent(tensor) or isinstance(tensor, LazyTensor) or not is_dense(tensor) or not tensor.data_ptr():
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _holder(keys: Path, listings: Sequence[dict[Path, tuple]]) -> int:
    for rank, listing in enumerate(listings):
        if keys in listing and listing[keys][:3] == (*listings[0][keys][:2], True):
            return rank
    raise CheckpointError(
        f"Cannot save `{trees.dotted(keys)}`: rank 0 has only its shape, and no other rank has its value under that "
        "key. Run the hook that adds or changes it on every rank. Under state_dict_type='sharded', a hook can move "
        "or drop the optimizer's tensors but cannot compute with them."
    )


def _is_extra(key: Any) -> bool:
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
