"""Puts gradients into `.grad` for the length of a user's hook, and takes over what the hook does to them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.grad_proxy import REMEDY, GradProxy, Summary
from lightning_pp.sharding.gradients import ORDERS, ReducedGrads
from lightning_pp.sharding.reducers import Reducer


class GradView:
    """Gives each trainable parameter a `GradProxy` that raises on every read. Needs no communication.

    Args:
        slots: This rank's trained parameters, by `id`.
        source: Holds the gradients: the reducer until `finish`, and the reduced gradients after it.
    """

    def __init__(
        self, parameters: dict[str, nn.Parameter], slots: dict[int, BucketParam], source: Reducer | ReducedGrads
    ) -> None:
        unique: dict[int, tuple[str, nn.Parameter]] = {}
        for name, param in parameters.items():
            unique.setdefault(id(param), (name, param))
        self._parameters = dict(unique.values())
        self._slots = {name: slots.get(id(param)) for name, param in self._parameters.items()}
        self._source = source
        self._summaries: dict[str, Summary] = {}

    def open(self) -> None:
        for name, param in self._parameters.items():
            param.grad = None
            if param.requires_grad:
                self._stand_in(Summary(name))

    def close(self) -> None:
        for param in self._parameters.values():
            param.grad = None
        for summary in self._summaries.values():
            summary.revoke()

    def take_changes(self) -> None:
        """Act on assignments to `.grad`."""
        for name, param in self._parameters.items():
            grad, summary = param.grad, self._summaries.get(name)
            if grad is None and summary is not None:
                self._summaries.pop(name).revoke()
                if not self._source.discard(self._slots[name]):
                    raise PipelineError(
                        f"A hook set the gradient of `{name}` to None while it was being reduced. "
                        "Do that in on_before_optimizer_step instead."
                    )
            elif grad is not None and not (isinstance(grad, GradProxy) and grad.summary is summary):
                raise PipelineError(
                    f"A hook assigned a tensor to the gradient of `{name}`, which this rank does not hold whole. "
                    f"Scale or clamp it in place instead. {REMEDY}"
                )

    def known_norm(self, order: float) -> Tensor | None:
        """The global norm, if it can be had without a collective."""
        return None

    def scaled(self, factor: Tensor) -> None:
        """All gradients were multiplied by `factor`."""
        for summary in self._summaries.values():
            summary.scaled(factor)

    def clamped(self) -> None:
        for summary in self._summaries.values():
            summary.clamped()

    def _stand_in(self, summary: Summary) -> None:
        param = self._parameters[summary.name]
        self._summaries[summary.name] = summary
        param.grad = GradProxy(summary, param, param.device)


class NormGradView(GradView):
    """Proxies that know their global norms. Opening is collective over the world, and nothing after it is."""

    _source: ReducedGrads

    def open(self) -> None:
        table = self._source.table(list(self._slots.values()))
        for (name, param), norms in zip(self._parameters.items(), table, strict=True):
            param.grad = None
            if norms is not None:
                self._stand_in(Summary(name, norms, partial(self._source.edit, self._slots[name])))

    def known_norm(self, order: float) -> Tensor | None:
        rows = [summary.norms for summary in self._summaries.values() if summary.norms is not None]
        if order not in ORDERS or len(rows) < len(self._summaries):
            return None
        if not rows:
            return torch.zeros((), dtype=torch.float32, device=self._source.device)
        return torch.linalg.vector_norm(torch.stack(rows)[:, ORDERS.index(order)], order)


class RealGradView(GradView):
    """The gradients themselves, where this rank holds them all."""

    _source: ReducedGrads

    def open(self) -> None:
        for name, param in self._parameters.items():
            slot = self._slots[name]
            param.grad = self._view(slot) if slot is not None and slot in self._source.reduction.used else None

    def take_changes(self) -> None:
        self._source.forget_norms()
        for slot in self._slots.values():
            if slot is None or not slot.listed:
                continue
            grad = slot.param.grad
            self._source.reduction.set_used(slot, grad is not None)
            if grad is not None:
                view = self._view(slot)
                if grad.layout != torch.strided or not grad.is_set_to(view):
                    slot.param.grad = view.copy_(grad.detach().to_dense().clone())

    def _view(self, slot: BucketParam) -> Tensor:
        return slot.within(self._source.reduction.ensure_shard(slot.bucket)).data
