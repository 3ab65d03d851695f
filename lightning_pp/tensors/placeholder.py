"""Placeholders for the weights that live on another rank.

Outside a step every rank runs the user's hooks on its own part of the model. A placeholder makes that right, or an
error, by four rules:

    write into a placeholder      nothing happens: the owner makes the same write for real
    compute from a placeholder    the result is a placeholder with the same label
    write that into a real tensor the tensor, and all that share its memory, become placeholders (contagion);
                                  for a weight, the value is read instead
    read a value                  in a hook, it is fetched (see `history`); elsewhere, PipelineError

So whatever is real on a rank is also up to date there, and an average of the weights is divided as the weights are.
"""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pp.errors import PipelineError
from lightning_pp.tensors import history, swap
from lightning_pp.tensors.meta_ops import (
    EXPOSES_MEMORY,
    READS_VALUES,
    TensorMeta,
    infer,
    is_pairwise,
    meta_of,
    positions_of,
    written_by,
)
from lightning_pp.tensors.storageless import Args, Func, Kwargs, StoragelessTensor, Types
from lightning_pp.tensors.swap import alias, overlap, unobserved
from lightning_pp.utils.torch_compat import (
    DATA_TYPE_CHECK,
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    OpOverload,
    schema_of,
    storage_id,
)
from lightning_pp.utils.trees import map_leaves, tensors_in

_REMEDY = "it lives on another rank; enter `with trainer.strategy.full_weights():` on all ranks"
_FETCHES = READS_VALUES | {"numpy", "__array__"}
_READS = EXPOSES_MEMORY | {"backward"}
# These take only a dtype and a device from the tensor that they are called on.
_FACTORIES = frozenset(["new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"])
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_protected = WeakIdKeyDictionary()


class _Write(NamedTuple):
    target: Tensor
    layout: TensorMeta
    label: str


class _Calls(threading.local):
    # What the torch call in progress has written. A tensor cannot change its class while the dispatcher holds it.
    writes: list[_Write] | None = None


_calls = _Calls()


class Placeholder(StoragelessTensor):
    """A tensor with a shape, a dtype and a device, but no values."""

    _pp_label: str
    # Real tensors on the memory that this one had. A write through this one would leave them stale.
    _pp_neighbours: Sequence[weakref.ref[Tensor]] = ()

    @property
    def label(self) -> str:
        """The name of the weight that this tensor is, or was computed from."""
        return self._pp_label

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        # The initialisers that read what they have drawn skip meta tensors, and have no other hook.
        if (caller := sys._getframe(1)).f_globals.get("__name__") != nn.init.__name__:
            return False
        code = caller.f_code
        arguments = {name: caller.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
        _draw(caller.f_globals[code.co_name], (), arguments, self)
        return True

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        # A recurrent layer packs CUDA weights for cuDNN by their addresses, and has no other hook either.
        return sys._getframe(1).f_globals.get("__name__") != nn.RNNBase.__module__ and self.device.type == "cuda"

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if self.dim() == 0 and (value := history.read(self)) is not None:
            return repr(value)
        return f"Placeholder({self.label!r}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, format_spec: str) -> str:
        value = fetched(self, "Formatting") if format_spec else history.read(self) if self.dim() == 0 else None
        return repr(self) if value is None else format(value, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = fetched(self, "Saving")
        return (nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value).__reduce_ex__(
            protocol
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placeholder":
        with unobserved():
            twin = memo[id(self)] = _make(meta_of(self), self.device, self.label)
            twin.requires_grad_(self.requires_grad)
        twin.__dict__.update(copy.deepcopy({**self.__dict__, "_pp_neighbours": (), "_pp_memory": None}, memo))
        return twin

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if len(types) > 1 and any(hasattr(kind, "_pp_goes_first") for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _FETCHES:
            args = map_leaves(args, Placeholder, lambda tensor: fetched(tensor, f"`{name}`"))
            return read_only(func(*args, **kwargs))
        if name in _READS or func is torch.autograd.grad:
            raise _unreadable(cls.first_in(args, kwargs).label, f"`{name}`")
        with DisableTorchFunctionSubclass():
            if name == "__get__":
                return func(*args)
            if name == "__set__" and func == _SET_DATA:
                return _set_data(*args)
            if name in ("share_memory_", "apply_"):
                return args[0]
            if name == DATA_TYPE_CHECK:
                return True
            if name in _FACTORIES and is_placeholder(args[0]):
                args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])
            writes: list[_Write] = []
            outer, _calls.writes = _calls.writes, writes
            try:
                return func(*args, **kwargs)
            finally:
                _calls.writes = outer
                for write in writes:
                    _settle(write)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with DisableTorchFunction():
            if is_pairwise(func) and not any(map(is_placeholder, (*args, *(kwargs or {}).values()))):
                return _run_pairwise(func, args, kwargs or {})
            return _run(func, args, kwargs or {})


def is_placeholder(tensor: object) -> bool:
    return isinstance(tensor, Placeholder)


def fetched(tensor: Any, action: str) -> Any:
    """A copy of a placeholder's value, which `action` needs. Anything else is returned as it is."""
    if not isinstance(tensor, Placeholder):
        return tensor
    if (value := history.read(tensor)) is None:
        raise _unreadable(tensor.label, action)
    return value


def drop(
    tensor: Tensor, name: str, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> None:
    """Turn `tensor` into a placeholder in place. By default it reports its own dtype and device, or CPU for meta."""
    with unobserved():
        if device is None:
            device = "cpu" if tensor.device.type == "meta" else tensor.device
        layout = meta_of(tensor)._replace(dtype=dtype or tensor.dtype)
        if isinstance(tensor, Placeholder) and (layout.dtype, torch.device(device)) == (tensor.dtype, tensor.device):
            tensor._pp_label = name
        else:
            history.forget(tensor)
            _vacate(tensor, layout, torch.device(device), name)


def fill(tensor: Tensor, value: Tensor) -> None:
    """Make `tensor` real in place: it shares `value`'s storage, takes its dtype and device, and has its class back."""
    if isinstance(value, Placeholder):
        raise _unreadable(value.label, "Filling a weight")
    with unobserved():
        history.forget(tensor)
        swap.unmask(tensor, alias(value))


def protect(tensor: Tensor, name: str) -> None:
    """Mark a weight that this rank owns. Contagion would lose it on every rank, so it raises instead."""
    _protected[tensor] = name


def unprotect(tensor: Tensor) -> None:
    _protected.pop(tensor, None)


def _make(layout: TensorMeta, device: torch.device, label: str) -> Placeholder:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    swap.watch_data_assignments()
    made = Placeholder.make(layout.shape, layout.dtype, device, layout.stride)
    made._pp_label = label
    return made


def _vacate(tensor: Tensor, layout: TensorMeta, device: torch.device, label: str) -> Tensor:
    """Make `tensor` a placeholder, and return its old contents."""
    donor = _make(layout, device, label)
    swap.disguise(tensor, donor)
    return donor


def _unreadable(label: str, action: str) -> PipelineError:
    return PipelineError(f"{action} needs the value of `{label}`, but {_REMEDY}.")


def _run(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator on shapes alone."""
    source = Placeholder.first_in(args, kwargs)
    if "c10d" in func.namespace:
        raise _unreadable(source.label, "A collective")
    inferred = infer(func, args, kwargs)
    inputs, written = tensors_in((args, kwargs)), written_by(func, args, kwargs)
    if inferred is None or any(map(history.must_stay_real, written)):
        action = f"`{func.overloadpacket.__name__}`"
        if any(map(is_placeholder, written)):
            raise _unreadable(source.label, action)
        args, kwargs = map_leaves((args, kwargs), Placeholder, lambda tensor: fetched(tensor, action))
        return func(*args, **kwargs)
    for target, layout in zip(written, inferred.written, strict=True):
        if isinstance(target, Placeholder) and not target._pp_neighbours and layout == meta_of(target):
            continue
        if _calls.writes is None:
            raise _unreadable(source.label, f"`{func.overloadpacket.__name__}`")
        _calls.writes.append(_Write(target, layout, source.label))
    device = kwargs.get("device") or next((t.device for t in inputs if t.device.type != "cpu"), source.device)

    def wrap(result: TensorMeta) -> Placeholder:
        made = _make(result, device, source.label)
        if source._pp_neighbours and func.is_view:
            made._pp_neighbours = source._pp_neighbours
        return made

    # autograd shares a version counter between a view and its base, so both must be of the same kind.
    with torch.inference_mode(source.is_inference()) if func.is_view else contextlib.nullcontext():
        result = inferred.rebuild(inputs, wrap)
    filled = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        _draw(func, args, kwargs, filled := args[0] if len(inputs) == 1 and written else None)
    if filled is None:
        history.note(func, args, kwargs, result, written)
    return result


def _draw(function: Func, args: Args, kwargs: Kwargs, target: Tensor | None) -> None:
    """Move the generator on as the owner's call does, or the next layer would draw the same numbers as this one."""

    def stand_in(tensor: Tensor) -> Tensor:
        if not is_placeholder(tensor):
            return tensor.clone()
        return torch.ones_like(
            torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), dtype=tensor.dtype, device=tensor.device
        )

    with unobserved():
        args, kwargs = map_leaves((args, kwargs), Tensor, stand_in)
        drawn = function(*args, **kwargs)
        if target is not None:
            history.note(torch.ops.aten.copy_.default, (target, drawn), {}, target, [target])


def read_only(value: Any) -> Any:
    """An array of fetched values is a copy, so a write into it would be lost."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value


def _run_pairwise(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator on parallel lists: for real where a position holds no placeholder, on shapes elsewhere."""
    count = len(args[0])
    lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple) and value]
    if any(len(value) != count for value in lists):
        raise RuntimeError(f"The lists given to `{func.overloadpacket.__name__}` must have the same length.")

    results = {
        i: _run(func, *positions_of(args, kwargs, [i]))
        for i in range(count)
        if any(is_placeholder(value[i]) for value in lists)
    }
    real = [i for i in range(count) if i not in results]
    real_args, real_kwargs = positions_of(args, kwargs, real)
    computed = iter((func(*real_args, **real_kwargs) if real else None) or ())
    return (
        [results[i][0] if i in results else next(computed) for i in range(count)] if schema_of(func).returns else None
    )


def _settle(write: _Write) -> None:
    """Apply the effects of a write that was not computed."""
    target, layout, label = write
    with unobserved():
        for tensor in (ref() for ref in target._pp_neighbours) if isinstance(target, Placeholder) else [target]:
            if tensor is not None and not is_placeholder(tensor):
                _infect(tensor, label)
        if layout != meta_of(target):
            _SET_DATA(target, _make(layout, target.device, label))


def _infect(target: Tensor, label: str) -> None:
    others = [t for t in swap.sharers(target) if t is not target]
    victims = [target, *(t for t in others if overlap(t, target))]
    for victim in victims:
        _refuse_if_protected(victim, label)
    spared = [t for t in others if not overlap(t, target)]
    # NumPy arrays, which make a storage unresizable, cannot become placeholders. Theirs must stay valid memory, and
    # must not pass for a result.
    memory = target.untyped_storage() if storage_id(target) and not target.untyped_storage().resizable() else None
    if memory is not None and target.is_floating_point():
        alias(target).fill_(torch.nan)
    for victim in victims:
        neighbours = [weakref.ref(t) for t in spared if overlap(t, victim)]
        _vacate(victim, meta_of(victim), victim.device, label)
        victim.__dict__.update(_pp_neighbours=neighbours, _pp_memory=memory)


def _refuse_if_protected(tensor: Tensor, label: str) -> None:
    if tensor in _protected:
        raise PipelineError(
            f"`{_protected[tensor]}`, which this rank owns, cannot be computed from `{label}`: {_REMEDY}."
        )


def _set_data(target: Placeholder, value: Tensor) -> None:
    """`placeholder.data = value` takes the value's shape, dtype and device, as the owner's weight does."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    with unobserved():
        device = target.device if value.device.type == "meta" else value.device
        history.note_assignment(target, value)
        _SET_DATA(target, _make(meta_of(value), device, target.label))


def _assign_to_real(target: Tensor, value: Tensor) -> None:
    """`real.data = placeholder` rebinds one object; those that shared its memory keep their values."""
    if isinstance(value, Placeholder) and not isinstance(target, Placeholder):
        _refuse_if_protected(target, value.label)
        with unobserved():
            swap.retire(_vacate(target, meta_of(value), value.device, value.label))


swap.on_data_assignment(_assign_to_real)
