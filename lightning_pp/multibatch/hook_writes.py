"""What each rank's hooks write into the buffers of blocks, which only some ranks hold.

Under DDP each rank writes into buffers of its own, and rank 0's values are the ones that last. So a rank remembers what
it writes into a placeholder. After the hook it gets the earlier values, makes its writes, and sends the result back.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_pp.distributed.p2p import Transport
from lightning_pp.multibatch.buffers import BlockBuffers
from lightning_pp.multibatch.lane import refuse
from lightning_pp.pipeline.broadcast import all_gather
from lightning_pp.tensors import history
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils import rng
from lightning_pp.utils.torch_compat import version_of

Write = Callable[[Tensor], Tensor]
"""From a buffer's value before the hook to that after it."""


class _Report(NamedTuple):
    """One rank's, about a stretch of a hook. The buffers go by their names."""

    written: dict[str, bool]  # The placeholders, and whether the write can be repeated.
    changed: list[str]  # Of those that the rank holds.
    unfollowed: list[str]  # Placeholders that were real meanwhile, as in `full_weights`.
    drew: bool  # Whether a placeholder was given random values.
    draws: int  # A checksum of the generators afterwards.


class _Stretch:
    """A part of a hook in which the model is not called."""

    def __init__(self, hook: str, buffers: dict[str, Tensor], device: torch.device) -> None:
        self.hook, self._device = hook, device
        self._held = {name: buffer for name, buffer in buffers.items() if not is_placeholder(buffer)}
        self.before = {name: buffer.detach().clone() for name, buffer in self._held.items()}
        self._versions = {name: _version(buffer) for name, buffer in self._held.items()}
        self.writes = history.Writes({name: buffer for name, buffer in buffers.items() if name not in self._held})

    def end(self) -> _Report:
        """While the hook's calls are still being recorded."""
        writes = self.writes
        writes.end()
        changed = [n for n, buffer in self._held.items() if _has_changed(buffer, self.before[n], self._versions[n])]
        written = {name: write is not None for name, write in writes.found.items()}
        return _Report(written, changed, writes.lost, writes.drew, zlib.crc32(b"".join(rng.torch_states(self._device))))


class HookWrites:
    """`is_synced` tells whether all ranks' buffers are about to get rank 0's values."""

    def __init__(
        self, buffers: BlockBuffers, transport: Transport, device: torch.device, is_synced: Callable[[], bool]
    ) -> None:
        self._buffers, self._transport, self._device, self._is_synced = buffers, transport, device, is_synced
        self._stretch: _Stretch | None = None

    @contextlib.contextmanager
    def around(self, hook: str, reading: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        """A hook that all ranks of the pipeline run, inside the context that is `reading` weights for it."""
        with reading:
            self._begin(hook)
            try:
                yield
            finally:
                stretch, self._stretch = self._stretch, None
                report = stretch and stretch.end()
        if stretch and report:
            self._share(stretch, report)

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Around a call of the model, which must find the writes so far, and makes its own."""
        stretch, self._stretch = self._stretch, None
        if stretch is not None:
            self._share(stretch, stretch.end())
        yield
        if stretch is not None:
            self._begin(stretch.hook)

    def _begin(self, hook: str) -> None:
        self._stretch = _Stretch(hook, buffers, self._device) if (buffers := self._buffers.by_name()) else None

    def _share(self, stretch: _Stretch, own: _Report) -> None:
        hook, reports = stretch.hook, list(map(_Report._make, self._transport.all_gather(tuple(own))))
        unknown = {name for report in reports for name, is_known in report.written.items() if not is_known}
        if unknown and any(report.drew for report in reports) and any(report.draws != own.draws for report in reports):
            _refuse(hook, min(unknown), "with random numbers, and the ranks draw different ones")
        unknown.update(name for report in reports for name in report.unfollowed)
        names = {name for report in reports for name in report.written}.union(reports[0].changed)
        for name in sorted({name for report in reports for name in report.changed} - names - unknown):
            _refuse(hook, name, "on that rank and not on rank 0, whose values are the ones that last")
        if shared := sorted(names - unknown):
            held = {name: stretch.before[name] for name in shared if name in stretch.before}
            self._settle(hook, held, shared, stretch.writes.found)

    def _settle(self, hook: str, held: dict[str, Tensor], names: list[str], writes: dict[str, Any]) -> None:
        buffers = self._buffers
        lanes = range(1 if self._is_synced() else self._transport.size)
        own = {
            name: [buffers.copies(lane).get(name, old) if lane else old for lane in lanes] for name, old in held.items()
        }
        old = {name: values for each in self._gather(own) for name, values in each.items()}
        now, results = buffers.by_name(), {}
        for name in names:
            if name in held:
                results[name] = [now[name].detach().clone()]
            else:
                write: Write = writes.get(name, Tensor.clone)
                results[name] = [write(value.to(now[name].device)) for value in old[name]]
        found = self._gather(results)
        for name in held:
            values = [each[name] for each in found]
            model = next((value for value in values if len(value) > 1), None)
            new = [
                values[lane][lane] if lane < len(values[lane]) else _infer(values[lane][0], old[name], model, lane)
                for lane in lanes
            ]
            if any(value is None for value in new):
                _refuse(hook, name, "differently on each, inside an accumulation window, where all values count")
            buffers.put(name, [value for value in new if value is not None])

    def _gather(self, values: dict[str, list[Tensor]]) -> list[dict[str, list[Tensor]]]:
        return all_gather(self._transport, values, self._device)

    @contextlib.contextmanager
    def refusing(self, hook: str) -> Iterator[None]:
        """A hook in which the ranks do not meet."""
        writes = history.Writes({n: buffer for n, buffer in self._buffers.by_name().items() if is_placeholder(buffer)})
        try:
            yield
        finally:
            writes.end()
        for name in writes.found:
            _refuse(hook, name, "although the ranks may not all come to that hook")


def _infer(written: Tensor, old: list[Tensor], model: list[Tensor] | None, lane: int) -> Tensor | None:
    """A holder has `written` into rank 0's values. What would it have made of its own? Another rank is the `model`."""
    first, own, model = old[0], old[lane], model or old
    if written.shape != first.shape or model[0].shape != first.shape:
        return written
    alike, untouched = written == model[0], written == first
    if not (alike | untouched | (own == first) | (model[0] == model[lane]) | (written != written)).all():
        return None
    return torch.where(alike, model[lane], torch.where(untouched, own, written))


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else version_of(buffer)


def _has_changed(buffer: Tensor, old: Tensor, version: int) -> bool:
    """A write through `.data` counts no version. On a device, only the other ranks' making it too shows it."""
    if is_placeholder(buffer):
        return False
    return _version(buffer) != version or (buffer.is_cpu and buffer.dtype == old.dtype and not buffer.equal(old))


def _refuse(hook: str, name: str, how: str) -> NoReturn:
    refuse(
        f"only a block's own rank holds its buffers, and `{hook}` writes `{name}` {how}",
        "Keep it in a plain attribute, or in a buffer of the LightningModule itself",
    )
