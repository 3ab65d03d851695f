"""Running a rank's micro-batches as coroutines, and bringing their torch calls to their recorders."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.activations import ActivationStore
from lightning_pp.replay.audit import Audit
from lightning_pp.replay.calls import call_operation
from lightning_pp.replay.coroutine import Environment, Pool, Worker
from lightning_pp.replay.gradients import OtherGradients
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.order import AccessOrder
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.replay.refs import EVERYWHERE, QUERIES, RemoteTensor
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.signature import FUNCTIONAL_COLLECTIVE, name_of
from lightning_pp.replay.watcher import Watcher
from lightning_pp.tensors.storageless import call_plainly, is_same_everywhere
from lightning_pp.utils.collector import catch_up
from lightning_pp.utils.rng import PrivateDraws
from lightning_pp.utils.torch_compat import in_functorch_transform
from lightning_pp.utils.trees import map_leaves, tensors_in

# Every rank makes these calls for itself: they set the thread's state, and no tensor depends on them.
SETTINGS = ("_set_grad_enabled", "device", "_record_function")
# Of a tensor that the step made, only the rank that made it knows these. Of any other, each rank does.
_PROPERTIES = {
    *("requires_grad", "requires_grad=", "requires_grad_", "is_leaf", "grad_fn", "_version", "is_inference"),
    *("layout", "is_sparse", "is_nested", "is_contiguous", "stride", "storage_offset"),
}
_SWITCHES = ("requires_grad=", "requires_grad_")
_MIRRORS = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_COMPARISONS = {name: plain for plain in _MIRRORS for name in (plain, f"__{plain}__")}
_DIFFERENTIATION = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


Fetch = Callable[[int, int, int], Tensor | None]
"""Asks a pipeline rank for what its `ReplaySession.serve` gives for a serial and a number."""


class ReplaySession:
    """Each micro-batch that a pipeline runs has a *serial*, which is the same on all of its ranks.

    Attributes:
        current: The recorder of the step that is running.
        grad: Takes the place of `autograd.grad` in a step, unless it returns None.
        call_operation: Gets each torch call that goes on the tape.
    """

    def __init__(self, local: LocalModel, fetch: Fetch) -> None:
        self.local = local
        self.current: StepRecorder | None = None
        self.grad: Callable[..., Any] | None = None
        self.call_operation: Callable[..., Any] = call_operation
        self._fetch, self._mode, self._pool = fetch, _Mode(self), Pool()
        self._serial = self._first_serial = 0
        self._recorders: dict[int, StepRecorder] = {}
        self._thread: int | None = None
        self._order: AccessOrder | None = None
        self._gradients, self._audit = OtherGradients(), Audit(local)

    def differentiate_with(self, grad: Callable[..., Any] | None) -> None:
        self.grad = grad

    def call_operations_with(self, call: Callable[..., Any]) -> None:
        self.call_operation = call

    def on_this_thread(self) -> StepRecorder | None:
        """`current`, for a hook that the user's other threads come to as well."""
        return self.current if threading.get_ident() == self._thread else None

    def is_recorded(self) -> bool:
        """Whether a torch call made now would go on the tape."""
        return self.current is not None and not self.current.paused

    def begin_batch(self, environment: Environment) -> None:
        """The ranks have finished the batch before, so nobody can ask for its tensors any more."""
        self._pool.use(environment)
        self._first_serial, self._recorders = self._serial, {}
        self._order, self._gradients = None, OtherGradients()
        self.local.begin_batch()
        catch_up()

    def note_disorder(self) -> str | None:
        """Why the batch's micro-batches should not have overlapped. Any profile from here on will say so."""
        if self._order is None or self._order.violation is None:
            return None
        reason = f"one micro-batch changes {self._order.violation} while another, which uses it, is under way"
        self.local.serial_reasons[:] = [reason]
        return reason

    def forget_order(self) -> str | None:
        """For a batch whose steps' order is seen to elsewhere. Returns what they have changed out of order."""
        order, self._order = self._order, None
        return None if order is None else order.violation

    def keep_batch(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks of the pipeline together, once it is certain that the training batch is not taken back."""
        if reason := self.note_disorder():
            raise UnsupportedError(
                f"Micro-batches cannot overlap, because {reason}. That did not show in the first step, and this batch "
                "could not be taken back. Change it in a hook such as `on_train_batch_end`, or set "
                "`num_microbatches=1` and `overlap_accumulation=False`."
            )
        self.share_gradients(all_gather)
        self._audit.after_batch(all_gather)
        if self._order is not None:
            self._order.release()

    def share_gradients(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks together, after backward passes: complete `.grad` of the tensors that are no weights."""
        if any(segment.other_gradients for step in self._recorders.values() for segment in step.tape.segments):
            self._gradients.share(all_gather)

    def new_run(
        self,
        step: Callable[[], Any],
        profile: StepProfile,
        *,
        watcher: Watcher | None = None,
        profiled_batch: Sequence[Tensor] | None = None,
        alone: bool = True,
        private_draws: bool = False,
    ) -> MicrobatchRun:
        """With `profiled_batch`, the step is profiled. `alone` says that no other micro-batch is under way."""
        serial, self._serial = self._serial, self._serial + 1
        if not alone and self._order is None:
            self._order = AccessOrder(self.local)
        activations = ActivationStore(self.local.refs, serial, self._fetch_from)
        recorder = self._recorders[serial] = StepRecorder(
            self.local,
            activations,
            self._mode,
            profile,
            first_serial=self._first_serial,
            order=None if alone else self._order,
            gradients=self._gradients,
            watcher=watcher,
            batch=profiled_batch,
        )
        return MicrobatchRun(recorder, step, self._pool, self._resume, PrivateDraws() if private_draws else None)

    def serve(self, serial: int, number: int) -> Tensor | None:
        """Called on the watchdog's thread. A tensor that was asked for once is sent unasked from then on."""
        if (recorder := self._recorders.get(serial)) is None:
            return None
        recorder.profile.request([number])
        last_results = recorder.last_results if recorder.tape.last_rank == self.local.rank else {}
        return recorder.activations.kept.get(number, last_results.get(number))

    def _fetch_from(self, stage: int, serial: int, number: int) -> Tensor | None:
        recorder = self._recorders[serial]
        rank = recorder.tape.segments[stage].rank
        return recorder.activations.kept.get(number) if rank == self.local.rank else self._fetch(rank, serial, number)

    def _resume(self, recorder: StepRecorder, worker: Worker) -> None:
        self.current, self._thread = recorder, worker.thread_id
        RemoteTensor.resolve_with(self.resolve)
        try:
            worker.resume()
        finally:
            self.current = None
            RemoteTensor.resolve_with(None)

    def resolve(self, remote: Tensor) -> None:
        if self.current is not None and (ref := self.current.activations.own(remote)) is not None:
            self.current.activations.resolve(ref)

    def close(self) -> None:
        self._pool.close()
        self.local.stop_tracking()
        self._recorders, self._order = {}, None


def _targets(function: Any, args: Any) -> list[Tensor]:
    """What a call writes to, if its name ends with an underscore."""
    name = name_of(function)
    return tensors_in(args[:1]) if not name.endswith("__") or name.startswith(("__i", "__setitem")) else []


def _switch_gradient(step: StepRecorder, switch: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    """A leaf that has come from an earlier stage is none here, so torch would not let it be switched."""
    ref = step.activations.own(tensor)
    if ref is None or not step.activations.is_received(ref, tensor):
        return switch(tensor, requires_grad)
    if not requires_grad:
        return switch(tensor.detach_(), False)
    return tensor if switch is Tensor.requires_grad_ else None


class _Mode(TorchFunctionMode):
    def __init__(self, session: ReplaySession) -> None:
        super().__init__()
        self._session = session

    def _as_number(self, tensor: Tensor) -> Any:
        """A factor that the step has computed, as in clipping, may be on another rank. Its value goes on the tape."""
        if is_same_everywhere((type(tensor),)) or call_plainly(Tensor.numel, (tensor,), {}) != 1:
            return tensor
        return self.__torch_function__(Tensor.item, (), (tensor,))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = self._session.current
        kwargs = kwargs or {}
        if step is None or step.paused:
            return func(*args, **kwargs)
        if types and is_same_everywhere(types):
            if name_of(func).endswith("_") and any(map(step.activations.own, _targets(func, args))):
                raise UnsupportedError(
                    f"The step writes a gradient or optimizer state into a tensor that one pipeline rank has "
                    f"(`{name_of(func)}`). Take a `.clone()` of it first, or do that in a hook."
                )
            args, kwargs = map_leaves((args, kwargs), Tensor, self._as_number)
            try:
                return func(*args, **kwargs)
            except TypeError as error:
                raise UnsupportedError(
                    f"Under a pipeline, a step cannot call `{name_of(func)}` on gradients or optimizer state like this "
                    f"({error}). Give it a `.clone()` of them, or use `pipeline_parallel_size=1`."
                ) from error
        if func in QUERIES:
            if step.profiler and args:
                step.profiler.query(args[0])
            return call_plainly(func, args, kwargs)
        name = name_of(func)
        if name.startswith(SETTINGS):
            return func(*args, **kwargs)
        if name in _SWITCHES and in_functorch_transform():  # That is how such a transform begins.
            raise UnsupportedError(
                "The step calls `torch.func.grad`, `vjp`, `jacrev` or the like, which keeps its graph on one rank, but "
                "a pipeline spreads the step over several. Use `pipeline_parallel_size=1`, which keeps the sharded "
                "optimizer, or `torch.autograd.grad` in `training_step` with manual optimization."
            )
        if name in _PROPERTIES and args and ((ref := step.activations.own(args[0])) is None or ref.stage == EVERYWHERE):
            if name in _SWITCHES and isinstance(args[0], nn.Parameter):
                step.note_freezing(args[0])
            return func(*args, **kwargs)
        if func in _DIFFERENTIATION:
            grad = self._session.grad if func is torch.autograd.grad else None
            if grad and (found := step.enter(StepRecorder.trace, grad, args, kwargs)) is not None:
                return found
            raise UnsupportedError(
                f"The step calls `{name}`, but its graph is spread over the ranks of a pipeline. "
                "Use `pipeline_parallel_size=1`, which keeps the sharded optimizer, or in `training_step` manual "
                "optimization."
            )
        if name is FUNCTIONAL_COLLECTIVE:
            raise UnsupportedError(
                "The step calls a functional collective, as DTensors do, and a pipeline cannot replay those. Use "
                "`self.all_gather` or `self.trainer.strategy.reduce`, or `pipeline_parallel_size=1`."
            )
        step.pause(True)
        try:
            if name in _COMPARISONS and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
                # Python mirrors a comparison whose right side is of a subclass, as a `RemoteTensor` is.
                name, (left, right) = _COMPARISONS[name], step.describe(name, args, None).key[1]
                name, args = (name, args) if repr(left) <= repr(right) else (_MIRRORS[name], args[::-1])
                func = getattr(Tensor, name)
            elif name in _SWITCHES:
                func = functools.partial(_switch_gradient, step, func)
            return self._session.call_operation(step, name, func, args, kwargs)
        finally:
            step.pause(False)
