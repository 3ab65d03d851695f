"""Running the user's steps during one call of fit, validate, test or predict."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.partition import move
from lightning_pp.partition.placeholder import is_placeholder
from lightning_pp.pipeline.choice import choose
from lightning_pp.pipeline.direct_grads import DirectGrads
from lightning_pp.pipeline.executor import empty_passes, loss_seeds
from lightning_pp.pipeline.runner import Job, Plan, Runner
from lightning_pp.relay import batches, generators
from lightning_pp.relay.learning import Lessons, has_inner_hooks
from lightning_pp.relay.merging import merge
from lightning_pp.relay.threads import Environment
from lightning_pp.relay.values import run_backward
from lightning_pp.sharding import Interim
from lightning_pp.strategy.gradients import GradientSink
from lightning_pp.strategy.logs import LogCall, LogCollector, merge_logs
from lightning_pp.strategy.split import SplitModel, sharding_config

Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class Batch:
    """One training batch: the step's other arguments, its micro-batches, and in the end its output and log calls."""

    arguments: tuple[Any, ...]
    parts: list[Any]
    sizes: list[int]
    weights: list[float]
    output: Any = None
    logs: list[LogCall] = field(default_factory=list)


class Steps:
    def __init__(self, split: SplitModel, warn: Callable[[str], None]) -> None:
        self.split, self._warn = split, warn
        self.plan: Plan | None = None
        self._mesh, self._options = split.mesh, split.options
        self._logs = LogCollector(split.model, split.runner.relay if split.runner else None)
        self._cutter = batches.Cutter()
        self._lessons: dict[Any, Lessons] = {}
        self._count = 0
        self._direct: DirectGrads | None = None
        self._hooks = self._hooked_blocks()
        self._last_hook = RemovableHandle.next_id
        self._buffered = [module for module in split.model.modules() if module._buffers]
        if split.runner is not None:
            split.runner.transport.receive_ahead(self._options.sync_recv is not True)

    def close(self) -> None:
        if self._direct is not None:
            self._direct.remove()

    def share(self, batch: Any, position: tuple[Any, ...]) -> Any:
        """Give the ranks of the pipeline the first one's batch. `position` says where in which loop each rank is."""
        runner = self.split.runner
        if runner is None:
            return batch
        if self._last_hook != RemovableHandle.next_id:
            self._last_hook, hooks = RemovableHandle.next_id, self._hooked_blocks()
        else:
            hooks = self._hooks
        own = generators.host_state()
        batch, (theirs, hooks, state) = runner.share(batch, (position, hooks, own))
        if theirs != position:
            raise PipelineError(
                f"The ranks of a pipeline are at different places in their data: rank {self._mesh.pipeline_ranks[0]} "
                f"at {_describe(theirs)}, and rank {self._mesh.rank} at {_describe(position)}. Their loaders must have "
                "the same length. Divide data by `trainer.strategy.data_parallel_rank`, not by the global rank."
            )
        if state != own:
            generators.set_host_state(state)
        if not set(hooks) <= set(self._hooks):  # A new hook inside a block may let its tensors out.
            self._lessons, self.plan = {}, None
        self._hooks = hooks
        return batch

    def _hooked_blocks(self) -> list[int]:
        return [index for index, (_, block) in enumerate(self.split.anatomy.blocks) if has_inner_hooks(block)]

    def synchronize(self, *, ties: bool) -> None:
        """As DDP does, give all replicas the first one's buffers. Also undo any drift between tied copies."""
        if self._mesh.replica_count > 1 and self._buffered:
            buffers = (buffer for module in self._buffered for buffer in module._buffers.values())
            move.broadcast([b for b in buffers if b is not None and not is_placeholder(b)], self._mesh)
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
            job = Job(partial(self._logs.into, calls, step, *args), batches.tensors(args[0]))
            kind = name, *args[2:]
            with self._logs.collecting(states=False), runner.batch(self._environment(context)):
                if kind in self._lessons:
                    output = runner.alone(job, 0, self._lessons[kind])
                else:
                    self.split.wrap()
                    output, self._lessons[kind] = runner.learn(job, None, with_replicas=False)
        for call in calls:
            call.issue()
        return output

    def cut(self, args: tuple[Any, ...], window: int) -> Batch:
        batch, count = args[0], self.split.layout.microbatches(self._options, window)
        parts, sizes = [batch], [1]
        if count > 1:
            try:
                parts, sizes = self._cutter.cut(batch, count)
            except batches.UncuttableError as error:
                if self._options.num_microbatches != "auto":
                    raise
                self._warn(f"{error} Meanwhile batches go through the pipeline whole, one at a time.")
        if (len(parts) > 1 or self.split.runner) and any(t.grad_fn is not None for t in batches.tensors(batch)):
            raise UnsupportedError(
                "The batch was computed from trainable weights before the step, so its gradient would be lost. "
                "Move that computation into `training_step`."
            )
        return Batch(args[1:], parts, sizes, batches.weigh(parts, sizes, self._options.microbatch_weight))

    def train(
        self, work: Sequence[Batch], optimizer: Optimizer, context: Context, *, factor: float, last: bool
    ) -> None:
        """The forward and backward passes of `work`, with each loss times `factor`. With `last`, an update follows."""
        split = self.split
        step: Any = split.model.training_step
        if split.whole:
            raise UnsupportedError("Training cannot go on inside `full_weights`. Leave the context first.")
        # Replicas in lockstep follow one plan, so they learn it together.
        count, learns = split.lockstep.most(sum(len(batch.parts) for batch in work), self.plan is None)
        if learns:
            self.plan = None
        logs: list[list[LogCall]] = []
        jobs = []
        for batch in work:
            for part, weight in zip(batch.parts, batch.weights, strict=True):
                logs.append([])
                call = partial(self._logs.into, logs[-1], step, part, *batch.arguments)
                jobs.append(Job(call, batches.tensors(part) if self.plan is None else (), weight * factor))
        self.synchronize(ties=False)
        if split.engine is not None or split.runner is None:
            split.start_engine(optimizer).refresh()
        try:
            with self._stream(), self._logs.collecting(states=len(jobs) > len(work)):
                if split.runner is None:
                    outputs = self._train_here(jobs, count, context, last)
                else:
                    with split.runner.batch(self._environment(context)):
                        outputs = self._train_relayed(split.runner, jobs, count, optimizer, last)
            assert split.engine is not None
            if last:
                split.ties.return_gradients(split.engine.add)  # type: ignore[arg-type]
            split.engine.end_batch()
        except BaseException:
            if split.engine is not None:
                split.engine.abort_batch()
            raise
        bounds = itertools.pairwise([0, *itertools.accumulate(len(batch.parts) for batch in work)])
        for batch, (start, end) in zip(work, bounds, strict=True):
            several = end - start > 1
            batch.output = merge(outputs[start:end], batch.weights, batch.sizes) if several else outputs[start]
            batch.logs = merge_logs(logs[start:end], batch.weights, batch.sizes)

    def _train_here(self, jobs: list[Job], count: int, context: Context, last: bool) -> list[Any]:
        split, outputs = self.split, []
        self._direct = self._direct or DirectGrads(split.model)
        sink, chunks = self._begin(last), split.chunks()
        for microbatch, job in enumerate(jobs):
            with context():
                outputs.append(split.recorder.call("F", 0, microbatch, job.step))
            with sink.backward_pass(chunks, microbatch == len(jobs) - 1), self._direct.writing_to(sink):
                for loss, gradient in loss_seeds(outputs[-1], job.factor):
                    split.recorder.call("B", 0, microbatch, run_backward, [loss], [gradient])
        empty_passes(sink, count - len(jobs), chunks)
        return outputs

    def _train_relayed(
        self, runner: Runner, jobs: list[Job], count: int, optimizer: Optimizer, last: bool
    ) -> list[Any]:
        split, outputs = self.split, []
        if split.engine is None:
            output, sink = self._first_microbatch(runner, jobs[0], optimizer, last)
            outputs.append(output)
        else:
            sink = self._begin(last)
            if self.plan is None:
                split.wrap()
                output, lessons = runner.learn(jobs[0], sink, with_replicas=split.lockstep.binding)
                self.plan = runner.plan(self._choose(lessons, count, split.placement)[0], lessons)
                outputs.append(output)
        plan, first = self.plan, len(outputs)
        assert plan is not None
        if first < count:
            outputs += runner.train(plan, jobs[first:], first, count - first, sink, ahead=self._receives_ahead(plan))
        return outputs

    def _first_microbatch(self, runner: Runner, job: Job, optimizer: Optimizer, last: bool) -> tuple[Any, GradientSink]:
        """Learn the step, move the weights to where they belong, and only then give them to the optimizer."""
        split = self.split
        split.wrap()
        split.model.zero_grad()
        sums: dict[str, Tensor] = {}
        if split.lockstep.binding:
            with contextlib.closing(Interim(split.parameters(), self._mesh, sharding_config(self._options))) as interim:
                output, lessons = runner.learn(job, GradientSink(split, interim), with_replicas=True)
                sums = interim.sums()
        else:
            output, lessons = runner.learn(job, GradientSink(split, None), with_replicas=True)
        gradients = split.take_gradients()
        # All replicas must choose alike, so the count is the options' and not this batch's.
        schedule, placement = self._choose(lessons, max(split.layout.microbatches(self._options), 2), None)
        split.move(placement, gradients, sums)
        self.plan = runner.plan(schedule, lessons)
        engine = split.start_engine(optimizer)
        sink = self._begin(last)
        if split.lockstep.binding:
            engine.take_sums(sums)
        with sink.backward_pass():
            for name, parameter in reversed(split.parameters().items()):
                if name in gradients:
                    sink.add(parameter, gradients.pop(name).to(self._mesh.device))
        return output, sink

    def _choose(self, lessons: Lessons, microbatches: int, fixed: Any) -> Any:
        split = self.split
        points = self._options.split_points or ()
        return choose(split.layout.candidates, split.anatomy, points, lessons, microbatches, self._mesh.device, fixed)

    def _begin(self, last: bool) -> GradientSink:
        assert self.split.engine is not None
        self.split.engine.begin_batch()
        return GradientSink(self.split, self.split.engine, last=last)

    def _receives_ahead(self, plan: Plan) -> bool:
        if self._options.sync_recv != "auto":
            return not self._options.sync_recv
        return self._mesh.device.type != "cuda" or len(plan.route.ranks) > self._mesh.pipeline_size

    def _environment(self, context: Context) -> Environment:
        with context():
            return Environment(self._mesh.device)

    def _stream(self) -> contextlib.AbstractContextManager[None]:
        self._count += 1
        return generators.own_torch_stream(self._mesh.rank, self._count, self._mesh.device)


def _describe(position: tuple[Any, ...]) -> str:
    loop, fetched, done = position
    return f"batch {fetched} of {loop}" + (", its last" if done else "")
