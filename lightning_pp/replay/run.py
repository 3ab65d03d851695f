"""One micro-batch's step on one rank.

    rank 0   compute and record | cut . . . . . . . . . . . . . . | replay to the end
    rank 1   replay             | compute and record | end        |

Every rank runs the user's step from top to bottom, exactly once. Each torch call between blocks, and each block call,
comes here. While the tape has entries the call returns its recorded result and computes nothing. Where the tape stops,
the rank computes and records, until a call needs weights that it lacks: there the step is suspended.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_pp.errors import PeerError, PipelineError, UnsupportedError
from lightning_pp.replay.activations import ActivationStore, StageOutput
from lightning_pp.replay.attributes import Attributes
from lightning_pp.replay.borrowing import across_ranks
from lightning_pp.replay.profiler import StepProfile, StepProfiler
from lightning_pp.replay.refs import POSITION_SHIFT, RemoteTensor
from lightning_pp.replay.results import REPEAT, UNAVAILABLE, VALUE, Results, versions_of, views_of
from lightning_pp.replay.signature import Call
from lightning_pp.replay.tape import ABANDONED, PENDING, RETURN, Entry, Key, Segment, Tape
from lightning_pp.replay.watcher import Watcher
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.rng import PrivateDraws
from lightning_pp.utils.torch_compat import DisableTorchFunction, is_alias, saved_tensors_hooks

if TYPE_CHECKING:
    from lightning_pp.replay.session import ReplaySession

_SMALL = 1 << 16  # Elements of a result that is kept for the whole batch in case rank 0 alone asks for it.


def _alias(tensor: Tensor) -> Tensor:
    with DisableTorchFunction():
        return tensor.detach()


class _Abandoned(Exception):
    """The step has failed on another rank."""


class MicrobatchRun:
    def __init__(
        self,
        relay: ReplaySession,
        serial: int,
        step: Callable[[], Any],
        profile: StepProfile,
        profiler: StepProfiler | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.relay, self.serial, self.profile, self.profiler, self.watcher = relay, serial, profile, profiler, watcher
        self.tape = Tape()
        self.values = ActivationStore(relay.table, serial, self._fetch)
        self.results = Results(self.values, relay.model_blocks.weights, relay.weight_indices, relay.device)
        self.attributes = Attributes()
        self.draws: PrivateDraws | None = None
        self.output: Any = None
        self.ended = False
        self.alone = True  # No other micro-batch is under way.
        self.paused = False  # The relay's own code is running, or a block that is not taped inside.
        self.cut: StageOutput | None = None
        self.position = 0
        self.block: int | None = None
        self.block_writes: list[tuple[int, str, Any]] = []
        self.recording = relay.rank == 0
        self.entries: list[Entry] = []
        self.scope: tuple[int, int] | None = None
        self.side_effects = 0  # Counts what makes a stretch of the step more than a function of its arguments.
        self.last_results: dict[int, Tensor] = {}  # Made after the last block, for code that rank 0 alone runs.
        self._step = step
        self._worker: Any = None
        self._stop_chunk: int | None = None
        self._pending: Key | None = None
        self._cut_position = 0
        self._named: Any = None
        self._frozen: dict[int, tuple[Tensor, bool]] = {}
        self._replayed_hooks: Any = None
        self._epilogue: dict[int, Tensor] = {}

    # On the main thread.

    def absorb(self, start: int, segments: list[Segment]) -> None:
        """Take the segments from stage `start` on, of which this rank may know some already."""
        for segment in segments[len(self.tape.segments) - start :]:
            self.values.learn(segment, len(self.tape.segments))
            self.tape.extend(segment, replay=True)

    def advance(self, cut: StageOutput | None = None, stop_chunk: int | None = None) -> None:
        """Replay what has been absorbed and, unless that ends the step, run the next stage and seal its segment."""
        self.cut = None
        if self.ended:
            return
        tape, values = self.tape, self.values
        replaying = tape.complete
        values.enter(len(tape.segments), cut)
        if replaying:
            values.deliver(tape.segments[-1])
        self._stop_chunk = stop_chunk
        self.attributes.resume()
        if self.draws:
            self.draws.swap()
        self._worker = self._worker or self.relay.start(self._main)
        try:
            self.relay.resume(self, self._worker)
        finally:
            if self.draws:
                self.draws.swap()
        if not self.alone and any(tensor.requires_grad != before for tensor, before in self._frozen.values()):
            raise UnsupportedError(
                "The step switches `requires_grad` of a weight while other micro-batches are under way, as it did "
                "not in the first step. Switch it in `on_train_batch_start`, or use `num_microbatches=1`."
            )
        if self.ended and self.profiler:
            gc.collect()
        if not replaying:
            self._seal()
        elif self.ended:  # What only this rank has kept.
            for ref in values.alive():
                if type(ref()) is RemoteTensor and ref.number not in values.spoiled:
                    values.resolve(ref, required=False)
        self.attributes.suspend(ended=self.ended)

    def _seal(self) -> None:
        values, tensors = self.values, self.results.tensors
        withheld: list[tuple[int, bool]] = []
        delivered = []
        if self.ended:
            lasting = {ref.number: ref for ref in values.alive()}
            if self.profiler:
                self.profiler.outlive(lasting)
            found = {n: value for n, value in self._epilogue.items() if n in self.profile.requested}
            for number, ref in lasting.items():
                if ref.stage == values.stage or values.resolve(ref, required=False):
                    found[number] = ref().detach()  # type: ignore[union-attr]
            delivered = [(number, len(tensors) + index) for index, number in enumerate(found)]
            tensors += found.values()
            self.last_results = self._epilogue
        else:
            self.cut, withheld = values.cut(lambda number: self.profile.wanted(number, self._cut_position))
            self._check_progress()
        fields = self.entries, self._pending, self.results.counter, withheld, list(values.spoiled), delivered, tensors
        segment = Segment(self.relay.rank, *fields)
        values.learn(segment, values.stage)
        self.tape.extend(segment, replay=False)
        self.entries, self.results.tensors, self._pending, self._epilogue = [], [], None, {}

    def _check_progress(self) -> None:
        idle = self.tape.segments[-self.relay.size :]
        ranks = {segment.rank for segment in idle}
        if not self.entries and len(ranks) == self.relay.size and not any(segment.entries for segment in idle):
            raise UnsupportedError(
                f"No pipeline rank has all the tensors for {self._name(self._pending)}: they were derived outside the "
                "step from weights on different ranks. Derive them inside the step."
            )

    def _fetch(self, stage: int, number: int) -> Tensor | None:
        rank = self.tape.segments[stage].rank
        return self.values.kept.get(number) if rank == self.relay.rank else self.relay.fetch(rank, self.serial, number)

    # On the worker thread.

    def _main(self) -> None:
        try:
            self._run_step()
        except Exception as error:
            if self.watcher is None or not self.watcher.tolerant or isinstance(error, PeerError):
                raise
            self.watcher.forfeits = True
            if not self.tape.abandoned:
                self.watcher.fail(error)
            if not self.tape.complete:
                self.entries.append(((ABANDONED,), (VALUE, None), None))
            self.paused, self.ended, self._pending, self._step = True, True, None, lambda: None

    def _run_step(self) -> None:
        with self.relay.mode:
            output = self._step()
        self.paused = True
        call = self.describe(RETURN, (output,), None)
        call.key = RETURN, *(ref.number for ref in call.refs)
        if (entry := self.reach(call)) is None:
            raise self.mismatch(call.key)
        if entry is PENDING:
            self.entries.append((call.key, (VALUE, None), None))
        if self.profiler:
            self.profiler.boundary(self)
        self.output, self.ended, self._step = output, True, lambda: None

    def describe(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
        relay = self.relay
        call = Call(relay.table, relay.weight_indices, self.serial, relay.first_serial)
        positional, named = call.describe(args), None
        if kwargs:
            named = tuple(kwargs), call.describe(tuple(kwargs.values()))
            # Layer after layer gets the same masks and positions. One object for them all is sent and read once.
            named = self._named = self._named if named == self._named else named
        call.key = name, positional, named
        return call

    def reach(self, call: Call, block: int | None = None, around: int | None = None) -> Any:
        """The call's entry, None if it is not on the tape, or `PENDING` once it is this rank's turn to make it.

        The call is that of `block`, or may be `around` one. A stage cannot end inside it and go on on the same rank.
        """
        chunk_of = self.relay.placement.chunk_of
        while True:
            if not self.recording:
                entry = self.tape.match(call.key, self.values.refs)
                if entry is None and self.tape.abandoned:
                    raise _Abandoned
                if entry is not PENDING:
                    return entry
                self.recording = True
                self.results.counter = self.tape.segments[-1].counter
            if block is None:
                here = not any(is_placeholder(call.tensors[argument]) for argument in call.older)
            else:
                here = self.relay.placement.ranks[chunk_of[block]] == self.relay.rank
            if self.scope is not None:
                self._check_scope(here)
            elif (upcoming := around if block is None else block) is not None:
                here = here and chunk_of[upcoming] != self._stop_chunk
            if here:
                self.bring(call)
                return PENDING
            self.recording, self._pending, self._cut_position = False, call.key, self.position + (block is not None)
            self.side_effects += 1
            self._worker.suspend()

    def _check_scope(self, here: bool) -> None:
        assert self.scope is not None
        stage, position = self.scope
        if stage != self.values.stage if here else position != self.position:
            raise UnsupportedError(
                "A reentrant checkpoint or another `autograd.Function` spans blocks on different pipeline ranks. "
                "Checkpoint one block at a time, or use the strategy's `activation_checkpointing=True`."
            )

    def bring(self, call: Call) -> None:
        for ref in call.refs:
            if ref.stage != self.values.stage:
                self.values.resolve(ref)

    def call(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A torch call that the step makes."""
        if self.watcher is None:
            return self.operate(name, function, args, kwargs)
        return self.watcher.call(name, function, args, kwargs, self.operate)

    def operate(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A torch call between blocks."""
        call = self.describe(name, args, kwargs)
        if len(call.weights) > 1 and not self.relay.placement.holding(call.weights):
            return across_ranks(self, name, function, args, kwargs)
        entry = self.reach(call)
        if entry is None:
            return self._off_tape(call, function, args, kwargs)
        if entry is not PENDING:
            if entry[1][0] != REPEAT:
                return self.replay(entry, call)
            result = function(*args, **kwargs)
            self.results.share(result, call, entry[1][1])
        else:
            versions = versions_of(call.tensors)
            result = self.saving_plainly(function)(*args, **kwargs)
            if call.refs or call.weights or call.foreign or not call.older or not views_of(result, call.tensors[0]):
                return self.record(call, result, versions)
            first = self.results.counter
            self.results.share(result, call, first)
            self.results.counter += len(result) if isinstance(result, (tuple, list)) else 1
            self.entries.append((call.key, (REPEAT, first), None))
        if self.profiler:
            self.profiler.call(self, call)
        return result

    def record(self, call: Call, result: Any, versions: list[int]) -> Any:
        results, values, relay = self.results, self.values, self.relay
        changed = results.changed(call, versions)
        draws = call.objects and torch.Generator in map(type, call.objects)
        effects = results.effects(call, changed, relay.exclusive) if changed or draws else None
        if effects is not None and effects[1]:
            self.side_effects += 1
        encoded, result = results.encode(result, call)
        made, results.made = results.made, []
        if encoded[0] == UNAVAILABLE and type(call.key[0]) is int:
            raise UnsupportedError(
                f"{self._name(call.key)} returned a {type(result).__name__} that cannot be sent to other ranks, as it "
                "did not in the first step. Return tensors, plain Python values and containers of them."
            )
        self.entries.append((call.key, encoded, effects))
        written = self._follow_weight_views(call, changed, made) if call.weights or values.weight_views else []
        if relay.keeps_last_results and self.block is None:
            self.keep_for_rank_zero(made)
        if self.profiler:
            self.profiler.call(self, call)
            self.profiler.computed(self, call, made, changed, written)
        return result

    def keep_for_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """In case no block follows, and code that only rank 0 runs asks for them."""
        for tensor in tensors:
            ref = self.values.own(tensor)
            if ref is None or ref.stage != self.values.stage:
                continue
            if self.alone or tensor.numel() <= _SMALL or ref.number in self.profile.requested:
                self._epilogue[ref.number] = tensor.detach()

    def _follow_weight_views(self, call: Call, changed: list[int], made: list[Tensor]) -> list[int]:
        """Note which new tensors are views of a weight, and return the weights that the call changed."""
        values, written = self.values, []
        for argument, tensor in enumerate(call.tensors):
            ref = values.own(tensor)
            weight = values.weight_views.get(ref.number) if ref else self.relay.weight_indices.get(id(tensor))
            if weight is None:
                continue
            for view in made:
                if is_alias(view, tensor):
                    values.weight_views[values.table[id(view)].number] = weight
            if argument in changed:
                written.append(weight)
                if ref is not None and not self.relay.exclusive[weight] and self.block is None:
                    raise UnsupportedError(
                        f"The step changes `{self.relay.model_blocks.weights[weight].name}`, which several pipeline "
                        "ranks hold, through a view (such as `.data`). Do it in a hook such as `on_train_batch_end`."
                    )
        return written

    def saving_plainly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Switch off an activation checkpoint that began on another rank: recomputing it here would redo that part."""
        if self._replayed_hooks is None or saved_tensors_hooks() != self._replayed_hooks:
            return function

        def plainly(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(_alias, _alias):
                return function(*args, **kwargs)

        return plainly

    def replay(self, entry: Entry, call: Call) -> Any:
        self._replayed_hooks = saved_tensors_hooks() or self._replayed_hooks
        if self.profiler:
            self.profiler.call(self, call)
        if entry[2] is not None:
            self.results.apply(entry[2], call)
        return self.results.decode(entry[1], call)

    def _off_tape(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A call that only this rank makes. If its result reaches a block or the loss, the keys there will differ."""
        try:
            self.bring(call)
        except PipelineError as error:
            raise PipelineError(f"{error}\nIf all ranks should run that code: {self.mismatch(call.key)}") from None
        self.profile.requested.update(ref.number for ref in call.refs)
        versions = versions_of(call.tensors)
        result = function(*args, **kwargs)
        if any(argument not in call.older for argument in self.results.changed(call, versions)):
            raise self.mismatch(call.key)
        return result

    def set_position(self, position: int) -> None:
        self.position = position
        self.results.counter = position << POSITION_SHIFT
        if self._epilogue:
            self._epilogue = {}

    def note_freezing(self, parameter: Tensor) -> None:
        self._frozen.setdefault(id(parameter), (parameter, parameter.requires_grad))
        if self.profiler:
            self.profiler.freezing(self)

    def set_attribute(self, module: nn.Module, index: int, name: str, old: Any, new: Any) -> None:
        self.attributes.note(module, name, old, new)
        self.side_effects += 1
        if self.block is not None:
            self.block_writes.append((index, name, new))
        if self.profiler:
            self.profiler.attribute(self, module, name, old, new)

    def _name(self, key: Key | None) -> str:
        if key is None or key[0] == RETURN:
            return RETURN
        return f"block `{self.relay.model_blocks.blocks[key[0]].name}`" if type(key[0]) is int else f"`{key[0]}`"

    def mismatch(self, key: Key) -> PipelineError:
        expected = self.tape.expected()
        ours, theirs = self._name(key), self._name(expected)
        detail = (
            f"{theirs}" if ours != theirs or not expected else f"it with {expected[1:]!s:.200}, not {key[1:]!s:.200}"
        )
        return PipelineError(
            f"The ranks of a pipeline ran different code in one step: pipeline rank {self.relay.rank} came to {ours} "
            f"where the rank that computed came to {detail}. A step must not compute differently by rank, by the "
            "clock or by an unseeded generator. If it keeps tensors in a list or object that outlives one "
            "micro-batch, use local variables or module attributes instead, or set `num_microbatches=1`."
        )
