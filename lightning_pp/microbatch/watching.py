"""Following a step's torch calls, and telling a call from others by the lines of the user's code that led to it."""

from __future__ import annotations

import os
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Obstacle, Proceed, TorchCall
from lightning_pp.microbatch.operations import READS
from lightning_pp.utils.source import PACKAGE

if TYPE_CHECKING:
    from lightning_pp.microbatch.laboratory import Laboratory

_FRAMEWORKS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_CASTS = frozenset({"bool", "int", "float"})
_ROOT, _SKIP = -1, 0
_codes: dict[int, tuple[int, CodeType]] = {}


class Labels:
    """A label for each tensor, which does not keep it alive."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def get(self, tensor: Tensor) -> Any:
        found = self._found.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def set(self, tensor: Tensor, label: Any) -> None:
        self._found[id(tensor)] = weakref.ref(tensor), label


class Watcher:
    """Sees one step. Whoever runs the step brings each torch call, block and autograd function here.

    Attributes:
        tolerant: An exception ends the step quietly on all ranks, and leaves its message in `failure`.
        forfeits: The step is not to have a backward pass.
        hidden: How many calls are open whose inside is not followed.
    """

    computes = True  # If not, it answers all calls itself.

    def __init__(self, *, tolerant: bool, laboratory: Laboratory | None = None) -> None:
        self.tolerant, self.laboratory = tolerant, laboratory
        self.failure: str | None = None
        self.forfeits = self.in_metric = False
        self.hidden = 0
        self._counts: dict[tuple[int, str], int] = {}

    def run(self, step: Callable[[], Any]) -> Any:
        """Call sites are counted from this frame."""
        if self.laboratory is None:
            return step()
        with self.laboratory:
            return step()

    def fail(self, error: Exception | None) -> None:
        if error is not None:
            line = (str(error).strip().splitlines() or [""])[0][:200]
            self.failure = line if isinstance(error, Obstacle) else f"the step raises {type(error).__name__} ({line})"
        self.forfeits = True

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed) -> Any:
        if self.tolerant and name.startswith("distributed."):
            group = kwargs.get("group")
            if not self.in_metric or group is None or group.size() > 1:  # Another replica may have been stopped.
                raise Obstacle(f"the step calls `{name}`")
        if self.laboratory is not None:
            self.laboratory.before(self, name, args, kwargs)
        if self.hidden:
            return proceed(name, function, args, kwargs)
        call = self._address(TorchCall(name, args, kwargs))
        if call.name in READS and name not in _CASTS:
            return self._read(call, partial(proceed, name, function, args, kwargs))
        return self._operate(call, function, proceed)

    def function(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        """An autograd function has a backward pass of its own, so nothing inside it may be changed."""
        if self.hidden:
            return proceed()
        return self._enclosed(self._address(TorchCall(name, args, kwargs)), proceed)

    def block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        if self.hidden:
            return proceed()
        return self._block(self._address(TorchCall(f"block {index}", args, kwargs), sited=False), index, proceed)

    def unseen(self, work: Callable[[], Any]) -> Any:
        self.hidden += 1
        try:
            return work()
        finally:
            self.hidden -= 1

    def copy(self, tensor: Tensor) -> Tensor:
        """For a report, which later changes to `tensor` must leave alone."""
        return self.unseen(tensor.clone) if self.computes else tensor

    def opens(self, block: int) -> bool:
        """Whether the calls inside a block have to be seen."""
        return True

    def label(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def metric(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The outermost call of a metric's method."""
        raise NotImplementedError

    def _operate(self, call: TorchCall, function: Callable[..., Any], proceed: Proceed) -> Any:
        raise NotImplementedError

    def _read(self, call: TorchCall, read: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _enclosed(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _block(self, call: TorchCall, index: int, proceed: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _address(self, call: TorchCall, *, sited: bool = True) -> TorchCall:
        site, call.code, call.line = 0, None, 0
        frame: FrameType | None = sys._getframe(2) if sited else None
        while frame is not None:
            code = frame.f_code
            number = (_codes.get(id(code)) or _number(code))[0]
            if number == _ROOT:
                break
            if number != _SKIP:
                line = frame.f_lineno
                site = hash((site, number, line))
                if call.code is None:
                    call.code, call.line = code, line
            frame = frame.f_back
        count = self._counts[site, call.name] = self._counts.get((site, call.name), -1) + 1
        call.address = site, call.name, count
        return call


def _number(code: CodeType) -> tuple[int, CodeType]:
    if code is Watcher.run.__code__:
        number = _ROOT
    elif code.co_filename.startswith(_FRAMEWORKS):
        number = _SKIP
    else:
        number = 1 + zlib.crc32(f"{os.path.basename(code.co_filename)} {code.co_name}".encode())
    _codes[id(code)] = number, code
    return number, code
