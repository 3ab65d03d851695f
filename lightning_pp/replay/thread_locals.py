"""Carrying `threading.local` objects to a step's thread, and what the step has changed in them back."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_pp.utils.contents import Contents
from lightning_pp.utils.patching import MISSING, fields_of

_CONTAINERS = frozenset({list, dict, set})
_LONG = 256  # A container with more items is no stack of settings, and is shared and not copied.


class StepLocal(threading.local):
    """One that each step sets for itself, so that it need not be carried."""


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


_Fields = dict[str, Any]
_Given = dict[int, tuple[_Fields, list[tuple[str, Any, Any]]]]
"""By the `id` of a thread's fields: what it was given, and the original and the contents of each copied container."""


class _Copy(NamedTuple):
    """What a thread has adopted. `contents` are those of its fields, of the creator's and of their containers."""

    given: _Given
    contents: Contents
    empty: list[_Fields]  # Most are, and it is quicker to see that they stay so.

    def has_changed(self) -> bool:
        return bool(self.contents.changed()) or any(self.empty)


class ThreadLocals:
    """Those of the thread that creates it, which must be waiting while another calls `adopt` or `hand_back`."""

    def __init__(self) -> None:
        self._locals = [local for local in _census.take() if not isinstance(local, StepLocal)]
        self._theirs = _all_fields(self._locals)
        self._copies: dict[threading.Thread, _Copy] = {}  # For as long as nothing has changed on either side.

    def adopt(self) -> None:
        """Each step gets containers of its own, since one may be a stack of contexts."""
        thread = threading.current_thread()
        if thread in self._copies and not self._copies[thread].has_changed():
            return
        given, ours = {}, _all_fields(self._locals)
        containers: list[Any] = []
        for own, theirs in self._in_use(ours):
            own.clear()
            own.update(theirs)
            containers += own, theirs
            copied = []
            for name, value in theirs.items():
                if type(value) in _CONTAINERS and len(value) <= _LONG:
                    own[name] = value.copy()
                    copied.append((name, value, value.copy()))
                    containers += value, own[name]
            given[id(own)] = own.copy(), copied
        self._copies[thread] = _Copy(given, Contents(containers), [*itertools.filterfalse(None, ours + self._theirs)])

    def _in_use(self, ours: list[_Fields]) -> list[tuple[_Fields, _Fields]]:
        return [pair for pair in zip(ours, self._theirs, strict=True) if pair[0] or pair[1]]

    def hand_back(self) -> None:
        if not self._copies[thread := threading.current_thread()].has_changed():
            return
        given = self._copies.pop(thread).given
        for own, theirs in self._in_use(_all_fields(self._locals)):
            before, copied = given.get(id(own)) or ({}, [])
            for name, value in own.items():
                if value is not before.get(name, MISSING):
                    theirs[name] = value
            for name in before:
                if name not in own:
                    theirs.pop(name, None)
            for name, original, contents in copied:
                if (value := own.get(name)) is before[name] and (value or contents):
                    _merge(original, contents, value)


def _all_fields(found: list[threading.local]) -> list[_Fields]:
    return list(map(threading.local.__getattribute__, found, itertools.repeat("__dict__")))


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
