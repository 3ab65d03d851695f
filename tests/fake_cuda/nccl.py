"""An "nccl" backend for the fake device, over gloo.

As with NCCL, it takes only dense tensors on this rank's device, ignores tags, and matches operations in order. An
operation runs on its group's own stream. Its outputs hold poison until it has been waited for, and touching its tensors
from a stream that has not waited is a race.

Unlike with NCCL, whatever makes a stream wait for an operation also blocks the host, since kernels run at once.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, distributed_c10d

_POISON = 0xFF
_UNUSED_TAG = 1
_HEADER = 8  # Bytes before each payload, by which ranks see that they have issued the same operation.
_REDUCTIONS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


class Operation(NamedTuple):
    """`name` is as in `torch.distributed`, or "split". `size` is in bytes, and `peer` is a rank of the group."""

    name: str
    group: ProcessGroupNCCL
    size: int = 0
    peer: int | None = None


worst_device = False  # Every operation blocks the host until all of its ranks have issued it.
patience = timedelta(seconds=40)  # After so long, the worst device calls that a deadlock.
_queue = threading.RLock()  # The worst device's only queue. An operation occupies it until it ends.
groups: list[ProcessGroupNCCL] = []  # All that this process has made.
log: list[Operation] = []  # Since the start of the launch.
timed_waits: list[tuple[Operation, timedelta]] = []  # NCCL aborts the group when such a wait expires.


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides torch calls from the modes of the code under test, as those inside a C++ backend are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):  # noqa: SIM117
        with torch.no_grad():
            yield


class Work(dist.Work):
    """An operation under way. Once `transfer` has ended, `deliver` writes the outputs."""

    def __init__(
        self, operation: Operation, transfer: dist.Work, deliver: Callable[[], None], tensors: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.operation, self.tensors = operation, list(tensors)
        self._transfer: dist.Work | None = transfer
        self._deliver: Callable[[], None] | None = deliver
        self._event = operation.group.stream.record_event()
        self._lock = threading.Lock()
        self.outputs: list[Tensor] = []

    def finish(self, timeout: timedelta | None = None) -> None:
        with self._lock:
            transfer, deliver, self._transfer, self._deliver = self._transfer, self._deliver, None, None
            if transfer is None or deliver is None:
                return
            try:
                transfer.wait(timeout or timedelta(0))
                with unobserved():
                    deliver()
            finally:
                self.tensors = []
                self.operation.group.pending.remove(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            timed_waits.append((self.operation, timeout))
        self.operation.group.finish(self, timeout)
        torch.cuda.current_stream().wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        """gloo cannot be asked about a send or a receive, so for those this waits."""
        if (transfer := self._transfer) and self.operation.peer is None and not transfer.is_completed():
            return False
        self.operation.group.finish(self)
        return self._event.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        self.wait()
        future.set_result(self.outputs)
        return future


@dataclass
class GroupOptions:
    is_high_priority_stream: bool = False
    group_name: str = ""
    global_ranks_in_group: list[int] = field(default_factory=list)
    split_from: ProcessGroupNCCL | None = None
    _timeout: timedelta = timedelta(minutes=10)


class ProcessGroupNCCL(dist.ProcessGroup):
    """torch takes this for both the group and its backend. `timeout` is what NCCL's watchdog would be given."""

    Options = GroupOptions
    supports_splitting = True
    supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, size: int, options: GroupOptions) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.options, self.timeout, self._store = options, options._timeout, store
        self.ranks = list(options.global_ranks_in_group or range(size))
        self.stream = torch.cuda.Stream()
        self.pending: list[Work] = []
        self.device: torch.device | None = None
        if options.split_from is not None:
            options.split_from.perform_nocolor_split()
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, self.timeout)
        groups.append(self)

    def __repr__(self) -> str:
        return f"<nccl group {self.group_name} of ranks {self.ranks}>"

    # What torch.distributed asks of a group and of its backend.

    @property
    def group_name(self) -> str:
        return self.options.group_name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cuda")]

    def getBackendName(self) -> str:
        return "nccl"

    def _get_backend(self, device: torch.device) -> ProcessGroupNCCL:
        return self

    def _ignore(self, *args: Any) -> None:
        pass

    _set_sequence_number_for_group = _set_group_name = _set_group_desc = _ignore

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = self.device = device

    def perform_nocolor_split(self, device: torch.device | None = None) -> None:
        """A split is a collective of the parent, for the new group's members and for all others."""
        self._exchange("split", [], [], lambda *_: None).wait()

    def split_group(
        self, ranks: list[int], *, timeout: timedelta, group_name: str, **_: Any
    ) -> ProcessGroupNCCL | None:
        if self.rank() not in ranks:
            self.perform_nocolor_split()
            return None
        options = GroupOptions(False, group_name, [self.ranks[rank] for rank in ranks], self, timeout)
        return ProcessGroupNCCL(
            dist.PrefixStore(group_name, self._store), ranks.index(self.rank()), len(ranks), options
        )

    def get_group_store(self) -> dist.Store:
        return self._store

    def shutdown(self) -> None:
        if self in groups:
            groups.remove(self)

    def abort(self) -> None:
        """gloo has no abort, but it closes all of a group's connections when a wait times out."""
        self.shutdown()
        for peer in set(range(self.size())) - {self.rank()}:
            with contextlib.suppress(RuntimeError), unobserved():
                self._gloo.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    # Issuing and finishing

    def finish(self, last: Work | None = None, timeout: timedelta | None = None) -> None:
        """Finish the operations up to `last`, or all of them. They share a stream, so they end in order."""
        pending = list(self.pending)
        if last is None or last in pending:
            for work in pending if last is None else pending[: pending.index(last) + 1]:
                work.finish(timeout)

    def _borrow(self, name: str, tensor: Tensor, *, writes: bool) -> Tensor:
        """Check a tensor as NCCL does, and return its memory, flat and on the host."""
        if not tensor.is_cuda:
            raise RuntimeError(f"{name}: No backend type associated with device type {tensor.device.type}")
        self.device = self.device or tensor.device
        if tensor.device != self.device:
            raise RuntimeError(f"{name}: a tensor is on {tensor.device}, but this group is bound to {self.device}")
        if tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
            raise TypeError(f"{name}: Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        host = torch.ops.fake_cuda.borrow(tensor, self.stream.stream_id, writes, f"NCCL's {name}")
        if not torch.ops.aten.is_non_overlapping_and_dense(host):
            raise ValueError(f"{name}: Tensors must be non-overlapping and dense")
        tensor.record_stream(self.stream)
        flat = host.as_strided([host.numel()], [1])
        for work in list(self.pending):  # The stream orders it after an earlier operation on the same memory.
            if any(_overlap(flat, other) for other in work.tensors):
                self.finish(work)
        return flat

    def _issue(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        start: Callable[[Tensor, list[Tensor]], tuple[dist.Work, Callable[[], None]]],
        peer: int | None = None,
    ) -> Work:
        """`start` gets a copy of the inputs' bytes, and the outputs. It returns `Work`'s `transfer` and `deliver`."""
        with unobserved():
            self.stream.wait_stream(torch.cuda.current_stream())
            sources = [self._borrow(name, tensor, writes=False) for tensor in inputs]
            targets = [self._borrow(name, tensor, writes=True) for tensor in outputs]
            size = max(sum(tensor.nbytes for tensor in side) for side in (sources, targets))
            log.append(operation := Operation(name, self, size, peer))
            header = _header(name if peer is None else "send", size)
            transfer, deliver = start(torch.cat([header, *(source.view(torch.uint8) for source in sources)]), targets)
            for target in targets:
                target.view(torch.uint8).fill_(_POISON)
            self.pending.append(work := Work(operation, transfer, deliver, [*sources, *targets]))
            work.outputs = list(outputs)
        if worst_device:
            try:
                with _queue:
                    self.finish(work, patience)
            except RuntimeError as error:
                error.args = (f"Deadlock in {operation}: {error}",) if "Timed out" in str(error) else error.args
                raise
        return work

    def _exchange(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        combine: Callable[[list[Tensor]], Tensor | None],
    ) -> Work:
        """Every collective is an all-gather, so none ends before all ranks have issued it.

        `combine` gets each rank's inputs as one flat tensor, and returns this rank's outputs as one.
        """
        dtype = inputs[0].dtype if inputs else torch.uint8

        def start(own: Tensor, targets: list[Tensor]) -> tuple[dist.Work, Callable[[], None]]:
            parts = [torch.empty_like(own) for _ in range(self.size())]

            def deliver() -> None:
                if not all(part[:_HEADER].equal(own[:_HEADER]) for part in parts):
                    raise RuntimeError(f"{name} on {self} met another operation, or another size, on another rank")
                if targets and (result := combine([part[_HEADER:].clone().view(dtype) for part in parts])) is not None:
                    for target, values in zip(targets, result.split([len(t) for t in targets]), strict=True):
                        target.copy_(values)

            return self._gloo.allgather([parts], [own]), deliver

        return self._issue(name, inputs, outputs, start)

    # Operations

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        def start(message: Tensor, _: list[Tensor]) -> tuple[dist.Work, Callable[[], None]]:
            return self._gloo.send([message], peer, 0), lambda: None

        return self._issue("send", tensors, [], start, peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        def start(header: Tensor, targets: list[Tensor]) -> tuple[dist.Work, Callable[[], None]]:
            message = header.new_empty(_HEADER + targets[0].nbytes)

            def deliver() -> None:
                if not message[:_HEADER].equal(header):
                    raise RuntimeError(f"recv on {self} met a send of another size")
                targets[0].view(torch.uint8).copy_(message[_HEADER:])

            return self._gloo.recv([message], peer, 0), deliver

        return self._issue("recv", [], tensors, start, peer)

    def barrier(self, opts: Any = None) -> Work:
        work = self._exchange("barrier", [], [], lambda parts: None)
        work.wait()
        torch.cuda.current_stream().synchronize()
        return work

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        root = opts if isinstance(opts, int) else opts.rootRank
        return self._exchange("broadcast", tensors, [] if root == self.rank() else tensors, lambda parts: parts[root])

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._exchange("all_reduce", tensors, tensors, _reduction(opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._exchange("reduce", tensors, tensors if opts.rootRank == self.rank() else [], _reduction(opts))

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:
        return self._exchange("all_gather", tensors, outputs[0], torch.cat)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._exchange("all_gather", [tensor], [output], torch.cat)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        return [self.all_gather_single(*pair) for pair in zip(outputs, tensors, strict=True)][-1]

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [[tensor]], opts)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Work:
        total = _reduction(opts)
        return self._exchange("reduce_scatter", tensors[0], outputs, lambda parts: self._own_part(total(parts)))

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole.view(self.size(), -1)[self.rank()]

    allreduce_coalesced = allreduce
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced


def _header(name: str, size: int) -> Tensor:
    return torch.tensor([zlib.crc32(f"{name} {size}".encode())]).view(torch.uint8)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def _reduction(opts: Any) -> Callable[[list[Tensor]], Tensor]:
    """It rounds after each rank, in the tensors' own dtype, as NCCL does."""
    op = ReduceOp.SUM if opts is None else opts.reduceOp.op

    def reduce(parts: list[Tensor]) -> Tensor:
        total = functools.reduce(_REDUCTIONS[op], parts)
        return total / len(parts) if op == ReduceOp.AVG else total

    return reduce


def wait_for_queue() -> None:
    """On the worst device, no other thread gets a result while an operation is under way."""
    with _queue:
        pass


def finish_all() -> None:
    """What synchronising the device waits for."""
    for group in list(groups):
        group.finish()


def install() -> None:
    vars(distributed_c10d).update(ProcessGroupNCCL=ProcessGroupNCCL, _NCCL_AVAILABLE=True)
    vars(dist).update(ProcessGroupNCCL=ProcessGroupNCCL)
