"""A dynamic loss scale that behaves, and is saved, like `torch.amp.GradScaler`'s."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

# A gradient that overflows at this scale exceeds 6e7, which no smaller scale makes trainable.
_FLOOR = 2.0**-10
# Overflows in a row that are tolerated at the floor, since a few bad batches can cause them.
_PATIENCE = 8
# The limit above the floor, which a loaded backoff factor close to one may never reach.
_LONGEST_STREAK = 200


@dataclass(eq=False)
class LossScaler:
    """Shrinks on overflow and grows after `growth_interval` good steps. Every rank must see the same updates."""

    value: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    overflows_in_a_row: int = field(default=0, init=False)
    _good_steps: int = field(default=0, init=False)

    @property
    def exhausted(self) -> bool:
        """Whether so many steps in a row have overflowed that a smaller scale cannot be the cure."""
        return self.overflows_in_a_row >= (_PATIENCE if self.value <= _FLOOR else _LONGEST_STREAK)

    def update(self, overflow: bool) -> None:
        if overflow:
            self.value = max(self.value * self.backoff_factor, min(self.value, _FLOOR))
            self.overflows_in_a_row += 1
            self._good_steps = 0
            return
        self.overflows_in_a_row = 0
        self._good_steps += 1
        if self._good_steps >= self.growth_interval:
            self._good_steps = 0
            if self.value * self.growth_factor <= torch.finfo(torch.float32).max:
                self.value *= self.growth_factor

    def state_dict(self) -> dict[str, float]:
        return {
            "scale": self.value,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self._good_steps,
        }

    def follow(self, state: dict[str, Any]) -> None:
        """Take over the state of the user's `GradScaler`, and go on counting overflows."""
        overflows = self.overflows_in_a_row
        self.load_state_dict(state)
        self.overflows_in_a_row = overflows

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a saved scale. A disabled `GradScaler` saves an empty dict, which changes nothing."""
        if not state:
            return
        self.value = float(state["scale"])
        self.growth_factor = float(state["growth_factor"])
        self.backoff_factor = float(state["backoff_factor"])
        self.growth_interval = int(state["growth_interval"])
        self._good_steps = int(state["_growth_tracker"])
        self.overflows_in_a_row = 0
