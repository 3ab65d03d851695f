"""Putting the results of a batch's micro-batches together."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.microbatch.cutter import children
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.trees import rebuild


def mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted mean. A value without weight does not count, even if it is NaN."""
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    total = sum(weight for _, weight in pairs)
    first = next((value for value in values if isinstance(value, Tensor)), None)
    if first is None:
        return sum(value * (weight / total) for value, weight in pairs) if pairs else 0.0
    dtype = first.dtype if first.is_floating_point() else torch.float32
    wide = widened(dtype)
    result = torch.zeros_like(first, dtype=wide)
    for value, weight in pairs:
        result.add_(value.detach() if isinstance(value, Tensor) else value, alpha=weight / total)
    return result.to(dtype)


def merge(values: Sequence[Any], weights: Sequence[float], sizes: Sequence[int]) -> Any:
    """One batch's output. Rows are joined, floats are averaged and counts are added."""
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        kept = [index for index, value in enumerate(values) if value is not None]
        if len(kept) == len(values):
            return list(values)
        return merge([values[i] for i in kept], [weights[i] for i in kept], [sizes[i] for i in kept])
    if isinstance(first, Tensor):
        return _merge_tensors([value.detach() for value in values], weights, sizes)
    if isinstance(first, (np.ndarray, np.number)) and first.dtype.kind in "biuf":
        merged = _merge_tensors([torch.as_tensor(value) for value in values], weights, sizes)
        return merged.numpy()[()] if isinstance(merged, Tensor) else list(values)
    if isinstance(first, bool) or first is None or isinstance(first, str):
        return first if all(value == first for value in values) else list(values)
    if isinstance(first, numbers.Integral):
        constant = all(value == first for value in values) and list(values) != list(sizes)
        return first if constant else sum(values)
    if isinstance(first, numbers.Real):
        return mean(values, weights)
    return _merge_containers(values, weights, sizes)


def _merge_tensors(values: list[Tensor], weights: Sequence[float], sizes: Sequence[int]) -> Any:
    first = values[0]
    if any(value.shape[1:] != first.shape[1:] or value.dim() != first.dim() for value in values):
        return values
    if first.dim() and (
        any(len(value) != len(first) for value in values)
        or all(len(value) % size == 0 for value, size in zip(values, sizes, strict=True))
    ):
        return torch.cat(values)
    return mean(values, weights) if first.is_floating_point() else torch.stack(values).sum(0)


def _merge_containers(values: Sequence[Any], weights: Sequence[float], sizes: Sequence[int]) -> Any:
    first = values[0]
    tables = [children(value) for value in values]
    if tables[0] is None:
        return first if all(value is first for value in values) else list(values)
    if isinstance(first, (list, tuple)) and not hasattr(first, "_fields"):
        lengths = [len(value) for value in values]
        per_row = lengths == list(sizes) and not any(isinstance(item, Tensor) and item.dim() for item in first)
        if per_row or len(set(lengths)) > 1:
            return type(first)(item for value in values for item in value)
    found = [dict(table or ()) for table in tables]
    keys = dict.fromkeys(key for table in found for key in table)
    return rebuild(first, [(key, merge([table.get(key) for table in found], weights, sizes)) for key in keys])
