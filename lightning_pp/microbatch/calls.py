"""One torch call of a step, which is told from the others by the lines of the user's code that led to it."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_pp.microbatch.operations import COMPARISONS, STATISTICS, writes_in_place
from lightning_pp.utils.source import PACKAGE
from lightning_pp.utils.trees import tensors_in

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Proceed = Callable[[str, Function, Args, Kwargs], Any]
"""Makes a torch call, given its name, function and arguments. Under a pipeline only one rank calls the function."""

Address = tuple[int, str, int]
"""A call's site, its name, and how many such calls came before it in the step. It is the same on every rank."""
Counts = dict[tuple[int, str], int]

_FRAMEWORKS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_ROOT, _SKIP = -1, 0
_codes: dict[int, tuple[int, CodeType]] = {}  # By `id`: the code's number, and the code, to keep the `id` taken.


class Obstacle(Exception):
    """Stops a step that does what must not be tried or repeated."""


class TorchCall:
    """`options` are the arguments that choose what it does, such as `reduction` or a sum's `dim`.

    It is counted in the step's `counts`. A block's call is not `sited`, since walking the stack would be too slow.
    """

    __slots__ = ("address", "args", "code", "full_name", "in_place", "kwargs", "line", "name", "options", "tensors")

    def __init__(self, full_name: str, args: Args, kwargs: Kwargs, counts: Counts, *, sited: bool = True) -> None:
        name = full_name.strip("_")
        self.full_name, self.args, self.kwargs = full_name, args, kwargs
        # Python mirrors a comparison whose right side is of a subclass, as a RemoteTensor is on some ranks.
        self.name = "compare" if name in COMPARISONS else name
        self.in_place = writes_in_place(full_name, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        self.tensors = tensors_in(values)
        kinds = (bool, str, int, tuple) if name in STATISTICS else (bool, str)
        self.options = tuple([value for value in values if type(value) in kinds])
        self.code: CodeType | None = None
        site = self.line = 0
        frame: FrameType | None = sys._getframe(2) if sited else None
        while frame is not None:
            code = frame.f_code
            number = (_codes.get(id(code)) or _number(code))[0]
            if number == _ROOT:
                break
            if number != _SKIP:
                line = frame.f_lineno
                site = hash((site, number, line))
                if self.code is None:
                    self.code, self.line = code, line
            frame = frame.f_back
        self.address = next_address(counts, site, self.name)

    def place(self) -> str:
        """The call's name and line, for messages."""
        where = "" if self.code is None else f" at {os.path.basename(self.code.co_filename)}:{self.line}"
        return f"`{self.name}`{where}"

    def drop_tensors(self) -> None:
        """So that a record of the call keeps no activations alive."""
        self.args, self.kwargs = plain(self.args), {key: plain(value) for key, value in self.kwargs.items()}
        self.tensors = []

    def numbers(self) -> list[tuple[int | str, Any]]:
        found: list[tuple[int | str, Any]] = [(at, value) for at, value in enumerate(self.args) if is_number(value)]
        return found + [item for item in self.kwargs.items() if is_number(item[1])] if self.kwargs else found

    def outputs(self, result: Any) -> list[Tensor]:
        return self.tensors[:1] if result is None and self.in_place else tensors_in(result)


def next_address(counts: Counts, site: int, name: str) -> Address:
    count = counts[site, name] = counts.get((site, name), -1) + 1
    return site, name, count


def run_as_root(step: Callable[[], Any]) -> Any:
    """Only the frames inside this one count towards a call's site."""
    return step()


def _number(code: CodeType) -> tuple[int, CodeType]:
    if code is run_as_root.__code__:
        number = _ROOT
    elif code.co_filename.startswith(_FRAMEWORKS):
        number = _SKIP
    else:
        number = 1 + zlib.crc32(f"{os.path.basename(code.co_filename)} {code.co_name}".encode())
    _codes[id(code)] = number, code
    return number, code


def plain(value: Any) -> Any:
    """An argument without anything that could hold a tensor."""
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step)))
    return value if value is None or value is ... or isinstance(value, (int, float)) else "other"


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def numbers_in(value: Any) -> list[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return [number for item in value for number in numbers_in(item)]
    return [value] if is_number(value) else []
