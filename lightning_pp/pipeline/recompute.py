"""Activation checkpointing of blocks, with a recomputation that leaves no trace."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_pp.errors import UnsupportedError
from lightning_pp.pipeline.split_backward import LinearGrads
from lightning_pp.replay.refs import RemoteTensor, is_here
from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.state import State, note_place, restore
from lightning_pp.replay.subclasses import dress, is_bare, own_fields
from lightning_pp.replay.thread_locals import LocalSettings
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.utils import trees
from lightning_pp.utils.rng import HostRngState, host_state, set_host_state, set_torch_states, torch_states
from lightning_pp.utils.torch_compat import DisableTorchFunction, own_buffers, own_parameters, version_of
from lightning_pp.utils.torch_flags import copy_flags, function_modes, read_flags, revisiting
from lightning_pp.utils.trees import Path, tensors_in

_SCALARS = (int, float, str, type(None), torch.dtype, torch.device)
_PLAIN = (nn.Module, nn.Parameter, *_SCALARS)
_ATTRIBUTES = (*_SCALARS, list, tuple, dict)
_TORCH_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_LARGE_BYTES = 2**18


class _Saved(NamedTuple):
    """A tensor as a block's call found it. One with a `version` is no copy, and must not have changed."""

    path: Path
    container: Any
    tensor: Tensor
    version: int | None


class _Absent:
    """A tensor inside an argument that is on another rank. If the call reads it, it is fetched."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor

    def settle(self) -> None:
        """After the call."""
        self.tensor = _alias(self.tensor) if self.tensor is not None and is_here(self.tensor) else None


class Recomputed(Wrapper):
    """Keeps only a block's arguments for the backward pass.

    The second call sees what the first did: the arguments, the block's buffers and the Python state that it can
    reach, context variables, thread-local settings, the random generators, and torch's flags and function modes. Its
    changes to them are dropped, so a cache is not filled twice, and running statistics count a batch once.
    """

    def __init__(
        self,
        module: nn.Module,
        attribute: str,
        device: torch.device,
        linear_grads: Callable[[], LinearGrads | None] = lambda: None,
    ) -> None:
        super().__init__(module, attribute)
        self._device, self._linear_grads = device, linear_grads
        # By training mode, the large buffers that a call left as they were. Copying those would cost what is saved.
        self._constant: dict[bool, set[Path]] = {}
        self._scopes = Scopes()
        self._modules: list[nn.Module] = []
        self._roots: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        first, training = [(args, kwargs)], self._module.training
        if self._modules != (modules := list(self._module.modules())):
            self._modules, self._roots = modules, self._scopes.roots(dict(enumerate(modules)))
        with DisableTorchFunction():
            reached = self._reach()
        if reached.iterators:  # They cannot be wound back.
            return self.inner(*args, **kwargs)
        with DisableTorchFunction():
            before = _snapshot(first[0], memo=(copies := dict[int, Any]()))
            absent = [twin for twin in copies.values() if type(twin) is _Absent]
            state = _State(self._modules, reached, self._constant.get(training, set()), self._device)

        del reached, copies
        splitting = grads.as_now() if (grads := self._linear_grads()) else contextlib.nullcontext
        variables, settings = contextvars.copy_context(), LocalSettings()

        def run(*_: Tensor) -> Any:
            if first:
                positional, named = first.pop()
                return self.inner(*positional, **named)
            with state.revisited(), settings.revisited(), splitting():
                positional, named = _snapshot(before)
                return variables.copy().run(self.inner, *positional, **named)

        # The tensors are checked for in-place changes. `checkpoint` would save only their devices' generators.
        output = checkpoint(run, *tensors_in((args, kwargs)), use_reentrant=False, preserve_rng_state=False)
        with DisableTorchFunction():
            for tensor in absent:
                tensor.settle()
        if training not in self._constant:
            with DisableTorchFunction():
                self._constant[training] = state.large_and_unchanged(self._reach())
        return output

    def _reach(self) -> State:
        return State(self._roots, self._scopes)


class _State:
    """What a block's call depends on besides its arguments and parameters."""

    def __init__(self, modules: list[nn.Module], state: State, constant: set[Path], device: torch.device) -> None:
        self._device, self._generators = device, (host_state(), torch_states(device))
        self._flags, self._modes = copy_flags(read_flags()), _users_modes()
        self._modules, self._places = modules, state.places
        self._attributes = [
            {
                name: value
                for name, value in vars(module).items()
                if isinstance(value, _ATTRIBUTES) and name not in _TORCH_FIELDS
            }
            for module in modules
        ]
        self._swapped = [  # By `functional_call`.
            (module, name, _alias(value))
            for module in modules
            for name, value in own_parameters(module).items()
            if value is not None and not isinstance(value, nn.Parameter)
        ]
        self._unset = [(m, name) for m in modules for name, buffer in own_buffers(m).items() if buffer is None]
        self._tensors: list[_Saved] = []
        copies: dict[int, Tensor] = {}
        for path, container, tensor, version in state.tensors:
            if isinstance(tensor, nn.Parameter) or isinstance(container, tuple):
                continue
            if tensor.requires_grad or path in constant:
                self._tensors.append(_Saved(path, container, _alias(tensor), None if tensor.requires_grad else version))
            else:
                copies[id(tensor)] = copies[id(tensor)] if id(tensor) in copies else _like(tensor, tensor.clone())
                self._tensors.append(_Saved(path, container, copies[id(tensor)], None))

    def large_and_unchanged(self, now: State) -> set[Path]:
        tensors = {held.path: held.tensor for held in now.tensors if type(held.tensor) is Tensor}
        return {
            path
            for path, _, then, _ in self._tensors
            if path in tensors
            and then.layout is torch.strided
            and then.nbytes >= _LARGE_BYTES
            and not then.requires_grad
            and torch.equal(then, tensors[path])
        }

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        tables = [table(module) for module in self._modules for table in (vars, own_buffers)]
        tables += [own_parameters(module) for module, _, _ in self._swapped]
        ours = [mode for mode in function_modes() if mode not in _users_modes()]
        with DisableTorchFunction():
            generators, items = (host_state(), torch_states(self._device)), [dict(table) for table in tables]
            places = [note_place(path, container) for path, container, _ in self._places]
        try:
            with DisableTorchFunction():
                self._go_back(places)
            with revisiting(self._flags, [*self._modes, *ours]):
                yield
        finally:
            with DisableTorchFunction():
                self._set_generators(*generators)
                for place in places:
                    restore(*place)
            for table, values in zip(tables, items, strict=True):
                table.update(values)

    def _set_generators(self, host: HostRngState, states: list[bytes]) -> None:
        set_host_state(host)
        set_torch_states(states, self._device)

    def _go_back(self, now: list[tuple[Path, Any, Any]]) -> None:
        self._set_generators(*self._generators)
        long = {id(container) for _, container, before in (*now, *self._places) if type(before) is int}
        for place in self._places:
            if id(place[1]) not in long:  # What that has gained since could not be put back afterwards.
                restore(*place)
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            vars(module).update(attributes)
        for module, name, value in self._swapped:
            own_parameters(module)[name] = value
        for module, name in self._unset:
            own_buffers(module)[name] = None
        copies: dict[int, Tensor] = {}
        for path, container, tensor, version in (saved for saved in self._tensors if id(saved.container) not in long):
            if version is None and not tensor.requires_grad:
                # Copied again, because a step that differentiates twice recomputes twice.
                tensor = copies.setdefault(id(tensor), _like(tensor, tensor.clone()))
            elif version is not None and version_of(tensor) != version:
                raise UnsupportedError(
                    f"`{path[-1]}` did not change in the first step but does now, so its block, a "
                    f"`{type(self._modules[0]).__name__}`, cannot be recomputed as it ran. Assign a new tensor to the "
                    "buffer instead of changing it in place, or turn off `activation_checkpointing`."
                )
            container[path[-1]] = tensor


def _users_modes() -> list[object]:
    return [mode for mode in function_modes() if not type(mode).__module__.startswith("lightning_pp.")]


def _alias(tensor: Tensor) -> Tensor:
    """Holding the tensor itself would make it seem to outlive the step."""
    return _like(tensor, tensor.detach().requires_grad_(tensor.requires_grad)) if is_here(tensor) else tensor


def _like(tensor: Tensor, twin: Tensor) -> Tensor:
    """`twin`, with the class and the attributes of `tensor`."""
    return twin if is_bare(tensor) else dress(twin, type(tensor), own_fields(tensor))


def _snapshot(value: Any, depth: int = 8, memo: dict[int, Any] | None = None) -> Any:
    """A copy of the containers and objects in `value`. It holds aliases of the tensors, so as not to keep them."""
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if type(value) is _Absent:
        return _snapshot(value.tensor, depth, memo)
    if isinstance(value, _PLAIN) or callable(value) or not depth:
        return value
    if isinstance(value, Tensor):
        memo[id(value)] = (
            _Absent(value)
            if type(value) is RemoteTensor
            else _like(value, value.detach().requires_grad_(value.requires_grad))
        )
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
