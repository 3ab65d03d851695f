"""The plain Python state that a manual step changes as it updates: that of optimizers, their groups and schedulers."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import is_same, put

Table = dict[str, Any]


class _Value(NamedTuple):
    """A list may be changed in place, so its items are kept too."""

    value: Any
    items: list[Any] | None


Values = dict[tuple[int, str], _Value]
"""By a table's index, and a key in it."""

_ABSENT = _Value(MISSING, None)


class Settings:
    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables = list(tables)

    def save(self) -> Values:
        return {
            (index, key): _Value(value, list(value) if type(value) is list else None)
            for index, table in enumerate(self._tables)
            for key, value in table.items()
        }

    def put(self, values: Values) -> None:
        for (index, key), (value, items) in values.items():
            put(self._tables[index], key, value)
            if items is not None:
                value[:] = items

    def restore(self, saved: Values) -> None:
        self.put(changes(self.save(), saved))


def changes(old: Values, new: Values) -> Values:
    """What leads from `old` to `new`."""
    return {at: new.get(at, _ABSENT) for at in {**old, **new} if not _same(old.get(at, _ABSENT), new.get(at, _ABSENT))}


def _same(old: _Value, new: _Value) -> bool:
    if old.items is None or new.items is None:
        return is_same(old.value, new.value)
    return old.value is new.value and len(old.items) == len(new.items) and all(map(operator.is_, old.items, new.items))


def scheduler_tables(schedulers: Iterable[Any]) -> list[Table]:
    """With those of the schedulers that they hold, as `SequentialLR` does."""
    found = {id(scheduler): scheduler for scheduler in schedulers}
    pending = list(found.values())
    while pending:
        for value in vars(pending.pop()).values():
            for item in value if type(value) in (list, tuple) else [value]:
                is_scheduler = hasattr(item, "optimizer") and hasattr(item, "step") and not isinstance(item, Optimizer)
                if is_scheduler and id(item) not in found:
                    found[id(item)] = item
                    pending.append(item)
    return list(map(vars, found.values()))
