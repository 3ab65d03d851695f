"""`batch_per_rank` under a pipeline: the steps of all its ranks go through it together."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_pp.engine.batch_sharing import DataPosition
from lightning_pp.engine.engine import BatchSettings, Context, Microbatch
from lightning_pp.errors import PipelineError, add_context
from lightning_pp.microbatch.calls import Obstacle
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.multibatch.lane import REMEDY, refuse
from lightning_pp.multibatch.rounds import Round, Rounds
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.attempt import Batch
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.logs import LogCall
from lightning_pp.utils import rng
from lightning_pp.utils.patching import Patch, Patches


class Steps(NamedTuple):
    """A round of training, with the index of this rank's own step and its batch."""

    round: Round
    microbatches: list[Microbatch]
    own: int
    batch: Batch


class PerRank:
    """For one run of the Trainer, and for calls of the model after it."""

    def __init__(self, trainer: Any, host: StepHost) -> None:
        runtime = host.engine.runtime
        assert runtime.session is not None
        self.rounds = Rounds(runtime.session, runtime.transport, self._acting_as)
        self._trainer, self._host, self._engine, self._mesh = trainer, host, host.engine, host.engine.mesh
        self._snapshot: Snapshot | None = None
        self._muted = False
        runtime.call_outside_steps_with(self._call_from_a_hook)

    @property
    def snapshot(self) -> Snapshot:
        self._snapshot = self._snapshot or self._host.snapshot(thorough=False)
        return self._snapshot

    def start_loop(self) -> None:
        """Hooks may have added modules and objects, which only a new snapshot finds."""
        self._snapshot = None

    def begin(self, loop: str, steps: Sequence[Any]) -> Round:
        draws = rng.host_state()
        self._engine.share_batch(None, DataPosition(loop, 0, False))
        rng.set_host_state(draws)
        current = self.rounds.begin(self.snapshot, steps)
        if traced := self.rounds.unsent.blocks:
            self._engine.model.evaluation.trace(traced)
            if traced != self._engine.watched_blocks:
                self._engine.watch_blocks(traced)
        return current

    def train(self, arguments: tuple[Any, ...], settings: BatchSettings) -> Batch:
        steps = self.prepare(arguments)
        with steps.round.running():
            outputs = self._engine.train_batch(steps.microbatches, settings)
        return self.keep(steps, outputs, settings.context, updates=settings.last)

    def prepare(self, arguments: tuple[Any, ...]) -> Steps:
        host = self._host
        if self.rounds.syncs_buffers:
            self._engine.broadcast_buffers()
        current = self.begin("training", [arguments])
        jobs, logs = current.jobs(), defaultdict[int, list[LogCall]](list)
        steps = [partial(host.logs.into, logs[job.rank], host.users_step, *job.arguments) for job in jobs]
        microbatches = [Microbatch(step, job.tensors, 1.0, job.watcher) for step, job in zip(steps, jobs, strict=True)]
        own = [job.rank for job in jobs].index(self._mesh.pipeline_rank)
        return Steps(current, microbatches, own, Batch(arguments[0], arguments[1:], logs=logs[jobs[own].rank]))

    def keep(self, steps: Steps, outputs: list[Any], context: Context, *, updates: bool) -> Batch:
        """`updates` is as in `Rounds.keep`."""
        for _, call in self._host.logs.from_backward:
            refuse(
                f"`{call.name}` is logged in the backward pass, of which each rank runs only its own stages",
                "Log it in `on_before_optimizer_step`",
            )
        self._engine.runtime.keep_batch()
        self.rounds.keep(steps.round, context, updates=updates)
        return replace(steps.batch, output=outputs[steps.own])

    def _call_from_a_hook(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.rounds.hook_writes.interrupted():
            return self._call(forward, args, kwargs)

    def _call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module's call from a hook. Each rank has arguments of its own, and DDP would not broadcast the buffers."""
        current, logs = self.rounds.begin(self.snapshot, [(args, kwargs)], is_step=False), self._host.logs
        with current.running():
            for rank, (their_args, their_kwargs), _, watcher in current.jobs():
                calls: list[LogCall] = []
                step = partial(logs.into, calls, partial(forward, *their_args, **their_kwargs))
                output = self._engine.runtime.run_alone(step, watcher)
                if rank == self._mesh.pipeline_rank:
                    own, own_calls = output, calls
        self.rounds.keep(current, contextlib.nullcontext, updates=self.rounds.syncs_buffers)
        for call in own_calls:
            call.issue()
        return own

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """This rank's own steps do not write to loggers and files either."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    @contextlib.contextmanager
    def _acting_as(self, rank: int) -> Iterator[None]:
        """Another rank's step sees that rank's number. That rank does the step's printing, writing and logging."""
        host, is_own, number = self._host, rank == self._mesh.pipeline_rank, self._mesh.pipeline_ranks[rank]

        def in_step() -> bool:
            return host.logs.pending() is not None

        with host.logs.collecting(states=False) as patches, host.watching_trainer(mute=self._muted or not is_own):
            if not is_own:
                lightning_compat.act_as_rank(patches, self._trainer, number, in_step)
                _act_as_process(patches, number, in_step)
            try:
                yield
            except Obstacle as obstacle:
                refuse(str(obstacle), "Do that in a hook")
            except Exception as error:
                if not is_own and not isinstance(error, PipelineError):
                    add_context(
                        error,
                        f"With `batch_per_rank`, rank {self._mesh.rank} also runs rank {number}'s step, and this is "
                        f"from there. If it needs what only rank {number} has, such as a writer or a client, move "
                        f"that to a hook such as `on_train_batch_end`, or use {REMEDY}.",
                    )
                raise


def _act_as_process(patches: Patches, rank: int, applies: Callable[[], bool]) -> None:
    """Where it `applies`, torch gives `rank` as this process's, and nothing is printed or saved."""
    plain_print, plain_save, plain_rank = builtins.print, torch.save, dist.get_rank

    def mute_print(*values: Any, **options: Any) -> None:
        if not applies() or isinstance(options.get("file"), io.StringIO):
            plain_print(*values, **options)

    def mute_save(obj: object, f: Any, *args: Any, **options: Any) -> None:
        if not applies() or not isinstance(f, (str, os.PathLike)):
            plain_save(obj, f, *args, **options)

    def get_rank(group: dist.ProcessGroup | None = None) -> int:
        return rank if applies() and group in (None, dist.group.WORLD) else plain_rank(group)

    patches.set(Patch.OTHER_RANKS_STEP, builtins, "print", mute_print)
    patches.set(Patch.OTHER_RANKS_STEP, torch, "save", mute_save)
    patches.set(Patch.OTHER_RANKS_STEP, dist, "get_rank", get_rank)
