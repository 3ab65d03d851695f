"""Puts gradients into `.grad` for the length of a user's hook, and takes over what the hook does to them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.grad_proxy import REMEDY, GradProxy, GradSummary
from lightning_pp.sharding.gradients import ORDERS, ReducedGrads
from lightning_pp.sharding.reducers import Reducer


class GradView:
    """Gives each trainable parameter a `GradProxy` that raises on every read. Needs no communication.

    Args:
        params: This rank's trained parameters, by `id`.
        source: Holds the gradients: the reducer until `finish`, and the reduced gradients after it.
    """

    def __init__(
        self, parameters: dict[str, nn.Parameter], params: dict[int, BucketParam], source: Reducer | ReducedGrads
    ) -> None:
        unique: dict[int, tuple[str, nn.Parameter]] = {}
        for name, tensor in parameters.items():
            unique.setdefault(id(tensor), (name, tensor))
        self._parameters = dict(unique.values())
        self._params = {name: params.get(id(tensor)) for name, tensor in self._parameters.items()}
        self._source = source
        self._summaries: dict[str, GradSummary] = {}

    def open(self) -> None:
        for name, tensor in self._parameters.items():
            tensor.grad = None
            if tensor.requires_grad:
                self._set_proxy(GradSummary(name))

    def close(self) -> None:
        for tensor in self._parameters.values():
            tensor.grad = None
        for summary in self._summaries.values():
            summary.revoke()

    def take_changes(self) -> None:
        """Act on assignments to `.grad`."""
        for name, tensor in self._parameters.items():
            grad, summary = tensor.grad, self._summaries.get(name)
            if grad is None and summary is not None:
                self._summaries.pop(name).revoke()
                if not self._source.discard(self._params[name]):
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

    def _set_proxy(self, summary: GradSummary) -> None:
        tensor = self._parameters[summary.name]
        self._summaries[summary.name] = summary
        tensor.grad = GradProxy(summary, tensor, tensor.device)


class NormGradView(GradView):
    """Proxies that know their global norms. Opening is collective over the world, and nothing after it is."""

    _source: ReducedGrads

    def open(self) -> None:
        table = self._source.table(list(self._params.values()))
        for (name, tensor), norms in zip(self._parameters.items(), table, strict=True):
            tensor.grad = None
            if norms is not None:
                self._set_proxy(GradSummary(name, norms, partial(self._source.edit, self._params[name])))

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
        for name, tensor in self._parameters.items():
            param = self._params[name]
            tensor.grad = self._view(param) if param is not None and param in self._source.reducer.used else None

    def take_changes(self) -> None:
        self._source.forget_norms()
        for param in self._params.values():
            if param is None or not param.listed:
                continue
            grad = param.tensor.grad
            self._source.reducer.set_used(param, grad is not None)
            if grad is not None:
                view = self._view(param)
                if grad.layout != torch.strided or not grad.is_set_to(view):
                    param.tensor.grad = view.copy_(grad.detach().to_dense().clone())

    def _view(self, param: BucketParam) -> Tensor:
        return param.within(self._source.reducer.ensure_shard(param.bucket)).data
