"""Compiled modules under ZeRO-3. Their kernels need memory, so for each call their sharded weights are plain tensors.

What the call saves of those for the backward pass is turned back into sharded views, so they are freed all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import is_compiled
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.tensors.sharded_weight import gathered, is_sharded
from lightning_pp.tensors.swap import span, unobserved
from lightning_pp.utils.torch_compat import call_attribute, own_parameters, saved_tensors_hooks, storage_id, version_of


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return gathered(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:  # type: ignore[override]
        return gradient


class PlainWeights(Wrapper):
    """`is_recorded` says whether calls go on the tape now, which knows a weight by its identity."""

    def __init__(self, module: nn.Module, is_recorded: Callable[[], bool]) -> None:
        super().__init__(module, call_attribute(module))
        self._is_recorded = is_recorded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_recorded():
            return self.inner(*args, **kwargs)
        tables = map(own_parameters, self._module.modules())
        places = [(table, name, weight) for table in tables for name, weight in table.items() if is_sharded(weight)]
        pairs = {id(weight): (weight, _Gather.apply(weight)) for _, _, weight in places}
        try:
            for table, name, weight in places:
                table[name] = pairs[id(weight)][1]
            with _saving_views(pairs):
                output = self.inner(*args, **kwargs)
            for name in (name for _, name, weight in places if version_of(pairs[id(weight)][1])):
                raise UnsupportedError(
                    f"A compiled `{type(self._module).__name__}` changes its `{name}` in place, which cannot reach the "
                    "shards of `sharding_stage=3`. Change it outside the compiled module."
                )
            return output
        finally:
            pairs.clear()
            for table, name, weight in places:
                table[name] = weight


def compiled_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    if is_compiled(module):
        yield module
    else:
        for child in module.children():
            yield from compiled_modules(child)


def _saving_views(pairs: dict[int, tuple[Tensor, Tensor]]) -> torch.autograd.graph.saved_tensors_hooks:
    """`pairs` has each sharded weight and its plain twin. An activation checkpoint around the call goes on working."""
    outer: Any = saved_tensors_hooks()

    def pack(tensor: Tensor) -> Any:
        with unobserved():
            tensor = next(_as_views(tensor, pairs), tensor)
            if not outer:
                return tensor.detach(), version_of(tensor)
        return outer[0](tensor)

    def unpack(packed: Any) -> Tensor:
        if not outer and version_of(packed[0]) != packed[1]:  # Under hooks, autograd does not check that.
            raise RuntimeError("A tensor that is needed for the backward pass has been changed in place.")
        tensor = outer[1](packed) if outer else packed[0]
        return gathered(tensor) if is_sharded(tensor) else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _as_views(tensor: Tensor, pairs: dict[int, tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    storage = storage_id(tensor)
    for weight, plain in pairs.values():
        if storage == storage_id(plain) and tensor.dtype == plain.dtype and tensor.numel():
            (start, end), (first, last) = span(tensor), span(plain)
            if first <= start and end <= last:
                yield weight.as_strided(tensor.shape, tensor.stride(), (start - first) // tensor.itemsize)
