"""What a replayed call returns in place of a result that only means something on the rank that computed it."""

from __future__ import annotations

import collections
import functools
from typing import Any, NoReturn

from torch.utils.hooks import RemovableHandle

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.codec import Unavailable

ADDRESSES = frozenset({"data_ptr", "const_data_ptr", "__cuda_array_interface__"})
"""The calls that tell where a tensor's memory is."""

FOREIGN_ADDRESS = (
    "The step takes the address of a tensor (`data_ptr`) in code that this pipeline rank only replays, so the memory "
    "is another process's. Call a kernel on raw pointers inside an `autograd.Function` or a custom operator."
)


@functools.total_ordering
class RemoteAddress:
    """Can be compared and tested for alignment, like the other rank's `int`, but never given to native code."""

    def __init__(self, value: int) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return self.value == getattr(other, "value", other)

    def __lt__(self, other: Any) -> bool:
        return self.value < getattr(other, "value", other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __mod__(self, divisor: int) -> int:
        return self.value % divisor

    def __and__(self, mask: int) -> int | RemoteAddress:
        return self.value & mask if 0 <= mask < 1 << 16 else RemoteAddress(self.value & mask)

    def __add__(self, offset: int) -> RemoteAddress:
        return RemoteAddress(self.value + offset)

    __radd__ = __add__

    def __sub__(self, other: int | RemoteAddress) -> int | RemoteAddress:
        return self.value - other.value if isinstance(other, RemoteAddress) else self + -other

    def __index__(self) -> NoReturn:
        raise UnsupportedError(FOREIGN_ADDRESS)

    def __repr__(self) -> str:
        return "<address on another pipeline rank>"


def remote_address(recorded: object) -> RemoteAddress:
    if type(recorded) is not int:
        raise UnsupportedError(FOREIGN_ADDRESS)
    return RemoteAddress(recorded)


class RemoteNode(Unavailable):
    """A tensor's `grad_fn`. The rank that has the node runs the same code, and registers the hooks."""

    def __init__(self, name: str) -> None:
        super().__init__("grad_fn")
        self._name = name

    def name(self) -> str:
        return self._name

    def register_hook(self, hook: object) -> RemovableHandle:
        return idle_handle()

    register_prehook = register_hook


def idle_handle() -> RemovableHandle:
    """That of a hook which another rank has registered."""
    return RemovableHandle(collections.OrderedDict())
