"""Puts gradients into `.grad` for the length of a user's hook, and takes over what the hook does to them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.grad_proxy import REMEDY, GradProxy, Summary
from lightning_pp.sharding.gradients import ORDERS, Edit, ReducedGrads
from lightning_pp.sharding.reducers import Reducer


class GradView:
    """Shows nothing readable: each trainable parameter gets a stand-in that raises. Needs no communication."""

    def __init__(self, parameters: dict[str, nn.Parameter], slots: dict[int, BucketParam], reduction: Reducer) -> None:
        unique: dict[int, tuple[str, nn.Parameter]] = {}
        for name, param in parameters.items():
            unique.setdefault(id(param), (name, param))
        self._parameters = dict(unique.values())
        self._slots = {name: slots.get(id(param)) for name, param in self._parameters.items()}
        self._reduction = reduction
        self._summaries: dict[str, Summary] = {}

    def open(self) -> None:
        for name, param in self._parameters.items():
            param.grad = None
            if param.requires_grad:
                self._stand_in(Summary(name))

    def close(self) -> None:
        for param in self._parameters.values():
            param.grad = None
        # A stand-in that the hook kept must not edit a later step's gradient.
        for summary in self._summaries.values():
            summary.apply = None

    def take_changes(self) -> None:
        """Act on assignments to `.grad`."""
        for name, param in self._parameters.items():
            grad, summary = param.grad, self._summaries.get(name)
            if grad is None:
                if summary is not None:
                    del self._summaries[name]
                    summary.apply = None
                    self._drop(name)
            elif not isinstance(grad, GradProxy) or grad.summary is not summary:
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
            summary.norms = None

    def _stand_in(self, summary: Summary) -> None:
        param = self._parameters[summary.name]
        self._summaries[summary.name] = summary
        param.grad = GradProxy(summary, param, param.device)

    def _drop(self, name: str) -> None:
        slot = self._slots[name]
        if slot is not None and not self._reduction.discard(slot):
            raise PipelineError(
                f"A hook set the gradient of `{name}` to None while it was being reduced. "
                "Do that in on_before_optimizer_step instead."
            )


class OpaqueGradView(GradView):
    """Stand-ins that raise on every read, for reduced gradients where a collective cannot be risked."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], slots: dict[int, BucketParam], gradients: ReducedGrads
    ) -> None:
        super().__init__(parameters, slots, gradients.reduction)
        self._gradients = gradients

    def _drop(self, name: str) -> None:
        self._gradients.norms.clear()
        if (slot := self._slots[name]) is not None:
            slot.used = False


class NormGradView(OpaqueGradView):
    """Stand-ins that know their global norms. Opening is collective over the world, and nothing after it is."""

    def open(self) -> None:
        table = self._gradients.table(list(self._slots.values()))
        for (name, param), norms in zip(self._parameters.items(), table, strict=True):
            param.grad = None
            if norms is not None:
                self._stand_in(Summary(name, norms, partial(self._apply, name)))

    def known_norm(self, order: float) -> Tensor | None:
        rows = [summary.norms for summary in self._summaries.values() if summary.norms is not None]
        if order not in ORDERS or len(rows) < len(self._summaries):
            return None
        if not rows:
            return torch.zeros((), dtype=torch.float32, device=self._gradients.device)
        return torch.linalg.vector_norm(torch.stack(rows)[:, ORDERS.index(order)], order)

    def _apply(self, name: str, edit: Edit) -> None:
        self._gradients.norms.clear()
        if (slot := self._slots[name]) is not None:
            self._gradients.edit(slot, edit)


class RealGradView(OpaqueGradView):
    """The gradients themselves, where this rank holds them all."""

    def open(self) -> None:
        for name, param in self._parameters.items():
            slot = self._slots[name]
            param.grad = self._view(slot) if slot is not None and slot.used else None

    def take_changes(self) -> None:
        self._gradients.norms.clear()
        for slot in self._slots.values():
            if slot is None or not slot.listed:
                continue
            grad = slot.param.grad
            slot.used = grad is not None
            if grad is not None:
                view = self._view(slot)
                if grad.layout != torch.strided or not grad.is_set_to(view):
                    slot.param.grad = view.copy_(grad.detach().to_dense().clone())

    def _view(self, slot: BucketParam) -> Tensor:
        return slot.within(self._reduction.ensure_shard(slot.bucket)).data
