"""One rank's part in a pipeline: sharing batches, learning what a step does, and running it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.distributed.p2p import Transport
from lightning_pp.errors import PipelineError
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.executor import Executor, Recorder, Sink
from lightning_pp.pipeline.planner import is_schedulable
from lightning_pp.pipeline.route import Route, extend_route, find_route
from lightning_pp.pipeline.schedules import splits_backward
from lightning_pp.pipeline.split_backward import WeightGrads
from lightning_pp.replay import codec
from lightning_pp.replay.coroutine import Environment
from lightning_pp.replay.patches import Outside, patch_torch, wrap_modules
from lightning_pp.replay.profiler import StepProfile, StepProfiler, combine
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.session import ReplaySession
from lightning_pp.replay.watcher import Watcher
from lightning_pp.utils.patching import Patches
from lightning_pp.utils.rng import PrivateDraws

# With sharded gradients, what a rank does not defer may be reduced twice, so it must defer this share or nothing.
_LEAST_DEFERRED = 0.75


class Microbatch(NamedTuple):
    """One micro-batch: its step, its tensors, the factor of its loss, and who follows its calls."""

    step: Callable[[], Any]
    tensors: Sequence[Tensor] = ()
    factor: float = 0.0
    watcher: Watcher | None = None


@dataclass
class Plan:
    """How training steps run. `serial` gives the reason if micro-batches cannot overlap."""

    schedule: str
    route: Route
    profile: StepProfile
    serial: str | None
    overran: bool = False


class Runner:
    def __init__(
        self, model_blocks: ModelBlocks, placement: Placement, mesh: Mesh, transport: Transport, recorder: Recorder
    ) -> None:
        self.relay = ReplaySession(model_blocks, placement, mesh.pipeline_rank, mesh.device)
        self.relay.keeps_last_results = mesh.replica == 0 and mesh.pipeline_rank != 0
        self.transport = transport
        self.weight_grads = WeightGrads(model_blocks)
        self.stepping = False
        self._mesh = mesh
        self._executor = Executor(transport, self.weight_grads, recorder)
        self._wrappers: list[Any] = []
        self._patches: Patches | None = None
        self._deferring: StepProfile | None = None
        self._defers = False

    def wrap(self, outside: Outside) -> None:
        """Take over the modules' calls. Done again before learning, since hooks may have compiled blocks."""
        self.unwrap()
        self._wrappers = wrap_modules(self.relay, outside)

    def unwrap(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def open(self) -> None:
        self._patches = self._patches or patch_torch(self.relay)

    def close(self) -> None:
        """End the threads and undo the patches. The next batch brings them back."""
        self.relay.close()
        if self._patches is not None:
            self._patches.undo()
            self._patches = None

    def share(self, value: Any, note: Any) -> tuple[Any, Any]:
        """Give every rank of the pipeline the first rank's `value` and plain `note`."""
        transport, key = self.transport, ("batch", None, None)
        tensors: list[Tensor] = []
        if transport.rank == 0:
            try:
                data = codec.encode(value, lambda tensor: _position(tensors, tensor))
            except Exception as error:
                raise PipelineError(
                    f"The batch cannot be sent to the other ranks of the pipeline ({error}). "
                    "Make it of tensors, arrays, plain Python values and picklable objects."
                ) from error
            tensors = [tensor.detach() for tensor in tensors]
        else:
            (data, note), tensors = transport.receive(transport.rank - 1, key)
        if transport.rank + 1 < transport.size:
            transport.send(transport.rank + 1, key, (data, note), tensors)
        if transport.rank == 0:
            return value, note
        try:
            return codec.decode(data, tensors.__getitem__, self._mesh.device), note
        except codec.UnknownTypeError:
            codec.encode(value, id)  # This rank's own batch makes its types known.
            return codec.decode(data, tensors.__getitem__, self._mesh.device), note

    def gather(self, value: Any) -> list[Any]:
        """Give every rank of the pipeline every rank's plain value. Frames are quicker at this than a collective."""
        transport, key = self.transport, ("vote", None, None)
        rank, last = transport.rank, transport.size - 1
        values = [value, *(transport.receive(rank + 1, key)[0] if rank < last else ())]
        if rank > 0:
            transport.send(rank - 1, key, values)
            values = transport.receive(rank - 1, key)[0]
        if rank < last:
            transport.send(rank + 1, key, values)
        return values

    @contextlib.contextmanager
    def batch(self, environment: Environment) -> Iterator[None]:
        self.open()
        self.relay.begin(environment)
        self.stepping = True
        try:
            yield
        finally:
            self.stepping = False
        self.transport.settle()

    def alone(self, job: Microbatch, microbatch: int, profile: StepProfile, sink: Sink | None = None) -> Any:
        """Run one micro-batch by itself, with a backward pass if there is a `sink`."""
        self._defer(None)
        return self._alone(self.relay.new_run(job.step, profile, None, job.watcher), job, microbatch, sink)

    def rehearse(self, job: Microbatch) -> tuple[Any, Callable[[float, Sink], None]]:
        """The forward pass of one micro-batch with every block taped inside: its output, and its backward pass."""
        self._defer(None)
        run = self.relay.new_run(job.step, StepProfile(), None, job.watcher)
        self._executor.circulate(run, 0)
        return run.output, partial(self._executor.retrace, run, 0)

    def learn(self, job: Microbatch, sink: Sink | None, *, with_replicas: bool) -> tuple[Any, StepProfile]:
        """`alone`, and what all ranks found out. Only with the replicas do all pipelines learn the same."""
        self._defer(None)
        profiler, nothing = StepProfiler(self.relay.model_blocks, job.tensors), StepProfile()
        with torch.compiler.set_stance("force_eager"):  # Also for what the backward pass recomputes.
            output = self._alone(self.relay.new_run(job.step, nothing, profiler, job.watcher), job, 0, sink)
        group = self._mesh.world_host if with_replicas else self._mesh.pipeline_host
        return output, combine(all_gather_values(profiler.report(nothing.requested), group), self.transport.size)

    def _alone(self, run: MicrobatchRun, job: Microbatch, microbatch: int, sink: Sink | None) -> Any:
        self._executor.circulate(run, microbatch)
        if sink is not None:
            self._executor.retrace(run, microbatch, job.factor, sink)
        return _take_output(run)

    def plan(self, schedule: str, profile: StepProfile) -> Plan:
        route = find_route(profile.usage.uses, self.relay.placement)
        reasons = [reason for first, last, reason in profile.conflicts if route.separates(first, last)]
        if not is_schedulable(route, self.relay.placement):
            reasons.append(f"the step goes from rank to rank {len(route.ranks)} times")
        return Plan(schedule, route, profile, reasons[0] if reasons else None)

    def train(
        self, plan: Plan, jobs: Sequence[Microbatch], first: int, count: int, sink: Sink, *, ahead: bool
    ) -> list[Any]:
        """Forward and backward passes of micro-batches, numbered from `first`. No replica has more than `count`."""
        if plan.serial:
            outputs = [self.alone(job, microbatch, plan.profile, sink) for microbatch, job in enumerate(jobs, first)]
            for _ in range(count - len(jobs)):
                self._executor.stand_by(sink)
            return outputs
        split = self._splits(plan, sink.lockstep)
        runs = [self.relay.new_run(job.step, plan.profile, None, job.watcher) for job in jobs]
        private = plan.route.separates(*plan.profile.draws)
        for run in runs:
            run.alone, run.draws = len(runs) == 1, PrivateDraws() if private else None
        factors = [job.factor for job in jobs]
        unfinished = self._executor.follow(plan.schedule, plan.route, runs, factors, sink, first, count, split, ahead)
        (most,) = sink.lockstep.most(len(unfinished))
        for index in unfinished:
            self._executor.circulate(runs[index], first + index, plan.route.ranks[-1])
            self._executor.retrace(runs[index], first + index, factors[index], sink)
        for _ in range(most - len(unfinished)):
            self._executor.stand_by(sink)
        if most and plan.overran:  # Twice in a row: the step has changed for good.
            segments = runs[unfinished[0]].tape.segments[len(plan.route.ranks) :] if unfinished else []
            ways = sink.lockstep.each([segment.rank for segment in segments if segment.entries])
            longer = extend_route(plan.route, max(ways, key=len))
            plan.route = longer if is_schedulable(longer, self.relay.placement) else plan.route
        plan.overran = bool(most)
        return [_take_output(run) for run in runs]

    def _splits(self, plan: Plan, lockstep: Lockstep) -> bool:
        """Whether this rank splits its backward passes in this batch. A hook on one replica can rule that out."""
        if not splits_backward(plan.schedule):
            return self._defer(None)
        split = self._defer(plan.profile, _LEAST_DEFERRED if lockstep.binding else 0.0)
        (whole,) = lockstep.most(not split)
        return self._defer(None) if split and whole else split

    def _defer(self, profile: StepProfile | None, least_share: float = 0.0) -> bool:
        """Switch the deferring of weight gradients, and return whether it is on."""
        if profile is not self._deferring:
            relay = self.relay
            owned = [
                w.tensor for i, w in enumerate(relay.model_blocks.weights) if relay.placement.owner(i) == relay.rank
            ]
            share = self.weight_grads.enable(profile.opaque if profile else frozenset(), owned)
            self._deferring, self._defers = profile, share > least_share
            if not self._defers:
                self.weight_grads.enable(frozenset(), owned)
        return self._defers


def _take_output(run: MicrobatchRun) -> Any:
    output, run.output = run.output, None
    return output


def _position(tensors: list[Tensor], tensor: Tensor) -> int:
    for index, known in enumerate(tensors):
        if known is tensor:
            return index
    tensors.append(tensor)
    return len(tensors) - 1
