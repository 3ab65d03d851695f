"""Splitting the backward pass of linear layers: the input gradient now, the weight gradient when the rank is idle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks, forward_of, is_compiled
from lightning_pp.replay.patches import Wrapper
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.torch_compat import own_parameters

Product = tuple[Tensor, Tensor | None, Tensor, Tensor]
"""A weight, its bias, the gradient of the layer's output, and the layer's input."""


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: tuple[WeightGrads, Tensor, Tensor | None]) -> Tensor:
        _, weight, bias = ctx.layer = layer
        output = nn.functional.linear(inputs, weight, bias)
        ctx.save_for_backward(inputs.to(output.dtype))
        return output.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        owner, weight, bias = ctx.layer
        if owner.products is None:
            raise UnsupportedError(
                "A block differentiates its own linear layers inside the step, which a zero-bubble schedule cannot "
                'follow. Use `schedule="1f1b"`.'
            )
        gradient = gradient.contiguous()
        owner.products.append((weight, bias, gradient, ctx.saved_tensors[0].detach()))
        return gradient.matmul(weight.to(gradient.dtype)), None


class _Deferring(Wrapper):
    def __init__(self, module: nn.Linear, owner: WeightGrads) -> None:
        super().__init__(module)
        self._owner = owner
        self.enabled = False

    def __call__(self, input: Tensor) -> Tensor:
        if self.enabled and not torch.compiler.is_compiling() and torch.is_grad_enabled() and input.requires_grad:
            layer: Any = self._module
            weight, bias = layer.weight, layer.bias
            # A gradient hook may have been added since `enable`, and only autograd calls it.
            hooked = is_hooked(weight) or (bias is not None and is_hooked(bias))
            if type(weight) is nn.Parameter and weight.requires_grad and not hooked:
                return _Linear.apply(input, (self._owner, weight, bias))
        return self.inner(input)


class WeightGrads:
    """While `products` is a list, backward passes add to it in place of computing weight gradients."""

    def __init__(self, model_blocks: ModelBlocks) -> None:
        self.products: list[Product] | None = None
        self.wrappers: list[Wrapper] = []
        self._blocks: dict[_Deferring, set[int]] = {}
        for index, (_, block) in enumerate(model_blocks.blocks):
            for layer in plain_linears(block):
                if "forward" not in vars(layer):
                    self.wrappers.append(_Deferring(layer, self))
                if isinstance(wrapper := vars(layer).get("forward"), _Deferring):
                    self._blocks.setdefault(wrapper, set()).add(index)

    def enable(self, blocks: frozenset[int], owned: Sequence[Tensor]) -> float:
        """Defer in `blocks` only, and for `owned` parameters. Returns the share of the trained ones covered."""
        ids, covered = {id(parameter) for parameter in owned}, {}
        for wrapper, places in self._blocks.items():
            layer: Any = wrapper._module
            parameters: list[Any] = [own_parameters(layer).get("weight"), *([] if layer.bias is None else [layer.bias])]
            wrapper.enabled = places <= blocks and all(id(p) in ids and not is_hooked(p) for p in parameters)
            covered.update({id(p): p for p in parameters if wrapper.enabled})
        return _trained(covered.values()) / max(_trained(owned), 1)


def _trained(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def plain_linears(module: nn.Module) -> Iterator[nn.Linear]:
    """The layers whose class has `nn.Linear`'s own `forward`, outside compiled modules."""
    if not is_compiled(module):
        if isinstance(module, nn.Linear) and forward_of(module) is nn.Linear.forward:
            yield module
        for child in module.children():
            yield from plain_linears(child)
