"""Change what a tensor object is without changing its identity, and find the objects that share its memory."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_pp.utils.torch_compat import (
    DATA_TYPE_CHECK,
    GRAD_HOOKS,
    IS_PARAMETER,
    DisableTorchFunction,
    base_of,
    check_data_type,
    storage_id,
    storage_use_count,
    swap_tensor_impl,
)

_T = TypeVar("_T")

# The attributes in which placeholders, deferred tensors and sharded weights keep their state.
_OURS = {IS_PARAMETER, "_pp_cast", "_pp_cell", "_pp_class", "_pp_label", "_pp_memory", "_pp_neighbours", "_pp_source"}

_by_storage: dict[int, list[weakref.ref[Tensor]]] = {}
_data_listeners: list[Callable[[Tensor, Tensor], None]] = []
_local = threading.local()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from function modes and subclasses, and keep it from making inference tensors."""
    with DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        yield


def swap_parameter(tensor: Tensor, donor: Tensor, cls: type[Tensor]) -> None:
    """Give `tensor` the contents of `donor`, a fresh leaf that is used up, and the class `cls`.

    Attributes, hooks and `requires_grad` stay, and so does a gradient that is only a proxy. Old graphs and views keep
    the old contents, which `donor` then stands for.
    """
    if tensor.requires_grad and (donor.is_floating_point() or donor.is_complex()):
        donor.requires_grad_()
    gradient = tensor.grad if isinstance(tensor, nn.Parameter) else None
    swap_tensor_impl(tensor, donor)
    donor.__class__, tensor.__class__ = type(tensor), cls
    ours = {name: value for name, value in tensor.__dict__.items() if name in _OURS}
    donor.__dict__, tensor.__dict__ = ours, {**user_attributes(tensor), **donor.__dict__}
    # The Python object owns the hooks, but autograd hears of them only when they are assigned.
    for hooks in GRAD_HOOKS:
        if getattr(tensor, hooks) is not None:
            setattr(tensor, hooks, getattr(tensor, hooks))
    if gradient is not None and hasattr(gradient, "_pp_fitted_to"):
        tensor.grad = gradient._pp_fitted_to(tensor)


def is_dispatch_subclass(tensor: Tensor) -> bool:
    """Whether its class has a `__torch_dispatch__`, so that it may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def real_class(tensor: Tensor) -> type[Tensor]:
    """The class that a storage-less tensor had, or would have, as a real tensor."""
    if not is_dispatch_subclass(tensor):
        return type(tensor)
    return tensor.__dict__.get("_pp_class", nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name not in _OURS}


def disguise(tensor: Tensor, donor: Tensor) -> None:
    """Make `tensor` the storage-less `donor`, remembering its class for `unmask`."""
    cls = real_class(tensor)
    swap_parameter(tensor, donor, type(donor))
    tensor.__dict__["_pp_class"] = cls
    if issubclass(cls, nn.Parameter):
        tensor.__dict__[IS_PARAMETER] = True


def unmask(tensor: Tensor, donor: Tensor) -> None:
    """Make `tensor` the real tensor `donor`, with the class that it had before any disguise."""
    swap_parameter(tensor, donor, real_class(tensor))


def alias(value: Tensor) -> Tensor:
    """A plain leaf on `value`'s memory that is no view and no inference tensor. Call it `unobserved`."""
    if value.layout != torch.strided or value.is_quantized or value.is_conj() or value.is_neg():
        return value.detach().clone()
    return value.new_empty(0).set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def instances(cls: type[_T], generation: int | None = None) -> list[_T]:
    """The live objects of a class. `isinstance` would ask every proxy and lazy module for its `__class__`."""
    return [item for item in gc.get_objects(generation) if issubclass(type(item), cls)]


def sharers(tensor: Tensor) -> list[Tensor]:
    """Every tensor object on `tensor`'s storage, itself included. Call it `unobserved`.

    The storage's reference count tells whether the last scan of the heap knows them all, so most calls need none.
    """
    key = storage_id(tensor)
    if not key:
        return [tensor]
    storage = tensor.untyped_storage()  # Once made, this object holds one reference for good.

    found: dict[int, Tensor] = {}

    def complete_with(candidates: Iterable[Tensor | None]) -> bool:
        found.update({id(t): t for t in candidates if t is not None and storage_id(t) == key})
        return len(found) + 1 >= storage_use_count(storage)

    known = [tensor, base_of(tensor), *(ref() for ref in _by_storage.get(key, ()))]
    # A view made since the last scan is most likely young, and the young generations are small.
    complete = complete_with(known) or any(complete_with(instances(Tensor, generation)) for generation in (0, 1))
    if not complete and not complete_with(_scan()) and gc.get_freeze_count():
        gc.unfreeze()  # Frozen objects are hidden from the scan.
        complete_with(_scan())
    return list(found.values())


def _scan() -> list[Tensor]:
    tensors = instances(Tensor)
    _by_storage.clear()
    for tensor in tensors:
        _by_storage.setdefault(storage_id(tensor), []).append(weakref.ref(tensor))
    return tensors


def span(tensor: Tensor) -> tuple[int, int]:
    """The range of bytes in its storage."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + length) * tensor.element_size()


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the byte ranges that two tensors on one storage span have a byte in common."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    return a_start < b_end and b_start < a_end


def on_data_assignment(listener: Callable[[Tensor, Tensor], None]) -> None:
    """Call `listener(target, value)` before `target.data = value` whenever one of the two is a dispatch subclass.

    torch tells a subclass nothing when it is only the value, and would leave a plain target pointing at no memory.
    The one operator that the assignment calls is a type check, so that is where we listen, under a dispatch key which
    plain tensors do not have. A listener that calls `swap_parameter` on the target must `retire` the donor.
    """
    _data_listeners.append(listener)


def retire(donor: Tensor | None) -> None:
    """Keep the target's old contents alive: the assignment in progress still writes to them."""
    _local.retired = donor


def _check_data_assignment(target: Tensor, value: Tensor) -> Any:
    compatible = check_data_type(target, value)
    if compatible:
        for listener in _data_listeners:
            listener(target, value)
    return compatible


@functools.cache
def watch_data_assignments() -> torch.library.Library:
    """Called before the first tensor of such a subclass is made. It lasts, since those tensors may."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(DATA_TYPE_CHECK, _check_data_assignment, "PythonTLSSnapshot")
    return library
