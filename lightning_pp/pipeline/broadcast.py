"""Giving all ranks of a pipeline the first one's batch."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_pp.distributed.p2p import MessageKey, Transport
from lightning_pp.errors import PipelineError
from lightning_pp.replay import codec

_Note = TypeVar("_Note")


def broadcast(transport: Transport, value: Any, note: _Note, device: torch.device) -> tuple[Any, _Note]:
    """The first rank's `value`, and its `note` of builtin values."""
    key = MessageKey("batch")
    tensors: list[Tensor] = []
    if transport.rank == 0:
        try:
            data = codec.encode(value, lambda tensor: _index_of(tensors, tensor))
        except Exception as error:
            raise PipelineError(
                f"The batch cannot be sent to the other ranks of the pipeline ({error}). "
                "Make it of tensors, arrays, plain Python values and picklable objects."
            ) from error
        tensors = [tensor.detach() for tensor in tensors]
    else:
        (data, note), tensors = transport.receive(transport.rank - 1, key)
    if transport.rank + 1 < transport.size:
        transport.send(transport.rank + 1, key, (data, note), tensors)
    if transport.rank == 0:
        return value, note
    try:
        return codec.decode(data, tensors.__getitem__, device), note
    except codec.UnknownTypeError:
        codec.encode(value, id)  # This rank's own batch makes its types known.
        return codec.decode(data, tensors.__getitem__, device), note


def _index_of(tensors: list[Tensor], tensor: Tensor) -> int:
    for index, known in enumerate(tensors):
        if known is tensor:
            return index
    tensors.append(tensor)
    return len(tensors) - 1
