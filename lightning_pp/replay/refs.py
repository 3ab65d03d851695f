"""The tensors of a step: their numbers, what stands for them on other ranks, and whether Python still holds them."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.replay.subclasses import CLASS, set_class
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.storageless import StoragelessTensor, call_plainly, metadata_queries
from lightning_pp.utils.torch_compat import swap_tensor_impl, tensor_use_count
from lightning_pp.utils.trees import map_leaves

POSITION_SHIFT = 24
NOWHERE, EVERYWHERE = -1, -2
ASIDE, ON_REQUEST = 1 << 22, 1 << 23
"""The first ordinals of what an opaque block left behind. The second kind stays on its rank until it is asked for."""


QUERIES = metadata_queries()
"""What a `RemoteTensor` can answer itself."""


class Cursor:
    """Where a step is, and the numbers that it gives to its tensors.

    Attributes:
        position: Goes up by one as each block is entered and left, so it is odd inside a block.
        next_number: ``position << POSITION_SHIFT | ordinal``. So a number means the same in every step that calls the
            same blocks.
    """

    def __init__(self) -> None:
        self.position = self.next_number = 0
        self.block: int | None = None

    def move(self, steps: int, block: int | None = None) -> None:
        self.position += steps
        self.next_number, self.block = self.position << POSITION_SHIFT, block

    def take_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def continue_from(self, number: int) -> None:
        self.next_number = number

    def step_aside(self, ordinal: int) -> None:
        """Take numbers of the block that has just been left, so that those of the calls to come stay as they are."""
        self.next_number = (self.position - 1) << POSITION_SHIFT | ordinal


class TensorRef(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a tensor that a step made.

    `stage` is the stage for which this rank's object has the current value, `NOWHERE` if it has none, or `EVERYWHERE`
    for a view that every rank made for itself of a tensor older than the step (`root`).
    """

    __slots__ = ("key", "number", "root", "serial", "stage")
    key: int
    serial: int
    number: int
    stage: int
    root: Tensor | None

    def renumber(self, number: int) -> None:
        self.number = number

    def move_to(self, stage: int) -> None:
        self.stage = stage


class RefTable(dict[int, TensorRef]):
    """The references to the tensors that are alive, by `id`."""

    def add(self, tensor: Tensor, serial: int, number: int, stage: int, root: Tensor | None = None) -> TensorRef:
        ref = TensorRef(tensor, self._forget)
        ref.key, ref.serial, ref.number, ref.stage, ref.root = id(tensor), serial, number, stage, root
        self[ref.key] = ref
        return ref

    def _forget(self, ref: TensorRef) -> None:
        if self.get(ref.key) is ref:
            del self[ref.key]


class RemoteTensor(StoragelessTensor):
    """Stands for a tensor that another rank computed. If something reads it, its value is fetched or that fails."""

    resolve: ClassVar[Callable[[Tensor], None] | None] = None
    successor: Tensor | None = None

    @classmethod
    def resolve_with(cls, resolve: Callable[[Tensor], None] | None) -> None:
        """Set what fetches values while a step runs."""
        cls.resolve = resolve

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUERIES:
            return call_plainly(func, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves((args, kwargs or {}), RemoteTensor, _value)
        return func(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """If the tensor is of a subclass, `isinstance` says so here too."""
        return vars(self).get(CLASS, RemoteTensor)

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(self.__class__, name)
        return member.__get__(self, self.__class__) if hasattr(member, "__get__") else member

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of shape {tuple(self.shape)} on another pipeline rank>"


def is_here(tensor: Tensor) -> bool:
    """Whether this rank has the tensor's values."""
    return type(tensor) is not RemoteTensor and not is_placeholder(tensor)


def _value(remote: RemoteTensor) -> Tensor:
    if remote.successor is not None:
        return remote.successor
    if RemoteTensor.resolve is not None:
        RemoteTensor.resolve(remote)
    if type(remote) is RemoteTensor:
        raise PipelineError(
            f"A tensor of shape {tuple(remote.shape)} was computed on another pipeline rank, for another micro-batch "
            "or an earlier step, and its value is not here. Pass it on as a local variable or a return value, keep "
            "it on every rank alike, or set `num_microbatches=1`."
        )
    return remote


def swap_activation(tensor: Tensor, value: Tensor) -> None:
    """Give the Python object `tensor` the data and history of `value`, which must not be used afterwards.

    Whatever autograd saved keeps the old data and history, so this also cuts a tensor from an earlier stage's graph.
    """
    swap_tensor_impl(tensor, value)
    if RemoteTensor in (type(tensor), type(value)):
        old, new = type(tensor), type(value)
        set_class(tensor, new if new is RemoteTensor else vars(tensor).pop(CLASS, new))
        set_class(value, RemoteTensor if old is RemoteTensor else Tensor)
        if new is RemoteTensor and old not in (Tensor, RemoteTensor):
            vars(tensor)[CLASS] = old
    if type(value) is RemoteTensor:  # Activation checkpointing may have saved the `RemoteTensor`.
        value.successor = (
            tensor.detach().requires_grad_(tensor.requires_grad) if type(tensor) is not RemoteTensor else None
        )


def _references(ref: Any) -> int:
    """References to a tensor, less the one that torch keeps while a graph or a view uses it."""
    tensor = ref()
    return 0 if tensor is None else sys.getrefcount(tensor) - (tensor_use_count(tensor) > 1)


def _baseline() -> int:
    tensor = torch.empty(0, device="cpu")
    return _references(weakref.ref(tensor))


_ONE_REFERENCE = _baseline()


def is_held(ref: TensorRef) -> bool:
    """Whether Python code can still reach the tensor. A weak reference alone also counts autograd's."""
    return _references(ref) >= _ONE_REFERENCE
