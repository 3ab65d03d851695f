"""Lightning's search for a learning rate: in a hook it saves a checkpoint, trains, and loads that checkpoint."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.hooks import Hooks


class LrSearch:
    """`is_following` is true from the set-up of a fit to its teardown."""

    def __init__(self) -> None:
        self.is_following = False
        self._earlier_errors: list[BaseException | None] = []  # What was being handled when the search began.

    @contextlib.contextmanager
    def following(self, trainer: Any, hooks: Hooks | None) -> Iterator[None]:
        self.is_following = True
        try:
            with lightning_compat.surround_lr_search(trainer.lightning_module, partial(self._search, trainer, hooks)):
                yield
        finally:
            self.is_following = False

    @contextlib.contextmanager
    def _search(self, trainer: Any, hooks: Hooks | None) -> Iterator[None]:
        groups = [(group, set(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._earlier_errors.append(sys.exc_info()[1])
        try:
            with hooks.interrupting("lr_find") if hooks else contextlib.nullcontext():
                yield
        finally:
            self._earlier_errors.pop()
            for group, keys in groups:  # Such as its scheduler's `initial_lr`, which a later scheduler would take.
                for key in group.keys() - keys:
                    del group[key]

    def raise_if_failed(self) -> None:
        """A search loads its checkpoint even after an exception, when the other ranks are somewhere else."""
        if self._earlier_errors and (error := sys.exc_info()[1]) not in (None, self._earlier_errors[-1]):
            assert error is not None
            raise error
