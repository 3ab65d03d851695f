"""The `.grad` of tensors that are not the model's weights. Each rank computes a part, and all ranks get the sum."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.serialization import pack_tensor, unpack_tensor

LATE_HOOK = "lightning_pp.late_hook"
"""In the `metadata` of a node that has a hook of its output's, which a later stage has registered."""

_Hook = tuple[Callable[..., Any], RemovableHandle]


class OtherGradients:
    """For one batch on one rank. Ranks know a tensor by the calls that it went into."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, weakref.ref[Tensor]] = {}
        self._leaves: dict[int, tuple[weakref.ref[Tensor], list[Hashable]]] = {}
        self._retaining: dict[Hashable, _Hook] = {}
        self._calls: Counter[Hashable] = Counter()
        self._sums: dict[Hashable, tuple[list[Hashable], Tensor]] = {}

    def note_leaf(self, leaf: Tensor, call: Hashable) -> None:
        """A leaf that is older than the step, such as a perturbation that a hook updates."""
        self._calls[call] += 1
        self._tensors[key := (call, self._calls[call])] = ref = weakref.ref(leaf)
        if id(leaf) not in self._leaves or self._leaves[id(leaf)][0]() is not leaf:
            self._leaves[id(leaf)] = ref, []
        self._leaves[id(leaf)][1].append(key)

    def retain(self, tensor: Tensor, key: Hashable) -> Callable[[Tensor], None]:
        """Returns the hook for the rank that made the tensor."""
        ref = self._tensors[key] = weakref.ref(tensor)
        return lambda gradient: None if ref() is None else self._add([key], gradient.detach().clone())

    def keep_last(self, key: Hashable, register: Callable[[Any], RemovableHandle], retaining: _Hook | None) -> None:
        """A tensor has a new hook. Unless that is the `retaining` one, the one that is goes behind it."""
        if (earlier := self._retaining.pop(key, None)) is not None:
            earlier[1].remove()
            retaining = retaining or (earlier[0], register(earlier[0]))
        if retaining is not None:
            self._retaining[key] = retaining

    def _add(self, keys: list[Hashable], gradient: Tensor) -> None:
        self._sums[keys[0]] = keys, gradient + self._sums[keys[0]][1] if keys[0] in self._sums else gradient

    def collecting(self) -> contextlib.AbstractContextManager[None]:
        """Around a backward pass, which leaves `.grad` as it was."""
        return self._collecting() if self._leaves else contextlib.nullcontext()

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        leaves = [(leaf, keys, leaf.grad) for ref, keys in self._leaves.values() if (leaf := ref()) is not None]
        for leaf, _, _ in leaves:
            leaf.grad = None
        try:
            yield
        finally:
            for leaf, keys, before in leaves:
                if leaf.grad is not None:
                    self._add(keys, leaf.grad)
                leaf.grad = before

    def share(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks of the pipeline together, which add in the same order."""
        own = [
            (keys, *pack_tensor(part.to_dense())) for keys, part in self._sums.values() if self._find(keys) is not None
        ]
        self._sums.clear()
        for keys, layout, data in (part for parts in all_gather(own) for part in parts):
            if (tensor := self._find(keys)) is not None:
                gradient = unpack_tensor(layout, [data]).to(tensor.device)
                before = tensor.grad if tensor.is_leaf else None
                tensor.grad = gradient if before is None else before + gradient

    def _find(self, keys: list[Hashable]) -> Tensor | None:
        return next((self._tensors[key]() for key in keys if key in self._tensors), None)
