"""Reading and writing the places where Python code keeps state: containers, objects, globals and generators."""

from __future__ import annotations

import contextlib
import dis
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping, ValuesView
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.source import is_users_file

FOLLOWED = 256  # Items of one container.
SMALL = 1 << 16  # Elements of a tensor or array that is copied.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
# What these hold is no state of the step's, or is changed by other threads.
FOREIGN = ("lightning_pp.", "logging", "threading", "queue", "multiprocessing", "concurrent", "torch.utils.data")


class Fields(MutableMapping[str, Any]):
    """Some attributes of an object, a class or a closure's cell. One that is not set has the value `MISSING`."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner, self.names = owner, list(names)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):
            return MISSING

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)

    def values(self) -> ValuesView[Any]:
        return _FieldValues(self)


class _FieldValues(ValuesView[Any]):
    _mapping: Fields

    def __iter__(self) -> Iterator[Any]:
        fields = self._mapping
        try:
            return iter([*map(getattr, repeat(fields.owner), fields.names, repeat(MISSING))])
        except ValueError:  # An empty cell.
            return super().__iter__()


def put(container: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        with contextlib.suppress(KeyError, AttributeError):
            del container[key]
    else:
        container[key] = value


def refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in ATOMS and type(old) is type(new) and old == new)


def is_users_function(function: object) -> bool:
    if not isinstance(function, types.FunctionType) or str(function.__module__).startswith(FOREIGN):
        return False
    return is_users_file(function.__code__.co_filename)


@functools.cache
def names_in(code: types.CodeType, suffix: str = "_GLOBAL") -> set[str]:
    """The globals that some code uses or, with the `suffix` of other instructions, their operands."""
    names = {item.argval for item in dis.get_instructions(code) if item.opname.endswith(suffix)}
    return names.union(*(names_in(inner, suffix) for inner in code.co_consts if type(inner) is types.CodeType))


def accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """For an object whose state Python does not see: how to get it, and how to set it."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    if isinstance(value, np.ndarray) and value.size <= SMALL and value.flags.writeable and not value.dtype.hasobject:
        return value.copy, functools.partial(np.copyto, value)
    return None


def equal_states(first: Any, second: Any) -> bool:
    """For what the getters of `accessors` return."""
    if isinstance(first, (Tensor, np.ndarray)):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    if isinstance(first, dict):
        return all(equal_states(item, second[key]) for key, item in first.items())
    if isinstance(first, tuple) and any(isinstance(item, np.ndarray) for item in first):
        return all(map(equal_states, first, second))
    return bool(first == second)
