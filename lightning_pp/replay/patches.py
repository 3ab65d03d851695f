"""The hooks by which a step is seen where a function mode is blind: attributes, autograd functions and TorchScript.

Each does nothing unless a step is running.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.attributes import plain_setattr
from lightning_pp.replay.autograd_functions import function_patches
from lightning_pp.replay.calls import call_operation
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.patching import Patch, Patches

COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather", "broadcast", "reduce", "_reduce_scatter"),
    *("alltoall", "all_to_all", "gather", "scatter", "barrier", "send", "recv"),
)


def patch_torch(session: ReplaySession, pipeline_ranks: Collection[int]) -> Patches:
    """Change torch's classes, and aliases of their methods, for as long as the session is open."""

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        step = None if torch.compiler.is_compiling() else session.on_this_thread()
        if step is None or (index := session.local.module_indices.get(id(module))) is None:
            return plain_setattr(module, name, value)
        if isinstance(getattr(type(module), name, None), property):  # Its setter does the writing.
            return plain_setattr(module, name, value)
        return step.set_attribute(index, name, value)

    def scripted(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if (step := session.on_this_thread()) is None or step.paused:
                return plain(script, *args, **kwargs)
            return step.enter(call_operation, script.name, functools.partial(plain, script), args, kwargs)

        return call

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            in_step = session.on_this_thread() is not None
            if in_step and len(set(dist.get_process_group_ranks(group)).intersection(pipeline_ranks)) > 1:
                raise UnsupportedError(
                    f"The step calls a collective ({name}) on a process group that includes other stages of its own "
                    "pipeline, as the default group does. Use `self.all_gather` or `self.trainer.strategy.reduce`, "
                    "which work across replicas."
                )
            return method(group, *args, **kwargs)

        return collective

    patches = Patches().set(Patch.MODULE_SETATTR, nn.Module, "__setattr__", set_attribute)
    for owner, name, value in function_patches(session):
        patches.set(Patch.AUTOGRAD_FUNCTIONS, owner, name, value)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        patches.set(Patch.TORCHSCRIPT_CALLS, kind, "__call__", scripted(kind.__call__))
    for name in [name for name in vars(dist.ProcessGroup) if name.startswith(COLLECTIVES)]:
        patches.set(Patch.STEP_COLLECTIVES, dist.ProcessGroup, name, guarded(name, getattr(dist.ProcessGroup, name)))
    return patches
