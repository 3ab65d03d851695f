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
    size = outputs[0].numel()
    if len(inputs) > 1:
        first, second = inputs[:2]
        if name in ("linear", "matmul", "__matmul__", "mm", "bmm"):
            return 2.0 * size * first.shape[-1]
        if name in ("addmm", "baddbmm"):
            return 2.0 * size * second.shape[-1]
        if name.startswith("conv") and second.dim() > 2:
            return 2.0 * (first.numel() if "transpose" in name else size) * math.prod(second.shape[1:])
        if name == "scaled_dot_product_attention":
            return 4.0 * first.numel() * second.shape[-2]
        if name == "einsum":
            return 2.0 * math.sqrt(first.numel() * second.numel() * size)
        if name.startswith("embedding"):
            return _ELEMENT_COST * size
        matrices = sum(t.numel() for t in inputs if isinstance(t, nn.Parameter) and t.dim() == 2)
        if matrices and len(inputs) > 2 and first.dim() > 1:  # A fused layer: attention, or a recurrent one.
            return 2.0 * math.prod(first.shape[:-1]) * matrices
    return float(_ELEMENT_COST * _PASSES.get(name, 1) * max(size, inputs[0].numel() if inputs else 0))
