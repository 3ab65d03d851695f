"""Recording and replaying the calls of one micro-batch's step. All of this runs on the step's own thread.

    rank 0   compute and record | suspended . . . . . . . . . . . | replay to the end
    rank 1   replay             | compute and record | end        |

Every rank runs the user's step from top to bottom, exactly once. Each torch call between blocks, and each block call,
comes here. While the tape has entries the call returns its recorded result and computes nothing. Where the tape stops,
the rank computes and records, until a call needs weights that it lacks: there the step is suspended.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp.errors import PeerError, PipelineError, UnsupportedError
from lightning_pp.replay.activations import ActivationStore, StageOutput, can_travel, values_of
from lightning_pp.replay.attributes import Attributes, plain_setattr
from lightning_pp.replay.coroutine import Worker
from lightning_pp.replay.gradients import OtherGradients
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.order import AccessOrder, StepAccesses
from lightning_pp.replay.profiler import StepProfile, StepProfiler
from lightning_pp.replay.refs import Cursor, is_here
from lightning_pp.replay.results import UNAVAILABLE, VALUE, Results
from lightning_pp.replay.signature import Call
from lightning_pp.replay.stand_ins import ADDRESSES, FOREIGN_ADDRESS, remote_address
from lightning_pp.replay.tape import ABANDONED, PENDING, RETURN, Entry, Key, Name, Pending, Segment, Tape
from lightning_pp.replay.tracking import TrackedArguments
from lightning_pp.replay.watcher import Watcher
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.streams import HomeStream
from lightning_pp.utils.torch_compat import (
    DisableTorchFunction,
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
    saved_tensors_hooks,
)

_SMALL = 1 << 16  # Elements of a result that is kept for the whole batch in case rank 0 alone asks for it.

AttributeWrite = tuple[int, str, Any]
"""A module's index, an attribute's name, and its new value."""


class StepPhase(enum.Enum):
    REPLAYING = enum.auto()  # Calls are answered from the tape. A suspended step goes on like this.
    RECORDING = enum.auto()  # Calls are computed here, and added to the tape.
    ENDED = enum.auto()


_REPLAYING, _RECORDING, _ENDED = StepPhase


class _Abandoned(Exception):
    """The step has failed on another rank."""


class _OutOfOrder(UnsupportedError):
    """The step cannot go on, and has read what another micro-batch set."""


class StepRecorder:
    """With `batch`, the micro-batch's tensors, the step is profiled. Without an `order` it runs alone.

    Attributes:
        paused: Torch calls pass by, because our own code is running, or an opaque block.
        entries: Those of the stage that is running.
        side_effects: Counts what makes a stretch of the step more than a function of its arguments.
        last_results: What was made after the last block, for code that rank 0 alone runs.
        awaited: The call at which the step waits for all ranks, from `wait_for_all` until `go_on`.
    """

    def __init__(
        self,
        local: LocalModel,
        activations: ActivationStore,
        mode: TorchFunctionMode,
        profile: StepProfile,
        *,
        first_serial: int,
        order: AccessOrder | None,
        gradients: OtherGradients,
        watcher: Watcher | None,
        batch: Sequence[Tensor] | None,
    ) -> None:
        self.local, self.activations, self.profile, self.watcher = local, activations, profile, watcher
        self.tape, self.cursor, self.attributes = Tape(), Cursor(), Attributes()
        self.results = Results(activations, self.cursor, local)
        self.profiler = None if batch is None else StepProfiler(local, activations, self.cursor, batch)
        self.phase = _RECORDING if local.rank == 0 else _REPLAYING
        self.paused = False
        self.entries: list[Entry] = []
        self.side_effects = 0
        self.last_results: dict[int, Tensor] = {}
        self.arguments = TrackedArguments(local.scopes)
        self.accesses = None if order is None else StepAccesses(order, local, activations.serial, self.attributes)
        self.gradients, self._other_gradients = gradients, False
        self._mode, self._first_serial, self._alone = mode, first_serial, order is None
        self._stop_chunk: int | None = None
        self._pending: Key | None = None
        self._stop_position = 0
        self._block_writes: list[AttributeWrite] = []
        self._scope: tuple[int, int] | None = None  # The stage and position at which an autograd function began.
        self._named: object = None
        self._frozen: dict[int, tuple[Tensor, bool]] = {}
        self._replayed_hooks: object = None
        self._has_address = False
        self.awaited: Call | None = None

    def run(self, step: Callable[[], Any], worker: Worker) -> Any:
        self._worker, self._outer_hooks = worker, saved_tensors_hooks()
        self._stream, self._follows_streams = HomeStream(self.local.device), self.local.device.type == "cuda"
        try:
            with self._mode:
                output = step()
            self.paused = True
            call = self.describe(RETURN, (output,), None)
            call.sign_as((RETURN, *(ref.number for ref in call.refs)))
            if self.require(call) is PENDING:
                self.entries.append(Entry(call.key, VALUE))
            if self.profiler:
                self.profiler.boundary()
        except Exception as error:
            if self.watcher is None or not self._tolerates(self.watcher, error):
                if isinstance(error, _OutOfOrder):
                    raise UnsupportedError(*error.args).with_traceback(error.__traceback__) from None
                if self._has_address and isinstance(error, (TypeError, ctypes.ArgumentError)):  # From native code.
                    raise UnsupportedError(f"{FOREIGN_ADDRESS} ({error})") from error
                raise
            self.watcher.fail(None if self.tape.abandoned else error)
            if self.tape.last_rank is None:
                self.entries.append(Entry((ABANDONED,), VALUE))
            output = None
        self._stream.rejoin()
        self.paused, self.phase, self._pending = True, _ENDED, None
        return output

    def _tolerates(self, watcher: Watcher, error: Exception) -> bool:
        if isinstance(error, _OutOfOrder) and watcher.may_run_again and self.accesses is not None:
            self.accesses.blame_carried()
            return True
        return isinstance(error, _Abandoned) or (watcher.tolerant and not isinstance(error, PeerError))

    # Between our code and the user's.

    def enter(self, handler: Callable[..., Any], *args: Any) -> Any:
        """Call our `handler` from the user's code, with the function mode out of the way."""
        top = pop_function_mode() if function_mode_count() else None
        if top is not None and top is not self._mode:
            push_function_mode(top)
        paused, self.paused = self.paused, True
        try:
            return handler(self, *args)
        finally:
            self.paused = paused
            if top is self._mode:
                push_function_mode(top)

    def pause(self, paused: bool) -> None:
        """For the function mode, which torch has put out of the way already."""
        self.paused = paused

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the user's code from ours, with every torch call seen."""
        self.paused = False
        try:
            if any(function_mode_at(index) is self._mode for index in range(function_mode_count())):
                return function(*args, **kwargs)
            with self._mode:
                return function(*args, **kwargs)
        finally:
            self.paused = True

    def trace_function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`trace` an autograd function. Its backward pass runs on one rank, so its blocks must all be there."""
        outer = self._scope
        if torch.is_grad_enabled() and outer is None:
            self._scope = self.activations.stage, self.cursor.position
        try:
            return self.trace(self.saving_plainly(apply), args, kwargs)
        finally:
            self._scope = outer

    def run_block(
        self, block: int, forward: Callable[..., Any], args: Any, kwargs: Any, *, traced: bool = False
    ) -> tuple[Any, list[AttributeWrite]]:
        """A block's output, and the attributes that it set."""
        self.last_results = {}
        self.side_effects += 1
        self.cursor.move(1, block)
        try:
            if traced:
                output = self.trace(forward, args, kwargs)
            else:
                output = self._worker.call_compiled(self.saving_plainly(forward), args, kwargs)
        finally:
            self.cursor.move(1)
            writes, self._block_writes, self.last_results = self._block_writes, [], {}
        return output, writes

    def pass_block(self) -> None:
        """Move past one that another rank has run."""
        self.last_results = {}
        self.side_effects += 1
        self.cursor.move(2)

    def saving_plainly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Switch off an activation checkpoint that began on another rank: recomputing it here would redo that part."""
        if self._replayed_hooks is None or saved_tensors_hooks() != self._replayed_hooks:
            return function

        def plainly(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(_alias, _alias):
                return function(*args, **kwargs)

        return plainly

    # One call.

    def describe(self, name: Name, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
        call = Call(self.local.refs, self.local.weight_indices, self.activations.serial, self._first_serial)
        self._named = call.sign(name, args, kwargs, self._named)
        checked = call.foreign and not (self.watcher and self.watcher.in_metric)
        if checked and self.accesses is not None and self.accesses.is_premature(call.tensors):
            raise _OutOfOrder(
                f"Micro-batches cannot overlap, because {self.local.name_call(call.key)} is given a tensor of a later "
                "one, through a list or an object that outlives the step. Use local variables or module attributes "
                "instead, or set `num_microbatches=1` and `overlap_accumulation=False`."
            )
        return call

    def reach(self, call: Call, block: int | None = None, around: int | None = None) -> Entry | Pending | None:
        """The call's entry, None if it is not on the tape, or `PENDING` once it is this rank's turn to make it.

        The call is that of `block`, or may be `around` one. A stage cannot end inside it and go on on the same rank.
        """
        while True:
            if self._follows_streams:
                self._stream.follow(call.tensors)
            if self.phase is _REPLAYING:
                entry = self.tape.match(call.key, self.activations.refs)
                if entry is None and self.tape.abandoned:
                    raise _Abandoned
                if entry is not PENDING:
                    return entry
                self.phase = _RECORDING
                self.cursor.continue_from(self.tape.segments[-1].next_number)
            placement = self.local.placement
            if block is None:
                here = not call.older or not any(is_placeholder(call.tensors[argument]) for argument in call.older)
            else:
                here = placement.ranks[placement.chunk_of[block]] == self.local.rank
            if self._scope is not None:
                self._check_scope(here, *self._scope)
            elif (upcoming := around if block is None else block) is not None:
                here = here and placement.chunk_of[upcoming] != self._stop_chunk
            if here:
                self.bring(call)
                if self.awaited is None:
                    return PENDING
            self.phase, self._pending = _REPLAYING, call.key
            self._stop_position = self.cursor.position + (block is not None)
            self.side_effects += 1
            self._stream.rejoin()
            self._worker.suspend()

    def require(self, call: Call, block: int | None = None) -> Entry | Pending:
        """`reach`, for a call that every rank has to make."""
        if (entry := self.reach(call, block)) is None:
            raise self.mismatch(call.key)
        return entry

    def wait_for_all(self, name: str, args: tuple[Any, ...]) -> None:
        """A call that no rank passes until `go_on`. Each ends a stage at it, so all the others catch up."""
        if self.cursor.block is not None or self._scope is not None:
            raise UnsupportedError(
                f"`{name}` needs all ranks of the pipeline, but is inside a block or an autograd function, which only "
                "one of them runs. Move it to `training_step`, or use `pipeline_parallel_size=1`."
            )
        call = self.awaited = self.describe(name, args, None)
        if self.profiler:
            self.profiler.call(call)
        if self.require(call) is PENDING:
            self.entries.append(Entry(call.key, VALUE))

    def _check_scope(self, here: bool, stage: int, position: int) -> None:
        if stage != self.activations.stage if here else position != self.cursor.position:
            raise UnsupportedError(
                "A reentrant checkpoint or another `autograd.Function` spans blocks on different pipeline ranks. "
                "Checkpoint one block at a time, or use the strategy's `activation_checkpointing=True`."
            )

    def bring(self, call: Call) -> None:
        """Fetch the arguments that are on other ranks."""
        for ref in call.refs:
            if ref.stage != self.activations.stage:
                self.activations.resolve(ref)

    def record(self, call: Call, result: Any, versions: list[int], sets_attributes: bool = False) -> Any:
        """Add a call that was made here. `versions` are those that its tensors had before."""
        local, activations = self.local, self.activations
        changed = self.results.changed(call, versions)
        draws = call.objects and torch.Generator in map(type, call.objects)
        effects = self.results.effects(call, changed) if changed or draws else None
        if effects is not None and effects.writes:
            self.side_effects += 1
        kind, payload, result, made = self.results.encode(result, call)
        if self._follows_streams:  # They may be sent before the step waits for them.
            self._stream.finish_downloads(call.tensors, made, changed)
        if kind is UNAVAILABLE and type(call.name) is int:
            raise UnsupportedError(
                f"{local.name_call(call.key)} returned a {type(result).__name__} that cannot be sent to other ranks, "
                "as it did not in the first step. Return tensors, plain Python values and containers of them."
            )
        self.entries.append(Entry(call.key, kind, payload, effects, sets_attributes))
        written = self._weights_written(call, changed, made) if call.weights or activations.weight_views else []
        if call.older:
            self._note_older(call, [at for at in changed if at in call.older], computed=True)
        for weight in written if self.accesses and type(call.name) is str and self.cursor.block is None else ():
            self.accesses.write_weight(weight)  # type: ignore[union-attr]
        if local.serves_rank_zero and self.cursor.block is None:
            self.keep_for_rank_zero(made)
        if self.profiler:
            self.profiler.call(call)
            self.profiler.computed(call, made, changed, written)
        return result

    def replay(self, entry: Entry, call: Call) -> Any:
        if (hooks := saved_tensors_hooks()) is not None and hooks != self._outer_hooks:
            self._replayed_hooks = hooks
        if self.profiler:
            self.profiler.call(call)
        if call.older:
            writes = entry.effects.writes if entry.effects else ()
            self._note_older(call, [write.argument for write in writes if not write.is_generator], computed=False)
        if entry.effects is not None:
            self.activations.changed_elsewhere(entry.effects.changed)
            self.results.apply(entry.effects, call)
        if call.name in ADDRESSES:
            self._has_address = True
            return remote_address(entry.payload)
        return self.results.decode(entry.kind, entry.payload, call)

    def _note_older(self, call: Call, changed: list[int], *, computed: bool) -> None:
        """A watcher repeats a metric's calls once the batch is done, so their order does not count."""
        if self.accesses is not None and not (self.watcher and self.watcher.in_metric):
            for argument in call.older if computed else ():
                self.accesses.read_tensor(call.tensors[argument])
            for argument in changed:
                self.accesses.write_tensor(call.tensors[argument])
        for argument in call.older if len(call.older) > len(call.weights) and torch.is_grad_enabled() else ():
            ref = self.local.refs.get(id(tensor := call.tensors[argument]))
            leaf = tensor if ref is None or ref.root is None else ref.root
            if leaf.requires_grad and leaf.is_leaf and is_here(leaf) and id(leaf) not in self.local.weight_indices:
                self.gradients.note_leaf(leaf, (self.activations.serial, call.key))
                self.expect_gradient()

    def expect_gradient(self) -> None:
        """A tensor that is no weight is to get a `.grad`. The tape tells all ranks."""
        self._other_gradients |= self.phase is _RECORDING

    def read_attribute(self, module: nn.Module, name: str) -> None:
        if self.accesses is not None:
            self.accesses.read_attribute(module, name)
        elif self.profiler:
            self.profiler.read_attribute(module, name)

    def keep_for_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """In case no block follows, and code that only rank 0 runs asks for them."""
        for tensor in tensors:
            ref = self.activations.own(tensor)
            if ref is None or ref.stage != self.activations.stage:
                continue
            if self._alone or tensor.numel() <= _SMALL or ref.number in self.profile.requested:
                self.last_results[ref.number] = values_of(tensor)

    def _weights_written(self, call: Call, changed: list[int], made: list[Tensor]) -> list[int]:
        local, weights = self.local, self.activations.follow_weight_views(call, self.local.weight_indices, made)
        written = {argument: weight for argument, weight in weights.items() if argument in changed}
        for argument, weight in written.items():
            if self.activations.own(call.tensors[argument]) and local.is_shared(weight) and self.cursor.block is None:
                raise UnsupportedError(
                    f"The step changes `{local.model_blocks.weights[weight].name}`, which several pipeline ranks "
                    "hold, through a view (such as `.data`). Change it in a hook such as `on_train_batch_end`."
                )
        return list(written.values())

    def set_attribute(self, index: int, name: str, value: Any) -> None:
        module = self.local.modules[index]
        paused, self.paused = self.paused, True
        try:
            old = getattr(module, name, MISSING)
            plain_setattr(module, name, value)
            if not isinstance(value, nn.Module):
                self.attributes.note(module, name, label := f"`{type(module).__name__}.{name}`", old, value)
                self.side_effects += 1
                if self.cursor.block is not None:
                    self._block_writes.append((index, name, value))
                if self.profiler:
                    self.profiler.attribute((id(module), name), label, old, value, self.cursor.position)
        finally:
            self.paused = paused

    def note_freezing(self, parameter: Tensor) -> None:
        self._frozen.setdefault(id(parameter), (parameter, parameter.requires_grad))
        if self.profiler:
            self.profiler.freezing()

    def mismatch(self, key: Key) -> PipelineError:
        expected = self.tape.expected()
        ours, theirs = self.local.name_call(key), self.local.name_call(expected)
        detail = (
            f"{theirs}" if ours != theirs or not expected else f"it with {expected[1:]!s:.200}, not {key[1:]!s:.200}"
        )
        message = (
            f"The ranks of a pipeline ran different code in one step: pipeline rank {self.local.rank} came to {ours} "
            f"where the rank that computed came to {detail}."
        )
        if self.accesses is not None and self.accesses.carried:
            return _OutOfOrder(
                f"{message} The step reads {self.accesses.carried}, which another micro-batch sets. Micro-batches "
                "cannot overlap if that is the cause: set `num_microbatches=1` and `overlap_accumulation=False`. "
                "Otherwise, a step must not compute differently by rank, by the clock or by an unseeded generator."
            )
        return PipelineError(
            f"{message} A step must not compute differently by rank, by the "
            "clock or by an unseeded generator. If it keeps tensors in a list or object that outlives one "
            "micro-batch, use local variables or module attributes instead, or set `num_microbatches=1`."
        )

    # Between stages, on the main thread.

    def stop_at(self, chunk: int | None) -> None:
        """End the next stage before this chunk, although it is on the same rank."""
        self._stop_chunk = chunk

    def go_on(self) -> None:
        self.awaited = None

    def check_freezing(self) -> None:
        if not self._alone and any(tensor.requires_grad != before for tensor, before in self._frozen.values()):
            raise UnsupportedError(
                "The step switches `requires_grad` of a weight while other micro-batches are under way, as it did "
                "not in the first step. Switch it in `on_train_batch_start`, or use `num_microbatches=1`."
            )

    def seal(self) -> StageOutput | None:
        """Make a segment of the stage that has run. Unless the step has ended, returns what the next stage gets."""
        activations, output, everything = self.activations, None, self.local.sends_all
        self.arguments.forget()  # Their tensors would count as held.
        withheld: dict[int, bool] = {}
        delivered: dict[int, Tensor] = {}
        if self.phase is _ENDED:
            lasting = activations.alive()
            if self.profiler:
                self.profiler.outlive([ref.number for ref in lasting])
            delivered = {
                n: value for n, value in self.last_results.items() if everything or n in self.profile.requested
            }
            for ref in lasting:
                here = ref.stage == activations.stage or activations.resolve(ref, required=False)
                if here and (tensor := ref()) is not None and can_travel(tensor):
                    delivered[ref.number] = values_of(tensor)
        else:
            output, withheld = activations.leave(lambda n: everything or self.profile.wanted(n, self._stop_position))
            self.last_results = {}
            self._check_progress()
        number, spoiled = self.cursor.next_number, list(activations.spoiled)
        segment = Segment(
            self.local.rank, self.entries, self._pending, number, withheld, spoiled, self._other_gradients, delivered
        )
        activations.note_segment(segment, activations.stage)
        self.tape.extend(segment, replay=False)
        self.entries, self._pending = [], None
        return output

    def _check_progress(self) -> None:
        idle = self.tape.segments[-self.local.size :]
        ranks = {segment.rank for segment in idle}
        is_stuck = not self.entries and len(ranks) == self.local.size and not any(segment.entries for segment in idle)
        if is_stuck and self.awaited is None:
            raise UnsupportedError(
                f"No pipeline rank has all the tensors for {self.local.name_call(self._pending)}: they were derived "
                "outside the step from weights on different ranks. Derive them inside the step."
            )


def _alias(tensor: Tensor) -> Tensor:
    with DisableTorchFunction():
        return tensor.detach()
