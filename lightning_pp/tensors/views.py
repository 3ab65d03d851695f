"""Tensors that share a weight's memory, such as a kept `weight.detach()`. They go where the weight goes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pp.tensors import swap
from lightning_pp.tensors.placeholder import Placeholder, drop, fill, is_placeholder
from lightning_pp.utils.torch_compat import storage_id, storage_use_count

_remembered = WeakIdKeyDictionary()


class View:
    """A tensor that has memory in common with `weight`. Only one that lies `inside` it can follow it."""

    def __init__(self, tensor: Tensor, weight: Tensor) -> None:
        self._weight, self._tensor = weakref.ref(weight), weakref.ref(tensor)
        (start, end), (first, last) = swap.span(tensor), swap.span(weight)
        self.inside = first <= start and end <= last and tensor.dtype == weight.dtype
        self._layout = tensor.shape, tensor.stride(), int(tensor.storage_offset() - weight.storage_offset())
        self._weight_layout = _layout_of(weight)

    @property
    def tensor(self) -> Tensor | None:
        return self._tensor()

    @property
    def weight(self) -> Tensor | None:
        return self._weight()

    def is_converted(self) -> bool:
        """Whether the weight has changed its dtype, device or layout."""
        with swap.unobserved():
            return (weight := self.weight) is None or _layout_of(weight) != self._weight_layout

    def is_parted(self) -> bool:
        tensor, weight = self.tensor, self.weight
        return tensor is None or weight is None or self.is_converted() or storage_id(tensor) != storage_id(weight)

    def follow(self) -> None:
        """After the weight got other memory, or lost it. If it was also converted, the two part, as in torch."""
        tensor, weight = self.tensor, self.weight
        if tensor is None or weight is None or not self.inside or self.is_converted():
            return
        with swap.unobserved():
            if isinstance(weight, Placeholder):
                if tensor.grad_fn is None:
                    drop(tensor, weight.label)
                return
            shape, strides, offset = self._layout
            moved = weight.detach().as_strided(shape, strides, int(weight.storage_offset()) + offset)
            if is_placeholder(tensor):
                fill(tensor, moved)
            else:
                tensor.data = moved


def _layout_of(weight: Tensor) -> tuple[object, ...]:
    return weight.shape, weight.stride(), weight.dtype, weight.device


def remember(view: View) -> None:
    """For `views_following`. A view that has become a placeholder could not be found again."""
    known = _remembered.setdefault(view.weight, [])
    if all(other.tensor is not view.tensor for other in known):
        known.append(view)


def remembered(weight: Tensor) -> list[Tensor]:
    return [tensor for view in _remembered.get(weight, ()) if (tensor := view.tensor) is not None]


@contextlib.contextmanager
def views_following(weight: Tensor) -> Iterator[None]:
    """Around filling or dropping a weight."""
    if (views := _remembered.get(weight)) and not is_placeholder(weight):
        views[:] = [view for view in views if not view.is_parted()]
    yield
    for view in views or ():
        view.follow()


def find_views(weights: Sequence[Tensor]) -> list[View]:
    """The other tensors that overlap the weights. The heap is searched only if a storage has other users."""
    with swap.unobserved():
        by_storage: dict[int, list[Tensor]] = {}
        for weight in filter(_has_memory, weights):
            by_storage.setdefault(storage_id(weight), []).append(weight)
        # The storage's Python object is a user too.
        shared = {
            key: found
            for key, found in by_storage.items()
            if len(found) > 1 or storage_use_count(found[0].untyped_storage()) > 2
        }
        return [
            View(tensor, weight)
            for tensor in (swap.instances(Tensor) if shared else ())
            if _has_memory(tensor)
            for weight in shared.get(storage_id(tensor), ())
            if tensor is not weight and swap.overlap(tensor, weight)
        ]


def _has_memory(tensor: Tensor) -> bool:
    return not swap.is_dispatch_subclass(tensor) and tensor.layout == torch.strided and bool(storage_id(tensor))
