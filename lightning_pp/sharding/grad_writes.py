"""Whole gradients that the user's code writes. Each replica keeps only its own part, so all must write the same.

A write is folded into a few sums on its device. They count once the gradient is used, and add up until the replicas
compare them: before updates 1, 2, 4, ... and every 256th, and when a fit ends. No write starts a collective.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.utils.dtypes import widened

_WIDTH = 61  # A prime, so that the sums do not line up with a weight's rows.
_INTERVAL = 256
_TOLERANCE = 1e-3  # Kernels that are not deterministic differ by less, unless their dtype is coarser.
_NOISE = 1e-2  # The share of all writes that counts towards each one's size, since a gradient may be rounding alone.


class GradWrites:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._updates = mesh, 0
        self._unused: dict[BucketParam, Tensor] = {}
        self._used: dict[str, Tensor] = {}  # By name: the sums, and then the square of the difference they may have.

    def note(self, param: BucketParam, whole: Tensor) -> None:
        self._unused[param] = _folded(whole.detach()).to(self._mesh.device)

    def discard(self, param: BucketParam | None = None) -> None:
        """That gradient, or each, is gone."""
        if param is None:
            self._unused.clear()
        else:
            self._unused.pop(param, None)

    def use(self, is_used: Callable[[BucketParam], bool]) -> None:
        for param in list(filter(is_used, self._unused)):
            self._used[param.name] = self._unused.pop(param) + self._used.get(param.name, 0)

    def before_update(self) -> None:
        """Collective over the world."""
        self._updates += 1
        if self._updates.bit_count() == 1 or self._updates % _INTERVAL == 0:
            self.compare()

    def compare(self) -> None:
        """Collective over the world."""
        mesh, used, self._used = self._mesh, self._used, {}
        if mesh.shard_count == 1 or not any_rank([bool(used)], mesh.world_host)[0]:
            return
        own = dict(zip(used, torch.stack(list(used.values())).tolist(), strict=True)) if used else {}
        differing = _first_difference(all_gather_values(own, mesh.shard_host))
        for name in filter(None, all_gather_values(differing, mesh.world_host)):
            raise UnsupportedError(
                f"The replicas have written different values into the gradient of `{name}`. Under DDP their weights "
                "would drift apart, and here they share one sharded gradient. Average the values first, as in "
                "`p.grad = self.trainer.strategy.reduce(gradient)`, and draw any noise from a generator that has the "
                "same seed on all ranks."
            )


def _folded(whole: Tensor) -> Tensor:
    flat, wide = whole.reshape(-1), widened(whole.dtype)
    rest = len(flat) % _WIDTH
    sums = flat[rest:].view(len(flat) // _WIDTH, _WIDTH).sum(0, dtype=wide)
    sums[:rest] += flat[:rest]
    size = torch.linalg.vector_norm(flat, dtype=wide).maximum(torch.linalg.vector_norm(sums)).double()
    allowed = size * max(_TOLERANCE, 4 * torch.finfo(whole.dtype).eps)
    # An overflow under a loss scale must not hide the other steps' writes.
    return torch.cat([sums.double(), allowed.square()[None]]).nan_to_num_(0, 0, 0)


def _first_difference(replicas: list[dict[str, list[float]]]) -> str | None:
    first, *others = replicas
    noise = _NOISE * math.sqrt(sum(record[-1] for record in first.values()))
    for other in others:
        for name in {**first, **other}:
            if name not in first or name not in other:
                return name
            if math.dist(first[name][:-1], other[name][:-1]) > math.sqrt(first[name][-1]) + noise:
                return name
    return None
