"""This rank's shard of some weights under ZeRO-3."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_pp.sharding.buckets import Bucket


@dataclass(eq=False)
class Slab:
    """The weights of a bucket, which one all-gather completes.

    Attributes:
        masters: For half weights, the same elements before rounding. One counts only while it rounds to the weight's.
        is_packed: It has all of its unit's weights of one kind, and none has left it.
    """

    bucket: Bucket
    shard: Tensor
    masters: Tensor | None = None
    is_packed: bool = False
    is_trained: bool = False  # Its bucket is the optimizer's.

    @property
    def unit(self) -> int:
        assert self.bucket.unit is not None
        return self.bucket.unit

    def note_packed(self, *, is_trained: bool) -> None:
        self.is_packed, self.is_trained = True, is_trained

    def note_vacancy(self) -> None:
        self.is_packed = False

    def leave_optimizer(self) -> None:
        self.is_trained = False

    def keep_masters(self, masters: Tensor | None) -> None:
        self.masters = masters

    def values(self, *, masters: bool) -> Tensor:
        """The shard, or with `masters` its most precise values in fp32."""
        if not masters or self.masters is None:
            return self.shard.float() if masters else self.shard
        return precise(self.shard, self.masters)


def precise(weights: Tensor, masters: Tensor) -> Tensor:
    masters = masters.to(weights.device)
    return torch.where(masters.to(weights.dtype) == weights, masters, weights)
