"""Without a pipeline, large linear layers write their weight gradient straight into its bucket.

Autograd would allocate it and have it copied, which with small batches costs more than computing it.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.pipeline.executor import Sink
from lightning_pp.pipeline.split_backward import plain_linears
from lightning_pp.replay.patches import Wrapper
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.torch_compat import in_functorch_transform, own_parameters

_LEAST_ELEMENTS = 1 << 20


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: _Direct) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(inputs, weight)
        return nn.functional.linear(inputs, weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight), layer, wanted = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        rows, columns = gradient.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1]).to(gradient.dtype)
        input_grad = gradient.matmul(weight.to(gradient.dtype)) if wanted[0] else None
        weight_grad = None
        # The user's own differentiation needs the gradient itself, and a second call must not be reduced apart.
        if layer.owner.sink is None or layer.calls > 1 or is_hooked(layer.weight):
            weight_grad = rows.t().mm(columns)
        else:
            layer.owner.sink.add_product(layer.weight, rows.t(), columns)
        return input_grad, weight_grad, rows.sum(0) if wanted[2] else None, None


class _Direct(Wrapper):
    def __init__(self, module: nn.Linear, owner: DirectGrads) -> None:
        super().__init__(module)
        self.owner, self.weight, self.calls = owner, module.weight, 0

    def __call__(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or in_functorch_transform():
            return self.inner(input)
        plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested
        if not (plain and self._module.weight is self.weight and self.weight.requires_grad and torch.is_grad_enabled()):
            return self.inner(input)
        self.calls += self.owner.sink is None
        return _Linear.apply(input, self.weight, self._module.bias, self)


class DirectGrads:
    def __init__(self, model: nn.Module) -> None:
        self.sink: Sink | None = None
        owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        self._layers = [
            _Direct(layer, self)
            for layer in plain_linears(model)
            if "forward" not in vars(layer)
            and type(weight := own_parameters(layer).get("weight")) is nn.Parameter
            and weight.numel() >= _LEAST_ELEMENTS
            and owners[id(weight)] == 1
        ]

    @contextlib.contextmanager
    def writing_to(self, sink: Sink) -> Iterator[None]:
        """Around a micro-batch's backward pass."""
        self.sink = sink
        try:
            yield
        finally:
            self.sink = None
            for layer in self._layers:
                layer.calls = 0

    def remove(self) -> None:
        for layer in self._layers:
            layer.remove()
