"""The hooks by which the relay sees what a mode does not: module calls, attributes, autograd functions and TorchScript.

Each does nothing unless a step is running.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import forward_of, is_compiled
from lightning_pp.replay.attributes import plain_setattr
from lightning_pp.replay.autograd_functions import function_patches
from lightning_pp.replay.calls import call_block
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import call_attribute

Outside = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call of `forward` that does not come from a running step."""

_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather", "broadcast", "reduce", "_reduce_scatter"),
    *("alltoall", "all_to_all", "gather", "scatter", "barrier", "send", "recv"),
)


class Wrapper:
    """Takes the place of a module's `forward` or compiled call. Copies and pickles of the module do not have it."""

    def __init__(self, module: nn.Module, attribute: str = "forward") -> None:
        self._module = module
        self.inner: Callable[..., Any] = getattr(module, attribute)
        self.__wrapped__ = self.inner  # For `inspect.signature`.
        self.__name__ = getattr(self.inner, "__name__", attribute)
        self.remove = Patches().set(Patch.MODULE_CALLS, module, attribute, self).undo

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)

    def __reduce__(self) -> Any:
        if isinstance(self.inner, Wrapper):
            return self.inner.__reduce__()
        if isinstance(self.inner, types.MethodType):
            return functools.partial, (self.inner.__func__, self._module)
        return functools.partial, (self.inner,)


class _Replayed(Wrapper):
    def __init__(
        self, module: nn.Module, attribute: str, relay: ReplaySession, block: int | None, outside: Outside
    ) -> None:
        super().__init__(module, attribute)
        self._relay, self._block, self._outside = relay, block, outside

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        run = self._relay.current
        if run is None:
            return self._outside(self.inner, args, kwargs)
        if self._block is None or run.paused or run.block is not None:
            return self.inner(*args, **kwargs)
        return self._relay.enter(run, call_block, self._block, self.inner, args, kwargs)


def wrap_modules(relay: ReplaySession, outside: Outside) -> list[Wrapper]:
    model_blocks = relay.model_blocks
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
        wrappers.append(_Replayed(module, attribute, relay, index, outside))
    for _, module in model_blocks.shells:
        if forward_of(module) is not nn.Module.forward:
            wrappers.append(_Replayed(module, "forward", relay, None, outside))
    return wrappers


def patch_torch(relay: ReplaySession) -> Patches:
    """Change torch's classes, and aliases of their methods, for as long as the session is open."""

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        run = None if torch.compiler.is_compiling() else relay.current
        if run is None or (index := relay.module_indices.get(id(module))) is None:
            return plain_setattr(module, name, value)
        return relay.set_attribute(run, index, name, value)

    def scripted(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if (run := relay.current) is None or run.paused:
                return plain(script, *args, **kwargs)
            return relay.enter(run, MicrobatchRun.call, script.name, functools.partial(plain, script), args, kwargs)

        return call

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if relay.current is not None and group is dist.group.WORLD:
                raise UnsupportedError(
                    f"The step calls a collective ({name}) on the default process group, which includes the other "
                    "stages of its own pipeline. Use `self.all_gather` or `self.trainer.strategy.reduce`, which "
                    "work across replicas."
                )
            return method(group, *args, **kwargs)

        return collective

    patches = Patches().set(Patch.MODULE_SETATTR, nn.Module, "__setattr__", set_attribute)
    for owner, name, value in function_patches(relay):
        patches.set(Patch.AUTOGRAD_FUNCTIONS, owner, name, value)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        patches.set(Patch.TORCHSCRIPT_CALLS, kind, "__call__", scripted(kind.__call__))
    for name in [name for name in vars(dist.ProcessGroup) if name.startswith(_COLLECTIVES)]:
        patches.set(Patch.WORLD_COLLECTIVES, dist.ProcessGroup, name, guarded(name, getattr(dist.ProcessGroup, name)))
    return patches
