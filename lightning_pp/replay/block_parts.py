"""Noticing that a block has gained code of which the profiled step knew nothing."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from itertools import chain
from typing import Any

from torch import nn

from lightning_pp.partition.blocks import forward_of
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
        self._modules: list[nn.Module] = []  # Kept, so that their `id`s stay taken.
        self._tables: list[Iterable[nn.Module | None]] = []
        self._plain: tuple[int, ...] | None = None  # The signature when there last were no additions.

    def _signature(self) -> tuple[int, ...]:
        return hook_count(), *map(id, chain.from_iterable(self._tables))

    def has_additions(self) -> bool:
        """A forward hook inside, or a new module that is not torch's own. Either may let tensors out unseen."""
        if self._plain == self._signature():
            return False
        self._modules = list(self._block.modules())
        self._tables = [own_modules(module).values() for module in self._modules]
        new = (forward_of(module) for module in self._modules if id(module) not in self._known)
        found = any(not str(getattr(f, "__module__", "")).startswith("torch.") for f in new)
        found = found or has_inner_hooks(self._block)
        self._plain = None if found else self._signature()
        return found
