"""Brings every `autograd.Function.apply` to the step's recorder. One that passed it by would give wrong gradients.

The hook sits on `Function`'s base class. Up to torch 2.13 `Function.apply` calls that, also under an alias such as
`swish = Swish.apply`. From 2.14 on it is native, so it and its aliases are replaced by a method that does.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction, Function, FunctionMeta

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.calls import call_function
from lightning_pp.replay.refs import RemoteTensor
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.patching import fields_of
from lightning_pp.utils.torch_compat import (
    CheckpointInputSaver,
    DisableTorchFunction,
    FunctionBase,
    function_of,
    never_compile,
)


def function_patches(session: ReplaySession) -> Iterator[tuple[Any, str, Any]]:
    """The attributes to set while the session is open, as (owner, name, value)."""

    def hook(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        plain = functools.partial(apply_natively, cls)
        step = session.on_this_thread()
        if step is not None and cls is CheckpointInputSaver:  # Every rank needs a node of its own.
            with DisableTorchFunction():
                return plain(torch.empty(0, requires_grad=True), *args[1:], **kwargs)
        if step is None or step.paused:
            for remote in (value for value in args if type(value) is RemoteTensor):  # Or it would get no gradient.
                session.resolve(remote)
            return plain(*args, **kwargs)
        return step.enter(call_function, f"{cls.__name__}.apply", plain, args, kwargs)

    def check_caller(context: Any) -> None:
        """The native `apply` makes a context however it was reached."""
        if torch.compiler.is_compiling() or sys._getframe(1).f_globals is globals():
            return
        if (step := session.on_this_thread()) is None:
            return
        cls = function_of(context)
        if step.paused and cls.__module__.startswith("torch."):  # A block that was compiled earlier keeps an alias.
            return
        raise UnsupportedError(
            f"`{cls.__name__}.apply` is called through an alias that the pipeline cannot follow, such as one in a "
            f"closure, a dict or a `partial`. Write `{cls.__name__}.apply(...)` at the call, or keep the alias in a "
            "global variable or in an attribute of a module. With torch 2.13 or older, any alias works."
        )

    for function in (apply, hook, apply_natively, check_caller):
        never_compile(function.__code__)  # After a graph break, `torch.compile` would try to compile them, and fail.
    yield FunctionBase, "apply", classmethod(hook)
    yield BackwardCFunction, "__init__", check_caller
    if not _is_native(Function.apply) and getattr(Function.apply, "__func__", None) is not apply:
        return
    yield Function, "apply", classmethod(apply)
    for owner in _namespaces(session):
        for name, value in list(fields_of(owner).items()):
            alias: Any = value.__func__ if type(value) is staticmethod else value
            if _is_native(alias):
                yield owner, name, types.MethodType(apply, alias.__self__)


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has no state, since an alias that is made while the session is open outlives it."""
    return super(Function, cls).apply(*args, **kwargs)  # type: ignore[misc]


def apply_natively(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Past the hook, for a call that is not on the tape and has no remote argument."""
    native: Callable[..., Any] = super(FunctionBase, cls).apply
    return native(*args, **kwargs)


def _is_native(value: Any) -> bool:
    if type(value) is not types.BuiltinMethodType:
        return False
    return value.__name__ == "apply" and isinstance(value.__self__, FunctionMeta)


def _namespaces(session: ReplaySession) -> list[Any]:
    imported = [module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType)]
    return [
        *imported,
        *session.local.modules,
        *{base for module in session.local.modules for base in type(module).__mro__},
    ]
