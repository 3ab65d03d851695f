"""Running a step on torch's fake tensors, which have shapes and no memory.

A step may read values: it asks whether anything is padded, or routes tokens to experts. So small tensors are real.
Those that come from the batch alone are computed, and integers that come from the weights are computed from random
stand-ins.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import EagerDispatchMode, FakeTensor, FakeTensorMode, own_buffers, own_parameters
from lightning_pp.utils.trees import map_leaves, tensors_in

aten = torch.ops.aten
SMALL = 1 << 20
"""No real tensor is made that has more elements."""
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# What a step's checks of a large tensor expect: that nothing is wrong, and that everything is right.
_VERDICTS = {aten.any.default: False, aten.all.default: True}


class ShapesOnly(EagerDispatchMode):
    """Meta tensors count as fake ones on the CPU, where autocast and fused attention work."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def fake(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with self._fake:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="cpu")

    @contextlib.contextmanager
    def weights(self, model: nn.Module, dtype: torch.dtype | None) -> Iterator[dict[int, Tensor]]:
        """Inside, the model has fake weights, with `dtype` if they are floating. Gives them by the originals' `id`."""
        tables = [table(module) for module in model.modules() for table in (own_parameters, own_buffers)]
        originals, fakes = [dict(table) for table in tables], dict[int, Tensor]()
        for table, name, old in ((t, name, old) for t in tables for name, old in t.items() if old is not None):
            if id(old) not in fakes:
                new = self.fake(old, dtype if old.is_floating_point() else None)
                new = new if _is_inexact(new) or new.numel() > SMALL else _stand_in(new)
                fakes[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            table[name] = fakes[id(old)]
        try:
            yield fakes
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.update(original)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            args, kwargs = map_leaves((args, kwargs), Tensor, lambda t: self.fake(t) if t.is_meta else t)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if func is aten.index.Tensor:
            args = args[0], [index for given in args[1] for index in _without_mask(given)]
        inputs = tensors_in((args, kwargs))
        are_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if are_real and (func.is_view or func is aten.lift_fresh.default or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        if func is not aten.index.Tensor and not _NEEDS_VALUES.isdisjoint(func.tags):
            return _on_stand_ins(func, args, kwargs)
        result = self._on_fakes(func, args, kwargs)
        outputs = tensors_in(result)
        if func.is_view or not _are_small(outputs):
            return result
        if are_real:
            return func(*args, **kwargs)
        if not _are_small(inputs):
            return torch.tensor(_VERDICTS[func]) if func in _VERDICTS else result
        if not all(map(_is_inexact, outputs)):
            with contextlib.suppress(RuntimeError, IndexError):  # The stand-ins may be out of the operator's range.
                real = iter(tensors_in(_on_stand_ins(func, args, kwargs)))
                return map_leaves(result, Tensor, lambda fake: (next(real), fake)[_is_inexact(fake)])
        return result

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """torch knows the shapes of some operators, such as grouped products, only in the dtype of its GPU kernel."""
        with self._fake:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if len(dtypes := {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}) == 1:
                    with contextlib.suppress(RuntimeError):
                        return _cast(func(*_cast(args, torch.bfloat16), **kwargs), *dtypes)
                raise


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return map_leaves(tree, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _are_small(tensors: list[Tensor]) -> bool:
    return all(tensor.numel() <= SMALL for tensor in tensors)


def _stand_in(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor
    if tensor.numel() > SMALL:
        raise UnsupportedError(f"The step's shapes depend on the values of a tensor of shape {tuple(tensor.shape)}")
    return (torch.rand if _is_inexact(tensor) else torch.ones)(tensor.shape, dtype=tensor.dtype)


def _on_stand_ins(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves((args, kwargs), Tensor, _stand_in)
    return func(*args, **kwargs)


def _without_mask(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """The shape of the result then depends on no values."""
    is_mask = index is not None and index.dtype is torch.bool and index.ndim
    return _stand_in(index).nonzero(as_tuple=True) if index is not None and is_mask else (index,)


def gpu_kernels() -> Patches:
    """On a GPU, dropout keeps a byte for each element, and attention stays fused with it."""
    attention, dropout = F.scaled_dot_product_attention, F.dropout

    def fused_attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kw: Any
    ) -> Tensor:
        return attention(query, key, value, attn_mask, 0.0, *args, **kw)

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        fuses = training and 0 < p < 1 and not inplace
        return torch.native_dropout(input, p, True)[0] if fuses else dropout(input, p, training, inplace)

    patches = Patches().set(Patch.DRY_STEP, F, "scaled_dot_product_attention", fused_attention)
    return patches.set(Patch.DRY_STEP, F, "dropout", fused_dropout)
