"""Splitting the backward pass of layers: autograd computes the input gradient, and we the weight gradient.

Under a zero-bubble schedule that is deferred to when the rank would be idle. Without a pipeline, a large matrix's is
computed at once, straight into its bucket: autograd would allocate it and have it copied, which with small batches
costs more than computing it.

A *layer* is a module with a matrix of its own, whose submodules have none of theirs. While it runs, a function mode
looks for the calls of `weight_operations.py`. Around a whole block, a mode would slow down every other call.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks, forward_of, is_compiled
from lightning_pp.pipeline.split_functions import CompiledSplit, Split, SplitWeight
from lightning_pp.pipeline.weight_operations import MATCHERS, Match, MatrixProduct
from lightning_pp.pipeline.weight_operations import Product as Product
from lightning_pp.replay.autograd_functions import apply_natively
from lightning_pp.replay.wrappers import Wrapper, wrapper_of
from lightning_pp.tensors.swap import real_class
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.torch_compat import (
    DisableTorchFunctionSubclass,
    function_mode_count,
    in_functorch_transform,
    is_tracing_plainly,
    is_whole_backward,
    run_backward,
    saved_tensors_hooks,
    unwrap_if_dead,
)
from lightning_pp.utils.torch_flags import function_modes

_LEAST_DIRECT = 1 << 20  # Elements of a weight whose gradient is worth writing straight into its bucket.
_PLAIN = (Tensor, nn.Parameter)
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # Not in torch 2.11.


class _SplitLayer(Wrapper):
    """
    Attributes:
        weights: Those that are split now.
    """

    def __init__(self, module: nn.Module, owner: LinearGrads) -> None:
        super().__init__(module, as_method=not owner.is_direct)
        self.layer, self._owner, self.is_direct = module, owner, owner.is_direct
        self.weights: tuple[SplitWeight, ...] = ()
        self._is_one_call = forward_of(module) is nn.Linear.forward  # So no mode is needed to find it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.weights or not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        compiling = torch.compiler.is_compiling()
        if not (self._may_split_compiled() if compiling else self._may_split()):
            return self.inner(*args, **kwargs)
        if not self._is_one_call or len(args) != 1 or kwargs:
            with _Finder(self, None if compiling else saved_tensors_hooks()):
                return self.inner(*args, **kwargs)
        return self.call(F.linear, (args[0], self.layer.weight, self.layer.bias), kwargs, compiling)

    def _may_split(self) -> bool:
        if self._owner.is_recorded() or in_functorch_transform():
            return False
        return not function_mode_count() or all(map(_leaves_calls_alone, function_modes()))

    def _may_split_compiled(self) -> bool:
        if self.is_direct or not torch.compiler.is_dynamo_compiling():
            return False
        return is_tracing_plainly() and not function_mode_count()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], compiling: bool) -> Any:
        matcher = MATCHERS.get(function)
        if matcher is not None and (match := matcher(*args, **kwargs)) is not None:
            for split in self.weights:
                if split.tensor is match[2] and (output := self._split(split, match, compiling)) is not None:
                    return output
        return function(*args, **kwargs)

    def _split(self, split: SplitWeight, match: Match, compiling: bool) -> Tensor | None:
        operation, inputs, weight, bias, options = match
        if _class_of(weight) is not nn.Parameter or not weight.requires_grad:
            return None
        if not (_is_plain(inputs) and inputs.numel() and (bias is None or _class_of(bias) in _PLAIN)):
            return None
        if self.is_direct and not isinstance(operation, MatrixProduct):
            return None
        if operation.is_autocast:
            dtypes = (inputs.dtype, weight.dtype, (weight if bias is None else bias).dtype)
            if torch.is_autocast_enabled(kind := inputs.device.type) and all(map(_is_autocast, dtypes)):
                inputs = inputs.to(torch.get_autocast_dtype(kind))  # It is this smaller copy that is saved.
            elif not dtypes[0] == dtypes[1] == dtypes[2]:
                return None
        if compiling:
            return CompiledSplit.apply(inputs, weight.detach(), bias, split.key, operation.name, options)
        if unpack_dual(inputs).tangent is not None:
            return None
        if self.is_direct:
            self._owner.count_call(weight)
        if bias is not None and type(bias) is not nn.Parameter:
            return Split.apply(inputs, weight, bias, (split, operation, options))
        return apply_natively(Split, unwrap_if_dead(inputs), weight, bias, (split, operation, options))


class _Finder(TorchFunctionMode):
    """For one call of a layer, which began under the saved-tensor `hooks`."""

    def __init__(self, layer: _SplitLayer, hooks: object) -> None:
        super().__init__()
        self._layer, self._hooks = layer, hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in MATCHERS:
            if torch.is_grad_enabled() and self._is_as_at_the_start():
                return self._layer.call(func, args, kwargs, torch.compiler.is_compiling())
        elif func is F.multi_head_attention_forward and _redispatch and not torch.compiler.is_compiling():
            with self:  # It is made of such calls.
                return _redispatch(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _is_as_at_the_start(self) -> bool:
        """A checkpoint that began inside the layer is recomputed without this mode, and must save the same."""
        if torch.compiler.is_compiling():
            return not self._layer.is_direct and torch.compiler.is_dynamo_compiling() and is_tracing_plainly()
        return saved_tensors_hooks() == self._hooks and not in_functorch_transform()


class LinearGrads:
    """With `direct`, large matrices are split from the start. Otherwise `defer` says which weights are.

    Attributes:
        enabled: The layers that are split, with the weights.
        is_recorded: Whether calls go on the tape now, where only the layer's own rank would make a split one.
    """

    def __init__(self, model_blocks: ModelBlocks, *, direct: bool, is_recorded: Callable[[], bool] = bool) -> None:
        self.is_direct, self.is_recorded = direct, is_recorded
        self.enabled: dict[_SplitLayer, tuple[SplitWeight, ...]] = {}
        self._blocks: dict[_SplitLayer, set[int]] = {}
        self._weights: dict[int, SplitWeight] = {}
        self._calls: Counter[int] = Counter()
        self._take: Callable[[Product], bool] | None = None
        self._declined: list[Product] = []
        model = model_blocks.model
        owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        large = [p for p in model.parameters() if direct and _size(p) >= _LEAST_DIRECT and owners[id(p)] == 1]
        large_ids = set(map(id, large))
        for index, block in enumerate([model] if direct else [block for _, block in model_blocks.blocks]):
            for layer in _layers(block, with_compiled=not direct):
                wanted = not direct or not large_ids.isdisjoint(map(id, layer.parameters(recurse=False)))
                if wanted and "forward" not in vars(layer):
                    _SplitLayer(layer, self)
                if isinstance(wrapper := wrapper_of(vars(layer).get("forward")), _SplitLayer):
                    self._blocks.setdefault(wrapper, set()).add(index)
        if direct:
            self.defer(frozenset({0}), large, large_ids)

    def remove(self) -> None:
        for wrapper in self._blocks:
            wrapper.remove()

    def defer(self, blocks: frozenset[int], owned: Sequence[Tensor], multiplied: Container[int] = ()) -> float:
        """Split in `blocks` only, and the `owned` parameters whose `id`s are `multiplied`.

        Returns their share of the trained ones.
        """
        enabled, ids, covered = {}, {id(tensor) for tensor in owned if id(tensor) in multiplied}, {}
        with DisableTorchFunctionSubclass():  # Or it would wait for weights that are still being gathered.
            for wrapper in (wrapper for wrapper, places in self._blocks.items() if places <= blocks):
                found = {id(p): p for p in wrapper.layer.parameters() if id(p) in ids and _may_defer(p)}
                if found:
                    enabled[wrapper] = tuple(map(self._split_weight, found.values()))
                    covered.update(found)
            self._enable(enabled)
            return _trained(covered.values()) / max(_trained(owned), 1)

    def _split_weight(self, tensor: nn.Parameter) -> SplitWeight:
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = SplitWeight(tensor, self._offer, compilable=not self.is_direct)
        return self._weights[id(tensor)]

    def _enable(self, enabled: dict[_SplitLayer, tuple[SplitWeight, ...]]) -> None:
        if enabled is not self.enabled:
            for wrapper in self._blocks:
                wrapper.weights = enabled.get(wrapper, ())
            self.enabled = enabled

    def is_stale(self) -> bool:
        """Whether a weight has gained a hook that a compiled graph would pass by. Other graphs ask in time."""
        compiled = {weight for weights in self.enabled.values() for weight in weights if weight.is_compiled}
        return any(is_hooked(weight.tensor) for weight in compiled)

    @contextlib.contextmanager
    def handing_to(self, take: Callable[[Product], bool]) -> Iterator[None]:
        """Around a backward pass. At any other time, as when the step differentiates, autograd gets all gradients."""
        self._take = take
        try:
            yield
        finally:
            self._take, declined, self._declined = None, self._declined, []
            self._calls.clear()
        if declined:
            _give_to_autograd(declined)

    def as_now(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """For a recomputation, which must split the layers that the call did."""
        then = {} if self.enabled and self.is_recorded() else self.enabled

        @contextlib.contextmanager
        def revisited() -> Iterator[None]:
            now = self.enabled
            self._enable(then)
            try:
                yield
            finally:
                self._enable(now)

        return revisited

    def count_call(self, weight: Tensor) -> None:
        if self._take is None:
            self._calls[id(weight)] += 1

    def _offer(self, product: Product, may_decline: bool) -> bool:
        """Gradient hooks may have been added at any time, and need autograd."""
        if not is_whole_backward():
            if may_decline:
                return False
            raise UnsupportedError(
                "`torch.autograd.grad`, or `backward` with `inputs`, goes through a compiled block whose weight "
                'gradients a zero-bubble schedule computes apart. Use `schedule="1f1b"`, or do not compile that block.'
            )
        if not product.weight.requires_grad:  # Frozen since the forward pass, so autograd would drop the gradient.
            return True
        # A direct gradient may be reduced as soon as it is written, so that of a second call must not come apart.
        once = not self._calls or self._calls[id(product.weight)] < 2
        if self._take is not None and once and not is_hooked(product.weight) and self._take(product):
            return True
        if not may_decline and self._take is None:
            _give_to_autograd([product])
        elif not may_decline:
            self._declined.append(product)
        return not may_decline


def _give_to_autograd(products: list[Product]) -> None:
    gradients = (p.operation.weight_grad(p.output_grad, p.inputs, p.weight.shape, p.options) for p in products)
    run_backward(tuple(product.weight for product in products), tuple(gradients))


def _leaves_calls_alone(mode: object) -> bool:
    """Another mode might compute something else in place of an operation. torch's own sets the default device."""
    return type(mode).__module__.startswith(("lightning_pp.", "torch.utils."))


def _class_of(weight: Tensor) -> type:
    """A weight that we have left without storage gets it back when it is used."""
    kind = type(weight)
    if kind is nn.Parameter or torch.compiler.is_compiling() or not kind.__module__.startswith("lightning_pp."):
        return kind
    return real_class(weight)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def _is_autocast(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.bfloat16, torch.float16)


def _may_defer(parameter: Tensor) -> bool:
    if not _size(parameter) or not parameter.is_floating_point() or parameter.layout is not torch.strided:
        return False
    return not is_hooked(parameter)


def _size(parameter: Tensor) -> int:
    """Its elements, if it has two dimensions or more."""
    return 0 if nn.parameter.is_lazy(parameter) or parameter.dim() < 2 else parameter.numel()


def _trained(parameters: Iterable[Tensor]) -> int:
    return sum(p.numel() for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p))


def _layers(module: nn.Module, with_compiled: bool) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule) or (not with_compiled and is_compiled(module)):
        return
    has_matrix = any(nn.parameter.is_lazy(p) or _size(p) for p in module.parameters(recurse=False))
    if has_matrix and not any(True for child in module.children() for _ in child.children()):
        yield module
    for child in module.children():
        yield from _layers(child, with_compiled)
