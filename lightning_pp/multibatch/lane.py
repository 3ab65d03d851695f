"""A *lane* is where one rank's step runs, on any rank of its pipeline, as if that were the rank itself.

The step finds its rank's attributes, buffers and random generators there. What it changes is set aside between its
passes, so no other lane sees it.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lightning_pp.distributed.serialization import pack_tensor
from lightning_pp.errors import UnsupportedError
from lightning_pp.microbatch.calls import Args, Function, Kwargs
from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.multibatch.buffers import BlockBuffers
from lightning_pp.multibatch.guarded_step import Guard, GuardedStep
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.refs import is_here
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.utils import rng
from lightning_pp.utils.grad_hooks import NewHooks
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import is_same
from lightning_pp.utils.torch_compat import DisableTorchFunction, version_of

REMEDY = '`strategy="pp_sharding"`, under which a whole pipeline takes one batch'
_TINY = 1 << 12  # Elements of a host tensor that is read anew for each checksum.


def refuse(what: str, remedy: str = "") -> NoReturn:
    remedy = f"{remedy}, or use" if remedy else "Use"
    raise UnsupportedError(f"With `batch_per_rank`, every rank runs each rank's step, but {what}. {remedy} {REMEDY}.")


class Draws(NamedTuple):
    host: rng.HostRngState
    torch: list[bytes]


class OlderTensors:
    """What all lanes remember of tensors that each rank has its own copy of."""

    def __init__(self) -> None:
        self._checksums: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._written: dict[int, tuple[weakref.ref[Tensor], Lane]] = {}

    def checksum(self, tensor: Tensor) -> int:
        ref, version, value = self._checksums.get(key := id(tensor), (None, 0, 0))
        now = -1 if tensor.is_inference() else version_of(tensor)
        if ref is None or ref() is not tensor or version != now or (tensor.is_cpu and tensor.numel() <= _TINY):
            value = zlib.crc32(pack_tensor(tensor.detach().to_dense().contiguous())[1])
            ref = weakref.ref(tensor, lambda _: self._checksums.pop(key, None))
            self._checksums[key] = ref, now, value
        return value

    def is_written_again(self, tensor: Tensor, lane: Lane) -> bool:
        """If another lane has written to it, it is not a tensor that the step has just made from an array."""
        ref, writer = self._written.get(key := id(tensor), (None, lane))
        self._written[key] = weakref.ref(tensor, lambda _: self._written.pop(key, None)), lane
        return ref is not None and writer is not lane


class Setting(NamedTuple):
    """What the lanes of a round share. `acting_as(rank)` surrounds each pass.

    `reset_metrics` are those, by `id`, that have a batch's state for the rest of the round.
    """

    local: LocalModel
    snapshot: Snapshot
    buffers: BlockBuffers
    older: OlderTensors
    acting_as: Callable[[int], contextlib.AbstractContextManager[object]]
    reset_metrics: set[int]


class Lane(Guard):
    """`overlay` puts the rank's state in place, and has the `mirrored` tensors in it.

    Attributes:
        changes: How the lane's state differs from this rank's own.
        draws: The state of its generators.
    """

    def __init__(
        self, rank: int, setting: Setting, overlay: list[Callable[[], object]], mirrored: list[Tensor], draws: Draws
    ) -> None:
        self.rank, self.draws, self.mirrored = rank, draws, {id(tensor) for tensor in mirrored}
        self.changes: list[Change] = []
        self._before_weight_change: Callable[[Tensor, str], None] | None = None
        self._setting, self._redo, self._first_draws = setting, overlay, draws.torch
        self._placement = setting.local.placement
        self._progress = (
            -1,
            0,
        )  # The step's serial and the number of stages at which torch's generators were as `draws`.
        self._read: dict[tuple[str, int | None], str] = {}  # Checksums, with the calls and the names of their tensors.
        self._called: set[int] = set()  # The metrics, by `id`, whose calls are still to be made.
        self._read_elsewhere: set[tuple[str, int | None]] = set()

    def allow_weight_changes(self, before: Callable[[Tensor, str], None]) -> None:
        """`before` is given each weight and its name."""
        self._before_weight_change = before

    def install(self) -> None:
        for redo in self._redo:
            redo()
        rng.set_host_state(self.draws.host)
        rng.set_torch_states(self.draws.torch, self._setting.local.device)

    def close(self) -> None:
        self._redo, self.changes = [], []

    @contextlib.contextmanager
    def around(self, run: MicrobatchRun, backward: bool) -> Iterator[None]:
        local, snapshot, buffers, _, acting_as, _ = self._setting
        stages, before = len(run.ranks), self.changes
        if local.placement is not self._placement:  # Moving weights, in the first batch, is no step's doing.
            self._placement = local.placement
            snapshot.refresh()
        hooks = NewHooks()
        self.install()
        buffers.swap(self.rank)
        try:
            with acting_as(self.rank):
                yield
        finally:
            buffers.swap(self.rank)
            aside = snapshot.set_aside()
            self.changes, self._redo = [change for change, _ in aside], [redo for _, redo in aside]
        for _, name in hooks.among(snapshot.tensors.values()):
            refuse(f"the step gives {name} a gradient hook, once for each", "Register it in `on_train_batch_start`")
        self.draws = self.draws._replace(host=rng.host_state())
        if len(run.ranks) > stages:
            self.draws = self.draws._replace(torch=rng.torch_states(local.device))
            self._progress = run.recorder.activations.serial, len(run.ranks)
        if backward:
            _check_backward(before, self.changes)

    def carried(self) -> list[dict[str, Tensor]]:
        return [self._setting.buffers.copies(self.rank)]

    def note(self) -> Any:
        """torch's generators go from stage to stage, so the step draws what it would on its own rank."""
        draws = None if self.draws.torch == self._first_draws else self.draws.torch
        return self._progress, draws, list(self._read_elsewhere.union(self._read))

    def take_note(self, note: Any) -> None:
        progress, draws, read = note
        self._read_elsewhere.update(read)
        if progress > self._progress:
            self._progress, self.draws = progress, self.draws._replace(torch=draws or self._first_draws)

    def replayed(self) -> None:
        if self.draws.torch != self._first_draws:  # The step may have seeded them again while it was replayed.
            with DisableTorchFunction():
                rng.set_torch_states(self.draws.torch, self._setting.local.device)

    def read(self, call: str, value: Tensor | torch.Generator) -> None:
        setting = self._setting
        if id(value) in setting.local.weight_indices or id(value) in self.mirrored:
            return
        name = setting.snapshot.tensors.get(id(value), (None, ""))[1]
        with DisableTorchFunction():
            tensor = value if isinstance(value, Tensor) else value.get_state()
            if name and type(tensor) is Tensor and tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
                refuse(f"{name} requires a gradient and is no parameter, so it would get the sum of theirs")
            what = f"a tensor of shape {tuple(tensor.shape)}" if tensor is value else "a generator"
            self._read[f"{what} in `{call}`", setting.older.checksum(tensor) if is_here(tensor) else None] = name

    def check_reads(self) -> None:
        """On the lane's own rank: that the ranks which computed for it had the same values."""
        for use, checksum in sorted(self._read_elsewhere - self._read.keys(), key=str):
            if checksum is not None and (use, None) not in self._read:
                name = next((name for (other, _), name in self._read.items() if other == use and name), None)
                refuse(
                    f"the step uses {use}{f' ({name})' if name else ''} that differs between the ranks",
                    "Pass it in the batch, or keep it in an attribute or a buffer of the module",
                )

    def write(self, tensor: Tensor) -> None:
        local, snapshot, _, older, *_ = self._setting
        name = snapshot.tensors.get(id(tensor), (None, None))[1]
        if isinstance(tensor, nn.Parameter):
            if self._before_weight_change is None:
                refuse_weight_change(name or "a parameter")
            return self._before_weight_change(tensor, name or "a parameter")
        if id(tensor) in local.weight_indices or id(tensor) in self.mirrored:
            return
        if name is not None or older.is_written_again(tensor, self):
            refuse(
                f"the step changes {name or 'a tensor older than itself'} in place, which would happen once for each",
                "Make it a buffer of the module, or change it in a hook such as `on_train_batch_end`",
            )

    def collective(self, call: str) -> None:
        refuse(
            f"the step calls `{call}`, at which all would have to meet",
            "Move it to a hook, or log with `sync_dist=True`",
        )

    def metric(self, step: GuardedStep, method: Function, args: Args, kwargs: Kwargs) -> Any:
        """The lane's own rank makes the call after the round. Meanwhile, a batch's own value needs no state."""
        bound = inspect.unwrap(method)
        metric, name = bound.__self__, bound.__name__  # type: ignore[attr-defined]
        if name == "compute":
            refuse(
                f"the step calls `{type(metric).__name__}.compute`, which needs the states of all",
                "Log the metric itself or the result of calling it, or compute it in a hook",
            )
        step.keep_metric_call(method, args, kwargs)
        self._called.update(map(id, metric.modules()))
        if name in ("update", "reset"):
            return None
        self._setting.reset_metrics.update(map(id, metric.modules()))
        metric.reset()
        return method(*args, **kwargs)

    def read_metric(self, metric: object, name: str) -> None:
        if id(metric) in self._called or id(metric) in self._setting.reset_metrics:
            refuse(
                f"the step reads `{type(metric).__name__}.{name}`, and a metric is only updated once all have ended",
                "Read it in a hook such as `on_train_batch_end`",
            )


def refuse_weight_change(name: str) -> NoReturn:
    refuse(
        f"the step changes {name} in place, which would happen once for each",
        "Change weights in a hook such as `on_train_batch_end`",
    )


def _check_backward(before: list[Change], after: list[Change]) -> None:
    """Only the rank that has a stage runs its backward pass. Recomputation may set again what the step has set."""
    earlier = {change.identity: change for change in before}
    for change in after:
        old = earlier.get(change.identity)
        same = old is not None and (
            len(old.new) == len(change.new)
            if old.grown and change.grown
            else old.new is MISSING or isinstance(change.new, (Tensor, tuple)) or is_same(old.new, change.new)
        )
        if not same:
            refuse(
                f"{change.name} is changed in the backward pass, of which each rank runs only its own stages",
                "Read gradients in `on_before_optimizer_step`",
            )
