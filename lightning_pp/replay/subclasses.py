"""A tensor's class and its Python attributes, which do not travel with its values."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.tensors.storageless import StoragelessTensor
from lightning_pp.tensors.swap import is_dispatch_subclass

CLASS = "_pp_class"
"""In the `vars` of a tensor without values: the class that it gets with them."""

set_class = vars(object)["__class__"].__set__


def is_bare(tensor: Tensor) -> bool:
    """Whether its values say all about it."""
    if type(tensor) is Tensor:
        return not (fields := tensor.__dict__) or all(name.startswith("_") for name in fields)
    return isinstance(tensor, (nn.Parameter, StoragelessTensor))


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def own_fields(tensor: Tensor) -> dict[str, Any]:
    hidden = "_" if type(tensor) is Tensor else "_pp_"
    return {name: value for name, value in vars(tensor).items() if not name.startswith(hidden)}


def find_class(name: str) -> type[Tensor] | None:
    """Among those that this process has defined. Nothing is imported."""
    classes = [Tensor]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return next((cls for cls in reversed(classes) if class_name(cls) == name), None)


def dress(tensor: Tensor, cls: type[Tensor], fields: dict[str, Any]) -> Tensor:
    vars(tensor).update(fields)
    if is_dispatch_subclass(tensor):
        vars(tensor).setdefault(CLASS, cls)
    elif type(tensor) is Tensor:
        check_sendable(cls)
        set_class(tensor, cls)
    return tensor


def check_sendable(cls: type[Tensor]) -> None:
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnsupportedError(
            f"A `{cls.__name__}` cannot go from one pipeline rank to another, since its `__torch_dispatch__` keeps "
            "values that are not the tensor's own. Pass plain tensors, and build it inside the block that uses it."
        )
