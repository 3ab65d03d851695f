"""What the rank that computes calls in place of a micro-batch's reductions over rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_pp.microbatch.graph import Node, Totals
from lightning_pp.microbatch.watching import Address, TorchCall
from lightning_pp.utils.dtypes import widened


class Reductions:
    """For the micro-batch that has `rows` rows from `start` on."""

    def __init__(self, totals: Totals, start: int, rows: int) -> None:
        self.scale = totals.rows / rows
        self._totals, self._start, self._rows = totals, start, rows

    def scaled(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs) * self.scale

    def _all_rows(self, address: Address, node: Node) -> Tensor:
        totals = self._totals
        return totals.once(("rows", address), lambda: totals.all_rows(node, self._rows))

    def total(self, address: Address, node: Node, function: Any, args: Any, kwargs: Any) -> Any:
        total = self._totals.once(address, lambda: function(self._all_rows(address, node), *args, **kwargs))
        return total.clone() if isinstance(total, Tensor) else type(total)([item.clone() for item in total])

    def checked(self, call: TorchCall, node: Node, result: Callable[[], Any], rows: Tensor, *_: Any, **__: Any) -> Any:
        """`result`, which was computed from the recipe of `node`. A write through a view may have outdated that."""
        assert node.dim is not None
        each = rows.shape[node.dim] // self._rows
        expected = self._all_rows(call.address, node).narrow(node.dim, self._start * each, self._rows * each)
        same = expected.isclose(rows, 1e-3, 1e-5, equal_nan=True) if rows.is_floating_point() else expected == rows
        self._totals.checks.append((~same.all(), f"{call.place()} needs a count that is not known beforehand"))
        return result()

    def class_loss(
        self, call: TorchCall, node: Node, function: Any, scores: Tensor, target: Tensor, **kwargs: Any
    ) -> Any:
        weight, ignored = kwargs.get("weight"), kwargs.get("ignore_index", -100)
        if node.recipe is None:  # The targets are not known beforehand, so all of them have to count alike.
            uneven = (target == ignored).any() | (False if weight is None else (weight != weight[0]).any())
            self._totals.checks.append((uneven, f"{call.place()} needs a count that is not known beforehand"))
            return function(scores, target, **kwargs)

        def count() -> Tensor:
            targets = self._all_rows(call.address, node)
            valid = targets != ignored
            return valid.sum() if weight is None else (weight[targets * valid] * valid).sum(dtype=torch.float64)

        total = self.checked(call, node, partial(self._totals.once, call.address, count), target)
        losses = function(scores, target, **{**kwargs, "reduction": "none"})
        wide = widened(losses.dtype)
        return (losses.sum(dtype=wide) * self.scale / total.to(wide)).to(losses.dtype)

    def drawn_once(self, call: TorchCall, function: Any, *args: Any, **kwargs: Any) -> Tensor:
        first = self._totals.once(call.address, lambda: function(*args, **kwargs).clone())
        return args[0].copy_(first) if call.in_place else first.clone()
