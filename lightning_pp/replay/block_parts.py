"""Noticing that a block has gained code of which the profiled step knew nothing."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from torch import nn

from lightning_pp.partition.blocks import forward_of
from lightning_pp.utils.contents import Contents
from lightning_pp.utils.grad_hooks import hook_count
from lightning_pp.utils.torch_compat import forward_hooks_of, global_forward_hooks, own_modules

_FRAMEWORKS = ("torch.", "lightning_pp.")
INERT_HOOKS: set[Callable[..., Any]] = set()
"""The functions behind forward hooks that are known to keep nothing, such as a profiler's."""


def has_inner_hooks(block: nn.Module) -> bool:
    """Those for all modules count too, but for torch's and ours, which only note where the call is."""
    if any(not str(getattr(hook, "__module__", "")).startswith(_FRAMEWORKS) for hook in global_forward_hooks()):
        return any(True for _ in block.children())
    hooks = (hook for module in block.modules() if module is not block for hook in forward_hooks_of(module))
    return any(getattr(getattr(hook, "func", hook), "__func__", None) not in INERT_HOOKS for hook in hooks)


class BlockParts:
    """`known` has the `id`s of the modules whose state is compared around a call of the block."""

    def __init__(self, block: nn.Module, known: Container[int]) -> None:
        self._block, self._known = block, known
        self._children = Contents(())
        self._hooks: int | None = None  # Their count when there last were no additions.

    def has_additions(self) -> bool:
        """A forward hook inside, or a new module that is not torch's own. Either may let tensors out unseen."""
        if self._hooks == hook_count() and not self._children.changed():
            return False
        modules = list(self._block.modules())
        self._children = Contents([own_modules(module) for module in modules], unkeyed=range(len(modules)))
        new = (forward_of(module) for module in modules if id(module) not in self._known)
        found = any(not str(getattr(f, "__module__", "")).startswith("torch.") for f in new)
        found = found or has_inner_hooks(self._block)
        self._hooks = None if found else hook_count()
        return found
