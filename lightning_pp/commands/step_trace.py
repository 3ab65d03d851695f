"""A micro-batch's forward and backward pass, made without memory: what ran, and which storages lived when.

A *call* is one of a torch function in the forward pass. A *tick* is one operator, in either pass, and belongs to the
call that it is part of or differentiates.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_pp.commands.memory import WEIGHT_DTYPES
from lightning_pp.commands.shapes_only import ShapesOnly, gpu_kernels
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Usage, Use
from lightning_pp.pipeline.recompute import Recomputed
from lightning_pp.replay.costs import LINEAR_CALLS, cost_of
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import EagerDispatchMode, call_attribute
from lightning_pp.utils.trees import tensors_in

_AUTOCAST_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_NEVER = 1 << 62


class Call(NamedTuple):
    """`weights` are the `id`s of the model's own tensors. A product's weight gradient can be deferred."""

    cost: float
    weights: tuple[int, ...]
    is_product: bool


@dataclass(eq=False)
class Storage:
    """It is there from tick `born` until just before `died`.

    Attributes:
        last_read: The last tick of the forward pass that reads it.
        deferred: A weight gradient is computed from it.
        is_cast: It is a weight in another dtype.
    """

    size: int
    born: int
    died: int = _NEVER
    last_read: int = -1
    requires_grad: bool = False
    deferred: bool = False
    is_cast: bool = False


@dataclass
class StepTrace:
    """
    Attributes:
        modules: For each call of a module, the module and its first and last-but-one call, outer ones first.
        ticks: For each, its call and whether it is in a backward pass.
        gradients: For each trained parameter, the tick before which its gradient is complete, and its elements.
        has_batch_norm: The step normalises over rows.
    """

    calls: list[Call] = field(default_factory=list)
    modules: list[tuple[nn.Module, int, int]] = field(default_factory=list)
    ticks: list[tuple[int, bool]] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    gradients: dict[int, tuple[int, int]] = field(default_factory=dict)
    has_batch_norm: bool = False

    def largest_storages(self) -> list[int]:
        """For each call, the most that it allocates at once in the forward pass."""
        sizes = [0] * (len(self.calls) + 1)
        for storage in self.storages:
            call, is_backward = self.ticks[storage.born]
            sizes[call] = max(sizes[call], 0 if is_backward else storage.size)
        return sizes

    def without_casts(self) -> StepTrace:
        return replace(self, storages=[storage for storage in self.storages if not storage.is_cast])

    def block_calls(self, model_blocks: ModelBlocks) -> Iterator[tuple[int, int, int]]:
        """Each call of a block from outside the blocks: the block, and the range of its calls."""
        indices, done = {id(block.module): index for index, block in enumerate(model_blocks.blocks)}, 0
        for module, start, end in self.modules:
            if id(module) in indices and start >= done:
                yield indices[id(module)], start, (done := end)

    def profile(self, model_blocks: ModelBlocks, scale: float = 1.0) -> StepProfile:
        """What the strategy finds in its first step, if that has `scale` times the rows."""
        weights = {id(weight.tensor): index for index, weight in enumerate(model_blocks.weights)}
        uses, costs, position, done = list[Use](), dict[int, float](), 0, 0

        def note(calls: Sequence[Call], position: int, block: int | None) -> None:
            costs[position] = scale * sum(call.cost for call in calls)
            for call in calls:
                used = [weights[key] for key in call.weights if key in weights]
                if others := tuple(index for index in used if block not in model_blocks.weights[index].blocks):
                    uses.append(Use(position, None, others))

        for block, start, end in self.block_calls(model_blocks):
            note(self.calls[done:start], position, None)
            uses.append(Use(position + 1, block))
            note(self.calls[start:end], position + 1, block)
            position, done = position + 2, end
        note(self.calls[done:], position, None)
        products = [scale * call.cost for call in self.calls if call.is_product]
        return StepProfile(
            usage=Usage(tuple(uses), costs, frozenset()),
            linear_size=sum(products) / max(len(products), 1),
            linear_share=sum(products) / max(sum(costs.values()), 1.0),
        )


class StepTracer:
    """Traces the steps of a model whose weights are on the meta device."""

    def __init__(self, model: Any, optimizers: list[Optimizer], *, on_gpu: bool) -> None:
        self._model, self._optimizers, self._on_gpu, self._mode = model, optimizers, on_gpu, ShapesOnly()

    def trace(self, make_batch: Callable[[], Any], precision: str, recomputed: Sequence[nn.Module]) -> StepTrace:
        model, trace, half = self._model, StepTrace(), _AUTOCAST_DTYPES.get(precision)
        with contextlib.ExitStack() as stack:
            fakes = stack.enter_context(self._mode.weights(model, WEIGHT_DTYPES.get(precision)))
            stack.enter_context(_without_trainer(model, self._optimizers))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(gpu_kernels() if self._on_gpu else contextlib.nullcontext())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            for block in recomputed:
                stack.callback(Recomputed(block, call_attribute(block), torch.device("cpu")).remove)
            stack.enter_context(self._mode)
            batch = make_batch()
            torch.set_default_dtype(WEIGHT_DTYPES.get(precision, torch.get_default_dtype()))
            with torch.enable_grad(), _Recorder(trace, fakes).recording():
                with torch.autocast("cpu", half, enabled=half is not None):
                    loss = loss_of(model.training_step(*(batch, 0)[: _step_arguments(model)]))
                if model.automatic_optimization and loss is not None:
                    loss.backward()
        if not trace.gradients:
            raise ValueError("the step gives no parameter a gradient")
        return trace


def _step_arguments(model: Any) -> int:
    """Lightning passes `batch_idx` only to a step that takes it."""
    kinds = [parameter.kind for parameter in inspect.signature(model.training_step).parameters.values()]
    return 2 if len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds else 1


def _without_trainer(model: Any, real: list[Optimizer]) -> Patches:
    """What a step asks of a running Trainer does nothing."""
    patches = Patches()
    for name in ("log", "log_dict", "print", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"):
        patches.set(Patch.DRY_STEP, model, name, lambda *args, **kwargs: None)
    optimizers = [mock.MagicMock(param_groups=optimizer.param_groups) for optimizer in real]
    patches.set(Patch.DRY_STEP, type(model.trainer), "optimizers", optimizers)
    patches.set(Patch.DRY_STEP, model, "optimizers", lambda *_, **__: optimizers if optimizers[1:] else optimizers[0])
    patches.set(Patch.DRY_STEP, model, "manual_backward", lambda loss, *args, **kwargs: loss.backward(*args, **kwargs))
    return patches.set(Patch.DRY_STEP, model, "lr_schedulers", mock.MagicMock)


class _Calls(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Operators(EagerDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args) if func is torch.ops.prim.device.default else self._handle(func, args, kwargs or {})


class _Recorder:
    """`fakes` are the weights in use, by the `id`s of the model's own."""

    def __init__(self, trace: StepTrace, fakes: dict[int, Tensor]) -> None:
        self._trace, self._fakes = trace, fakes
        self._weights = {id(fake): key for key, fake in fakes.items()}
        self._storages: dict[int, Storage] = {}
        self._open: list[int] = []
        self._differentiating: int | None = None  # In a backward pass, the call whose turn it is.
        self._turn_began = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        for key, fake in self._fakes.items():
            if fake.requires_grad:
                fake.register_post_accumulate_grad_hook(partial(self._take_gradient, key))
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            _Operators(self._operator),
            _Calls(self._call),
        ):
            yield

    def _take_gradient(self, key: int, parameter: Tensor) -> None:
        parameter.grad = None
        self._trace.gradients.setdefault(key, (len(self._trace.ticks), parameter.numel()))

    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._differentiating is None:
            self._open.append(len(self._trace.modules))
            self._trace.modules.append((module, len(self._trace.calls), 0))

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._differentiating is None:
            modules, index = self._trace.modules, self._open.pop()
            modules[index] = (*modules[index][:2], len(self._trace.calls))

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        trace, ticks = self._trace, len(self._trace.ticks)
        if self._differentiating is not None:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            self._differentiating = len(trace.calls) - 1
            try:
                return func(*args, **kwargs)
            finally:
                self._differentiating = None
        result = func(*args, **kwargs)
        if len(trace.ticks) > ticks:
            name, inputs, outputs = getattr(func, "__name__", ""), tensors_in((args, kwargs)), tensors_in(result)
            weights = [tensor for tensor in inputs if id(tensor) in self._weights]
            cost = cost_of(name, inputs, outputs) * (1 if torch.is_grad_enabled() else 1 / 3)
            is_product = name in LINEAR_CALLS and any(weight.requires_grad for weight in weights)
            trace.calls.append(Call(cost, tuple(self._weights[id(weight)] for weight in weights), is_product))
            self._claim([output for output in outputs if output.requires_grad])
        return result

    def _claim(self, outputs: list[Tensor]) -> None:
        """The nodes of the autograd graph that no earlier call has made are the last call's."""
        for storage in self._known(outputs):
            storage.requires_grad = True
        nodes: list[Any] = [output.grad_fn for output in outputs]
        hook = partial(self._begin_turn, len(self._trace.calls) - 1)
        while nodes:
            if (node := nodes.pop()) is not None and __name__ not in node.metadata:
                node.metadata[__name__] = True
                node.register_prehook(hook)
                nodes += [following for following, _ in node.next_functions]

    def _begin_turn(self, call: int, _: Any) -> None:
        if self._differentiating not in (None, call):
            self._differentiating, self._turn_began = call, len(self._trace.ticks)

    def _known(self, tensors: list[Tensor]) -> list[Storage]:
        return [self._storages[key] for key in map(id, _storages_of(tensors)) if key in self._storages]

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        trace, call, result = self._trace, self._differentiating, func(*args, **kwargs)
        tick, inputs = len(trace.ticks), tensors_in((args, kwargs))
        trace.ticks.append((len(trace.calls), False) if call is None else (call, True))
        # Instance norm is batch norm on a single row.
        trace.has_batch_norm |= func is torch.ops.aten.native_batch_norm.default and args[5] and len(args[0]) > 1
        for storage in self._known(inputs):
            if call is None:
                storage.last_read = tick
            elif trace.calls[call].is_product and not torch.is_grad_enabled():  # Otherwise it is a recomputation.
                storage.deferred |= storage.born < self._turn_began
        older = _storages_of(inputs)
        is_cast = str(func) == "aten._to_copy.default" and id(args[0]) in self._weights
        for memory in _storages_of([] if func.is_view else tensors_in(result)):
            if id(memory) not in self._storages and all(memory is not other for other in older):
                self._storages[id(memory)] = storage = Storage(memory.nbytes(), tick, is_cast=is_cast)
                trace.storages.append(storage)
                weakref.finalize(memory, self._freed, id(memory)).atexit = False
        return result

    def _freed(self, key: int) -> None:
        self._storages.pop(key).died = len(self._trace.ticks)


def _storages_of(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
