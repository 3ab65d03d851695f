"""A training step from top to bottom, and an evaluation step.

    share_batch        the first rank's batch goes to all ranks of its pipeline
    train_batch        forward and backward passes of its micro-batches, once for each batch of an accumulation window
    reduce_gradients   what the last backward pass has not reduced yet
    optimizer_step     the update of this rank's shards, and the all-gather of the new weights

Every pass is an action of a program (`pipeline/lowering.py`), and the executor runs them all.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import all_agree, all_gather_values
from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.engine.batch_sharing import BatchSharing, DataPosition
from lightning_pp.engine.grad_sink import GradientSink
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.engine.runtime import RankRuntime
from lightning_pp.microbatch.solo import Solo
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.partition import transfer
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.executor import BatchState, LocalRun, Run, Surroundings
from lightning_pp.pipeline.lowering import Action, ActionKind, lower_way_back
from lightning_pp.pipeline.planner import Plan, build_forward_program, build_program, choose, is_schedulable
from lightning_pp.pipeline.route import Route, extend_route
from lightning_pp.pipeline.schedules import splits_backward
from lightning_pp.replay.profiler import Findings, StepProfile, combine
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils import rng
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.torch_compat import own_buffers

Context = Callable[[], contextlib.AbstractContextManager[object]]
"""The precision plugin's, for a step."""

# With sharded gradients, what a rank does not defer may be reduced twice, so it must defer this share or nothing.
_LEAST_DEFERRED = 0.75


class Microbatch(NamedTuple):
    """Its step, its tensors, the factor of its loss, and who follows its calls."""

    step: Callable[[], Any]
    tensors: Sequence[Tensor] = ()
    factor: float = 0.0
    watcher: Watcher | None = None


class BatchSettings(NamedTuple):
    """`factor` multiplies every loss, and `last` says that an update follows this batch."""

    optimizer: Optimizer
    context: Context
    factor: float
    last: bool


class GradientPhase(enum.Enum):
    EMPTY = enum.auto()  # No batch has run since the last update.
    ACCUMULATING = enum.auto()
    REDUCING = enum.auto()  # The last batch has run, and some ranks may have begun to reduce.
    REDUCED = enum.auto()  # The gradients are averaged and unscaled, and may be read or clipped.


class SavePoint(NamedTuple):
    """What it takes to run a batch again with the same random draws."""

    phase: GradientPhase
    steps: int
    plan: Plan | None
    host_state: rng.HostRngState
    torch_states: list[bytes]


class Engine:
    """For one call of fit, validate, test or predict. All ranks make the same calls of its methods.

    Attributes:
        plan: None until a training step has been profiled.
        generation: Counts the times that what was known of the steps has been forgotten.
        overflow: Once the gradients are reduced, whether any was not finite.
    """

    def __init__(self, model: PartitionedModel, runtime: RankRuntime) -> None:
        self.model, self.runtime, self.mesh = model, runtime, model.mesh
        self.plan: Plan | None = None
        self.generation = 0
        self.phase, self.overflow = GradientPhase.EMPTY, False
        self._session, self._options, self._lockstep = runtime.session, model.options, model.lockstep
        self._solo, self._sharing = Solo(model.model_blocks), BatchSharing(model, runtime.transport)
        self._eval_plans: dict[Hashable, tuple[Placement, Plan]] = {}
        self.watched_blocks: frozenset[int] = frozenset()
        self._evaluates_in_step = False
        self._steps = 0
        self._buffered = [module for module in model.module.modules() if own_buffers(module)]
        runtime.transport.receive_ahead(self._options.sync_recv is not True)

    def share_batch(self, batch: Any, position: DataPosition) -> Any:
        batch, has_new_hooks = self._sharing.share(batch, position)
        if has_new_hooks:
            logger.debug("A block has a new forward hook, which may let its tensors out. Steps are profiled again.")
            self._forget_steps()
        return batch

    def _forget_steps(self) -> None:
        self.plan, self.generation = None, self.generation + 1
        self.model.evaluation.profiles.clear()

    def recall_evaluation(self) -> None:
        """What an earlier call of the Trainer has learned stays, if the blocks have the same hooks. Collective."""
        self.model.evaluation.keep_if_same(self.runtime.transport.all_gather(self._sharing.hooked))

    def broadcast_buffers(self) -> None:
        """As DDP does, give all replicas the first one's buffers."""
        if self.mesh.replica_count > 1 and self._buffered:
            if self.model.shards is not None:
                self.mesh.meet_on_host(self.mesh.replicas)
            buffers = (buffer for module in self._buffered for buffer in own_buffers(module).values())
            transfer.broadcast([b for b in buffers if b is not None and not is_placeholder(b)], self.mesh)

    def train_batch(self, microbatches: Sequence[Microbatch], settings: BatchSettings) -> list[Any]:
        """Accumulate the gradients of the micro-batches, and return their steps' outputs."""
        model = self.model
        microbatches = [microbatch._replace(factor=microbatch.factor * settings.factor) for microbatch in microbatches]
        # Replicas in lockstep follow one plan, so they profile the step together.
        most, needs_plan = self._lockstep.most(len(microbatches), self.plan is None)
        if needs_plan or self.runtime.has_full_weights:
            self.runtime.prepare_training()
        early = settings.last and self.phase is not GradientPhase.REDUCING and self._replicas_run_alike(most)
        model.tied_weights.begin_batch()
        try:
            with self.own_stream(), self.runtime.batch(settings.context):
                if self._session is not None and (needs_plan or model.optimizer is None):
                    sink, outputs = self._first_microbatch(microbatches[0], most, settings, early)
                else:
                    sink, outputs = self._begin_batch(settings, early), []
                if (first := len(outputs)) < most:
                    outputs += self._run_plan(microbatches[first:], first, most - first, sink, settings.context)
            sink.end_batch()
            optimizer = model.start_optimizer(settings.optimizer)
            model.tied_weights.end_batch()
            if settings.last:
                model.tied_weights.return_gradients(optimizer.add)  # type: ignore[arg-type]
            optimizer.end_batch()
        except BaseException:
            if model.optimizer is not None:
                model.optimizer.abort_batch()
            raise
        if self.phase is not GradientPhase.REDUCING:
            self.phase = GradientPhase.REDUCING if settings.last else GradientPhase.ACCUMULATING
        return outputs

    def _replicas_run_alike(self, microbatches: int) -> bool:
        """Whether reductions may start between this batch's device transfers: see `pipeline/ordering.py`."""
        if not self.runtime.transport.direct or self._lockstep.binding:
            return True
        plan = self.plan
        program = plan and (plan.schedule, plan.route, bool(plan.serial), self._splits_backward(plan), microbatches)
        return all_agree(repr(program), self.mesh.replicas_host) and plan is not None

    def _begin_batch(self, settings: BatchSettings, reduce_early: bool) -> GradientSink:
        optimizer = self.model.start_optimizer(settings.optimizer)
        optimizer.refresh()
        optimizer.begin_batch()
        return GradientSink(self.model, optimizer, last=reduce_early)

    def _run_plan(
        self, microbatches: Sequence[Microbatch], first: int, most: int, sink: GradientSink, context: Context
    ) -> list[Any]:
        """The micro-batches are numbered from `first`. No replica has more than `most`."""
        plan = self.plan = self.plan or Plan("1f1b", Route.through([0]), StepProfile())  # That of no pipeline.
        factors = [microbatch.factor for microbatch in microbatches]
        if plan.serial:
            runs = (self.new_run(microbatch, plan.profile, context) for microbatch in microbatches)
            outputs = [self._run_alone(BatchState([run], [factors[i]], sink, first + i)) for i, run in enumerate(runs)]
            self._stand_by(most - len(microbatches), sink)
            return outputs
        rank, split, prefetch = self.mesh.pipeline_rank, self._splits_backward(plan), self._prefetches(plan)
        ordered = self.runtime.transport.direct
        program = build_program(
            plan.schedule, plan.route, rank, len(factors), most, split, prefetch, ordered, self.model.shards is not None
        )
        alone = len(factors) == 1  # It then draws in turn. And a lane has generators of its own.
        private = not alone and self.model.dims.lanes == 1 and plan.route.separates(*plan.profile.draws)
        batch = BatchState(
            [self.new_run(m, plan.profile, context, alone, private) for m in microbatches], factors, sink, first
        )
        self.runtime.executor.run(program, batch)
        if self._session is not None:
            self._finish_overruns(plan, batch, sink)
        return [run.output for run in batch.runs]

    def new_run(
        self, microbatch: Microbatch, profile: StepProfile, context: Context, alone: bool = True, private: bool = False
    ) -> Run:
        step, _, _, watcher = microbatch
        if self._session is not None and not self.runtime.has_full_weights:
            return self._session.new_run(step, profile, watcher=watcher, alone=alone, private_draws=private)

        def run_here() -> Any:
            with context():
                return step() if watcher is None else self._solo.run(watcher, step)

        return LocalRun(run_here, watcher)

    def _splits_backward(self, plan: Plan) -> bool:
        """Whether this rank defers weight gradients in this batch. A hook on one replica can rule that out."""
        if not splits_backward(plan.schedule):
            return self.runtime.defer_weight_grads(None)
        split = self.runtime.defer_weight_grads(plan.profile, _LEAST_DEFERRED * self._lockstep.binding)
        (whole,) = self._lockstep.most(not split)
        return self.runtime.defer_weight_grads(None) if split and whole else split

    def _prefetches(self, plan: Plan) -> bool:
        sync_recv = self._options.sync_recv
        return len(plan.route.ranks) > self.mesh.pipeline_size if sync_recv == "auto" else not sync_recv

    def reduce_gradients(self, loss_scale: float | None) -> None:
        """Average over the replicas. With a `loss_scale`, also divide by it and look for an overflow."""
        if self.phase is not GradientPhase.REDUCED and self.model.optimizer is not None:
            with self.model.timeline.span("reduce"):
                divisor = (loss_scale or 1.0) * self.model.dims.lanes  # Only now, so that hooks see what DDP's do.
                self.overflow = self.model.optimizer.finish(divisor, check=loss_scale is not None)
            self.phase = GradientPhase.REDUCED

    def optimizer_step(self, /, **kwargs: Any) -> None:
        assert self.model.optimizer is not None and self.phase is GradientPhase.REDUCED
        with self.model.timeline.span("update"):
            self.model.optimizer.step(**kwargs)
            self.model.tied_weights.refresh()
        self.phase = GradientPhase.EMPTY

    def leave_gradients(self) -> None:
        """Under manual optimization, the caller has taken over those of the last batch."""
        self.phase = GradientPhase.EMPTY

    def discard_gradients(self) -> None:
        if self.phase is GradientPhase.REDUCING:
            self.reduce_gradients(None)  # Ranks may have launched different buckets, whose collectives must pair up.
        if self.model.optimizer is not None:
            self.model.optimizer.zero()
            self.model.tied_weights.discard()
        self.phase, self.overflow = GradientPhase.EMPTY, False

    def begin_evaluation(self, *, uneven: bool) -> None:
        """Replicas gather sharded weights together, unless their numbers of batches may be `uneven`. Collective."""
        self._evaluates_in_step = not any(self._lockstep.most(uneven))

    def eval_batches(
        self, microbatches: Sequence[Microbatch], kinds: Sequence[Hashable], context: Context
    ) -> list[Any]:
        """Whole batches, so the results are those of one device. Each `kind` of step is profiled once."""
        with self.own_stream():
            if self._session is None or self.runtime.has_full_weights:
                runs = [self.new_run(microbatch, StepProfile(), context) for microbatch in microbatches]
                program = [Action(ActionKind.FORWARD, 0, m) for m in range(len(runs))]
                with self.model.forward_pass() if self._evaluates_in_step else contextlib.nullcontext():
                    self.runtime.executor.run(program, BatchState(runs))
                return [run.output for run in runs]
            outputs: list[Any] = []
            with self.runtime.batch(context):
                for kind, same in itertools.groupby(kinds):
                    end = len(outputs) + len(list(same))
                    if kind not in (profiles := self.model.evaluation.profiles):
                        self.runtime.wrap()
                        profiles[kind], output = self._profile(
                            microbatches[len(outputs)], None, self.mesh.pipeline_host
                        )
                        outputs.append(output)
                    outputs += self._run_forward_only(microbatches[len(outputs) : end], kind, len(outputs), context)
            return outputs

    def _run_forward_only(
        self, microbatches: Sequence[Microbatch], kind: Hashable, first: int, context: Context
    ) -> list[Any]:
        profile, placement = self.model.evaluation.profiles[kind], self.model.placement
        known = self._eval_plans.get(kind)
        if known is None or known[0] is not placement or known[1].profile is not profile:
            known = self._eval_plans[kind] = placement, Plan.make("forward only", profile, placement)
        # A rank whose device waits to send could not serve its shards, so only one batch is under way at a time.
        serves = self.model.shards is not None and self.runtime.transport.direct
        if (plan := known[1]).serial or len(microbatches) < 2 or serves:
            runs = (self.new_run(microbatch, profile, context) for microbatch in microbatches)
            return [self._run_alone(BatchState([run], first=first + index)) for index, run in enumerate(runs)]
        self.runtime.defer_weight_grads(None)
        batch = BatchState([self.new_run(m, profile, context, alone=False) for m in microbatches], first=first)
        prefetch, ordered = self._prefetches(plan), self.runtime.transport.direct
        program = build_forward_program(
            plan.route, placement.costs, self.mesh.pipeline_rank, len(batch.runs), prefetch, ordered
        )
        self.runtime.executor.run(program, batch)
        for index in batch.unfinished:
            self.runtime.forward_on_ring(BatchState([batch.runs[index]], first=first + index), plan.route.ranks)
        return [run.output for run in batch.runs]

    # The first step, and other micro-batches whose route is not known.

    def _first_microbatch(
        self, microbatch: Microbatch, most: int, settings: BatchSettings, reduce_early: bool
    ) -> tuple[GradientSink, list[Any]]:
        """Profile it and make the plan. The very first also moves the weights, which are only then sharded."""
        model, world, sums = self.model, self.mesh.world_host, {}
        if model.optimizer is not None:
            sink = self._begin_batch(settings, reduce_early)
            profile, output = self._profile(
                microbatch, sink, world if self._lockstep.binding else self.mesh.pipeline_host
            )
            self._make_plan(profile, most, model.placement)
            return sink, [output]
        model.module.zero_grad()
        if self._lockstep.binding:
            with contextlib.closing(FirstStepReducer(model.parameters(), self.mesh, self._options)) as reducer:
                profile, output = self._profile(microbatch, GradientSink(model, reducer), world)
                sums = reducer.sums()
        else:
            profile, output = self._profile(microbatch, GradientSink(model), world)
        gradients = model.take_gradients()
        watcher: object = microbatch.watcher
        carried = watcher.carried() if isinstance(watcher, Surroundings) else []
        # All replicas must choose alike, so the count is the options' and not this batch's.
        count = max(model.dims.microbatches(self._options), 2)
        if not model.may_move(placement := self._make_plan(profile, count, None)):
            placement = self._make_plan(profile, count, model.placement)
        model.move(placement, gradients, sums, *carried)
        sink, optimizer = self._begin_batch(settings, reduce_early), model.start_optimizer(settings.optimizer)
        if self._lockstep.binding:
            optimizer.take_sums(sums)
        with sink.backward_pass():
            for name, parameter in reversed(model.parameters().items()):
                if name in gradients:
                    optimizer.add(parameter, gradients.pop(name).to(self.mesh.device))
        return sink, [output]

    def _profile(
        self, microbatch: Microbatch, sink: GradientSink | None, group: ProcessGroup
    ) -> tuple[StepProfile, Any]:
        """Run a micro-batch alone, with every block traced. Returns what the `group` has found, and the output."""
        assert self._session is not None
        step, tensors, factor, watcher = microbatch
        run = self._session.new_run(step, StepProfile(), watcher=watcher, profiled_batch=tensors)
        with torch.compiler.set_stance("force_eager"):  # Also for what the backward pass recomputes.
            output = self._run_alone(BatchState([run], [factor] if sink else [], sink))
        return self.profile_of(run, group), output

    def profile_of(self, run: MicrobatchRun, group: ProcessGroup) -> StepProfile:
        assert run.recorder.profiler is not None
        found = all_gather_values(tuple(run.recorder.profiler.findings(run.recorder.profile.requested)), group)
        return combine(list(map(Findings._make, found)), self.mesh.pipeline_size)

    def _make_plan(self, profile: StepProfile, microbatches: int, fixed: Placement | None) -> Placement:
        model, points = self.model, self._options.split_points or ()
        profile = replace(profile, opaque=profile.opaque - self.watched_blocks)
        candidates, device = model.dims.candidates, self.mesh.device
        schedule, placement = choose(candidates, model.model_blocks, points, profile, microbatches, device, fixed)
        self.plan = Plan.make(schedule, profile, placement)
        return placement

    def _run_alone(self, batch: BatchState) -> Any:
        """One micro-batch goes round the ring and, in training, back."""
        self.runtime.forward_on_ring(batch)
        if batch.factors:
            self._run_way_back(batch, self._lockstep)
        return batch.runs[0].output

    def _run_way_back(self, batch: BatchState, lockstep: Lockstep) -> None:
        rank, ranks = self.mesh.pipeline_rank, batch.runs[0].ranks if batch.runs else ()
        self.runtime.executor.run(lower_way_back(rank, ranks, *lockstep.most(ranks.count(rank))), batch)

    def _stand_by(self, microbatches: int, sink: GradientSink) -> None:
        """Take part in the reductions of micro-batches that only other replicas run alone."""
        for _ in range(microbatches):
            self._run_way_back(BatchState([], [], sink), self._lockstep)

    def _finish_overruns(self, plan: Plan, batch: BatchState, sink: GradientSink) -> None:
        """A micro-batch that has not ended where the route does goes on round the ring, after all the others."""
        (most,) = self._lockstep.most(len(batch.unfinished))
        for index in batch.unfinished:
            single = BatchState([batch.runs[index]], [batch.factors[index]], sink, batch.first + index)
            self.runtime.forward_on_ring(single, plan.route.ranks)
            self._run_way_back(single, self._lockstep)
        self._stand_by(most - len(batch.unfinished), sink)
        route = plan.route
        if most and plan.overran:  # Twice in a row: the step has changed for good.
            runs = [cast(MicrobatchRun, batch.runs[index]) for index in batch.unfinished][:1]
            way = [segment.rank for run in runs for segment in run.tape.segments[len(route.ranks) :] if segment.entries]
            longer = extend_route(route, max(self._lockstep.each(way), key=len))
            route = longer if is_schedulable(longer, self.model.placement) else route
        if most or plan.overran:
            logger.debug("%d micro-batch(es) went beyond the route, which is now %s.", most, route.ranks)
            self.plan = replace(plan, route=route, overran=bool(most))

    # For deciding whether batches may be cut.

    def rehearse(self, microbatch: Microbatch, context: Context) -> tuple[Any, Callable[[float], None]]:
        """The output of a forward pass with every block traced, and its backward pass, which only fills `.grad`."""
        with self.runtime.batch(context):
            run = self.new_run(microbatch, StepProfile(), context)
            self.runtime.forward_on_ring(BatchState([run]))

        def backward(factor: float) -> None:
            with self.runtime.batch(context):
                self._run_way_back(BatchState([run], [factor]), Lockstep(None))

        return run.output, backward

    def take_up(self, *optimizers: Optimizer, has_gradients: bool = False) -> None:
        """Follow the user's changes to the optimizers. With new parameters, the step is profiled again."""
        if self.model.take_up(*optimizers, has_gradients=has_gradients or self.phase is not GradientPhase.EMPTY):
            self._forget_steps()

    def watch_blocks(self, blocks: frozenset[int]) -> None:
        """Trace these blocks in training steps, for their watchers' sake. The step is profiled again."""
        self.watched_blocks, self.plan, self.generation = blocks, None, self.generation + 1

    def current_watcher(self) -> Watcher | None:
        if self._session is None:
            return self._solo.watcher
        return cast(Watcher | None, self._session.current and self._session.current.watcher)

    def save_point(self) -> SavePoint:
        return SavePoint(self.phase, self._steps, self.plan, rng.host_state(), rng.torch_states(self.mesh.device))

    def rewind(self, point: SavePoint) -> None:
        """All but the gradients."""
        self._steps, self.plan = point.steps, point.plan
        rng.set_host_state(point.host_state)
        rng.set_torch_states(point.torch_states, self.mesh.device)

    def own_stream(self) -> contextlib.AbstractContextManager[None]:
        self._steps += 1
        return rng.own_torch_stream(self.mesh.position if self._session else 0, self._steps, self.mesh.device)
