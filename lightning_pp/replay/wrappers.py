"""Taking the place of modules' `forward`."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import forward_of, is_compiled
from lightning_pp.replay.calls import call_block
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import call_attribute

Outside = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call of `forward` that does not come from a running step."""


class Wrapper:
    """Takes the place of a module's `forward` or compiled call. Copies and pickles of the module do not have it.

    One that the compiler may trace is put there `as_method`. The compiler would tell any other callable by its
    identity, and so compile each of a model's equal blocks anew.
    """

    def __init__(self, module: nn.Module, attribute: str = "forward", *, as_method: bool = False) -> None:
        self._module = module
        self.inner: Callable[..., Any] = getattr(module, attribute)
        self.__wrapped__ = self.inner  # For `inspect.signature`.
        self.__name__ = getattr(self.inner, "__name__", attribute)
        call = _method_of(self, forward_of(module)) if as_method else self
        self.remove = Patches().set(Patch.MODULE_CALLS, module, attribute, call).undo

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)

    def __reduce__(self) -> Any:
        if (inner := wrapper_of(self.inner)) is not None:
            return inner.__reduce__()
        if isinstance(self.inner, types.MethodType):
            return functools.partial, (self.inner.__func__, self._module)
        return functools.partial, (self.inner,)


def _method_of(wrapper: Wrapper, original: object) -> types.MethodType:
    def __call__(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    vars(__call__)["__wrapped__"] = original
    return types.MethodType(__call__, wrapper)


def wrapper_of(call: object) -> Wrapper | None:
    owner = call.__self__ if type(call) is types.MethodType else call
    return owner if isinstance(owner, Wrapper) else None


class _Replayed(Wrapper):
    def __init__(
        self, module: nn.Module, attribute: str, session: ReplaySession, block: int | None, outside: Outside
    ) -> None:
        super().__init__(module, attribute)
        self._session, self._block, self._outside = session, block, outside

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._outside(self.inner, args, kwargs) if self._block is None else self.inner(*args, **kwargs)
        step = self._session.current
        if step is None:
            return self._outside(self.inner, args, kwargs)
        if self._block is None or step.paused or step.cursor.block is not None:
            return self.inner(*args, **kwargs)
        return step.enter(call_block, self._block, self.inner, args, kwargs)


def wrap_modules(session: ReplaySession, outside: Outside) -> list[Wrapper]:
    model_blocks = session.local.model_blocks
    compiled = next((name for name, module in model_blocks.shells if is_compiled(module)), None)
    if compiled is not None:
        raise UnsupportedError(
            f"`{compiled or type(model_blocks.model).__name__}` is compiled whole, and its blocks belong to different "
            "pipeline ranks. Compile the blocks instead: `for block in model.layers: block.compile()`."
        )
    for name, module in model_blocks.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and [*module.parameters(), *module.buffers()]:
            raise UnsupportedError(
                f"`{name}` is a TorchScript module with weights, which cannot move between pipeline ranks. "
                "Leave it unscripted (`.compile()` works), or use `pipeline_parallel_size=1`."
            )
    wrappers: list[Wrapper] = []
    for index, (_, module) in enumerate(model_blocks.blocks):
        attribute = call_attribute(module)
        wrappers.append(_Replayed(module, attribute, session, index, outside))
    for _, module in model_blocks.shells:
        if forward_of(module) is not nn.Module.forward:
            wrappers.append(_Replayed(module, "forward", session, None, outside))
    return wrappers
