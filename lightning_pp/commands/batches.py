"""The batches that the commands work on: the first of the user's data, or one made from shapes."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_pp.microbatch.cutter import children
from lightning_pp.utils.trees import rebuild

_TENSOR = re.compile(r"(?:([^=\s]+) *= *)?(\d+(?: *[x*] *\d+)*)(?: *: *(?:torch\.)?(\w+))?", re.IGNORECASE)
_EXAMPLES = "`64x3x224x224,64:int64` for a pair, or `input_ids=8x4096:int64,labels=8x4096:int64` for a dict"


def first_batches(loader: Any, count: int, package: Any) -> list[Any]:
    """Up to `count` batches, from anything that `train_dataloader` may return. `package` is the model's Lightning."""
    combined = package.utilities.CombinedLoader
    loaders = list(loader.values()) if isinstance(loader, Mapping) else loader
    if isinstance(loaders, list | tuple) and any(isinstance(item, torch.utils.data.DataLoader) for item in loaders):
        loader = combined(loader, "max_size_cycle")
    found = (item[0] for item in loader) if isinstance(loader, combined) else loader
    taken = [copy.deepcopy(batch) for batch in itertools.islice(found, count)]
    if not taken:
        raise ValueError("The training data has no batches. Check its size against `batch_size` and `drop_last`.")
    return taken


def parse_batch(text: str) -> Any:
    """Meta tensors with the shapes in `text`: one alone, a list or, if they have names, a dict."""
    names, tensors = [], []
    for item in text.split(","):
        found = _TENSOR.fullmatch(item.strip())
        dtype = getattr(torch, (found[3] or "float32").lower(), None) if found else None
        shape = [int(size) for size in re.findall(r"\d+", found[2])] if found else []
        if not found or not isinstance(dtype, torch.dtype) or 0 in shape:
            raise ValueError(f"`batch` has {item.strip()!r}, which is not a shape and a dtype. Write {_EXAMPLES}.")
        names.append(found[1])
        tensors.append(torch.empty(shape, dtype=dtype, device="meta"))
    if not any(names):
        return tensors if tensors[1:] else tensors[0]
    if len(set(names) - {None}) < len(names):
        raise ValueError(f"`batch` is {text!r}. Give each tensor a name of its own, or none: {_EXAMPLES}.")
    return dict(zip(names, tensors, strict=True))


def as_given_to_step(batch: Any, dtype: torch.dtype | None) -> Any:
    """A copy, with floating tensors in `dtype`. Integers that have only a shape become ones, so nothing is masked."""
    if not isinstance(batch, Tensor):
        items = children(batch)
        return batch if items is None else rebuild(batch, [(key, as_given_to_step(item, dtype)) for key, item in items])
    if batch.is_floating_point():
        return batch.to("cpu", dtype, copy=True)
    return torch.ones(batch.shape, dtype=batch.dtype) if batch.is_meta else batch.to("cpu", copy=True)
