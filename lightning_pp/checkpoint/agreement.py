"""Runs local work so that a failure on one rank raises on all, instead of leaving the others waiting."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.errors import CheckpointError, CheckpointNotFoundError

T = TypeVar("T")
Record = TypeVar("Record", bound=tuple[object, ...])
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size, torch.Tensor)


def share(group: ProcessGroup, action: str, work: Callable[[], T]) -> list[T]:
    """Give every rank each rank's plain result of `work`, or raise on all. `work` must run no collective."""
    cause = None
    try:
        report: tuple[str | None, Any] = (None, require_plain(work(), "a value"))
    except Exception as error:
        cause, report = error, (describe(error), isinstance(error, CheckpointNotFoundError))
    reports = all_gather_values(report, group)
    for rank, (problem, is_missing) in enumerate(reports):
        if problem is not None:
            kind = CheckpointNotFoundError if is_missing else CheckpointError
            raise kind(f"Cannot {action} (on rank {rank}): {problem}") from cause
    return [result for _, result in reports]


def share_records(
    group: ProcessGroup, action: str, kind: Callable[..., Record], work: Callable[[], Iterable[Record]]
) -> list[list[Record]]:
    """`share` for named tuples of class `kind`. They travel as plain tuples, since ranks decode only builtins."""
    reports = share(group, action, lambda: [tuple(record) for record in work()])
    return [[kind(*fields) for fields in report] for report in reports]


def on_rank_zero(group: ProcessGroup, action: str, work: Callable[[], None]) -> None:
    """Run `work` on rank 0. If it fails, raise on all ranks."""
    share(group, action, lambda: work() if group.rank() == 0 else None)


def agree(group: ProcessGroup, action: str, work: Callable[[], T]) -> T:
    """Give this rank its own result of `work` if all ranks succeed, or raise on all."""
    results: list[T] = []
    share(group, action, lambda: results.append(work()))
    return results.pop()


def describe(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    # torch.save reports a full disk as a RuntimeError about file positions.
    if isinstance(error.__context__, OSError) and not isinstance(error, OSError):
        text += f" ({error.__context__})"
    return text


def require_plain(value: T, what: str) -> T:
    """Refuse here what a peer could not decode, while the failure can still be shared."""
    parts: Any = value
    if type(value) in (dict, OrderedDict, list, tuple, set):
        for part in parts.items() if isinstance(value, dict) else parts:
            require_plain(part, what)
    elif type(value) not in _PLAIN and not (type(value) is bytes and value):
        raise CheckpointError(
            f"{what} holds a {type(value).__name__}, which is not sent between ranks. "
            "Keep it in tensors, numbers, strings, lists and dicts."
        )
    return value
