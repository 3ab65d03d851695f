"""What belongs to a weight and has to go where it goes: views of it, optimizer state and copies."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_pp.deferred_init.oplog import Deferred
from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import transfer
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.partition.redistribute import was_dropped_as_weight
from lightning_pp.tensors import swap
from lightning_pp.tensors.placeholder import Placeholder, drop, fill, is_placeholder
from lightning_pp.tensors.views import View, find_views, remember, remembered
from lightning_pp.utils.trees import tensors_in

States = Iterable[Mapping[Any, Any]]
"""An optimizer's `state`, and those of the optimizers inside it."""


class WeightViews:
    """Finds the views that were taken before the model is divided. Construction is collective.

    A view becomes a placeholder where its weight does. But a step may read one that the model keeps on any rank, so all
    ranks hold that weight.
    """

    def __init__(self, model_blocks: ModelBlocks, mesh: Mesh) -> None:
        weights = {id(w.tensor): (index, w.name) for index, w in enumerate(model_blocks.weights) if w.is_parameter}
        kept = {id(t): t for module in model_blocks.model.modules() for t in tensors_in(list(vars(module).values()))}
        _realize_overlapping(kept)
        views = find_views([weight.tensor for weight in model_blocks.weights if weight.is_parameter])
        self._stuck: list[tuple[View, Tensor, str]] = []
        read = set()
        for view in views:
            tensor, weight = view.tensor, view.weight
            assert tensor is not None and weight is not None
            index, name = weights[id(weight)]
            if id(tensor) in weights:
                self._stuck.append((view, weight, f"`{name}` shares its memory with `{weights[id(tensor)][1]}`"))
            elif id(tensor) in kept and not (view.inside and tensor.grad_fn is None):
                self._stuck.append((view, weight, f"`{name}` shares its memory with a tensor that the model keeps"))
            elif id(tensor) in kept or weight.requires_grad:
                remember(view)
                read.update([index] if id(tensor) in kept else [])
        flags = any_rank([index in read for index in range(len(model_blocks.weights))], mesh.world_host)
        model_blocks.hold_everywhere(index for index, flag in enumerate(flags) if flag)

    def is_shared(self, weight: Tensor) -> bool:
        """Whether it shares its memory with a tensor that cannot follow it."""
        return any(weight is other and not view.is_converted() for view, other, _ in self._stuck)

    def check_trainable(self) -> None:
        """A conversion to another dtype or device has parted them in stock Lightning too."""
        for view, weight, problem in self._stuck:
            if weight.requires_grad and view.tensor is not None and not view.is_converted():
                raise UnsupportedError(
                    f"{problem}, and dividing the model would untie them. Tie weights by assigning the same Parameter "
                    "object to both modules, and take a transposed or sliced view in `forward`."
                )


def _realize_overlapping(tensors: dict[int, Tensor]) -> None:
    """Deferred tensors have no memory yet, by which they could be found."""
    for tensor in tensors.values():
        if isinstance(tensor, Deferred):
            others = [other for key, other in tensor._pp_cell.tensors.items() if key in tensors and other is not tensor]
            if any(swap.overlap(tensor, other) for other in others):
                tensor._pp_cell.realize()


def _moved(model_blocks: ModelBlocks, old: Placement, new: Placement) -> list[int]:
    indices = range(len(model_blocks.weights))
    return [i for i in indices if old.holders[i] != new.holders[i] or old.owner(i) != new.owner(i)]


def _state_of(tensor: Tensor, states: States) -> list[Tensor]:
    return tensors_in([found for state in states if type(found := state.get(tensor)) is dict])


def move_states(model_blocks: ModelBlocks, old: Placement, new: Placement, mesh: Mesh, states: States) -> None:
    """Give a weight's new owner the state that an optimizer's constructor has made. Collective over the pipeline."""
    moved = {index: _state_of(model_blocks.weights[index].tensor, states) for index in _moved(model_blocks, old, new)}
    absent = {index: list(map(is_placeholder, tensors)) for index, tensors in moved.items()}
    ranks, rank = all_gather_values(absent, mesh.pipeline_host), mesh.pipeline_rank
    for index, tensors in moved.items():
        source, target = old.owner(index), new.owner(index)
        for tensor, lacks, also_lacks in zip(tensors, ranks[target][index], ranks[source][index], strict=False):
            if lacks and not also_lacks and rank == source:
                transfer.send(tensor, [mesh.pipeline_ranks[target]], mesh, mesh.pipeline)
                drop(tensor, model_blocks.weights[index].name)
            elif lacks and not also_lacks and rank == target:
                fill(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
                transfer.receive_into(tensor, mesh.pipeline_ranks[source], mesh, mesh.pipeline)


def would_strand_copies(model_blocks: ModelBlocks, old: Placement, new: Placement, mesh: Mesh, states: States) -> bool:
    """Whether the user has computed a tensor from a weight that would move. Collective over the world.

    Such a copy is a placeholder on the weight's next rank, and nothing tells which real tensor here it stands for.
    """
    if not (names := {model_blocks.weights[index].name for index in _moved(model_blocks, old, new)}):
        return False
    weights = [weight.tensor for weight in model_blocks.weights]
    following = {id(tensor) for w in weights for tensor in (w, *_state_of(w, states), *remembered(w))}

    def found() -> bool:
        others = (tensor for tensor in swap.instances(Placeholder) if id(tensor) not in following)
        return any(tensor.label in names and not was_dropped_as_weight(tensor) for tensor in others)

    if has_copies := found():
        gc.collect()
        has_copies = found()
    return any_rank([has_copies], mesh.world_host)[0]
