"""Giving all ranks of a pipeline the first one's batch, or each one's."""

from __future__ import annotations

import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_pp.distributed.p2p import MessageKey, Transport
from lightning_pp.errors import PipelineError
from lightning_pp.replay import codec

_Note = TypeVar("_Note")
_Encoded = tuple[bytes, list[Tensor]]


def broadcast(transport: Transport, value: Any, note: _Note, device: torch.device) -> tuple[Any, _Note]:
    """The first rank's `value`, and its `note` of builtin values."""
    key = MessageKey("batch")
    tensors: list[Tensor] = []
    if transport.rank == 0:
        data, tensors = _encode(value)
        tensors = [tensor.detach() for tensor in tensors]
    else:
        (data, note), tensors = transport.receive(transport.rank - 1, key)
    if transport.rank + 1 < transport.size:
        transport.send(transport.rank + 1, key, (data, note), tensors)
    return value if transport.rank == 0 else _decode(data, tensors, value, device), note


def all_gather(transport: Transport, value: Any, device: torch.device) -> list[Any]:
    """Every rank's `value`. They go up the pipeline and then down, so one message is on its way at a time."""
    key, rank, (data, tensors) = MessageKey("batches"), transport.rank, _encode(value)
    own = data, [tensor.detach() for tensor in tensors]

    def pass_on(step: int) -> list[_Encoded]:
        found = []
        if 0 <= rank - step < transport.size:
            values, tensors = transport.receive(rank - step, key)
            found = [(data, list(itertools.islice(rest, count))) for rest in [iter(tensors)] for data, count in values]
        if 0 <= rank + step < transport.size:
            values = [(data, len(tensors)) for data, tensors in (*found, own)]
            transport.send(rank + step, key, values, [tensor for _, tensors in (*found, own) for tensor in tensors])
        return found

    below, above = ([_decode(*encoded, value, device) for encoded in found] for found in [pass_on(1), pass_on(-1)])
    return [*below, value, *reversed(above)]


def tensors_of(value: Any) -> list[Tensor]:
    """All that would be sent with it."""
    return _encode(value)[1]


def copy_of(value: Any, device: torch.device) -> Any:
    """What another rank would get. Unlike `deepcopy`, it copies only the part of a storage that a tensor shows."""
    data, tensors = _encode(value)
    return _decode(data, [tensor.detach().clone() for tensor in tensors], value, device)


def _encode(value: Any) -> _Encoded:
    tensors: list[Tensor] = []
    try:
        return codec.encode(value, lambda tensor: _index_of(tensors, tensor)), tensors
    except Exception as error:
        raise PipelineError(
            f"The batch cannot be sent to the other ranks of the pipeline ({error}). "
            "Make it of tensors, arrays, plain Python values and picklable objects."
        ) from error


def _decode(data: bytes, tensors: list[Tensor], own: Any, device: torch.device) -> Any:
    try:
        return codec.decode(data, tensors.__getitem__, device)
    except codec.UnknownTypeError:
        codec.encode(own, id)  # This rank's own batch makes its types known.
        return codec.decode(data, tensors.__getitem__, device)


def _index_of(tensors: list[Tensor], tensor: Tensor) -> int:
    for index, known in enumerate(tensors):
        if known is tensor:
            return index
    tensors.append(tensor)
    return len(tensors) - 1
