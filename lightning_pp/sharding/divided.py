"""Tensors that hooks see whole, although their values are divided between the ranks: gradients and optimizer state.

An in-place change by scalars goes to each rank's own part. Any other call is made on the whole tensor, which all ranks
put together for it, and what the call writes goes back to the parts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_pp.tensors.meta_ops import EXPOSES_MEMORY
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.storageless import Args, Func, Kwargs, StoragelessTensor, metadata_queries
from lightning_pp.utils.torch_compat import is_alias, version_of
from lightning_pp.utils.trees import map_leaves, tensors_in

Edit = Callable[[Tensor], object]
"""An in-place, elementwise change."""

QUERIES = metadata_queries("layout", "requires_grad", "grad_fn", "is_leaf", "is_sparse", "is_nested", "is_mkldnn")
_EDITS = {"zero_", "fill_", "neg_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_"}
_EDITS |= {"add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class Meeting(Protocol):
    def __call__(self, what: str, *, across_replicas: bool) -> None:
        """Wait for the other ranks to come to `what`, and raise if they have gone another way."""


class Divided(ABC):
    """The values behind a `DividedTensor`.

    Attributes:
        kept: The whole tensor, while the user may have a view of it. Until `flush`, it is what counts.
    """

    kept: Tensor | None = None

    @abstractmethod
    def gather(self) -> Tensor:
        """A contiguous copy of the whole. Collective."""

    @abstractmethod
    def store(self, whole: Tensor) -> None:
        """Overwrite this rank's part."""

    def flush(self) -> None:
        whole, self.kept = self.kept, None
        if whole is not None:
            with torch.no_grad():
                self.store(whole)


class DividedTensor(StoragelessTensor):
    """Its elements are those of `source`, in the same order."""

    source: Divided
    _pp_goes_first = True  # A placeholder in the same call leaves the call to this class.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def call_on_wholes(func: Func, args: Args, kwargs: Kwargs) -> Any:
    """Make a torch call with real tensors in place of the divided ones. Collective."""
    wholes: dict[Divided, tuple[Tensor, int]] = {}
    proxies: dict[int, Tensor] = {}

    def real(proxy: DividedTensor) -> Tensor:
        if (source := proxy.source) not in wholes:
            with torch.inference_mode(False), torch.no_grad():
                whole = source.gather() if source.kept is None else source.kept
            wholes[source] = whole, version_of(whole)
        whole = wholes[source][0]
        whole = whole if whole.shape == proxy.shape else whole.view(proxy.shape)
        proxies[id(whole)] = proxy
        return whole

    args, kwargs = map_leaves((args, kwargs), DividedTensor, real)
    result = func(*args, **kwargs)
    result = map_leaves(result, Tensor, lambda tensor: proxies.get(id(tensor), tensor))
    exposed = getattr(func, "__name__", "") in EXPOSES_MEMORY
    outputs = [tensor for tensor in tensors_in(result) if type(tensor) is Tensor]
    for source, (whole, version) in wholes.items():
        # What is computed from another rank's weight becomes a placeholder. That rank has a real one to store.
        changed = is_placeholder(whole) or version_of(whole) != version
        if source.kept is None and not changed and (exposed or any(is_alias(whole, output) for output in outputs)):
            source.kept = whole
        elif source.kept is None and changed:
            with torch.no_grad():
                source.store(whole)
    return result


def assemble(whole: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
    """Complete a contiguous host tensor, in which each rank has its own part and zeros, by adding the bytes."""
    for group in groups:
        if group.size() > 1 and whole.numel():
            dist.all_reduce(whole.view(-1).view(torch.uint8), group=group)
    return whole


def scalar_edit(name: str, args: Args, kwargs: Kwargs) -> Edit | None:
    """The call of the method `name` as an edit that each part can take by itself, if it is one."""
    if name not in _EDITS or not all(map(_is_scalar, (*args, *kwargs.values()))):
        return None
    # The edit may be applied later, by when the caller could have changed a tensor.
    frozen = map_leaves((tuple(args), kwargs), Tensor, lambda scalar: scalar.detach().reshape(()).clone())

    def edit(part: Tensor) -> None:
        args, kwargs = map_leaves(frozen, Tensor, lambda scalar: scalar.cpu() if part.is_cpu else scalar)
        getattr(part, name)(*args, **kwargs)

    return edit


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, DividedTensor) and value.numel() == 1
    return value is None or isinstance(value, (int, float))
