"""What stands in the place of a value that a step must not use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_PROTOCOLS = (
    *("bool", "int", "float", "index", "str", "format", "len", "iter", "next", "contains", "call", "enter", "neg"),
    *("getitem", "setitem", "delitem", "eq", "ne", "lt", "le", "gt", "ge", "hash", "abs", "round", "array"),
    *("reduce_ex", "setattr", *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)),
)


class Tripwire:
    """Any use of it calls `trip`, which raises. Only its `methods` may be looked up."""

    def __init__(self, trip: Callable[[], NoReturn], **methods: Callable[..., Any]) -> None:
        vars(self).update(methods, _trip=trip)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries ask any object for these.
            raise AttributeError(name)
        _use(self)


def _use(tripwire: Tripwire, *_: object, **__: object) -> NoReturn:
    trip: Callable[[], NoReturn] = vars(tripwire)["_trip"]
    trip()


for _name in _PROTOCOLS:
    setattr(Tripwire, f"__{_name}__", _use)
