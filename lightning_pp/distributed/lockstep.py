"""Keeping the replicas' backward passes paired up, for a sharding stage that communicates in each of them.

A replica with fewer micro-batches or a shorter route runs empty backward passes, so that all replicas issue the same
reduce-scatters. They then wait for each other in one order, that of the longest schedule, and cannot deadlock.
"""

from __future__ import annotations

from torch.distributed import ProcessGroup

from lightning_pp.distributed.collectives import all_gather_values, all_reduce_max


class Lockstep:
    """Agreements in the gloo `group` of a stage's replicas. Without one, each replica goes its own way."""

    def __init__(self, group: ProcessGroup | None) -> None:
        self._group = group
        self.binding = group is not None

    def most(self, *values: int) -> list[int]:
        return list(values) if self._group is None else [int(value) for value in all_reduce_max(values, self._group)]

    def each(self, value: list[int]) -> list[list[int]]:
        return [value] if self._group is None else all_gather_values(value, self._group)
