"""A fit under manual optimization. A batch runs in one of two ways:

    deferred.py    the common form, in micro-batches or with a batch from each rank, under the pipeline's schedule
    immediate.py   any other, on the whole batch and one stage at a time

The first is tried for as long as it mostly works. `calls.py` brings the step's calls to either.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import all_agree
from lightning_pp.engine.engine import BatchSettings, Microbatch
from lightning_pp.engine.whole_steps import Lanes
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.microbatch.cutter import tensors
from lightning_pp.pipeline.broadcast import copy_of
from lightning_pp.strategy import summary
from lightning_pp.strategy.attempt import Batch
from lightning_pp.strategy.fitting import Fitting
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.strategy.manual.calls import BackwardCall, Handler
from lightning_pp.strategy.manual.deferred import Start
from lightning_pp.strategy.manual.host import ManualHost
from lightning_pp.strategy.manual.immediate import SAME_CALLS, Immediate
from lightning_pp.strategy.manual.lanes import DeferredRounds, Turns
from lightning_pp.strategy.manual.optimizer_state import check_entries_not_held
from lightning_pp.strategy.per_rank import PerRank

_NOT_ZEROED = (
    "was freed after its update, because earlier steps began by zeroing it, and this one does not. Zero it after each "
    'update, or keep it with `strategy="pp_sharding"` and `num_microbatches=1`'
)


class ManualFitting(Fitting):
    def __init__(self, trainer: Trainer, host: ManualHost, per_rank: PerRank | None, scale: LossScaling | None) -> None:
        super().__init__(trainer, host)
        self._host, self._per_rank, self._scale = host, per_rank, scale
        self._immediate = immediate = Immediate(host.engine, trainer, scale)
        self._updates, self._gradients = immediate.updates, immediate.gradients
        self._rounds = None if per_rank is None else DeferredRounds(host, per_rank)
        self._zeroed_first: set[int] = set()  # What the last deferred step has zeroed before its backward pass.
        self._obstacle: str | None = None
        self._undo = contextlib.ExitStack()
        self._undo.callback(immediate.close)
        host.attach(immediate)
        self._take_up()
        self._undo.enter_context(immediate.calls.handled_by(immediate))

    def close(self) -> None:
        self._undo.close()
        if self._scale is not None:
            self._scale.close()
        super().close()

    @property
    def whole(self) -> str | None:
        return self._obstacle or (self.cutting.whole if self._rounds is None else self._rounds.whole)

    def training_step(self, args: tuple[Any, ...]) -> Any:
        self._check_batches([args[0]], self._model.dims.microbatches(self._model.options))
        with self._immediate.stepping():
            if self._model.optimizer is None:
                check_entries_not_held(self._trainer.optimizers)
            self._take_up()
            # A round that is taken back may have changed its batch.
            spare = args if self._rounds is None or self.whole else copy_of(args, self._host.device)
            batch = self._deferred(args) or self._whole(spare)
        for call in batch.logs:
            call.issue()
        if not self.cutting.undecided:
            self._report(batch)
        return batch.output

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._handler().backward(BackwardCall.of_loss(loss, *args, **kwargs)._replace(manual=True))
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        loss = closure()
        self._handler().update(optimizer, kwargs, loss, raw=False)
        return loss

    def grad_norm(self, norm_type: float) -> Tensor:
        return self._handler().grad_norm(norm_type)

    def before_reading_scale(self) -> None:
        if (handler := self._immediate.calls.handler) is not None:
            handler.before_reading_scale()

    def _handler(self) -> Handler:
        if (handler := self._immediate.calls.handler) is None:
            raise UnsupportedError(
                "A backward pass or an update is started during a backward pass, or on a thread of your own. Start it "
                "in `training_step`, after the earlier one."
            )
        return handler

    def _take_up(self) -> None:
        self._updates.take_up()
        self._immediate.follow_state()
        self._immediate.calls.watch(self._trainer.optimizers)

    def _deferred(self, args: tuple[Any, ...]) -> Batch | None:
        """None, with nothing done, if the batch has to run whole."""
        host, count = self._host, self._model.dims.microbatches(self._model.options)
        if self.whole is not None or (count == 1 and self._rounds is None):
            return None
        # That saves a copy of them, which the step would only throw away.
        self._gradients.lose(self._zeroed_first & self._gradients.spent, _NOT_ZEROED)
        self._gradients.set_aside()
        factor, context = self._updates.loss_factor(manual=True), self._trainer.precision_plugin.train_step_context
        settings = BatchSettings(self._trainer.optimizers[0], context, factor, last=True)
        host.defer(start := Start(self._trainer))
        try:
            batch: Batch | None = Batch(args[0], args[1:])
            with self._immediate.calls.watching_state():
                if self._rounds is not None:
                    batch = self._rounds.train(args, settings)
                elif batch is not None and not self.cutting.train([batch], count, settings):
                    batch = None
            script = None if batch is None else host.script(None if self._rounds is None else batch.logs)
        finally:
            host.defer(None)
        if batch is None or script is None:
            start.restore()
            self._updates.complete(factor)
            return None
        if not all_agree(outline := script.outline(), self._model.mesh.replicas_host):
            raise PipelineError(f"The replicas' steps differ: this one has made [{outline}]. {SAME_CALLS}")
        self._zeroed_first = script.zeroed_first()
        logs = batch.logs + (self._logs.take_from_backward(batch.parts) if self._rounds is None else [])
        logs += script.play(partial(self._updates.complete, factor))
        if script.changes_groups is not None and host.any_rank(script.changes_groups):
            self._obstacle = (
                "an optimizer changes its own groups or attributes, which the rest of the step could depend on"
            )
        return replace(batch, output=batch.output["output"], logs=logs)

    def _whole(self, args: tuple[Any, ...]) -> Batch:
        host, steps, context = self._host, self._immediate.steps, self._trainer.precision_plugin.train_step_context
        self._gradients.follow(self._model.start_optimizer())
        self._immediate.follow_state()
        if self._per_rank is not None:
            work = self._per_rank.prepare(args)
            turns = Turns(work, host, self._per_rank.snapshot, self._gradients, Start(self._trainer))
            outputs = steps.run(work.microbatches, context, turns)
            self._gradients.forget_other_steps()
            return self._per_rank.keep(work, outputs, context, updates=False)
        batch = Batch(args[0], args[1:])
        step = Microbatch(partial(host.logged_step, batch.logs, batch.arguments, batch.value), tensors(batch.value))
        with contextlib.ExitStack() as stack:
            if host.has_pipeline:
                stack.enter_context(host.logs.collecting(states=False))
                stack.enter_context(host.watching_trainer(mute=False, logs_at_once=True))
            (output,) = steps.run([step], context, Lanes())
        self._engine.runtime.keep_batch()
        return replace(batch, output=output, logs=batch.logs + self._logs.take_from_backward(1))

    def _whole_warning(self, run: summary.Batching, from_start: bool) -> str:
        return (
            f"{'Batches' if from_start else 'From here on batches'} stay whole, and one rank of a pipeline works at a "
            f"time, so that training is as under stock Lightning: {run.whole}. A manual step is pipelined if it makes "
            "one backward pass, and then only clips, steps optimizers and schedulers, zeroes and logs. For any other, "
            "`pipeline_parallel_size=1` keeps all devices busy."
        )
