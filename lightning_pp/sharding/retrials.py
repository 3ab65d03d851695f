"""When to try an optimizer again. Its step may begin to look across parameters at any time, and by any clock."""

from __future__ import annotations

import contextlib
import cProfile
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_pp.sharding.groups import listed, nested

_FIRST_AUDIT, _AUDIT_INTERVAL = 64, 8192  # Updates. In between, each audit comes after four times as many.
_TORCH_CALL = re.compile(
    r"<built-in method torch\.(?!_C\.(?!_linalg|_nn|_fft|_special))|<method '\w+' of '.*TensorBase'"
)
_FREE_RECOUNTS = 4  # And one more whenever the number of updates has doubled.


class Retrials:
    """Calls `retry`, which raises if the optimizer has come to need more than a rank has. Needs no communication.

    That is done before an update if the user has turned a setting on or off, halved or doubled it, or frozen a
    parameter. It is done after one, while all clocks still show the same, if it made other torch calls than before.
    """

    def __init__(self, optimizer: Optimizer, retry: Callable[[], None] | None) -> None:
        """Without `retry`, nothing is watched."""
        self._optimizer, self._retry = optimizer, retry
        self._accepted: set[Hashable] = set(self._settings() if retry else ())
        self._paths: set[frozenset[tuple[str, int]]] = set()
        self._functions: set[str] = set()
        self._updates, self._next_audit = 0, _FIRST_AUDIT

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        if self._retry is None:
            yield
            return
        self._updates += 1
        if self._updates == self._next_audit or not self._accepted.issuperset(self._settings()):
            self._next_audit += min(3 * self._updates, _AUDIT_INTERVAL) * (self._updates == self._next_audit)
            self._accepted.update(self._settings())
            self._retry()
        with _counting_torch_calls() as calls:
            yield
        self._accepted.update(self._settings())  # What the optimizer sets by itself was part of its trial.
        if calls and self._is_new(frozenset(calls.items())):
            self._retry()

    def _is_new(self, path: frozenset[tuple[str, int]]) -> bool:
        """Counts may vary with the gradients, so only some new ones are followed up. A new function always is."""
        functions = {name for name, _ in path}
        affordable = len(self._paths) < _FREE_RECOUNTS + self._updates.bit_length()
        if path in self._paths or (functions <= self._functions and not affordable):
            return False
        self._paths.add(path)
        self._functions |= functions
        return self._updates > 1  # The first trial has just been held.

    def _settings(self) -> list[Hashable]:
        """Which are on, all together. Then each one's magnitude, and the frozen parameters."""
        tables = [table for each in nested(self._optimizer) for table in (vars(each), *each.param_groups)]
        sizes = [
            (number, key, math.frexp(value)[1])
            for number, table in enumerate(tables)
            for key, value in table.items()
            if type(value) in (bool, int, float) and 0 < abs(value) < math.inf and key != "lr" and key[:1] != "_"
        ]
        has_frozen = not all(tensor.requires_grad for tensor in listed(self._optimizer).values())
        return [frozenset(size[:2] for size in sizes), *sizes, has_frozen]


@contextlib.contextmanager
def _counting_torch_calls() -> Iterator[dict[str, int]]:
    """Python's profiler counts them without changing them, and at little cost. If it is in use, none are counted."""
    calls: dict[str, int] = {}
    profile: Any = cProfile.Profile(subcalls=False)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # From Python 3.12 on, another tool may have it.
            if sys.getprofile() is None:
                stack.enter_context(profile)
        yield calls
    for entry in profile.getstats():
        if isinstance(name := entry.code, str) and _TORCH_CALL.match(name):
            calls[name] = entry.callcount
