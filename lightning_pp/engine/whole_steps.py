"""Steps that make their own backward passes and updates, in any order. Each runs on a whole batch.

Under a pipeline such a step goes round the ring. A call that needs all ranks is a *meeting*: the step is suspended at
it, the tape goes round once more so that the other ranks replay up to it, and then all do the work together.

    rank 0   forward | . . . . . . . . . | replay | backward | . . . . . . . | replay | update
    rank 1   replay  | forward, loss     | . . .  | backward | goes on . . . | . . .  | update

The stages keep their graphs until the step ends, so a later backward pass can come through them again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_pp.engine.engine import Context, Engine, Microbatch
from lightning_pp.engine.grad_sink import GradientSink
from lightning_pp.engine.spread_graph import GradCall, SpreadGraph
from lightning_pp.engine.weight_views import following_weight_views
from lightning_pp.errors import PipelineError
from lightning_pp.pipeline.executor import BatchState, Run
from lightning_pp.pipeline.lowering import Action, ActionKind, lower_way_back
from lightning_pp.pipeline.split_backward import Product
from lightning_pp.replay.activations import ActivationGrads
from lightning_pp.replay.calls import call_operation
from lightning_pp.replay.messages import GradientMessage
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.trees import map_leaves

_LOCAL_BACKWARD = Action(ActionKind.BACKWARD, 0, 0, completes=(0,)), Action(ActionKind.REDUCE, 0, 0)


Visit = Callable[[int], contextlib.AbstractContextManager[object]]
"""Puts in place what a suspended step has set."""


class Lanes:
    """Surrounds the steps. This one is for a single step. With `batch_per_rank` there is one for each rank."""

    own = 0

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Around all steps' passes between two meetings."""
        return contextlib.nullcontext()

    def turn(self, index: int) -> contextlib.AbstractContextManager[object]:
        """Around one step's forward passes."""
        return contextlib.nullcontext()

    def hooks(self, visit: Visit) -> contextlib.AbstractContextManager[object]:
        """Around the hooks of this rank's step."""
        return visit(self.own)


class Backward(NamedTuple):
    """`factor` multiplies the loss. With `weights`, only those get a gradient."""

    factor: float
    retain_graph: bool
    weights: Sequence[Tensor] | None


class WholeSteps:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runtime, self._session = engine, engine.runtime, engine.runtime.session
        self._trips: list[_Trip] = []
        self._lanes, self._is_visiting = Lanes(), False
        self._pass: contextlib.ExitStack | None = None  # That in which a step without a pipeline gathers weights.
        self._profile, self._profiled = StepProfile(), -1

    def run(self, microbatches: Sequence[Microbatch], context: Context, lanes: Lanes) -> list[Any]:
        """Returns the steps' outputs. Only the work that the `own` lane's step brings to a meeting is done."""
        engine, runtime, session = self._engine, self._runtime, self._session
        is_new = self._profiled != engine.generation
        if is_new or runtime.has_full_weights:
            runtime.prepare_training()
        self._profiled, profile = engine.generation, StepProfile() if is_new else self._profile
        engine.model.tied_weights.begin_batch()
        with engine.own_stream(), runtime.batch(context):
            if session is None:
                run = engine.new_run(microbatches[0], profile, context)
                with contextlib.ExitStack() as self._pass:
                    self._pass.enter_context(engine.model.forward_pass())
                    try:
                        runtime.executor.run([Action(ActionKind.FORWARD, 0, 0)], BatchState([run]))
                    finally:
                        self._pass = None
                return [run.output]
            runtime.defer_weight_grads(None)
            runs = [
                session.new_run(step, profile, watcher=watcher, profiled_batch=batch if is_new and not at else None)
                for at, (step, batch, _, watcher) in enumerate(microbatches)
            ]
            self._trips, self._lanes = [_Trip(run, index, engine) for index, run in enumerate(runs)], lanes
            try:
                with (
                    torch.compiler.set_stance("force_eager") if is_new else contextlib.nullcontext(),
                    following_weight_views(session),
                ):
                    while self._advance():
                        self._hold_meeting()
            finally:
                self._trips, self._lanes = [], Lanes()
                for each in runs:
                    each.recorder.activations.forget_graphs()
        if is_new:
            profile = engine.profile_of(runs[0], engine.mesh.pipeline_host)
            self._profile = replace(profile, opaque=profile.opaque - engine.watched_blocks)
        return [each.output for each in runs]

    def _advance(self) -> bool:
        """Run each step until it ends or waits. Returns whether they wait."""
        with self._lanes.running():
            for index, trip in enumerate(self._trips):
                with self._lanes.turn(index):
                    self._runtime.executor.run(trip.onward(), trip.batch)
        places = [trip.run.recorder.awaited and trip.run.recorder.awaited.name for trip in self._trips]
        if len(set(places)) > 1:
            first, second, *_ = (f"`{place}`" if place else "its end" for place in dict.fromkeys(places))
            raise PipelineError(
                f"One rank's step has come to {first}, and another's to {second}. All ranks must make the same "
                "backward passes and updates, and read gradients at the same places. One rank alone can read their "
                "norms in `on_before_optimizer_step`."
            )
        return places[0] is not None

    def _hold_meeting(self) -> None:
        result = self._trips[self._lanes.own].work()
        for trip in self._trips:
            trip.go_on(result if len(self._trips) == 1 else map_leaves(result, Tensor, Tensor.clone))

    # Called by the steps.

    @property
    def current(self) -> StepRecorder | None:
        """That of the pipelined step which this thread runs."""
        return self._session.on_this_thread() if self._session else None

    def meet(self, name: str, work: Callable[[], Any], loss: Tensor | None = None) -> Any:
        """The result of `work`, which all ranks do together. It may call `backward`, for each step's `loss`."""
        if (step := self.current) is None:
            return self._between_passes(work)
        return step.enter(self._trip(step).wait, name, work, loss)

    def grad(self, call: GradCall) -> tuple[Tensor | None, ...]:
        """`autograd.grad` under a pipeline. The outputs and seeds must be tensors that the step has made."""
        step, name = self.current, "autograd.grad"
        assert step is not None
        trip = self._trip(step)
        trip.grad_call, made = call, [tensor for tensor in call.inputs if step.activations.own(tensor) is not None]
        options = repr(step.describe(name, (call.inputs, call.retain_graph, call.create_graph), None).key)
        step.enter(trip.wait, name, self._differentiate, (call.outputs, call.seeds, made, options))
        trip.grad_call = None
        return step.enter(call_operation, name, partial(trip.graph.results, call.inputs), (), {})

    def _differentiate(self) -> None:
        with self._lanes.running():
            for trip in self._trips:
                assert trip.grad_call is not None
                trip.graph.grad(trip.first_arrival(), trip.grad_call, partial(trip.visited, backward=True))

    def _trip(self, step: StepRecorder) -> _Trip:
        return next(trip for trip in self._trips if trip.run.recorder is step)

    def _between_passes(self, work: Callable[[], Any]) -> Any:
        if (stack := self._pass) is None:
            return work()
        self._pass = None
        stack.close()
        result, self._pass = work(), stack
        stack.enter_context(self._engine.model.forward_pass())
        return result

    def unrecorded(self, work: Callable[[], Any]) -> Any:
        """Work that each rank does for itself, when its replay of the step comes to it."""
        return work() if (step := self.current) is None else step.enter(lambda _: work())

    # Called by a meeting's work.

    @contextlib.contextmanager
    def as_own_step(self, *, for_hooks: bool) -> Iterator[None]:
        """The module and the optimizers are as this rank's step has left them."""
        if not self._trips or self._is_visiting:
            yield
            return

        def visit(index: int) -> contextlib.AbstractContextManager[object]:
            return self._trips[index].visited(backward=False)

        self._is_visiting = True
        try:
            with self._lanes.hooks(visit) if for_hooks else visit(self._lanes.own):
                yield
        finally:
            self._is_visiting = False

    def backward(self, how: Backward, autograd: Callable[[], None]) -> None:
        """Accumulate the gradients of the steps' losses. Without a pipeline, `autograd` makes the pass."""
        model, runtime = self._engine.model, self._runtime
        optimizer = model.start_optimizer()
        optimizer.refresh()
        optimizer.begin_batch()
        sink = _Sink(model, optimizer, last=not self._trips)
        sink.takes_products = how.weights is None
        try:
            if not self._trips:
                runtime.executor.run(_LOCAL_BACKWARD, BatchState([cast(Run, _Local(autograd))], [1.0], sink))
            with self._lanes.running():
                for trip in self._trips:
                    way, rank = _WayBack(trip, how), model.mesh.pipeline_rank
                    program = lower_way_back(rank, way.ranks, *model.lockstep.most(way.ranks.count(rank)))
                    batch = BatchState([cast(Run, way)], [how.factor], sink, trip.batch.first)
                    runtime.executor.run(way.with_meetings(program), batch)
            sink.end_batch()
            model.tied_weights.end_batch()
            model.return_tied_gradients()
            optimizer.end_batch()
        except BaseException:
            optimizer.abort_batch()
            raise
        if self._session is not None:
            runtime.transport.settle()
            self._session.share_gradients(runtime.transport.all_gather)


class _Trip:
    """A step's way round the ring, on which stage `s` is on rank `s % size`."""

    def __init__(self, run: MicrobatchRun, index: int, engine: Engine) -> None:
        self.run, self.batch = run, BatchState([run], first=index)
        self.work: Callable[[], Any] = _nothing
        self.graph = SpreadGraph(run.recorder.activations, engine.runtime.transport)
        self.grad_call: GradCall | None = None
        self._rank, self._size = engine.mesh.pipeline_rank, engine.mesh.pipeline_size
        self._stage, self._has_input = self._rank, self._rank == 0
        self._meetings = 0
        self._result: Any = None

    def onward(self) -> Iterator[Action]:
        """This rank's actions until the step's end or its next meeting."""
        before, following = (self._rank - 1) % self._size, (self._rank + 1) % self._size
        while True:
            stage, self._stage = self._stage, self._stage + self._size
            if not self._has_input:
                yield Action(ActionKind.RECV_F, stage, 0, before)
            yield Action(ActionKind.FORWARD, stage, 0)
            if self.run.last_rank != following:
                yield Action(ActionKind.SEND_F, stage + 1, 0, following)
            waits = self.run.recorder.awaited is not None
            self._has_input = waits and self.first_arrival() == stage
            if self._has_input:  # This rank goes on after the meeting. No transfer may be under way during it.
                yield Action(ActionKind.RECV_F, self._stage, 0, before)
            if waits or self.run.last_rank is not None:
                return

    def first_arrival(self) -> int:
        """The first stage that has ended at the meeting."""
        call = self.run.recorder.awaited
        assert call is not None
        return [segment.pending for segment in self.run.tape.segments].index(call.key)

    def wait(self, step: StepRecorder, name: str, work: Callable[[], Any], arguments: object) -> Any:
        self.work, self._meetings = work, self._meetings + 1
        step.wait_for_all(name, (self._meetings, arguments))
        result, self._result = self._result, None
        return result

    def go_on(self, result: Any) -> None:
        self.work, self._result = _nothing, result
        self.run.recorder.go_on()

    @contextlib.contextmanager
    def visited(self, *, backward: bool) -> Iterator[None]:
        surroundings = self.batch.surroundings[0]
        with (
            surroundings.around(self.run, backward) if surroundings else contextlib.nullcontext(),
            self.run.recorder.attributes.as_so_far(),
        ):
            yield


class _WayBack:
    """One backward pass of a step that waits at a meeting, as the executor runs it."""

    last_rank = 0

    def __init__(self, trip: _Trip, how: Backward) -> None:
        self.run, self.ranks = trip.run, trip.run.ranks[: trip.first_arrival() + 1]
        self._trip, self._how = trip, how
        self._gradients: ActivationGrads = {}

    def with_meetings(self, program: Iterable[Action]) -> Iterator[Action]:
        """Between the stages, all ranks go through the graphs that `autograd.grad` has made there."""
        graph, visit = self._trip.graph, partial(self._trip.visited, backward=True)
        meetings = graph.meetings()
        for action in program:
            # The gradients for the stage that a meeting has ended are on their way already.
            passed = {ActionKind.RECV_B: action.stage + 1, ActionKind.BACKWARD: action.stage}.get(action.kind)
            while meetings and passed is not None and meetings[-1] >= passed:
                graph.backward_through(meetings.pop(), visit)
            yield action
        while meetings:
            graph.backward_through(meetings.pop(), visit)

    def backward(self, stage: int, factor: float) -> None:
        recorder, (_, retain_graph, weights) = self.run.recorder, self._how
        if stage == len(self.ranks) - 1:
            assert recorder.awaited is not None
            (loss,), (ref,) = recorder.awaited.tensors, recorder.awaited.refs
            seed = torch.full(loss.shape, factor, dtype=widened(loss.dtype), device=loss.device)
            self._gradients[stage, ref.number] = seed.to(loss.dtype)
        # With `weights`, a stage passes on gradients that autograd would not have needed, so it may free nothing.
        retain_graph = retain_graph or weights is not None
        with self._trip.visited(backward=True), recorder.gradients.collecting():
            self._gradients = self._trip.graph.backward(stage, self._gradients, retain_graph, weights)

    def gradients_for(self, stage: int, with_tape: bool) -> GradientMessage:
        gradients, self._gradients = self._gradients, {}
        return GradientMessage(gradients, stage + 1, [])

    def receive(self, message: GradientMessage) -> None:
        self._gradients = message.gradients


class _Local:
    last_rank = 0

    def __init__(self, autograd: Callable[[], None]) -> None:
        self._autograd = autograd

    def backward(self, stage: int, factor: float) -> None:
        self._autograd()


class _Sink(GradientSink):
    takes_products = True

    def take_product(self, product: Product) -> bool:
        return self.takes_products and super().take_product(product)

    def before_backward(self, run: Run) -> None:
        super().before_backward(run.run if isinstance(run, _WayBack) else run)


def _nothing() -> None:
    pass
