"""An optimizer's step counters, found by watching it, so that a trial can skip to a late step."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.sharding.groups import nested, state_tables

Counts = dict[tuple[int, Any], tuple[MutableMapping[Any, Any], float]]
"""By a table's `id` and a key: that table, and the number under the key."""


def counts(optimizer: Optimizer) -> Counts:
    """The numbers in the optimizer's attributes, groups and state."""
    tables: list[Any] = [table for each in nested(optimizer) for table in (vars(each), *each.param_groups)]
    tables += [table for state, _ in state_tables(optimizer) for table in (state, *state.values())]
    return {
        (id(table), key): (table, float(value))
        for table in tables
        if isinstance(table, MutableMapping)
        for key, value in table.items()
        if type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1 and not value.is_complex())
    }


def skip_steps(optimizer: Optimizer, before: Counts, steps: int) -> None:
    """Add `steps` to each number that is larger by one than it was `before` the last step."""
    for place, (table, count) in counts(optimizer).items():
        if place in before and count == before[place][1] + 1:
            table[place[1]] = table[place[1]] + steps
