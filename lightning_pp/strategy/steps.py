"""Running the user's steps during one call of fit, validate, test or predict."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.engine.grad_sink import GradientSink
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.microbatch.cutter import tensors
from lightning_pp.microbatch.solo import Solo
from lightning_pp.partition import transfer
from lightning_pp.pipeline.direct_grads import DirectGrads
from lightning_pp.pipeline.executor import empty_passes, loss_seeds
from lightning_pp.pipeline.planner import choose
from lightning_pp.pipeline.runner import Microbatch, Plan, Runner
from lightning_pp.replay.coroutine import Environment
from lightning_pp.replay.profiler import StepProfile, has_inner_hooks
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.strategy.logs import LogCall, LogCollector
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils import rng
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import own_buffers, run_backward

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Bookmark(NamedTuple):
    """What decides the random draws of a batch, and their order."""

    stream: int
    plan: Plan | None
    host_state: rng.HostRngState
    torch_states: list[bytes]


@dataclass
class Passes:
    """Runs forward and backward passes, with each loss times `factor`.

    Attributes:
        last: An update follows.
        fresh: No earlier batch has left gradients for it.
        repeated: Shared by its copies. Not empty if passes have run, which may have begun to reduce the gradients.
    """

    steps: Steps
    optimizer: Optimizer
    context: Context
    factor: float
    last: bool
    fresh: bool
    repeated: list[None] = field(default_factory=list)

    def run(self, jobs: Sequence[Microbatch], *, metric_states: bool = False) -> list[Any]:
        jobs = [job._replace(factor=job.factor * self.factor) for job in jobs]
        with self.steps.logs.collecting(states=metric_states):
            outputs = self.steps.train(jobs, self.optimizer, self.context, self.last, self.last and not self.repeated)
        self.repeated.append(None)
        return outputs

    def times(self, factor: float) -> Passes:
        return replace(self, factor=self.factor * factor)

    def discard(self) -> None:
        """Drop all gradients, on all ranks together."""
        split = self.steps.split
        assert split.optimizer is not None
        split.optimizer.finish(1.0, check=False)
        split.optimizer.zero()
        split.ties.discard()
        self.repeated.clear()


class Steps:
    """`watched` are the blocks that a training step must be taped inside, for its watcher's sake."""

    def __init__(self, split: PartitionedModel) -> None:
        self.split = split
        self.plan: Plan | None = None
        self.watched: frozenset[int] = frozenset()
        self.solo = Solo(split.model_blocks)
        self._mesh, self._options = split.mesh, split.options
        self.logs = LogCollector(split.model, split.runner.relay if split.runner else None, self.watcher)
        self._profiles: dict[Any, StepProfile] = {}
        self._count = 0
        self._direct: DirectGrads | None = None
        self._hooks = self._hooked_blocks()
        self._last_hook = RemovableHandle.next_id
        self._buffered = [module for module in split.model.modules() if own_buffers(module)]
        if split.runner is not None:
            split.runner.transport.receive_ahead(self._options.sync_recv is not True)

    def close(self) -> None:
        if self._direct is not None:
            self._direct.remove()

    @phase(Phase.SHARE_BATCH)
    def share(self, batch: Any, position: tuple[Any, ...]) -> Any:
        """Give the ranks of the pipeline the first one's batch. `position` says where in which loop each rank is."""
        runner = self.split.runner
        if runner is None:
            return batch
        if self._last_hook != RemovableHandle.next_id:
            self._last_hook, hooks = RemovableHandle.next_id, self._hooked_blocks()
        else:
            hooks = self._hooks
        own = rng.host_state()
        batch, (theirs, hooks, state) = runner.share(batch, (position, hooks, own))
        if theirs != position:
            raise PipelineError(
                f"The ranks of a pipeline are at different places in their data: rank {self._mesh.pipeline_ranks[0]} "
                f"at {_describe(theirs)}, and rank {self._mesh.rank} at {_describe(position)}. Their loaders must have "
                "the same length. Divide data by `trainer.strategy.data_parallel_rank`, not by the global rank."
            )
        if state != own:
            rng.set_host_state(state)
        if not set(hooks) <= set(self._hooks):  # A new hook inside a block may let its tensors out.
            self._profiles, self.plan = {}, None
        self._hooks = hooks
        return batch

    def _hooked_blocks(self) -> list[int]:
        return [index for index, (_, block) in enumerate(self.split.model_blocks.blocks) if has_inner_hooks(block)]

    def synchronize(self, *, ties: bool) -> None:
        """As DDP does, give all replicas the first one's buffers. Also undo any drift between tied copies."""
        if self._mesh.replica_count > 1 and self._buffered:
            buffers = (buffer for module in self._buffered for buffer in own_buffers(module).values())
            transfer.broadcast([b for b in buffers if b is not None and not is_placeholder(b)], self._mesh)
        if ties:
            self.split.ties.refresh(frozen=True)

    def evaluate(self, name: str, args: tuple[Any, ...], context: Context) -> Any:
        """A validation, test or prediction step. Its batch is not cut, so its results are those of one device."""
        runner, step = self.split.runner, getattr(self.split.model, name)
        with self._stream():
            if runner is None or self.split.whole:
                with context():
                    return step(*args)
            calls: list[LogCall] = []
            job = Microbatch(partial(self.logs.into, calls, step, *args), tensors(args[0]))
            kind = name, *args[2:]
            with self.logs.collecting(states=False), runner.batch(self.environment(context)):
                if kind in self._profiles:
                    output = runner.alone(job, 0, self._profiles[kind])
                else:
                    self.split.wrap()
                    output, self._profiles[kind] = runner.learn(job, None, with_replicas=False)
        for call in calls:
            call.issue()
        return output

    def prepare(self) -> None:
        """Put in place whatever surrounds the modules' calls in a training step."""
        if self.split.whole:
            raise UnsupportedError("Training cannot go on inside `full_weights`. Leave the context first.")
        if self.split.runner is None:
            self._direct = self._direct or DirectGrads(self.split.model)
        else:
            self.split.wrap()
            self.split.runner.open()

    def watcher(self) -> Any:
        """That of the step that is running."""
        if self.split.runner is None:
            return self.solo.watcher
        run = self.split.runner.relay.current
        return None if run is None else run.watcher

    def any_rank(self, flag: bool) -> bool:
        """Whether it is set on any rank of the world."""
        runner = self.split.runner
        return any_rank([flag if runner is None else any(runner.gather(flag))], self._mesh.replicas_host)[0]

    def bookmark(self) -> Bookmark:
        plan = copy.copy(self.plan)
        return Bookmark(self._count, plan, rng.host_state(), rng.torch_states(self._mesh.device))

    def rewind(self, bookmark: Bookmark) -> None:
        self._count, self.plan = bookmark.stream, copy.copy(bookmark.plan)
        rng.set_host_state(bookmark.host_state)
        rng.set_torch_states(bookmark.torch_states, self._mesh.device)

    def train(
        self, jobs: list[Microbatch], optimizer: Optimizer, context: Context, last: bool, reduce: bool
    ) -> list[Any]:
        """With `last`, an update follows. With `reduce`, gradients may be reduced as the final pass completes them."""
        split = self.split
        # Replicas in lockstep follow one plan, so they learn it together.
        count, learns = split.lockstep.most(len(jobs), self.plan is None)
        if learns:
            self.plan = None
        if learns or split.whole:
            self.prepare()
        if split.optimizer is not None or split.runner is None:
            split.start_optimizer(optimizer).refresh()
        try:
            with self._stream():
                if split.runner is None:
                    outputs = self._train_here(jobs, count, context, reduce)
                else:
                    with split.runner.batch(self.environment(context)):
                        outputs = self._train_relayed(split.runner, jobs, count, optimizer, reduce)
            assert split.optimizer is not None
            if last:
                split.ties.return_gradients(split.optimizer.add)  # type: ignore[arg-type]
            split.optimizer.end_batch()
        except BaseException:
            if split.optimizer is not None:
                split.optimizer.abort_batch()
            raise
        return outputs

    def _train_here(self, jobs: list[Microbatch], count: int, context: Context, last: bool) -> list[Any]:
        split, outputs = self.split, []
        assert self._direct is not None
        sink, chunks = self._begin(last), split.chunks()
        for microbatch, job in enumerate(jobs):
            step = job.step if job.watcher is None else partial(self.solo.run, job.watcher, job.step)  # type: ignore[arg-type]
            with context():
                outputs.append(split.recorder.call("F", 0, microbatch, step))
            factor = 0.0 if job.watcher is not None and job.watcher.forfeits else job.factor
            with sink.backward_pass(chunks, microbatch == len(jobs) - 1), self._direct.writing_to(sink):
                for loss, gradient in loss_seeds(outputs[-1], factor):
                    split.recorder.call("B", 0, microbatch, run_backward, (loss,), (gradient,))
        empty_passes(sink, count - len(jobs), chunks)
        return outputs

    def _train_relayed(
        self, runner: Runner, jobs: list[Microbatch], count: int, optimizer: Optimizer, last: bool
    ) -> list[Any]:
        split, outputs = self.split, []
        if split.optimizer is None:
            output, sink = self._first_microbatch(runner, jobs[0], optimizer, last)
            outputs.append(output)
        else:
            sink = self._begin(last)
            if self.plan is None:
                output, profile = runner.learn(jobs[0], sink, with_replicas=split.lockstep.binding)
                profile.opaque -= self.watched
                self.plan = runner.plan(self._choose(profile, count, split.placement)[0], profile)
                outputs.append(output)
        plan, first = self.plan, len(outputs)
        assert plan is not None
        if first < count:
            outputs += runner.train(plan, jobs[first:], first, count - first, sink, ahead=self._receives_ahead(plan))
        return outputs

    def _first_microbatch(
        self, runner: Runner, job: Microbatch, optimizer: Optimizer, last: bool
    ) -> tuple[Any, GradientSink]:
        """Learn the step, move the weights to where they belong, and only then give them to the optimizer."""
        split = self.split
        split.model.zero_grad()
        sums: dict[str, Tensor] = {}
        if split.lockstep.binding:
            with contextlib.closing(FirstStepReducer(split.parameters(), self._mesh, self._options)) as interim:
                output, profile = runner.learn(job, GradientSink(split, interim), with_replicas=True)
                sums = interim.sums()
        else:
            output, profile = runner.learn(job, GradientSink(split, None), with_replicas=True)
        profile.opaque -= self.watched
        gradients = split.take_gradients()
        # All replicas must choose alike, so the count is the options' and not this batch's.
        schedule, placement = self._choose(profile, max(split.dims.microbatches(self._options), 2), None)
        split.move(placement, gradients, sums)
        self.plan = runner.plan(schedule, profile)
        engine = split.start_optimizer(optimizer)
        sink = self._begin(last)
        if split.lockstep.binding:
            engine.take_sums(sums)
        with sink.backward_pass():
            for name, parameter in reversed(split.parameters().items()):
                if name in gradients:
                    sink.add(parameter, gradients.pop(name).to(self._mesh.device))
        return output, sink

    def _choose(self, profile: StepProfile, microbatches: int, fixed: Any) -> Any:
        split = self.split
        points = self._options.split_points or ()
        return choose(
            split.dims.candidates, split.model_blocks, points, profile, microbatches, self._mesh.device, fixed
        )

    def _begin(self, last: bool) -> GradientSink:
        assert self.split.optimizer is not None
        self.split.optimizer.begin_batch()
        return GradientSink(self.split, self.split.optimizer, last=last)

    def _receives_ahead(self, plan: Plan) -> bool:
        if self._options.sync_recv != "auto":
            return not self._options.sync_recv
        return self._mesh.device.type != "cuda" or len(plan.route.ranks) > self._mesh.pipeline_size

    def environment(self, context: Context) -> Environment:
        with context():
            return Environment(self._mesh.device)

    def _stream(self) -> contextlib.AbstractContextManager[None]:
        self._count += 1
        return rng.own_torch_stream(self._mesh.rank, self._count, self._mesh.device)


def _describe(position: tuple[Any, ...]) -> str:
    loop, fetched, done = position
    return f"batch {fetched} of {loop}" + (", its last" if done else "")
