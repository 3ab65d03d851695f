"""A rough, repeatable cost for a torch call, in floating-point operations of a large matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lightning_pp.utils.torch_compat import is_alias

_ELEMENT_COST = 30  # Anything else is bound by memory.
_PASSES = {"cross_entropy": 3, "log_softmax": 2, "softmax": 2, "gelu": 2, "layer_norm": 2, "dropout": 3}
_CONVOLUTIONS = (f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))

LINEAR_CALLS = frozenset(
    {"linear", "matmul", "__matmul__", "mm", "addmm", "embedding", "multi_head_attention_forward", *_CONVOLUTIONS}
)
"""The calls whose weight gradients can be computed apart from the others."""


def cost_of(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
    outputs = [out for out in outputs if not any(is_alias(out, tensor) for tensor in inputs)]
    if not outputs:
        return 0.0
    matrices = sum(t.numel() for t in inputs if isinstance(t, nn.Parameter) and t.dim() == 2)
    shapes = [(tensor.numel(),) if tensor.is_nested else tensor.shape for tensor in inputs]
    return cost_by_shapes(name, shapes, outputs[0].numel(), matrices)


def cost_by_shapes(name: str, inputs: Sequence[Sequence[int]], size: int, matrices: int) -> float:
    """`size` is the number of elements in the result, and `matrices` that in the inputs which are weight matrices."""
    if len(inputs) > 1 and inputs[0] and inputs[1]:
        first, second = inputs[:2]
        if name in ("linear", "matmul", "__matmul__", "mm", "bmm"):
            return 2.0 * size * first[-1]
        if name in ("addmm", "baddbmm"):
            return 2.0 * size * second[-1]
        if name.startswith("conv") and len(second) > 2:
            return 2.0 * (math.prod(first) if "transpose" in name else size) * math.prod(second[1:])
        if name == "scaled_dot_product_attention" and len(second) > 1:
            return 4.0 * math.prod(first) * second[-2]
        if name == "einsum":
            return 2.0 * math.sqrt(math.prod(first) * math.prod(second) * size)
        if name.startswith("embedding"):
            return _ELEMENT_COST * size
        if matrices and len(inputs) > 2 and len(first) > 1:  # A fused layer: attention, or a recurrent one.
            return 2.0 * math.prod(first[:-1]) * matrices
    return float(_ELEMENT_COST * _PASSES.get(name, 1) * max(size, math.prod(inputs[0]) if inputs else 0))
