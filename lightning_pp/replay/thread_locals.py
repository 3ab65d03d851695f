"""Carrying `threading.local` objects to a step's thread, and what the step has changed in them back."""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from lightning_pp.utils.patching import MISSING, fields_of

_CONTAINERS = (list, dict, set)
_LONG = 256  # A container with more items is no stack of settings, and is shared and not copied.


class _Census:
    """Finds all `threading.local` objects. Each holds a reference to its class, which tells when to search again."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[threading.local]] = []
        self._other_references = -1

    def take(self) -> list[threading.local]:
        alive = [local for ref in self._found if (local := ref()) is not None]
        if _references() - len(alive) != self._other_references:
            alive = _search()
            self._found, self._other_references = list(map(weakref.ref, alive)), _references() - len(alive)
        return alive


def _classes() -> list[type]:
    classes: list[type] = [threading.local]
    for kind in classes:
        classes += type.__subclasses__(kind)
    return classes


def _references() -> int:
    return sum(map(sys.getrefcount, _classes()))


def _search() -> list[threading.local]:
    classes = set(_classes())
    candidates = gc.get_referrers(*classes)
    if gc.get_freeze_count():  # The collector no longer lists what was there before `gc.freeze`.
        modules = (module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType))
        candidates += [value for module in modules for value in list(fields_of(module).values())]
    return list({id(value): value for value in candidates if type(value) in classes}.values())


_census = _Census()


def _fields(local: threading.local) -> dict[str, Any]:
    """Those of the thread that asks."""
    return threading.local.__getattribute__(local, "__dict__")


class LocalSettings:
    """What this thread's `threading.local` objects hold, but for this package's own, to be seen again on any thread."""

    def __init__(self) -> None:
        self._values = [
            (local, name, _own_copy(value))
            for local in _census.take()
            if not type(local).__module__.startswith("lightning_pp.")
            for name, value in _fields(local).items()
        ]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for local, name, value in self._values:
                fields = _fields(local)
                if name not in fields:
                    undo.callback(fields.pop, name, None)
                else:
                    undo.callback(fields.__setitem__, name, fields[name])
                fields[name] = _own_copy(value)
            yield


def _own_copy(value: Any) -> Any:
    return value.copy() if type(value) in _CONTAINERS and len(value) <= _LONG else value


class ThreadLocals:
    """Those of the thread that creates it, which must be waiting while another calls `adopt` or `hand_back`."""

    def __init__(self) -> None:
        self._locals = [(local, _fields(local)) for local in _census.take()]

    def adopt(self) -> dict[tuple[int, str], tuple[Any, Any, Any]]:
        """Each step gets containers of its own, since one may be a stack of contexts. The result is for `hand_back`."""
        given = {}
        for index, (local, theirs) in enumerate(self._locals):
            if (own := _fields(local)) or theirs:
                own.clear()
                for name, value in theirs.items():
                    copied = type(value) in _CONTAINERS and len(value) <= _LONG
                    own[name] = value.copy() if copied else value
                    given[index, name] = own[name], value, value.copy() if copied else None
        return given

    def hand_back(self, given: dict[tuple[int, str], tuple[Any, Any, Any]]) -> None:
        for index, (local, theirs) in enumerate(self._locals):
            for name, value in _fields(local).items():
                own, original, before = given.pop((index, name), (MISSING, None, None))
                if value is not own:
                    theirs[name] = value
                elif before is not None and (value or before):
                    _merge(original, before, value)
        for index, name in given:
            self._locals[index][1].pop(name, None)


def _merge(target: Any, before: Any, after: Any) -> None:
    """Make the changes from `before` to `after` in `target`, which other steps may have changed too."""
    if type(target) is dict:
        target.update({key: value for key, value in after.items() if before.get(key, MISSING) is not value})
        for key in before.keys() - after.keys():
            target.pop(key, None)
    elif type(target) is set:
        target -= before - after
        target |= after - before
    elif len(after) >= len(before) and all(map(operator.is_, before, after)):
        target += after[len(before) :]
    else:
        target[:] = after
