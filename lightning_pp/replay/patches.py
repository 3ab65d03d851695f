"""The hooks by which a step is seen where a function mode is blind, as with attributes and autograd functions.

Each does nothing unless a step is running.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.attributes import plain_setattr
from lightning_pp.replay.autograd_functions import function_patches
from lightning_pp.replay.calls import call_operation, go_to_block
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import weight_swapper

COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather", "broadcast", "reduce", "_reduce_scatter"),
    *("alltoall", "all_to_all", "gather", "scatter", "barrier", "send", "recv"),
)


def patch_torch(
    session: ReplaySession,
    pipeline_ranks: Collection[int],
    before_collective: Callable[[dist.ProcessGroup], None] | None = None,
) -> Patches:
    """Change torch's classes, and aliases of their methods, for as long as the session is open.

    `before_collective` is called outside steps, with the group.
    """

    model_blocks = session.local.model_blocks
    blocks = {id(module): index for index, (_, module) in enumerate(model_blocks.blocks)}
    shells = {id(module): name for name, module in model_blocks.shells}
    plain_swap, plain_hook_inputs = weight_swapper.swap_tensor, BackwardHook.setup_input_hook
    plain_as_subclass: Callable[..., Any] = Tensor.as_subclass

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        step = None if torch.compiler.is_compiling() else session.on_this_thread()
        if step is None or (index := session.local.module_indices.get(id(module))) is None:
            return plain_setattr(module, name, value)
        if isinstance(getattr(type(module), name, None), property):  # Its setter does the writing.
            return plain_setattr(module, name, value)
        return step.set_attribute(index, name, value)

    def watched(plain: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def get_attribute(module: nn.Module, name: str) -> Any:
            step = None if torch.compiler.is_dynamo_compiling() else session.current
            if step is not None and not step.paused and session.on_this_thread():
                step.read_attribute(module, name)
            return plain(module, name)

        return get_attribute

    def swap_weight(module: nn.Module, name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        old = plain_swap(module, name, tensor, *args, **kwargs)
        step = None if torch.compiler.is_compiling() else session.on_this_thread()
        if (
            step is not None
            and not step.paused
            and isinstance(old, Tensor)
            and id(module) in session.local.module_indices
        ):
            step.attributes.note(module, name, name, old, tensor, switch=True)
        return old

    def hook_inputs(hook: BackwardHook, args: tuple[Any, ...]) -> Any:
        step = None if torch.compiler.is_compiling() else session.on_this_thread()
        if step is not None and not step.paused and step.cursor.block is None and torch.is_grad_enabled():
            if id(hook.module) in blocks:
                step.enter(go_to_block, blocks[id(hook.module)], args)
            elif hook.user_hooks and id(hook.module) in shells:
                raise UnsupportedError(
                    f"`{shells[id(hook.module)] or type(hook.module).__name__}` has a full backward hook, but the "
                    "gradients of its inputs and of its outputs may be on different pipeline ranks. Register the hook "
                    "on the blocks inside it, or use `register_full_backward_pre_hook`."
                )
        return plain_hook_inputs(hook, args)

    def as_subclass(tensor: Tensor, cls: type) -> Any:
        step = None if torch.compiler.is_compiling() else session.on_this_thread()
        if step is None or step.paused:
            return plain_as_subclass(tensor, cls)
        return step.enter(call_operation, "as_subclass", plain_as_subclass, (tensor, cls), {})

    def scripted(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if (step := session.on_this_thread()) is None or step.paused:
                return plain(script, *args, **kwargs)
            return step.enter(call_operation, script.name, functools.partial(plain, script), args, kwargs)

        return call

    in_collective: set[int] = set()  # Threads. A backend may make one collective out of others.

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            in_step = session.on_this_thread() is not None
            if in_step and len(set(dist.get_process_group_ranks(group)).intersection(pipeline_ranks)) > 1:
                raise UnsupportedError(
                    f"The step calls a collective ({name}) on a process group that includes other stages of its own "
                    "pipeline, as the default group does. Use `self.all_gather` or `self.trainer.strategy.reduce`, "
                    "which work across replicas. With `batch_per_rank`, move it to a hook."
                )
            if before_collective is None or in_step or (thread := threading.get_ident()) in in_collective:
                return method(group, *args, **kwargs)
            if not name.startswith(("send", "recv")):
                before_collective(group)
            in_collective.add(thread)
            try:
                return method(group, *args, **kwargs)
            finally:
                in_collective.remove(thread)

        return collective

    patches = Patches().set(Patch.MODULE_SETATTR, nn.Module, "__setattr__", set_attribute)
    inner = {base for _, block in model_blocks.blocks for module in block.modules() for base in type(module).__mro__}
    for cls in {type(module) for _, module in model_blocks.shells} - inner:  # A block may be compiled.
        if not cls.__module__.startswith("torch."):
            patches.set(Patch.ATTRIBUTE_READS, cls, "__getattribute__", watched(cls.__getattribute__))
    patches.set(Patch.WEIGHT_SWAPS, weight_swapper, "swap_tensor", swap_weight)
    patches.set(Patch.BACKWARD_HOOKS, BackwardHook, "setup_input_hook", hook_inputs)
    patches.set(Patch.SUBCLASS_CASTS, Tensor, "as_subclass", as_subclass)
    for owner, name, value in function_patches(session):
        patches.set(Patch.AUTOGRAD_FUNCTIONS, owner, name, value)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        patches.set(Patch.TORCHSCRIPT_CALLS, kind, "__call__", scripted(kind.__call__))
    # A backend that is written in Python has a subclass of its own.
    for groups in {dist.ProcessGroup, type(dist.group.WORLD)} - {type(None)}:
        for name in [name for name in vars(groups) if name.startswith(COLLECTIVES)]:
            patches.set(Patch.STEP_COLLECTIVES, groups, name, guarded(name, getattr(groups, name)))
    return patches
