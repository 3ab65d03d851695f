"""Activation checkpointing of blocks, with a recomputation that leaves no trace."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.refs import RemoteTensor, is_here
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.utils import trees
from lightning_pp.utils.rng import host_state, set_host_state, set_torch_states, torch_states
from lightning_pp.utils.torch_compat import DisableTorchFunction, own_buffers, version_of
from lightning_pp.utils.trees import tensors_in

_SCALARS = (int, float, str, type(None), torch.dtype, torch.device)
_PLAIN = (nn.Module, nn.Parameter, *_SCALARS)
_LARGE_BYTES = 2**18

Place = tuple[nn.Module, str]
"""A buffer's module and name."""


class Recomputed(Wrapper):
    """Keeps only a block's arguments for the backward pass.

    The second call sees what the first did: the arguments, the block's buffers and plain attributes, the random
    generators and the default dtype. Its changes to them are dropped, so a cache is not filled twice, and running
    statistics count a batch once.
    """

    def __init__(self, module: nn.Module, attribute: str, device: torch.device) -> None:
        super().__init__(module, attribute)
        self._device = device
        # By training mode, the large buffers that a call left as they were. Copying those would cost what is saved.
        self._constant: dict[bool, set[Place]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        first, training = [(args, kwargs)], self._module.training
        with DisableTorchFunction():
            before = _snapshot(first[0])
            state = _State(self._module, self._constant.get(training, set()), self._device)

        def run(*_: Tensor) -> Any:
            if first:
                positional, named = first.pop()
                return self.inner(*positional, **named)
            with state.revisited():
                positional, named = _snapshot(before)
                return self.inner(*positional, **named)

        # The tensors are checked for in-place changes. `checkpoint` would save only their devices' generators.
        output = checkpoint(run, *tensors_in((args, kwargs)), use_reentrant=False, preserve_rng_state=False)
        if training not in self._constant:
            with DisableTorchFunction():
                self._constant[training] = state.large_and_unchanged()
        return output


class _State:
    """What a block's call depends on besides its arguments and parameters."""

    def __init__(self, block: nn.Module, constant: set[Place], device: torch.device) -> None:
        self._device, self._torch_generators = device, torch_states(device)
        self._generators, self._dtype = host_state(), torch.get_default_dtype()
        self._attributes = {
            module: {name: value for name, value in vars(module).items() if isinstance(value, _SCALARS)}
            for module in block.modules()
        }
        self._buffers: dict[Place, Tensor | None] = {}
        self._versions: dict[Place, int] = {}
        copies: dict[int, Tensor] = {}
        for module in self._attributes:
            for name, buffer in own_buffers(module).items():
                if buffer is None or not is_here(buffer) or buffer.requires_grad:
                    self._buffers[module, name] = buffer
                elif (module, name) in constant and not buffer.is_inference():
                    self._buffers[module, name], self._versions[module, name] = buffer, version_of(buffer)
                else:
                    self._buffers[module, name] = copies.setdefault(id(buffer), buffer.clone())

    def large_and_unchanged(self) -> set[Place]:
        return {
            (module, name)
            for (module, name), then in self._buffers.items()
            if type(then) is type(now := own_buffers(module).get(name)) is Tensor
            and then is not None
            and now is not None
            and then.nbytes >= _LARGE_BYTES
            and torch.equal(then, now)
        }

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        generators, dtype = host_state(), torch.get_default_dtype()
        with DisableTorchFunction():
            torch_generators = torch_states(self._device)
            set_torch_states(self._torch_generators, self._device)
        now = [(fields, dict(fields)) for module in self._attributes for fields in (vars(module), own_buffers(module))]
        try:
            set_host_state(self._generators)
            torch.set_default_dtype(self._dtype)
            for module, attributes in self._attributes.items():
                vars(module).update(attributes)
            copies: dict[int, Tensor] = {}
            for (module, name), buffer in self._buffers.items():
                if buffer is not None and (module, name) not in self._versions:
                    # Copied again, because a step that differentiates twice recomputes twice.
                    buffer = copies.setdefault(id(buffer), buffer.clone())
                elif buffer is not None and version_of(buffer) != self._versions[module, name]:
                    raise UnsupportedError(
                        f"`{type(module).__name__}.{name}` did not change in the first step but does now, so its block "
                        "cannot be recomputed as it ran. Assign a new tensor to the buffer instead of changing it in "
                        "place, or turn off `activation_checkpointing`."
                    )
                own_buffers(module)[name] = buffer
            yield
        finally:
            set_host_state(generators)
            with DisableTorchFunction():
                set_torch_states(torch_generators, self._device)
            torch.set_default_dtype(dtype)
            for fields, values in now:
                fields.update(values)


def _snapshot(value: Any, depth: int = 8, memo: dict[int, Any] | None = None) -> Any:
    """A copy of the containers and objects in `value`. It holds aliases of the tensors, so as not to keep them."""
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, _PLAIN) or callable(value) or not depth:
        return value
    if isinstance(value, Tensor):
        memo[id(value)] = None if type(value) is RemoteTensor else value.detach().requires_grad_(value.requires_grad)
        return memo[id(value)]
    if isinstance(value, (list, tuple)):
        return trees.rebuild(value, enumerate([_snapshot(item, depth - 1, memo) for item in value]))
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    twin = memo[id(value)] = copy.copy(value)
    if twin is not value:
        fields = twin if isinstance(twin, dict) else vars(twin)
        for key, item in list(fields.items()):
            fields[key] = _snapshot(item, depth - 1, memo)
    return twin
