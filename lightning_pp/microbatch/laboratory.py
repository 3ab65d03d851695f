"""The conditions of a trial: draws are fixed, writes to older tensors can be undone, and results are sampled."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Address, Args, Function, Kwargs, Obstacle, TorchCall
from lightning_pp.microbatch.draws import fixed_draw
from lightning_pp.microbatch.journal import Journal
from lightning_pp.replay.refs import is_here
from lightning_pp.tensors.meta_ops import written_by
from lightning_pp.tensors.swap import is_dispatch_subclass
from lightning_pp.utils.dtypes import HALF
from lightning_pp.utils.torch_compat import (
    DisableTorchDispatch,
    DisableTorchFunction,
    EagerDispatchMode,
    OpOverload,
    schema_of,
    storage_key,
)
from lightning_pp.utils.trees import tensors_in

Samples = dict[int | None, np.ndarray]
"""Some values of a tensor, as a matrix with a line for each row, by the dimension that was taken for the rows.

There are thousands, and a tensor would take several times the memory of so few values.
"""

NUDGE = 101
_PER_DIMENSION = 5


class Note(enum.IntEnum):
    """What a trial has found out about a call, beyond its shapes."""

    RANDOM = enum.auto()
    DYNAMIC = enum.auto()  # Its result's shape depends on the data.
    COUPLED = enum.auto()  # A row's result depends on the other rows.
    POSITIONAL = enum.auto()  # It numbers the rows.
    PLAIN = enum.auto()  # It must not be rewritten.


class Laboratory(EagerDispatchMode):
    """`names` says, by `id`, what to call the tensors that are known to outlive a step.

    Attributes:
        written: The first write that a part cannot make for the batch. With `strict`, the step is stopped before it.
        nudged: The reads of totals to which the first row adds `NUDGE`, so that they differ between micro-batches.
    """

    def __init__(self, names: Mapping[int, tuple[Tensor, str]], nudged: Collection[Address], *, strict: bool) -> None:
        super().__init__()
        self.notes: dict[Address, set[Note]] = {}
        self.written: str | None = None
        self.half = self.drew = self._writes_allowed = False
        self.nudged, self._strict, self._names, self._journal = nudged, strict, names, Journal()
        self._samples: dict[Address, list[Samples]] | None = None
        self._older: dict[int, tuple[torch.UntypedStorage, str]] = {}
        self._address: Address | None = None
        for tensor, name in names.values():
            self._register(tensor, name)

    def start_sampling(self) -> dict[Address, list[Samples]]:
        """From here on, the returned table gets samples of the outputs of each call that this rank computes."""
        self._samples = {}
        return self._samples

    @contextlib.contextmanager
    def allowing_writes(self) -> Iterator[None]:
        """For a metric, whose state is in older tensors and is restored by `MetricGuard`."""
        self._writes_allowed = True
        try:
            yield
        finally:
            self._writes_allowed = False

    def close(self) -> None:
        """Undo the writes, and let go of the storages, which the sharded optimizer is about to replace."""
        self._journal.undo()
        self._older.clear()

    def _register(self, tensor: Tensor, name: str) -> None:
        if is_here(tensor) and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self._older.setdefault(storage_key(storage), (storage, name))

    def before(
        self, name: str, args: Args, kwargs: Kwargs, label: Callable[[Tensor], object], *, followed: bool
    ) -> None:
        """Every rank comes here before each torch call. A tensor without a `label` is older than the step."""
        if self._writes_allowed:
            return
        if name == "retain_grad":
            self._object("the step keeps an activation's gradient (`retain_grad`), which would be one part's")
        if name == "data=" and label(args[0]) is None:
            self._write(self._names.get(id(args[0]), (None, "a tensor"))[1])
            self._journal.save_binding(args[0])
        if followed:
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) not in self._names and label(tensor) is None and not tensor.requires_grad:
                    self._register(tensor, "a tensor that is older than the step")

    def observed(self, call: TorchCall, function: Function, rows: int, dims: tuple[int | None, ...] | None) -> Function:
        """`function`, with notes and samples taken. Without `dims`, any dimension may turn out to be the rows."""

        def observe(*args: Any, **kwargs: Any) -> Any:
            self._address = call.address
            try:
                result = function(*args, **kwargs)
            finally:
                self._address = None
            outputs = call.outputs(result)
            self.half |= any(tensor.dtype in HALF for tensor in outputs)
            if self._samples is not None and (dims is None or len(dims) == len(outputs)):
                with DisableTorchDispatch(), DisableTorchFunction():
                    self._samples[call.address] = [
                        _sample(tensor, rows, None if dims is None else [dims[at]]) for at, tensor in enumerate(outputs)
                    ]
            return result

        return observe

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            name = operator.overloadpacket.__name__
            if not self._writes_allowed and (schema_of(operator).is_mutable or "batch_norm" in name):
                self._guard(operator, args, kwargs)
            if torch.Tag.dynamic_output_shape in operator.tags and (
                name != "index" or any(index is not None and index.dtype == torch.bool for index in args[1])
            ):
                self._note(Note.DYNAMIC)
            if torch.Tag.nondeterministic_seeded in operator.tags:
                self._note(Note.RANDOM)
                self.drew = True
                return fixed_draw(operator, args, kwargs)
            result = operator(*args, **kwargs)
            return result.zero_() if self._address is not None and "empty" in name else result

    def _note(self, note: Note) -> None:
        if self._address is not None:
            self.notes.setdefault(self._address, set()).add(note)

    def _guard(self, operator: OpOverload, args: Args, kwargs: Kwargs) -> None:
        for tensor in written_by(operator, args, kwargs):
            dense = is_here(tensor) and tensor.layout is torch.strided
            if dense and (older := self._older.get(storage_key(tensor.untyped_storage()))) is not None:
                self._write(older[1])
                self._journal.save(tensor)

    def _write(self, name: str) -> None:
        self._object(f"the step changes {name} in place")

    def _object(self, reason: str) -> None:
        self.written = self.written or reason
        if self._strict:
            raise Obstacle(self.written)


def _sample(tensor: Tensor, rows: int, dims: list[int | None] | None) -> Samples:
    if is_dispatch_subclass(tensor) or tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return {}
    tensor, samples = tensor.detach(), {}
    for dim in [None, *range(tensor.ndim)] if dims is None else dims:
        if dim is not None and (dim >= tensor.ndim or tensor.shape[dim] % rows):
            continue
        lines = tensor[None] if dim is None else tensor.unflatten(dim, (rows, -1)).movedim(dim, 0)
        lines = lines[(slice(None), *(slice(None, None, -(-size // _PER_DIMENSION)) for size in lines.shape[1:]))]
        lines = lines.real + lines.imag if lines.is_complex() else lines
        samples[dim] = np.array(lines.to("cpu", torch.float64).reshape(len(lines), -1).tolist())
    return samples
