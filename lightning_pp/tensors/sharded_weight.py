"""What a weight is under ZeRO-3: the same object, shape, dtype and device, whose values are gathered for each use.

    a view of it                is another `ShardedWeight`, so autograd saves no values and a `state_dict()` stays live
    autocast's copy of it       is one too, and is converted again in the backward pass
    any other operator          gets the whole weight, and its result is a plain tensor
    a write                     is made on the whole weight, and goes back to the shards

Nothing but the operator that is running refers to the whole weight, so it can be dropped at any time.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.tensors import swap
from lightning_pp.tensors.meta_ops import EXPOSES_MEMORY, is_pairwise, is_pure_view, positions_of, written_by
from lightning_pp.tensors.placeholder import Placeholder, fetched, read_only
from lightning_pp.tensors.storageless import Args, Func, Kwargs, StoragelessTensor, Types
from lightning_pp.tensors.swap import alias, unobserved
from lightning_pp.utils.torch_compat import (
    DATA_TYPE_CHECK,
    MAKE_SUBCLASS,
    DisableTorchDispatch,
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    OpOverload,
    schema_of,
    swap_tensor_impl,
    to_copy,
)
from lightning_pp.utils.trees import leaves, map_leaves, tensors_in

_COPIES = {"tolist", "numpy", "__array__", "__format__"}
_REFUSED = EXPOSES_MEMORY - _COPIES - {"untyped_storage"} | {"apply_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_RESIZES = {"set_", "resize_", "resize_as_"}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Source(ABC):
    """The values of one weight.

    Attributes:
        tensor: The weight itself, until it has been given other values by assignment or is sharded no more.
        whole: While it is set, it holds the values and the shards do not count.
        writes: How often the shards have been written, other than by the optimizer.
    """

    __slots__ = ("like", "name", "tensor", "whole", "writes")

    def __init__(self, name: str, tensor: Tensor, like: Tensor) -> None:
        self.name, self.writes = name, 0
        self.tensor: Tensor | None = tensor
        self.whole: Tensor | None = None
        self.like = torch.empty_like(like, device="meta")

    @abstractmethod
    def gather(self) -> Tensor:
        """The whole weight, which must not be changed."""

    @abstractmethod
    def store(self, whole: Tensor) -> None:
        """Collective."""

    @abstractmethod
    def assign(self, value: Tensor) -> None:
        """`weight.data = value`. The weight gets another source, and its old views keep this one. Collective."""

    @abstractmethod
    def untrained_part(self) -> tuple[int, int, Tensor] | None:
        """Unless the optimizer has the weight: which of its flattened elements are here, and their best values."""

    def read(self) -> Tensor:
        return self.gather() if self.whole is None else self.whole


class _Calls(threading.local):
    under_autocast = False


_calls = _Calls()


class ShardedWeight(StoragelessTensor):
    """Its shape, strides and offset say where it lies in its source's whole weight."""

    _pp_source: Source
    _pp_cast: torch.dtype | None = None  # It lies in a copy of the weight with this dtype.

    @classmethod
    def of(cls, source: Source, device: torch.device, cast: torch.dtype | None = None) -> ShardedWeight:
        swap.watch_data_assignments()
        made = cls.make(source.like.shape, cast or source.like.dtype, device, source.like.stride())
        made._pp_source, made._pp_cast = source, cast
        return made

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        # A recurrent layer packs CUDA weights for cuDNN by their addresses, and has no other hook.
        return sys._getframe(1).f_globals.get("__name__") != nn.RNNBase.__module__ and self.device.type == "cuda"

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        name, size = self._pp_source.name, tuple(self.shape)
        return f"ShardedWeight({name!r}, size={size}, dtype={self.dtype}, device='{self.device}')"

    def _copy(self) -> Tensor:
        with unobserved():
            value = self.clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(value, self.requires_grad)
        return value.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        twin = self._copy()
        twin.__dict__.update(swap.user_attributes(self))
        return twin.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self._copy()
        twin.__dict__.update(copy.deepcopy(swap.user_attributes(self), memo))
        return twin

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            with DisableTorchFunctionSubclass():
                return _set_data(*args) if func == _SET_DATA else func(*args)
        if name == DATA_TYPE_CHECK:
            return not any(tensor.is_meta for tensor in args)
        if len(types) > 1 and any(kind is not cls and issubclass(kind, StoragelessTensor) for kind in types):
            return NotImplemented
        with DisableTorchFunctionSubclass():
            if name in _COPIES:
                return read_only(func(args[0].clone(), *args[1:], **kwargs))
            if name in _REFUSED:
                raise _no_memory(cls.first_in(args, kwargs), name)
            if name == "share_memory_":
                return args[0]
            if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
                return func(*args, **kwargs)
            outer, _calls.under_autocast = _calls.under_autocast, True
            try:
                result = func(*args, **kwargs)
            finally:
                _calls.under_autocast = outer
            # A conversion that the caller has asked for must keep its values when the weight changes.
            return result.clone() if type(result) is cls and result._pp_cast is not None else result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            if args and type(first := args[0]) is cls:
                if is_pure_view(func):
                    return _view(func, first, args, kwargs)
                if func.is_view:  # In inference mode, those that may copy come here whole.
                    return func.decompose(*args, **kwargs)
                if func is to_copy and _calls.under_autocast and _converts_whole(first, kwargs):
                    return cls.of(first._pp_source, first.device, kwargs["dtype"])
                if (name := func.overloadpacket.__name__).endswith("_like") or name.startswith("new_"):
                    return func(_blank(first, kwargs.get("device") or first.device), *args[1:], **kwargs)
            if is_pairwise(func) and len(args[0]) > 1:  # One weight at a time.
                results = [func(*a, **k) for a, k in (positions_of(args, kwargs, [i]) for i in range(len(args[0])))]
                return [result[0] for result in results] if schema_of(func).returns else None
            # These do not declare that they write to their first argument.
            if func.namespace == "c10d" and func.overloadpacket.__name__ != "send" and leaves(args[0], cls):
                raise _no_memory(cls.first_in(args, kwargs), func.overloadpacket.__name__)
            if written := leaves(written_by(func, args, kwargs), cls):
                return _write(func, written, args, kwargs)
            args, kwargs = map_leaves((args, kwargs), cls, _read)
            return func(*args, **kwargs)


def is_sharded(tensor: object) -> bool:
    return type(tensor) is ShardedWeight


def source_of(tensor: Tensor) -> Source | None:
    """If the tensor is all of a weight, as it is now: the parameter, or its entry in a `state_dict()`."""
    if type(tensor) is not ShardedWeight or tensor._pp_source.whole is not None:
        return None
    with DisableTorchFunction():
        return tensor._pp_source if _is_all(tensor) else None


def gathered(tensor: Any) -> Tensor:
    """A plain tensor with a sharded one's values and no history. It keeps their memory, and must not be changed."""
    with unobserved():
        return _read(tensor).data


def shard(tensor: Tensor, source: Source, device: torch.device) -> None:
    """Make `tensor` stand for `source`, in place."""
    with unobserved():
        donor = ShardedWeight.of(source, device)
        if type(tensor) is ShardedWeight:
            _SET_DATA(tensor, donor)
            tensor._pp_source = source
        else:
            swap.disguise(tensor, donor)


@contextlib.contextmanager
def made_plain(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the sharded ones are empty, plain weights. Graphs that have them get them back as they were."""
    swapped = []
    try:
        for tensor in filter(is_sharded, tensors):
            with unobserved():
                donor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).requires_grad_(tensor.requires_grad)
            swap_tensor_impl(tensor, donor)
            donor.__class__, tensor.__class__ = ShardedWeight, swap.real_class(tensor)
            swapped.append((tensor, donor))
        yield
    finally:
        for tensor, donor in swapped:
            swap_tensor_impl(tensor, donor)
            donor.__class__, tensor.__class__ = Tensor, ShardedWeight


def _no_memory(tensor: ShardedWeight, action: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{action}` needs the memory of `{tensor._pp_source.name}`, but with `sharding_stage=3` no rank has all of "
        "it. Use a `.clone()` of the weight, or enter `with trainer.strategy.full_weights():` on all ranks."
    )


def _is_all(tensor: ShardedWeight) -> bool:
    like = tensor._pp_source.like
    same = tensor.shape == like.shape and tensor.stride() == like.stride() and tensor.dtype == like.dtype
    return same and tensor._pp_cast is None and not tensor.storage_offset()


def _converts_whole(tensor: ShardedWeight, kwargs: Kwargs) -> bool:
    others = kwargs.get("device") in (None, tensor.device) and kwargs.get("memory_format") is None
    return others and kwargs.get("dtype") is not None and _is_all(tensor)


def _blank(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _view(func: OpOverload, base: ShardedWeight, args: Args, kwargs: Kwargs) -> Any:
    """It shares the base's storage, which has no memory, so that torch knows the two to be aliases."""
    name = func.overloadpacket.__name__
    if name in _RESIZES or (not func.is_view and base is base._pp_source.tensor):
        raise _no_memory(base, name)

    def wrap(plain: Tensor) -> Tensor:
        made = getattr(Tensor, MAKE_SUBCLASS)(ShardedWeight, plain)
        made._pp_source, made._pp_cast = base._pp_source, base._pp_cast
        return made

    with DisableTorchDispatch():
        result = func(*args, **kwargs)
        return map_leaves(result, Tensor, wrap) if func.is_view else base


def _within(tensor: ShardedWeight, whole: Tensor) -> Tensor:
    if tensor._pp_cast is not None:
        whole = whole.to(tensor._pp_cast, copy=True)
    offset = int(whole.storage_offset()) * whole.itemsize // tensor.itemsize + int(tensor.storage_offset())
    if tensor.dtype == whole.dtype:
        return whole.as_strided(tensor.shape, tensor.stride(), offset)
    return whole.new_empty(0, dtype=tensor.dtype).set_(whole.untyped_storage(), offset, tensor.shape, tensor.stride())


def _read(tensor: ShardedWeight) -> Tensor:
    return _within(tensor, tensor._pp_source.read())


def _write(func: OpOverload, written: list[ShardedWeight], args: Args, kwargs: Kwargs) -> Any:
    name, first = func.overloadpacket.__name__, written[0]
    overwrites = name in _OVERWRITES and _is_all(first) and len(leaves((args, kwargs), ShardedWeight)) == 1
    wholes: dict[Source, Tensor] = {}
    for source in dict.fromkeys(tensor._pp_source for tensor in written):
        if source.whole is None:
            wholes[source] = _blank(first, first.device) if overwrites else source.gather().clone()
    originals: dict[int, Tensor] = {}

    def real(tensor: Tensor) -> Tensor:
        if type(tensor) is not ShardedWeight:
            return fetched(tensor, f"`{name}`")
        value = _within(tensor, wholes[tensor._pp_source]) if tensor._pp_source in wholes else _read(tensor)
        originals[id(value)] = tensor
        return value

    args, kwargs = map_leaves((args, kwargs), (ShardedWeight, Placeholder), real)
    result = func(*args, **kwargs)
    for source, whole in wholes.items():
        source.store(whole)
    return (
        map_leaves(result, Tensor, lambda tensor: originals.get(id(tensor), tensor)) if tensors_in(result) else result
    )


def _set_data(target: Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if type(target) is not ShardedWeight:
        _SET_DATA(target, value)
    elif target is target._pp_source.tensor:
        if source_of(value) is not target._pp_source:
            with unobserved():
                target._pp_source.assign(fetched(value, "Assigning to `.data`"))
    elif type(value) is ShardedWeight:
        _SET_DATA(target, value)
        target._pp_source, target._pp_cast = value._pp_source, value._pp_cast
    else:
        value = fetched(value, "Assigning to `.data`")
        with unobserved():
            swap.unmask(target, alias(value))


def _assign_to_plain(target: Tensor, value: Tensor) -> None:
    """`plain.data = view` makes the target such a view, or a plain one of values that the weight has left."""
    if type(value) is ShardedWeight and not swap.is_dispatch_subclass(target):
        with unobserved():
            if value._pp_source.tensor is None:
                swap.swap_parameter(target, donor := alias(_read(value)), type(target))
            else:
                swap.disguise(target, donor := _view(torch.ops.aten.alias.default, value, (value,), {}))
            swap.retire(donor)


swap.on_data_assignment(_assign_to_plain)
