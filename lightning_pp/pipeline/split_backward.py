"""Splitting the backward pass of linear layers: autograd computes the input gradient, and we the weight gradient.

Under a zero-bubble schedule that is deferred to when the rank would be idle. Without a pipeline, a large layer's is
computed at once, straight into its bucket: autograd would allocate it and have it copied, which with small batches
costs more than computing it.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp.partition.blocks import ModelBlocks, forward_of, is_compiled
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.torch_compat import in_functorch_transform, own_parameters

_LEAST_DIRECT = 1 << 20  # Elements of a weight whose gradient is worth writing straight into its bucket.


class Product(NamedTuple):
    """A weight gradient that is still to be computed: ``output_grad.T @ inputs``."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    output_grad: Tensor
    inputs: Tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: _SplitLinear) -> Tensor:
        ctx.layer, ctx.parameters = layer, (weight, bias)
        ctx.save_for_backward(inputs, weight)
        return nn.functional.linear(inputs, weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        input_grad = gradient.matmul(weight.to(gradient.dtype)) if wanted[0] else None
        rows, columns = gradient.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1]).to(gradient.dtype)
        if ctx.layer.hand_over(Product(*ctx.parameters, rows, columns)):  # type: ignore[call-arg]
            return input_grad, None, None, None
        return input_grad, rows.t().mm(columns), rows.sum(0) if wanted[2] else None, None


class _SplitLinear(Wrapper):
    def __init__(self, module: nn.Linear, owner: LinearGrads) -> None:
        super().__init__(module)
        self.layer, self._owner = module, owner

    def __call__(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or self not in self._owner.enabled or not torch.is_grad_enabled():
            return self.inner(input)
        weight, bias = self.layer.weight, self.layer.bias
        plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested
        if not (plain and type(weight) is nn.Parameter and weight.requires_grad) or in_functorch_transform():
            return self.inner(input)
        if self._owner.is_recorded():
            return self.inner(input)
        if input.dtype is torch.float32 and torch.is_autocast_enabled(kind := input.device.type):
            input = input.to(torch.get_autocast_dtype(kind))  # It is this smaller copy that is saved.
        self._owner.count_call(self)
        return _Linear.apply(input, weight, bias, self)

    def hand_over(self, product: Product) -> bool:
        """Whether the product was taken. Gradient hooks may have been added at any time, and need autograd."""
        if self._owner.enabled.get(self) != (id(product.weight), id(product.bias)) or _has_hooks(product[:2]):
            return False
        return self._owner.take(self, product)


class LinearGrads:
    """With `direct`, large layers are split from the start. Otherwise `defer` says which are.

    Attributes:
        enabled: The layers that are split, with the `id`s of their weight and bias.
        is_recorded: Whether calls go on the tape now, where only the layer's own rank would make a split one.
    """

    def __init__(self, model_blocks: ModelBlocks, *, direct: bool, is_recorded: Callable[[], bool] = bool) -> None:
        self.is_recorded = is_recorded
        self.enabled: dict[_SplitLinear, tuple[int, ...]] = {}
        self._blocks: dict[_SplitLinear, set[int]] = {}
        self._calls: Counter[_SplitLinear] | None = Counter() if direct else None
        self._take: Callable[[Product], bool] | None = None
        model = model_blocks.model
        owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        for index, block in enumerate([model] if direct else [block for _, block in model_blocks.blocks]):
            for layer in _plain_linears(block):
                weight = _parameters(layer)[0]
                large = weight is not None and weight.numel() >= _LEAST_DIRECT and owners[id(weight)] == 1
                if "forward" not in vars(layer) and (large or not direct):
                    _SplitLinear(layer, self)
                if isinstance(wrapper := vars(layer).get("forward"), _SplitLinear):
                    self._blocks.setdefault(wrapper, set()).add(index)
        if direct:
            self.defer(frozenset({0}), list(model.parameters()))

    def remove(self) -> None:
        for wrapper in self._blocks:
            wrapper.remove()

    def defer(self, blocks: frozenset[int], owned: Sequence[Tensor]) -> float:
        """Split in `blocks` only, and for `owned` parameters. Returns the share of the trained ones covered."""
        self.enabled, ids, covered = {}, {id(parameter) for parameter in owned}, {}
        for wrapper, places in self._blocks.items():
            weight, bias = _parameters(wrapper.layer)
            parameters = [weight] if wrapper.layer.bias is None else [weight, bias]
            if places <= blocks and all(id(p) in ids for p in parameters) and not _has_hooks(parameters):
                self.enabled[wrapper] = id(weight), id(bias)
                covered.update({id(p): p for p in parameters if p is not None})
        return _trained(covered.values()) / max(_trained(owned), 1)

    @contextlib.contextmanager
    def handing_to(self, take: Callable[[Product], bool]) -> Iterator[None]:
        """Around a backward pass. At any other time, as when the step differentiates, autograd gets all gradients."""
        self._take = take
        try:
            yield
        finally:
            self._take = None
            if self._calls:
                self._calls.clear()

    def as_now(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """For a recomputation, which must split the layers that the call did."""
        then = {} if self.is_recorded() else self.enabled

        @contextlib.contextmanager
        def revisited() -> Iterator[None]:
            now, self.enabled = self.enabled, then
            try:
                yield
            finally:
                self.enabled = now

        return revisited

    def count_call(self, layer: _SplitLinear) -> None:
        if self._calls is not None and self._take is None:
            self._calls[layer] += 1

    def take(self, layer: _SplitLinear, product: Product) -> bool:
        # A direct gradient may be reduced as soon as it is written, so that of a second call must not come apart.
        if self._take is None or (self._calls and self._calls[layer] > 1):
            return False
        return self._take(product._replace(inputs=product.inputs.detach()))


def _parameters(layer: nn.Linear) -> tuple[Tensor | None, Tensor | None]:
    return own_parameters(layer).get("weight"), own_parameters(layer).get("bias")


def _has_hooks(parameters: Iterable[Tensor | None]) -> bool:
    return any(parameter is not None and is_hooked(parameter) for parameter in parameters)


def _trained(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def _plain_linears(module: nn.Module) -> Iterator[nn.Linear]:
    """The layers whose class has `nn.Linear`'s own `forward`, outside compiled modules."""
    if not is_compiled(module):
        if isinstance(module, nn.Linear) and forward_of(module) is nn.Linear.forward:
            yield module
        for child in module.children():
            yield from _plain_linears(child)
