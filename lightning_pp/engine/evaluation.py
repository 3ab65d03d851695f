"""What has been learned about a model's evaluation steps. It lasts from one call of the Trainer to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from lightning_pp.replay.profiler import StepProfile


class Loop:
    """
    Attributes:
        volatile: The names of what its steps change. None until one has been seen.
        setbacks: How often batches that ran ahead were taken back.
        loading_draws: Whether loading a batch has drawn from this process's generators.
    """

    def __init__(self) -> None:
        self.volatile: set[str] | None = None
        self.setbacks, self.loading_draws = 0, False

    def note_loading(self, *, drew: bool) -> None:
        self.loading_draws |= drew

    def learn(self, changed: set[str], setbacks: int) -> None:
        self.volatile = changed.union(self.volatile or ())
        self.setbacks += setbacks


class Evaluation:
    """`profiles` are by the kind of step: its method, and its loader."""

    def __init__(self) -> None:
        self.profiles: dict[Hashable, StepProfile] = {}
        self._loops: dict[str, Loop] = {}
        self._circumstances: object = None

    def of_loop(self, name: str) -> Loop:
        return self._loops.setdefault(name, Loop())

    def trace(self, blocks: frozenset[int]) -> None:
        for kind, profile in self.profiles.items():
            if profile.opaque & blocks:
                self.profiles[kind] = replace(profile, opaque=profile.opaque - blocks)

    def keep_if_same(self, circumstances: object) -> None:
        if circumstances != self._circumstances:
            self.profiles, self._loops, self._circumstances = {}, {}, circumstances
