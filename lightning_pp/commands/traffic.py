"""The bytes that go from one node to another in an optimizer step, with every collective taken to be a ring."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Exchange(NamedTuple):
    """Bytes that the replicas of one pipeline rank exchange in a step, as sizes of whole tensors.

    Attributes:
        sharded: What is reduce-scattered or all-gathered inside a sharding group.
        replicated: What is all-reduced between the groups.
    """

    sharded: int
    replicated: int


def between_replicas(nodes: np.ndarray, shard_count: int, exchanges: Sequence[Exchange]) -> int:
    """`nodes` has the node of each rank, by replica and then by pipeline rank."""
    total = 0.0
    for replicas, exchange in zip(nodes.T, exchanges, strict=True):
        groups = replicas.reshape(-1, shard_count)
        total += sum(_ring(group, exchange.sharded) for group in groups)
        total += sum(2 * _ring(holders, exchange.replicated / shard_count) for holders in groups.T)
    return round(total)


def _ring(nodes: np.ndarray, size: float) -> float:
    """In a reduce-scatter or an all-gather, each link of the ring carries all shards but one."""
    return np.count_nonzero(nodes != np.roll(nodes, 1)) * size * (len(nodes) - 1) / len(nodes)


def within_pipelines(nodes: np.ndarray, messages: Sequence[tuple[int, int, int]]) -> int:
    """Each of the `messages` has two pipeline ranks and the bytes between them, in every replica."""
    return int(sum(size * np.count_nonzero(nodes[:, one] != nodes[:, other]) for one, other, size in messages))


def along(ranks: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, int, int]]:
    """The messages of a way through `ranks`."""
    return [(*pair, size) for pair, size in zip(itertools.pairwise(ranks), sizes, strict=True)]
