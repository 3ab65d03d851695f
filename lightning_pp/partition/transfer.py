"""Sending whole weights between ranks. Every rank goes through the weights in the same order, so nothing deadlocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.sharded_weight import is_sharded
from lightning_pp.utils.profiling import Phase, phase


def _carrier(mesh: Mesh) -> torch.device:
    return torch.device("cpu") if dist.get_backend() == "gloo" else mesh.device


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def send(tensor: Tensor, targets: Iterable[int], mesh: Mesh, group: dist.ProcessGroup | None = None) -> None:
    if tensor.numel() and (targets := list(targets)):
        data = _bytes(tensor.detach().to(_carrier(mesh)).contiguous())
        for target in targets:
            dist.send(data, target, group)


def receive(
    shape: Sequence[int], dtype: torch.dtype, source: int, mesh: Mesh, group: dist.ProcessGroup | None = None
) -> Tensor:
    """The tensor that `source` sends, on the host or on this rank's device."""
    value = torch.empty(shape, dtype=dtype, device=_carrier(mesh))
    if value.numel():
        dist.recv(_bytes(value), source, group)
    return value


def receive_into(tensor: Tensor, source: int, mesh: Mesh, group: dist.ProcessGroup | None = None) -> None:
    data = tensor.data
    if data.numel() and data.is_contiguous() and not is_sharded(data) and data.device == _carrier(mesh):
        dist.recv(_bytes(data), source, group)
    else:
        data.copy_(receive(data.shape, data.dtype, source, mesh, group))


def sources(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> list[tuple[int, torch.dtype] | None]:
    """For each tensor, the lowest rank of a gloo group that has its values, and their dtype there."""
    here = [None if is_placeholder(tensor) or tensor.is_meta else tensor.dtype for tensor in tensors]
    ranks = dist.get_process_group_ranks(group)
    return [
        next(((rank, dtype) for rank, dtype in zip(ranks, dtypes, strict=True) if dtype is not None), None)
        for dtypes in zip(*all_gather_values(here, group), strict=True)
    ]


@phase(Phase.REDISTRIBUTE)
def broadcast(tensors: Sequence[Tensor], mesh: Mesh) -> None:
    """Overwrite `tensors` with the first replica's, in one message."""
    if mesh.replica_count == 1 or not (tensors := [tensor.data for tensor in tensors if tensor.numel()]):
        return
    # The widest elements go first, so that every tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.element_size())
    parts = [_bytes(tensor.to(_carrier(mesh)).contiguous()) for tensor in tensors]
    data = parts[0] if len(parts) == 1 else torch.cat(parts)
    dist.broadcast(data, group=mesh.replicas, group_src=0)
    if mesh.replica and data.data_ptr() != tensors[0].data_ptr():  # Or it has arrived in place.
        for tensor, part in zip(tensors, data.split([len(part) for part in parts]), strict=True):
            tensor.copy_(part.view(tensor.dtype).view(tensor.shape))
