"""Puts gradients into `.grad` for the user's hooks, and takes over what the hooks do to them."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.divided import Edit, Meeting
from lightning_pp.sharding.grad_proxy import REMEDY, GradProxy, GradSummary
from lightning_pp.sharding.gradients import ORDERS, Gradients
from lightning_pp.sharding.reducers import Reducer
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.torch_compat import DisableTorchFunctionSubclass, storage_use_count

Norms = dict[str, Tensor | None]
"""For each parameter that has a gradient, its global norms if they are known."""


class GradView:
    """Gives parameters a `GradProxy` that has no values, for the `reason` given. Needs no communication.

    Args:
        params: This rank's trained parameters, by `id`.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], params: dict[int, BucketParam], reason: str = "") -> None:
        unique: dict[int, tuple[str, nn.Parameter]] = {}
        for name, tensor in parameters.items():
            unique.setdefault(id(tensor), (name, tensor))
        self._parameters = dict(unique.values())
        self._params = {name: params.get(id(tensor)) for name, tensor in self._parameters.items()}
        self._reason = reason
        self._summaries: dict[str, GradSummary] = {}

    def open(self, norms: Norms | None = None) -> None:
        """Without `norms`, every trainable parameter is taken to have a gradient."""
        with DisableTorchFunctionSubclass():  # Weights without storage answer these calls as any tensor does.
            for name, tensor in self._parameters.items():
                tensor.grad = None
                if tensor.requires_grad if norms is None else name in norms:
                    self._set_proxy(GradSummary(name, self, norms[name] if norms else None))

    def close(self) -> None:
        with DisableTorchFunctionSubclass():
            for tensor in self._parameters.values():
                tensor.grad = None
        for summary in self._summaries.values():
            summary.revoke()

    def take_changes(self) -> None:
        """Act on assignments to `.grad`, and on writes to its views."""
        for name, tensor in self._parameters.items():
            grad, summary = tensor.grad, self._summaries.get(name)
            if isinstance(grad, GradProxy) and grad.source is summary:
                grad.source.flush()
            elif grad is not None or summary is not None:
                self._replace(name, grad.clone() if isinstance(grad, GradProxy) else grad)
                if summary is not None:
                    summary.revoke()
                    del self._summaries[name]
                if grad is not None:
                    self._set_proxy(GradSummary(name, self))

    def known_norm(self, order: float) -> Tensor | None:
        """The global norm, if it can be had without a collective."""
        return None

    def changed(self, factor: Tensor | None) -> None:
        """All gradients were multiplied by `factor`, or changed in another way."""
        for summary in self._summaries.values():
            summary.changed(factor)

    def learn_norms(self, summary: GradSummary) -> None:
        self._refuse(summary)

    def gather(self, summary: GradSummary) -> Tensor:
        self._refuse(summary)

    def store(self, summary: GradSummary, whole: Tensor) -> None:
        self._refuse(summary)

    def edit(self, summary: GradSummary, edit: Edit) -> None:
        self._refuse(summary)

    def accumulate(self, summary: GradSummary, grad: Tensor) -> None:
        self._refuse(summary)

    def _replace(self, name: str, grad: Tensor | None) -> None:
        raise PipelineError(f"A hook assigned to the gradient of `{name}`, which {self._reason}. {REMEDY}")

    def _refuse(self, summary: GradSummary) -> NoReturn:
        summary.refuse(self._reason)

    def _set_proxy(self, summary: GradSummary) -> None:
        tensor = self._parameters[summary.name]
        self._summaries[summary.name] = summary
        tensor.grad = GradProxy(summary, tensor, tensor.device)


class SpentGradView(GradView):
    """For the gradients of an update that is over. They are about to be zeroed, so changes to them do not matter."""

    def edit(self, summary: GradSummary, edit: Edit) -> None:
        pass

    def store(self, summary: GradSummary, whole: Tensor) -> None:
        pass

    def accumulate(self, summary: GradSummary, grad: Tensor) -> None:
        pass

    def not_zeroed(self) -> list[str]:
        self.take_changes()
        listed = (name for name, param in self._params.items() if param is not None and param.listed)
        return [name for name in listed if name in self._summaries and not self._summaries[name].is_zeroed]

    def _replace(self, name: str, grad: Tensor | None) -> None:
        pass


class UnreducedGradView(GradView):
    """For gradients that the replicas have begun to sum. They can at most be dropped."""

    def __init__(self, parameters: dict[str, nn.Parameter], params: dict[int, BucketParam], reducer: Reducer) -> None:
        super().__init__(parameters, params, "is being summed over the replicas until the window's last batch")
        self._reducer = reducer

    def _replace(self, name: str, grad: Tensor | None) -> None:
        if grad is not None or not self._reducer.discard(self._params[name]):
            super()._replace(name, grad)


class ProxyGradView(GradView):
    """Proxies that reach the shards. What they do not know they ask the other ranks, which they first `meet`.

    Args:
        spent: The update is over.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        params: dict[int, BucketParam],
        source: Gradients,
        meet: Meeting | None,
        *,
        spent: bool = False,
    ) -> None:
        super().__init__(parameters, params, "is sharded over several ranks")
        self._source, self._meet, self._spent = source, meet, spent

    def norms(self) -> Norms:
        """Collective."""
        table = self._source.table(list(self._params.values()))
        return {name: norms for name, norms in zip(self._params, table, strict=True) if norms is not None}

    def known_norm(self, order: float) -> Tensor | None:
        rows = [summary.norms for summary in self._summaries.values() if summary.norms is not None]
        if order not in ORDERS or len(rows) < len(self._summaries):
            return None
        if not rows:
            return torch.zeros((), dtype=torch.float32, device=self._source.device)
        return torch.linalg.vector_norm(torch.stack(rows)[:, ORDERS.index(order)], order)

    def learn_norms(self, summary: GradSummary) -> None:
        self._wait_for_all(summary)
        unknown = [each for each in self._summaries.values() if each.norms is None]
        for each, norms in zip(unknown, self._source.table([self._params[u.name] for u in unknown]), strict=True):
            each.learned(torch.zeros(len(ORDERS), device=self._source.device) if norms is None else norms)

    def gather(self, summary: GradSummary) -> Tensor:
        self._wait_for_all(summary)
        return self._source.gather(self._params[summary.name], self._parameters[summary.name])

    def store(self, summary: GradSummary, whole: Tensor) -> None:
        if self._meet is None:
            self._refuse(summary)
        if (param := self._params[summary.name]) is not None and self._source.has(param):
            self._store(param, whole)

    def edit(self, summary: GradSummary, edit: Edit) -> None:
        self._source.edit(self._params[summary.name], edit)

    def accumulate(self, summary: GradSummary, grad: Tensor) -> None:
        if self._source.spans_replicas and self._spent:
            summary.mix()
        elif self._source.spans_replicas:
            summary.refuse("is sharded, so a hook's own backward pass cannot add to it. Add that term to the loss")
        elif (param := self._params[summary.name]) is not None and param.listed:
            self._source.add(param, grad.detach().to_dense())

    def _replace(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and self._meet is None:
            super()._replace(name, grad)
        self._source.forget_norms()
        if (param := self._params[name]) is not None and param.listed:
            self._source.set_has(param, grad is not None)
            if grad is not None:
                self._store(param, grad)

    def _store(self, param: BucketParam, whole: Tensor) -> None:
        if is_placeholder(whole):
            raise PipelineError(
                f"The gradient of `{param.name}` cannot be computed from a weight on another rank. "
                "Do that inside `trainer.strategy.full_weights()`."
            )
        self._source.store(param, whole.detach().to_dense())

    def _wait_for_all(self, summary: GradSummary) -> None:
        if self._meet is None:
            self._refuse(summary)
        self._meet(f"a read of the gradient of `{summary.name}`", across_replicas=self._source.spans_replicas)


class RealGradView(GradView):
    """The gradients themselves, where this rank holds them all.

    Attributes:
        kept: Once it is closed, the buckets of which a hook has kept a gradient. The next step must not overwrite them.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], params: dict[int, BucketParam], source: Gradients) -> None:
        super().__init__(parameters, params)
        self.kept: set[Bucket] = set()
        self._source = source
        self._counts: dict[Bucket, tuple[torch.UntypedStorage, int]] = {}

    def open(self, norms: Norms | None = None) -> None:
        shown = {name: param for name, param in self._params.items() if param is not None and self._source.has(param)}
        for param in shown.values():
            storage = self._source.stored(param).untyped_storage()
            self._counts[param.bucket] = storage, storage_use_count(storage)
        for name, tensor in self._parameters.items():
            tensor.grad = self._view(shown[name]) if name in shown else None

    def close(self) -> None:
        super().close()
        self.kept = {bucket for bucket, (storage, count) in self._counts.items() if storage_use_count(storage) > count}
        self._counts.clear()

    def take_changes(self) -> None:
        self._source.forget_norms()
        for param in self._params.values():
            if param is None or not param.listed:
                continue
            grad = param.tensor.grad
            self._source.set_has(param, grad is not None)
            if grad is not None:
                view = self._view(param)
                if grad.layout != torch.strided or not grad.is_set_to(view):
                    param.tensor.grad = view.copy_(grad.detach().to_dense().clone())

    def _view(self, param: BucketParam) -> Tensor:
        return self._source.stored(param).data
