"""Looking at the next batches without taking them from Lightning's loop."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp.strategy import lightning_compat
from lightning_pp.utils.patching import Patches


class _Peekable:
    """While batches are waiting here, a checkpoint saves the loaders' states from before they were read."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self._iterator, self._loader = iterator, loader
        self._waiting: deque[tuple[Any, list[Any]]] = deque()
        self._exhausted = False
        self._pinned = Patches()

    def peek(self, count: int) -> list[Any]:
        while len(self._waiting) < count and not self._exhausted:
            states = copy.deepcopy(lightning_compat.loader_states(self._loader))
            try:
                self._waiting.append((next(self._iterator), states))
            except StopIteration:
                self._exhausted = True
        self._pin()
        return [item for item, _ in self._waiting][:count]

    def _pin(self) -> None:
        self._pinned.undo()
        if self._waiting:
            self._pinned = lightning_compat.pin_loader_states(self._loader, self._waiting[0][1])

    def __iter__(self) -> _Peekable:
        return self

    def __next__(self) -> Any:
        if not self._waiting:
            if self._exhausted:
                raise StopIteration
            return next(self._iterator)
        item, _ = self._waiting.popleft()
        self._pin()
        return item


def rest_of_window(trainer: Trainer) -> tuple[list[Any], bool]:
    """The batches that follow the current one before the next update or validation, and whether an update ends them."""
    if not lightning_compat.accumulating(trainer):
        return [], True
    done = lightning_compat.batch_index(trainer) + 1
    to_update = int(min(-done % trainer.accumulate_grad_batches, trainer.num_training_batches - done))
    count = int(min(to_update, lightning_compat.batches_before_validation(trainer)))
    fetcher = lightning_compat.fetcher(trainer)
    iterator = lightning_compat.wrap_iterator(trainer, _Peekable)
    # A loader without a length ends unannounced, so look one further, as Lightning does.
    wanted = count + (fetcher.length is None)
    items = [*fetcher.batches, *iterator.peek(wanted - len(fetcher.batches))]
    return [batch for batch, _, _ in items[:count]], count == to_update or len(items) < wanted


def following_evaluation_batches(trainer: Trainer, loader: int, index: int, most: int) -> Iterator[Any]:
    """Those after batch `index` of the same loader. Each is loaded only when it is asked for."""
    fetcher, iterator = lightning_compat.fetcher(trainer), lightning_compat.wrap_iterator(trainer, _Peekable)
    counts = lightning_compat.batch_counts(trainer)
    for count in range(
        1, int(min(most, (counts[loader] if lightning_compat.is_sequential(trainer) else max(counts)) - index - 1)) + 1
    ):
        items = [*fetcher.batches, *iterator.peek(max(count - len(fetcher.batches), 0))]
        if len(items) < count or items[count - 1][2] != loader:
            return
        yield items[count - 1][0]
