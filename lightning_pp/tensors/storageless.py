"""What the tensors that have no storage have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from lightning_pp.utils.torch_compat import DisableTorchFunctionSubclass, make_wrapper_subclass
from lightning_pp.utils.trees import leaves

# The parameters of `__torch_function__` and `__torch_dispatch__`, which torch leaves untyped.
Func = Callable[..., Any]
Types = Sequence[type]
Args = Sequence[Any]
Kwargs = dict[str, Any]

_METADATA = (
    "shape dtype device ndim is_cuda is_cpu is_meta is_mps is_xpu is_quantized itemsize nbytes "
    "size dim ndimension numel nelement element_size is_floating_point is_complex get_device __len__"
)


def metadata_queries(*others: str) -> frozenset[Func]:
    """The functions that need only a tensor's shape, dtype and device, and those of its `others` attributes."""
    attributes = [getattr(Tensor, name) for name in (*_METADATA.split(), *others)]
    functions = [attribute if callable(attribute) else attribute.__get__ for attribute in attributes]
    return frozenset([*functions, torch.numel, torch.is_floating_point, torch.is_complex])


def call_plainly(function: Func, args: Args, kwargs: Kwargs | None) -> Any:
    """Call a torch function without asking the tensors' classes again."""
    with DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


class StoragelessTensor(Tensor):
    """Has a shape, a dtype and a device. A subclass says what happens when its values are needed."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Libraries that do not import torch, such as tensorboardX, look for its name in that of a value's type."""
        super().__init_subclass__(**options)
        cls.__qualname__ += "(torch.Tensor)"

    @classmethod
    def make(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *strides_and_offset: Any) -> Self:
        return make_wrapper_subclass(cls, shape, *strides_and_offset, dtype=dtype, device=device)

    @classmethod
    def first_in(cls, args: Args, kwargs: Kwargs | None) -> Self:
        return leaves((args, kwargs), cls)[0]


def is_same_everywhere(types: Types) -> bool:
    """Whether a call is on a tensor for which each rank has the answer by itself, so that a step need not record it."""
    return any(hasattr(kind, "_pp_same_everywhere") for kind in types)
