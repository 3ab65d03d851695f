"""The autograd functions that compute an operation's other gradients, and hand its weight's over as a `Product`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.pipeline.weight_operations import OPERATIONS, Operation, Options, Product
from lightning_pp.utils.torch_compat import base_of

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, SplitWeight] = weakref.WeakValueDictionary()


class SplitWeight:
    """A parameter, and where its products go.

    Attributes:
        take: Is offered each product, and told whether autograd could still compute it. Returns whether it was taken.
        key: Names a `compilable` one to a graph. It is a tensor, so that all blocks of a kind share one graph.
        is_compiled: A compiled graph has handed over a product.
    """

    def __init__(self, tensor: nn.Parameter, take: Callable[[Product, bool], bool], *, compilable: bool) -> None:
        self.tensor, self.take, self.is_compiled = tensor, take, False
        if not compilable:
            return
        _by_number[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.key = torch.tensor(number, dtype=torch.float64, device="cpu", requires_grad=True)


def _forward(operation: Operation, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if operation.is_autocast and weight.dtype != inputs.dtype:  # Autocast would cache a copy that has no history.
        weight = weight.to(inputs.dtype)
    if bias is not None and bias.dtype != inputs.dtype:
        bias = bias.to(inputs.dtype)
    return operation.forward(inputs, weight, bias, options)


class Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[SplitWeight, Operation, Options]
    ) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(inputs, weight if ctx.needs_input_grad[0] else None)
        output = _forward(call[1], inputs, weight, bias, call[2])
        return output if base_of(output) is None else output.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight), (split, operation, options) = ctx.saved_tensors, ctx.call
        gradient, input_grad = operation.arrange(gradient), None
        if weight is not None:
            weight = weight if weight.dtype is gradient.dtype else weight.to(gradient.dtype)
            input_grad = operation.input_grad(gradient, inputs, weight, options)
        bias_grad = operation.bias_grad(gradient) if ctx.needs_input_grad[2] else None
        if split.take(Product.of(split.tensor, operation, gradient, inputs.detach(), options), True):
            return input_grad, None, bias_grad, None
        return input_grad, operation.weight_grad(gradient, inputs, split.tensor.shape, options), bias_grad, None


class CompiledSplit(torch.autograd.Function):
    """For the compiler to trace. It is given a detached weight, so the graph has no gradient for that."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, name: str, options: Options
    ) -> Tensor:
        ctx.name, ctx.options = name, options
        ctx.save_for_backward(inputs, weight, key)
        return _forward(OPERATIONS[name], inputs, weight, bias, options).clone()  # A view, as above.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight, key), operation = ctx.saved_tensors, OPERATIONS[ctx.name]
        gradient, input_grad = operation.arrange(gradient), None
        if ctx.needs_input_grad[0]:
            input_grad = operation.input_grad(gradient, inputs, weight.to(gradient.dtype), ctx.options)
        bias_grad = operation.bias_grad(gradient) if ctx.needs_input_grad[2] else None
        # As the key's gradient, the call is never dead code. With an `empty` tensor, it is never merged with another.
        distinct = torch.empty(1, device=gradient.device)
        key_grad = torch.ops.lightning_pp.hand_over(gradient, inputs, key, distinct, ctx.name, list(ctx.options))
        return input_grad, None, bias_grad, key_grad, None, None


def _hand_over(gradient: Tensor, inputs: Tensor, key: Tensor, _: Tensor, name: str, options: list[int]) -> Tensor:
    split = _by_number[int(key)]
    split.is_compiled = True
    # The compiled graph goes on to use the memory of both tensors for others.
    split.take(Product.of(split.tensor, OPERATIONS[name], gradient.clone(), inputs.clone(), options), False)
    return torch.zeros_like(key)


_library = torch.library.Library("lightning_pp", "FRAGMENT")
_library.define(
    "hand_over(Tensor gradient, Tensor inputs, Tensor key, Tensor distinct, str name, SymInt[] options) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_library.impl("hand_over", _hand_over, "CompositeExplicitAutograd")
torch.library.register_fake("lightning_pp::hand_over", lambda _, __, key, *___: torch.empty_like(key), lib=_library)
