"""Cutting a batch into micro-batches."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.errors import UnsupportedError
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path, rebuild

Rows = slice | list[int]
_ARRAYS = (Tensor, np.ndarray)


class UncuttableError(UnsupportedError):
    """It is not clear what the batch's rows are."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"The batch cannot be cut into micro-batches: {reason}. Use `num_microbatches=1`, and fill the pipeline "
            "with `overlap_accumulation=True` and the Trainer's `accumulate_grad_batches`."
        )


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """In a batch any mapping is a container too, and so is an object that has a tensor as an attribute."""
    if isinstance(value, Mapping):
        return list(value.items())
    if (items := trees.children(value)) is not None:
        return items
    items = trees.children(value, objects=True) or []
    return items if any(isinstance(item, Tensor) for _, item in items) else None


def arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, _ARRAYS):
        yield value
    else:
        for _, item in children(value) or ():
            yield from arrays(item)


def tensors(value: Any) -> list[Tensor]:
    return [array for array in arrays(value) if isinstance(array, Tensor)]


def sizes_of(rows: int, count: int) -> list[int]:
    """The sizes of `min(count, rows)` parts, as `torch.tensor_split` makes them."""
    count = max(min(count, rows), 1)
    return [rows // count + (index < rows % count) for index in range(count)]


class Cutter:
    """Cuts every tensor and array along dimension 0, and every list that has an item for each row.

    A list can have as many items as rows by chance, such as three class names in a last batch of three. So what an
    earlier batch has shown about a list is remembered.
    """

    def __init__(self) -> None:
        self._per_row: dict[Path, bool] = {}

    def cut(self, batch: Any, count: int) -> tuple[list[Any], list[int]]:
        """The micro-batches and their rows."""
        rows = self.rows(batch)
        sizes = sizes_of(rows, count)
        bounds: list[Rows] = [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        parts = self._cut(batch, (), rows, bounds)
        return (parts if len(sizes) > 1 else [batch]), sizes

    def take(self, batch: Any, rows: list[int]) -> Any:
        """A batch with copies of these rows."""
        return self._cut(batch, (), self.rows(batch), [rows, rows])[0]

    def leaves(self, part: Any, batch: Any, twin: Any, path: Path = ()) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The tensors that `part` has of its own, each with the one of all rows in `twin`, a copy of `batch`.

        For a tensor in a list with an item for each row, there is none.
        """
        if part is batch:
            return
        if isinstance(part, Tensor):
            yield part, twin
        elif isinstance(part, (list, tuple)) and self._per_row.get(path) and (len(part) != len(batch) or path):
            yield from ((tensor, None) for tensor in tensors(part))
        else:
            for (key, item), (_, whole), (_, other) in zip(
                *(children(v) or () for v in (part, batch, twin)), strict=False
            ):
                yield from self.leaves(item, whole, other, (*path, key))

    def rows(self, batch: Any) -> int:
        # A tensor in an inner list may be one row's own, so only the others can tell.
        if lengths := [array.shape[0] for array in _unlisted(batch, top=True) if array.ndim]:
            return next((length for length in lengths if length != 1), 1)
        counts = {len(value) for value in _lists(batch)}
        # The batches of several loaders, such as `{"a": [x, y], "b": [x, y]}`.
        lists = list(batch.values()) if isinstance(batch, Mapping) else []
        if lists and all(isinstance(value, (list, tuple)) and len(tensors(value)) == len(value) for value in lists):
            sizes = {tensor.shape[0] if tensor.ndim else 0 for tensor in tensors(batch)}
            known = all(self._per_row.get((key,)) is False for key in batch)
            if len(sizes) == 1 and (known or min(sizes) > max(counts, default=0)):
                return sizes.pop()
        if len(counts) != 1 or any(True for _ in arrays(batch)):
            raise UncuttableError("it has no tensor outside lists whose first dimension is its rows")
        return counts.pop()

    def _cut(self, value: Any, path: Path, rows: int, bounds: list[Rows]) -> list[Any]:
        if isinstance(value, _ARRAYS):
            if not value.ndim or value.shape[0] == 1 != rows:
                return [value] * len(bounds)
            if value.shape[0] != rows and len(bounds) > 1:
                raise UncuttableError(f"`{_name(path)}` has {value.shape[0]} rows where other tensors have {rows}")
            return [_rows_of(value, chosen) for chosen in bounds]
        items = children(value)
        if items is None:
            return [value] * len(bounds)
        if isinstance(value, (list, tuple)) and not hasattr(value, "_fields") and self._is_per_row(value, path, rows):
            return [value[at] if isinstance(at, slice) else type(value)(value[row] for row in at) for at in bounds]
        if not isinstance(value, (list, tuple, Mapping)) and not dataclasses.is_dataclass(value) and len(bounds) > 1:
            raise UncuttableError(f"`{_name(path)}` is a {type(value).__name__}, whose rows are unknown")
        columns = [self._cut(item, (*path, key), rows, bounds) for key, item in items]
        if all(part is item for column, (_, item) in zip(columns, items, strict=True) for part in column):
            return [value] * len(bounds)
        keys = [key for key, _ in items]
        return [rebuild(value, list(zip(keys, parts, strict=True))) for parts in zip(*columns, strict=True)]

    def _is_per_row(self, value: Any, path: Path, rows: int) -> bool:
        if len(value) != rows:
            self._per_row.setdefault(path, False)
            return False
        if not self._per_row.get(path, True):
            return False
        # Columns, such as `[inputs, labels]` with two rows, or the tuples into which a loader transposes strings.
        columns = all(_is_column(item, rows) for item in value)
        if columns and (not path or not self._per_row.get(path, False)):
            return False
        self._per_row[path] = True
        return True


def _is_column(value: Any, rows: int) -> bool:
    if isinstance(value, _ARRAYS):
        return bool(value.ndim) and value.shape[0] == rows
    if isinstance(value, (list, tuple)) and not any(True for _ in arrays(value)):
        texts = len(value) == rows and all(isinstance(item, str) for item in value)
        return texts or (bool(value) and all(isinstance(item, tuple) and _is_column(item, rows) for item in value))
    items = children(value)
    return bool(items) and any(_is_column(item, rows) for _, item in items or ())


def _rows_of(value: Any, rows: Rows) -> Any:
    part = value[rows]
    if isinstance(part, Tensor) and not isinstance(rows, slice):
        return part.detach().requires_grad_(part.requires_grad)
    # `.data` has a version counter of its own, so that one micro-batch's in-place edit leaves the others' graphs valid.
    return part.data if isinstance(part, Tensor) and not part.requires_grad else part


def _unlisted(value: Any, top: bool) -> Iterator[Any]:
    if isinstance(value, _ARRAYS):
        yield value
    elif top or not isinstance(value, (list, tuple)) or hasattr(value, "_fields"):
        for _, item in children(value) or ():
            yield from _unlisted(item, top=False)


def _lists(value: Any, top: bool = True) -> Iterator[Any]:
    items = children(value) or []
    nested = any(children(item) is not None for _, item in items)
    if isinstance(value, (list, tuple)) and not (top and nested):
        yield value
    else:
        for _, item in items:
            yield from _lists(item, top=False)


def _name(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def weigh(parts: list[Any], sizes: list[int], weight: Callable[[Any], Any] | None) -> list[float]:
    """Each micro-batch's share of the loss."""
    weights = [float(size) for size in sizes]
    if weight is not None and len(parts) > 1:
        with torch.no_grad():
            weights = [float(weight(part)) for part in parts]
        if not all(0 <= value < float("inf") for value in weights):
            raise ValueError(f"`microbatch_weight` must give finite numbers that are not negative, but gave {weights}.")
    total = sum(weights)
    return [value / total if total else 0.0 for value in weights] if len(parts) > 1 else [1.0]
