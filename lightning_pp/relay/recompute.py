"""Activation checkpointing of blocks, with a recomputation that leaves no trace."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lightning_pp.relay.generators import host_state, set_host_state
from lightning_pp.relay.intercept import Wrapper
from lightning_pp.relay.slots import Ghost

_PLAIN = (nn.Module, nn.Parameter, int, float, str, type(None), torch.dtype, torch.device)


class Recomputed(Wrapper):
    """Keeps only a block's arguments for the backward pass.

    The second call sees the arguments and the host generators as the first did, and its changes to them and to the
    block's buffers are dropped: a cache is not filled twice, and running statistics count a batch once.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        first = [(args, kwargs)]
        with torch._C.DisableTorchFunction():
            before = _snapshot(first[0])
        generators = host_state()

        def run(*_: Tensor) -> Any:
            if first:
                positional, named = first.pop()
                return self.inner(*positional, **named)
            outside = host_state()
            buffers = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
            set_host_state(generators)
            try:
                positional, named = _snapshot(before)
                return self.inner(*positional, **named)
            finally:
                set_host_state(outside)
                for buffer, value in buffers:
                    buffer.data.copy_(value)

        # The tensors tell `checkpoint` whose generator to save, and are checked for in-place changes.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        return checkpoint(run, *tensors, use_reentrant=False)


def _snapshot(value: Any, depth: int = 8, memo: dict[int, Any] | None = None) -> Any:
    """A copy of the containers and objects in `value`. It holds aliases of the tensors, so as not to keep them alive."""
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, _PLAIN) or callable(value) or not depth:
        return value
    if isinstance(value, Tensor):
        memo[id(value)] = None if type(value) is Ghost else value.detach().requires_grad_(value.requires_grad)
        return memo[id(value)]
    if isinstance(value, (list, tuple)):
        items = [_snapshot(item, depth - 1, memo) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    twin = memo[id(value)] = copy.copy(value)
    if twin is not value:
        fields = twin if isinstance(twin, dict) else vars(twin)
        for key, item in list(fields.items()):
            fields[key] = _snapshot(item, depth - 1, memo)
    return twin
