"""Making the weights on each rank agree with a placement."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import transfer
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.tensors.placeholder import drop, fill, is_placeholder
from lightning_pp.tensors.views import views_following
from lightning_pp.utils.profiling import Phase, phase

Whole = Callable[[Tensor], contextlib.AbstractContextManager[object]]
"""Surrounds the sending of one weight, which may be sharded before it and after it."""

stays_whole: Whole = contextlib.nullcontext
_dropped = WeakIdKeyDictionary()


def was_dropped_as_weight(tensor: Tensor) -> bool:
    """Of any model in this process. Other placeholders were computed from one of these."""
    return tensor in _dropped


def fill_weight(tensor: Tensor, value: Tensor) -> None:
    with views_following(tensor):
        fill(tensor, value)


def drop_weight(
    tensor: Tensor, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> None:
    _dropped[tensor] = None
    with views_following(tensor):
        drop(tensor, name, device=device, dtype=dtype)


def held_by(model_blocks: ModelBlocks, placement: Placement, rank: int) -> list[Tensor]:
    """The weights of a pipeline rank, and the buffers that every rank has."""
    own = [w.tensor for w, holders in zip(model_blocks.weights, placement.holders, strict=True) if rank in holders]
    return own + [buffer for _, buffer in _common_buffers(model_blocks)]


def _common_buffers(model_blocks: ModelBlocks) -> list[tuple[str, Tensor]]:
    placed = {id(weight.tensor) for weight in model_blocks.weights}
    return [(name, buffer) for name, buffer in model_blocks.model.named_buffers() if id(buffer) not in placed]


@phase(Phase.REDISTRIBUTE)
def distribute(model_blocks: ModelBlocks, placement: Placement, mesh: Mesh, whole: Whole = stays_whole) -> list[str]:
    """Give each weight's holders the values of the lowest rank that has any, and free it elsewhere.

    Returns the names of those that have no values on any rank, which are allocated but not initialised.
    """
    everyone = frozenset(range(mesh.pipeline_size))
    items = [(w.name, w.tensor, holders) for w, holders in zip(model_blocks.weights, placement.holders, strict=True)]
    items += [(name, buffer, everyone) for name, buffer in _common_buffers(model_blocks)]
    return _spread(items, mesh, torch.device("cpu"), whole)


@phase(Phase.REDISTRIBUTE)
def distribute_last(model_blocks: ModelBlocks, placement: Placement, mesh: Mesh, count: int) -> list[str]:
    """The same for the last `count` weights, which are new to a model that is on its device."""
    items = [(w.name, w.tensor, holders) for w, holders in zip(model_blocks.weights, placement.holders, strict=True)]
    return _spread(items[len(items) - count :], mesh, mesh.device, stays_whole)


def _spread(
    items: list[tuple[str, Tensor, frozenset[int]]], mesh: Mesh, device: torch.device, whole: Whole
) -> list[str]:
    empty = []
    origins = transfer.sources([tensor for _, tensor, _ in items], mesh.world_host)
    for (name, tensor, holders), origin in zip(items, origins, strict=True):
        here = mesh.pipeline_rank in holders
        if origin is None:
            empty.append(name)
        source, dtype = origin or (None, tensor.dtype)
        with whole(tensor):
            if here and (is_placeholder(tensor) or tensor.is_meta or tensor.dtype != dtype):
                fill_weight(tensor, torch.zeros(tensor.shape, dtype=dtype, device=device))
            if source == mesh.rank:
                transfer.send(tensor, sorted({mesh.pipelines[0][rank] for rank in holders} - {source}), mesh)
            elif source is not None and here and mesh.replica == 0:
                transfer.receive_into(tensor, source, mesh)
            if not here:
                drop_weight(tensor, name, dtype=dtype)
            elif source is not None:
                transfer.broadcast([tensor], mesh)
    return empty


@phase(Phase.REDISTRIBUTE)
def migrate(
    model_blocks: ModelBlocks,
    old: Placement,
    new: Placement,
    mesh: Mesh,
    *extras: dict[str, Tensor],
    whole: Whole = stays_whole,
) -> None:
    """Move weights within each pipeline. The `extras` are tensors by weight name, which follow the owner."""
    rank, world = mesh.pipeline_rank, mesh.pipeline_ranks
    dtypes = all_gather_values(
        [{name: value.dtype for name, value in extra.items()} for extra in extras], mesh.pipeline_host
    )
    for index, weight in enumerate(model_blocks.weights):
        source, target, tensor = old.owner(index), new.owner(index), weight.tensor
        gaining = sorted(new.holders[index] - old.holders[index])
        with (stays_whole if new.holders[index] == old.holders[index] else whole)(tensor):
            if rank == source:
                transfer.send(tensor, [world[other] for other in gaining], mesh, mesh.pipeline)
            elif rank in gaining:
                empty = torch.empty_strided(tensor.shape, _dense(tensor), dtype=tensor.dtype, device=mesh.device)
                fill_weight(tensor, empty)
                transfer.receive_into(tensor, world[source], mesh, mesh.pipeline)
            if rank in old.holders[index] - new.holders[index]:
                drop_weight(tensor, weight.name)
            for extra, found in zip(extras, dtypes[source], strict=True):
                if source != target and weight.name in found:
                    if rank == source:
                        transfer.send(extra.pop(weight.name), [world[target]], mesh, mesh.pipeline)
                    elif rank == target:
                        shape, dtype = tensor.shape, found[weight.name]
                        extra[weight.name] = transfer.receive(shape, dtype, world[source], mesh, mesh.pipeline)
    for module in model_blocks.model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _dense(tensor: Tensor) -> Sequence[int]:
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


@contextlib.contextmanager
def gathered(model: nn.Module, mesh: Mesh, device: torch.device) -> Iterator[None]:
    """Give every rank of the pipeline all of the model's parameters and buffers, for the time being."""
    named = list(itertools.chain(model.named_parameters(), model.named_buffers()))
    absent = all_gather_values([is_placeholder(tensor) for _, tensor in named], mesh.pipeline_host)
    borrowed = []
    try:
        for (name, tensor), lacking in zip(named, zip(*absent, strict=True), strict=True):
            if all(lacking):
                raise UnsupportedError(
                    f"`{name}` was computed from weights that live on different ranks, so no rank has its values. "
                    "Compute it inside `trainer.strategy.full_weights()`."
                )
            source = mesh.pipeline_ranks[lacking.index(False)]
            if source == mesh.rank:
                transfer.send(tensor, itertools.compress(mesh.pipeline_ranks, lacking), mesh, mesh.pipeline)
            elif lacking[mesh.pipeline_rank]:
                borrowed.append((name, tensor, tensor.device))
                fill_weight(
                    tensor, transfer.receive(tensor.shape, tensor.dtype, source, mesh, mesh.pipeline).to(device)
                )
        yield
    finally:
        for name, tensor, reported in borrowed:
            drop_weight(tensor, name, device=reported)


def check_same_model(model: nn.Module, group: dist.ProcessGroup) -> None:
    shapes = all_gather_values({name: tuple(parameter.shape) for name, parameter in model.named_parameters()}, group)
    for rank, theirs in enumerate(shapes):
        if list(theirs.items()) != list(shapes[0].items()):
            name = next((n for n in {**shapes[0], **theirs} if shapes[0].get(n) != theirs.get(n)), next(iter(theirs)))
            raise ValueError(
                f"The ranks have different models: `{name}` is {shapes[0].get(name, 'missing')} on rank 0 and "
                f"{theirs.get(name, 'missing')} on rank {rank}, or registered in another order. Build the same model "
                "on every rank."
            )
