"""Computing the weight gradients of several micro-batches as one matrix product.

With few rows, a product's time goes into reading and writing the gradient, and is much the same for more of them.
Those are also the rows that take little memory beside the weight, so a bound on memory picks the ones worth keeping.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

_SHARE = 1 / 8  # Of a weight's bytes, the most that the rows kept for it may take.
_LEAST_ELEMENTS = 1 << 16  # A smaller gradient stays in the cache.


class MergedProducts:
    """For one batch. `accumulate(weight, a, b)` adds `a @ b` to the weight's gradient."""

    def __init__(self, accumulate: Callable[[nn.Parameter, Tensor, Tensor], None]) -> None:
        self._accumulate = accumulate
        self._kept: dict[int, tuple[nn.Parameter, list[Tensor], list[Tensor]]] = {}

    def add(self, weight: nn.Parameter, first: Tensor, second: Tensor, *, may_wait: bool) -> None:
        """Add `first.T @ second`, now or together with later ones."""
        may_wait = may_wait and first.nbytes + second.nbytes <= _SHARE * weight.nbytes
        if id(weight) not in self._kept and not (may_wait and weight.numel() >= _LEAST_ELEMENTS):
            self._accumulate(weight, first.t(), second)
            return
        if id(weight) in self._kept and self._kept[id(weight)][1][0].dtype != first.dtype:
            self._compute(*self._kept.pop(id(weight)))
        _, firsts, seconds = kept = self._kept.pop(id(weight), (weight, [], []))
        firsts.append(first)
        seconds.append(second)
        if may_wait and _bytes(firsts + seconds) <= _SHARE * weight.nbytes:
            # Copies, since either may be a view of something larger, or be written to by the next micro-batch.
            firsts[-1], seconds[-1] = first.clone(), second.clone()
            self._kept[id(weight)] = kept
        else:
            self._compute(*kept)

    def flush(self) -> None:
        while self._kept:
            self._compute(*self._kept.popitem()[1])

    def _compute(self, weight: nn.Parameter, firsts: list[Tensor], seconds: list[Tensor]) -> None:
        if len(firsts) > 1:
            firsts, seconds = [torch.cat(firsts)], [torch.cat(seconds)]
        self._accumulate(weight, firsts[0].t(), seconds[0])


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
