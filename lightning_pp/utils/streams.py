"""Keeping our work in order with a step that uses CUDA streams of its own.

A step's own waits cover what it does itself. They cannot cover what we put in between: sends and receives, and writes
to buckets and their reductions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_STAY = contextlib.nullcontext()


class HomeStream:
    """The stream that is current when it is made, on which our work goes. Off CUDA it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._home = self._last = torch.accelerator.current_stream(device) if device.type == "cuda" else None

    def entered(self, tensor: Tensor | None) -> contextlib.AbstractContextManager[object]:
        """A context for our work on `tensor`, after what the current stream has been given so far."""
        if self._home is None or (stream := torch.accelerator.current_stream(self._device)) == self._home:
            return _STAY
        self._home.wait_stream(stream)
        _record_stream([tensor], self._home)
        return self._home

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Before a call of the step on `tensors`: its stream waits for that of the call before."""
        if self._home is not None:
            self._move_to(stream := torch.accelerator.current_stream(self._device))
            if stream != self._home:
                _record_stream(tensors, stream)

    def rejoin(self) -> None:
        """Wait for all calls that were followed. Those to come wait for our work."""
        if self._home is not None:
            self._move_to(self._home)

    def finish_downloads(self, arguments: Sequence[Tensor], made: Iterable[Tensor], changed: Iterable[int]) -> None:
        """After a call: wait if a non-blocking copy may still be writing a host tensor that it has made or changed."""
        if self._last is not None and any(tensor.is_cuda for tensor in arguments):
            results = [*made, *(arguments[index] for index in changed)]
            if any(result.is_cpu and result.is_pinned() for result in results):
                self._last.synchronize()

    def _move_to(self, stream: torch.Stream) -> None:
        if self._last is not None and stream != self._last:
            stream.wait_stream(self._last)
            self._last = stream


def _record_stream(tensors: Iterable[Tensor | None], stream: torch.Stream) -> None:
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.is_cuda and tensor.layout is torch.strided:
            tensor.record_stream(stream)
