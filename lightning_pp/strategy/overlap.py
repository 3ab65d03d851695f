"""Whether the batches of an accumulation window go through the pipeline together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_pp.relay import generators
from lightning_pp.relay.attributes import MISSING
from lightning_pp.strategy import lightning_private
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.steps import Steps

# These move on from one batch of a window to the next.
_PROGRESS = {"fit_loop", "is_last_batch", "callback_metrics", "logged_metrics", "progress_bar_metrics", "callbacks"}
_OBSERVATIONS = 2  # A first step may fill a cache.


class Overlap:
    """With "auto", batches run alone until one has shown that nobody could tell.

    Attributes:
        on: Whether they do.
        obstacle: Who could tell.
    """

    def __init__(self, trainer: Any, steps: Steps, host: StepHost) -> None:
        option = steps.split.runner is not None and steps.split.options.overlap_accumulation
        self.on = option is True
        self.obstacle: str | None = None
        self._trainer, self._steps, self._host = trainer, steps, host
        self._observations = _OBSERVATIONS if option == "auto" else 0

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Around a whole batch."""
        if not self._observations or self._trainer.accumulate_grad_batches == 1:
            yield
            return
        host = self._host
        snapshot, state = host.snapshot(thorough=False), generators.host_state()
        host.asked.clear()
        with host.watching_trainer(mute=False):
            yield
        plan, changes = self._steps.plan, snapshot.changes()
        assert plan is not None
        found = [f"`{hook}` runs between them" for hook in lightning_private.hooks_between_batches(self._trainer)]
        found += [f"the step reads `trainer.{name}`" for name in sorted(host.asked & _PROGRESS)]
        found += ["the step draws from Python's or NumPy's generator"] * (generators.host_state() != state)
        found += [plan.serial] if plan.serial else []
        chunks = [chunk for chunk in plan.route.chunks if chunk is not None]
        for change in (change for change in changes if change.place.owned or not change.grown):
            # Each stage takes the batches in order, so what happens at one place in the step keeps its order.
            in_place = change.key is MISSING and hasattr(change.place.container, "shape")
            if not (len(change.new) == 1 if change.grown else in_place and len(set(chunks)) == len(chunks)):
                found.append(f"the step changes {change.name}")
        self.obstacle = next((reason for each in host.gather(found) for reason in each), None)
        self.on = self.obstacle is None
        self._observations = 0 if self.on else self._observations - 1
