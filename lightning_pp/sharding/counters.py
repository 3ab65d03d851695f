"""The numbers that an optimizer keeps. Its step counters are found among them, so that a trial can skip ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.sharding.groups import nested, state_tables
from lightning_pp.utils.trees import children

Counts = dict[tuple[int, Any], tuple[MutableMapping[Any, Any], float]]
"""By a table's `id` and a key: that table, and the number under the key."""
Numbers = dict[Hashable, float]
"""By the keys that lead to each."""

_DEPTH = 3


def counts(optimizer: Optimizer) -> Counts:
    """The numbers in the optimizer's attributes, groups and state."""
    tables: list[Any] = [table for each in nested(optimizer) for table in (vars(each), *each.param_groups)]
    tables += [table for state, _ in state_tables(optimizer) for table in (state, *state.values())]
    return {
        (id(table), key): (table, float(value))
        for table in tables
        if isinstance(table, MutableMapping)
        for key, value in table.items()
        if _is_number(value)
    }


def kept_numbers(optimizer: Optimizer) -> Numbers:
    """Those in its attributes and groups, and in what these hold, unless they are kept under a parameter."""
    tables = [table for each in nested(optimizer) for table in (vars(each), *each.param_groups)]
    return {path: number for index, table in enumerate(tables) for path, number in _numbers_in(table, (index,))}


def _numbers_in(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Hashable, float]]:
    if _is_number(value):
        yield path, float(value)
    elif len(path) <= _DEPTH and not isinstance(value, Optimizer):
        for key, item in enumerate(value) if isinstance(value, deque) else children(value, objects=True) or ():
            if type(key) in (str, int) and key not in ("params", "param_groups"):
                yield from _numbers_in(item, (*path, key))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1 and not value.is_complex())


def skip_steps(optimizer: Optimizer, before: Counts, steps: int) -> None:
    """Add `steps` to each number that is larger by one than it was `before` the last step."""
    for place, (table, count) in counts(optimizer).items():
        if place in before and count == before[place][1] + 1:
            table[place[1]] = table[place[1]] + steps
