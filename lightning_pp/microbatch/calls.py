"""One torch call of a step, and how it is told from the others."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor

from lightning_pp.microbatch.operations import COMPARISONS, STATISTICS, writes_in_place
from lightning_pp.utils.trees import tensors_in

Proceed = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Makes a torch call, given its name, function and arguments. Under a pipeline only one rank calls the function."""

Address = tuple[int, str, int]
"""A call's site, its name, and how many such calls came before it in the step. It is the same on every rank."""


class Obstacle(Exception):
    """Stops a step that does what must not be tried or repeated."""


class TorchCall:
    """One torch call. `options` are the arguments that choose what it does, such as `reduction` or a sum's `dim`."""

    __slots__ = ("address", "args", "code", "full_name", "in_place", "kwargs", "line", "name", "options", "tensors")
    address: Address
    code: CodeType | None
    line: int

    def __init__(self, full_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = full_name.strip("_")
        self.full_name, self.args, self.kwargs = full_name, args, kwargs
        # Python mirrors a comparison whose right side is of a subclass, as stand-ins are on some ranks.
        self.name = "compare" if name in COMPARISONS else name
        self.in_place = writes_in_place(full_name, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        self.tensors = tensors_in(values)
        kinds = (bool, str, int, tuple) if name in STATISTICS else (bool, str)
        self.options = tuple([value for value in values if type(value) in kinds])

    def place(self) -> str:
        where = "" if self.code is None else f" at {os.path.basename(self.code.co_filename)}:{self.line}"
        return f"`{self.name}`{where}"

    def key(self, dims: tuple[int | None, ...]) -> Any:
        """With the dimensions of its tensors' rows, this decides which `Fact` holds."""
        return self.address[:2], self.options, frozenset(dims) if self.name == "compare" else dims

    def numbers(self) -> list[tuple[int | str, Any]]:
        found: list[tuple[int | str, Any]] = [(at, value) for at, value in enumerate(self.args) if is_number(value)]
        return found + [item for item in self.kwargs.items() if is_number(item[1])] if self.kwargs else found

    def outputs(self, result: Any) -> list[Tensor]:
        return self.tensors[:1] if result is None and self.in_place else tensors_in(result)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def numbers_in(value: Any) -> list[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return [number for item in value for number in numbers_in(item)]
    return [value] if is_number(value) else []
