"""One micro-batch on one pipeline rank, as the executor sees it: its stages' passes, and the messages between them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_pp.replay.activations import ActivationGrads, StageOutput
from lightning_pp.replay.coroutine import Pool, Worker
from lightning_pp.replay.messages import ActivationMessage, GradientMessage
from lightning_pp.replay.recorder import StepPhase, StepRecorder
from lightning_pp.replay.refs import RemoteTensor
from lightning_pp.utils.loss import loss_seeds
from lightning_pp.utils.rng import PrivateDraws


class MicrobatchRun:
    """`resume` lets the step run on its worker until it is suspended or ends."""

    def __init__(
        self,
        recorder: StepRecorder,
        step: Callable[[], Any],
        pool: Pool,
        resume: Callable[[StepRecorder, Worker], None],
        draws: PrivateDraws | None,
    ) -> None:
        self.recorder, self.tape = recorder, recorder.tape
        self._activations, self._steps, self._pool, self._resume = recorder.activations, [step], pool, resume
        self._draws = draws
        self._worker: Worker | None = None
        self.output: Any = None
        self._boundary: StageOutput | None = None  # Received for the next stage, or made by the last one.
        self._gradients: ActivationGrads = {}
        self._released = False

    @property
    def last_rank(self) -> int | None:
        return self.tape.last_rank

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(segment.rank for segment in self.tape.segments)

    def forward(self, stop_chunk: int | None = None) -> None:
        """Replay what has been received and, unless that ends the step, compute the next stage."""
        recorder, tape, activations = self.recorder, self.tape, self._activations
        inputs, self._boundary = self._boundary, None
        if recorder.phase is StepPhase.ENDED:
            return
        only_replays = tape.last_rank is not None
        activations.enter(len(tape.segments), inputs)
        if only_replays:
            activations.deliver(tape.segments[-1])
        recorder.stop_at(stop_chunk)
        recorder.attributes.resume()
        self._worker = self._worker or self._pool.assign(self._main)
        resume = partial(self._resume, recorder, self._worker)
        if watch := recorder.accesses or recorder.profiler:
            resume = partial(watch.run_stage, resume)
        if self._draws is None:
            resume()
        else:
            with self._draws:
                resume()
        recorder.check_freezing()
        ended = recorder.phase is StepPhase.ENDED
        if ended and recorder.profiler:
            gc.collect()  # What only a cycle holds does not outlive the step.
        if not only_replays:
            self._boundary = recorder.seal()
        elif ended:  # Fetch what only this rank has kept.
            for ref in activations.alive():
                if type(ref()) is RemoteTensor and ref.number not in activations.spoiled:
                    activations.resolve(ref, required=False)
        recorder.attributes.suspend(ended=ended)

    def _main(self, worker: Worker) -> None:
        self.output = self.recorder.run(self._steps.pop(), worker)  # The step holds its batch, so it is not kept.

    def backward(self, stage: int, factor: float) -> None:
        """The tape must be complete. If this rank has not replayed its end yet, it does so first."""
        self.forward()
        attributes, watcher, segments = self.recorder.attributes, self.recorder.watcher, self.tape.segments
        seeded = stage == len(segments) - 1 and not (watcher and watcher.forfeits)
        seeds = loss_seeds(self.output, factor) if seeded else []
        with (
            attributes.as_at_the_end() if attributes.writes else contextlib.nullcontext(),
            self.recorder.gradients.collecting(),
        ):
            self._gradients = self._activations.backward(stage, self._gradients, seeds)
        self.release(stage)

    def release(self, stage: int) -> None:
        """Once the later stages are done, none can ask for the tensors that were kept."""
        rank = self.recorder.local.rank
        if self.last_rank is not None and all(segment.rank != rank for segment in self.tape.segments[:stage]):
            self._activations.kept.clear()
            self.recorder.attributes.writes.clear()
            self._released = True
            if stage == 0:
                self._let_go()

    def _let_go(self) -> None:
        """What lives until the batch's end makes Python's collector search the whole heap more often."""
        self.tape.shorten()
        self._activations.forget_dead()

    def activations_for(self, peer: int) -> ActivationMessage:
        segments, output, self._boundary = self.tape.segments, self._boundary, None
        first = next((stage + 1 for stage in reversed(range(len(segments))) if segments[stage].rank == peer), 0)
        return ActivationMessage(output or StageOutput({}, [], []), first, segments[first:])

    def gradients_for(self, stage: int, with_tape: bool) -> GradientMessage:
        gradients, self._gradients = self._gradients, {}
        segments = self.tape.segments[stage + 1 :] if with_tape and self.tape.last_rank is not None else []
        if self._released:
            self._let_go()
        return GradientMessage(gradients, stage + 1, segments)

    def receive(self, message: ActivationMessage | GradientMessage) -> None:
        if isinstance(message, ActivationMessage):
            self._boundary = message.output
        else:
            self._gradients = message.gradients
        for segment in message.segments[len(self.tape.segments) - message.first_stage :]:  # Some may be known already.
            self._activations.note_segment(segment, len(self.tape.segments))
            self.tape.extend(segment, replay=True)
