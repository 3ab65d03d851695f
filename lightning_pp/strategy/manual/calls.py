"""Bringing what the user's code does with gradients and optimizers to a handler, by whichever route it does it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.groups import listed
from lightning_pp.sharding.state_entry import StateEntry
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.source import reads_for_itself
from lightning_pp.utils.torch_compat import is_in_backward

PLAIN_GRAD: Any = Tensor.grad
plain_backward = torch.autograd.backward


class BackwardCall(NamedTuple):
    """The arguments of `torch.autograd.backward`. It is `manual` if it has come through `manual_backward`."""

    losses: Sequence[Tensor]
    gradients: Sequence[Tensor | None]
    retain_graph: bool
    inputs: Sequence[Tensor] | None
    manual: bool

    @classmethod
    def of(
        cls,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
    ) -> BackwardCall:
        if create_graph:
            raise UnsupportedError(
                "`backward(create_graph=True)` leaves a graph in `.grad`, but gradients are kept in flat buckets. "
                "Use `torch.autograd.grad(..., create_graph=True)`, which returns them."
            )
        losses, given = _listed(tensors), grad_variables if grad_tensors is None else grad_tensors
        gradients = [None] * len(losses) if given is None else _listed(given)
        return cls(losses, gradients, bool(retain_graph), None if inputs is None else _listed(inputs), False)

    @classmethod
    def of_loss(
        cls,
        loss: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> BackwardCall:
        return cls.of(loss, gradient, retain_graph, create_graph, None, inputs)

    def as_one_loss(self) -> Tensor:
        """A new scalar that has the same gradients."""
        terms = []
        with torch.enable_grad():
            for loss, gradient in zip(self.losses, self.gradients, strict=True):
                if gradient is None and loss.numel() != 1:
                    raise RuntimeError(f"The loss has shape {tuple(loss.shape)}. Pass a scalar to the backward pass.")
                terms.append(loss.clone() if gradient is None else (loss * gradient.detach()).sum())
            return functools.reduce(torch.add, terms)


class Handler(Protocol):
    """Parameters are given by their `id`s."""

    def before_meeting(self, what: str) -> None: ...
    def read_gradient(self, tensor: Tensor) -> Any: ...
    def write_gradient(self, tensor: Tensor, value: Tensor | None) -> None: ...
    def zero(self, keys: list[int], set_to_none: bool, plainly: Callable[[], None]) -> None: ...
    def backward(self, call: BackwardCall) -> None: ...
    def grad(self, *args: Any, **kwargs: Any) -> Any: ...
    def clip_by_norm(self, keys: list[int], limit: float, order: float, error_if_nonfinite: bool) -> Any: ...
    def clip_by_value(self, keys: list[int], limit: float) -> None: ...
    def grad_norm(self, order: float) -> Tensor: ...
    def before_switch(self, name: str) -> None: ...
    def before_reading_scale(self) -> None: ...
    def before_using_state(self, optimizer: Optimizer) -> None: ...
    def together(self, what: str, work: Callable[[], Any]) -> Any: ...
    def before_scaling(self, prepare: Callable[[], object]) -> None: ...
    def use_scaler(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Kwargs) -> Any: ...

    def update(self, optimizer: Optimizer, kwargs: Kwargs, loss: Any, *, raw: bool) -> None:
        """`loss` is what the closure has returned. A `raw` step has not come through Lightning's wrapper."""


class Interceptor:
    """Until `close`. Calls pass by on a thread that has no handler, and if they are not about the model's `weights`."""

    def __init__(self, module: Any, weights: Container[Tensor]) -> None:
        self._weights = weights
        self._handlers: dict[int, Handler | None] = {}
        self._optimizers: list[Optimizer] = []
        self._undo = contextlib.ExitStack()
        self._patches = patches = self._undo.enter_context(Patches())
        patches.set(Patch.GRADIENT_READS, Tensor, "grad", self)
        self._patch(Tensor, "backward", lambda handler, _, *a, **k: handler.backward(BackwardCall.of_loss(*a, **k)))
        self._patch(torch.autograd, "backward", lambda handler, _, *a, **k: handler.backward(BackwardCall.of(*a, **k)))
        self._patch(Optimizer, "zero_grad", self._zero)
        self._patch(nn.Module, "zero_grad", self._zero)
        self._patch(module.trainer.precision_plugin, "clip_gradients", _clip_gradients)
        self._patch(type(module), "toggle_optimizer", _switch)
        self._patch(Optimizer, "add_param_group", _switch)
        if (scaler := getattr(module.trainer.precision_plugin, "scaler", None)) is not None:
            self._patch(scaler, "get_scale", _get_scale)
        for name in ("scale", "unscale_", "step", "update"):
            self._patch(GradScaler, name, functools.partial(_use_scaler, scaler, module))
        self._patch_inside(torch.nn.utils.clip_grad_norm_, self._clip_grad_norm)
        self._patch_inside(torch.nn.utils.clip_grad_value_, self._clip_grad_value)

    def close(self) -> None:
        self._handlers.clear()
        self._undo.close()

    @property
    def handler(self) -> Handler | None:
        return self._handlers.get(threading.get_ident())

    @contextlib.contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        """On this thread."""
        before, self._handlers[thread] = self._handlers.get(thread := threading.get_ident()), handler
        try:
            yield
        finally:
            self._handlers[thread] = before

    def watching_state(self) -> Patches:
        """A step could take `optimizer.state` before its backward pass, and read it after an update that is put off."""
        patches, plain = Patches(), StateEntry.open

        def open_entry(entry: StateEntry) -> None:  # The step may hold it, or the table that it is in.
            if (handler := self.handler) is not None:
                for optimizer in self._optimizers:
                    handler.before_using_state(optimizer)
            plain(entry)

        patches.set(Patch.MANUAL_OPTIMIZATION, StateEntry, "open", open_entry)
        return patches.set(Patch.MANUAL_OPTIMIZATION, Optimizer, "state", _StateField(self))

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in (each for each in optimizers if each not in self._optimizers):
            self._optimizers.append(optimizer)
            self._patches.set(Patch.MANUAL_OPTIMIZATION, optimizer, "step", self._raw_step(optimizer))

    def _intercepting(self, plain: Callable[..., Any], intercept: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            handler = self.handler
            return plain(*args, **kwargs) if handler is None else intercept(handler, plain, *args, **kwargs)

        return call

    def _patch(self, owner: Any, name: str, intercept: Callable[..., Any]) -> None:
        self._patches.set(Patch.MANUAL_OPTIMIZATION, owner, name, self._intercepting(getattr(owner, name), intercept))

    def _patch_inside(self, decorated: Any, intercept: Callable[..., Any]) -> None:
        """Replace the function that a decorator calls, which also reaches code that has imported it by name."""
        for cell in decorated.__closure__ or ():
            plain = cell.cell_contents
            if plain is inspect.unwrap(decorated):
                cell.cell_contents = self._intercepting(plain, intercept)
                self._undo.callback(setattr, cell, "cell_contents", plain)

    def _raw_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        plain = optimizer.step

        @functools.wraps(plain)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if (handler := self.handler) is None or all(optimizer is not each for each in self._optimizers):
                if is_in_backward():
                    raise UnsupportedError(
                        "An optimizer is stepped during a backward pass, when the gradients have not been averaged "
                        "yet. Step it after `manual_backward`."
                    )
                return plain(*args, **kwargs)
            closure = args[0] if args else kwargs.pop("closure", None)
            with torch.enable_grad():
                loss = None if closure is None else closure()
            handler.update(optimizer, kwargs, loss, raw=True)
            return loss

        return types.MethodType(step, optimizer)

    def _keys(self, tensors: list[Tensor]) -> list[int] | None:
        return list(map(id, tensors)) if all(tensor in self._weights for tensor in tensors) else None

    def _zero(self, handler: Handler, plain: Any, owner: Any, set_to_none: bool = True) -> None:
        keys = self._keys(list(owner.parameters() if isinstance(owner, nn.Module) else listed(owner).values()))
        plainly = functools.partial(plain, owner, set_to_none)
        plainly() if keys is None else handler.zero(keys, set_to_none, plainly)

    def _clip_grad_norm(
        self,
        handler: Handler,
        plain: Any,
        parameters: Any,
        max_norm: Any,
        norm_type: Any = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        keys = self._keys(tensors := _listed(parameters))
        if not keys or len(set(keys)) < len(keys) or not float(norm_type) > 0:
            return plain(tensors, max_norm, norm_type, error_if_nonfinite, foreach)
        return handler.clip_by_norm(keys, float(max_norm), float(norm_type), error_if_nonfinite)

    def _clip_grad_value(
        self, handler: Handler, plain: Any, parameters: Any, clip_value: Any, foreach: bool | None = None
    ) -> None:
        keys = self._keys(tensors := _listed(parameters))
        handler.clip_by_value(keys, float(clip_value)) if keys else plain(tensors, clip_value, foreach)

    # In the place of `Tensor.grad`.

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # torch looks the descriptor up to hand it to `__torch_function__`.
            return PLAIN_GRAD
        if (handler := self.handler) is None or reads_for_itself(sys._getframe(1).f_code.co_filename):
            return PLAIN_GRAD.__get__(tensor)
        return handler.read_gradient(tensor)

    def __set__(self, tensor: Tensor, value: Tensor | None) -> None:
        if (handler := self.handler) is None or reads_for_itself(sys._getframe(1).f_code.co_filename):
            PLAIN_GRAD.__set__(tensor, value)
        else:
            handler.write_gradient(tensor, value)

    def __delete__(self, tensor: Tensor) -> None:
        PLAIN_GRAD.__delete__(tensor) if (handler := self.handler) is None else handler.write_gradient(tensor, None)


class _StateField:
    def __init__(self, calls: Interceptor) -> None:
        self._calls = calls

    def __get__(self, optimizer: Optimizer | None, owner: type | None = None) -> Any:
        if optimizer is None or "state" not in vars(optimizer):
            raise AttributeError("state")  # A wrapper's `__getattr__` comes next.
        if (handler := self._calls.handler) is not None:
            handler.before_using_state(optimizer)
        return vars(optimizer)["state"]

    def __set__(self, optimizer: Optimizer, value: Any) -> None:
        vars(optimizer)["state"] = value


def _clip_gradients(
    handler: Handler, _: Any, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
) -> None:
    if clip_val > 0 and gradient_clip_algorithm == "value":
        handler.clip_by_value(list(listed(optimizer)), float(clip_val))
    elif clip_val > 0:
        handler.clip_by_norm(list(listed(optimizer)), float(clip_val), 2.0, False)


def _switch(handler: Handler, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a method that changes which parameters are trained."""
    handler.before_switch(plain.__name__)
    return plain(*args, **kwargs)


def _get_scale(handler: Handler, plain: Callable[[], float]) -> float:
    handler.before_reading_scale()
    return plain()


def _use_scaler(
    lightnings: object, module: Any, handler: Handler, plain: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any
) -> Any:
    if scaler is lightnings or not scaler.is_enabled():
        return plain(scaler, *args, **kwargs)
    if plain.__name__ != "scale":
        return handler.use_scaler(plain, (scaler, *args), kwargs)
    handler.before_scaling(lambda: plain(scaler, torch.zeros((), device=module.device)))  # It makes its state then.
    return plain(scaler, *args, **kwargs)


def _listed(tensors: Any) -> list[Any]:
    return (
        [tensors] if isinstance(tensors, Tensor) else list(tensors.values() if isinstance(tensors, dict) else tensors)
    )
