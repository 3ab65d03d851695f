"""The state of one `fit`: windows of accumulated batches, the start-up report and timelines."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.deferred_init.heap import trim_heap
from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.engine.batch_sharing import DataPosition
from lightning_pp.engine.engine import BatchSettings
from lightning_pp.errors import UnsupportedError
from lightning_pp.microbatch.cutter import Cutter, UncuttableError, tensors
from lightning_pp.pipeline import timeline
from lightning_pp.strategy import lightning_compat, prefetch, summary
from lightning_pp.strategy.attempt import Batch
from lightning_pp.strategy.cutting import Cutting
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.strategy.overlap import Overlap
from lightning_pp.strategy.per_rank import PerRank
from lightning_pp.strategy.precision import PrecisionSteps


class Fitting(ABC):
    """What automatic and manual optimization have in common."""

    def __init__(self, trainer: Trainer, host: StepHost) -> None:
        self._trainer, self._engine, self._model, self._logs = trainer, host.engine, host.engine.model, host.logs
        self._reported = self._told_whole = False
        self.cutting = Cutting(host)
        self.overlap = Overlap(trainer, host)

    @abstractmethod
    def training_step(self, args: tuple[Any, ...]) -> Any: ...

    @abstractmethod
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...

    @abstractmethod
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any: ...

    def take_batch(self) -> tuple[Any] | None:
        """The batch that Lightning has come to, if it was read ahead."""
        return None

    def close(self) -> None:
        if self._model.optimizer is not None:
            self._model.optimizer.rest()

    @property
    def whole(self) -> str | None:
        """Why batches stay whole from here on."""
        return self.cutting.whole

    def _check_batches(self, batches: list[Any], count: int) -> None:
        divided = count > 1 or self._model.mesh.pipeline_size > 1
        if divided and any(tensor.grad_fn is not None for batch in batches for tensor in tensors(batch)):
            raise UnsupportedError(
                "The batch was computed from trainable weights before the step, so its gradient would be lost. "
                "Move that computation into `training_step`."
            )

    def _report(self, batch: Batch) -> None:
        """After the first batch, and again if batches stay whole from a later one on."""
        first, self._reported = not self._reported, True
        if first:
            trim_heap()  # The trial and the profiled step have left holes in it.
        whole, told = self.whole, self._told_whole
        if not first and (told or whole is None):
            return
        self._told_whole = whole is not None
        trainer, rows, plan = self._trainer, None, self._engine.plan if self._model.mesh.pipeline_size > 1 else None
        with contextlib.suppress(UncuttableError):
            rows = Cutter().rows(batch.value)
        run = summary.Batching(
            rows=rows,
            parts=batch.parts,
            accumulation=trainer.accumulate_grad_batches,
            whole=whole,
            exact=self.cutting.exact,
            overlap=self.overlap.on,
            overlap_obstacle=self.overlap.obstacle,
            growing=self.cutting.growing,
            shuffled=lightning_compat.sampler_shuffles(trainer),
        )
        if first:
            rank_zero_info("\n" + summary.describe_plan(self._model, plan, run))
        for warning in summary.plan_warnings(self._model, plan, run) if first else ():
            rank_zero_warn(warning)
        if whole is not None:
            rank_zero_warn(self._whole_warning(run, first))

    def _whole_warning(self, run: summary.Batching, from_start: bool) -> str:
        return summary.whole_warning(run, from_start)

    def save_timeline(self, path: Path) -> None:
        mesh, own = self._model.mesh, list(map(tuple, self._model.timeline.stop()))
        spans = [timeline.Span._make(span) for found in all_gather_values(own, mesh.world_host) for span in found]
        if mesh.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            title = self._engine.plan.schedule if self._engine.plan and mesh.pipeline_size > 1 else "no pipeline"
            picture, trace = path.with_name(f"{path.name}.svg"), path.with_name(f"{path.name}.json")
            timeline.write_picture(spans, picture, title=title)
            timeline.write_trace(spans, trace)
            rank_zero_info(
                f"lightning_pp: ranks were {timeline.idle_share(spans):.1%} idle. See {picture} and {trace}."
            )


class AutomaticFitting(Fitting):
    def __init__(
        self,
        trainer: Trainer,
        host: StepHost,
        per_rank: PerRank | None,
        scale: LossScaling | None,
        to_device: Callable[[Any], Any],
    ) -> None:
        super().__init__(trainer, host)
        self.precision, self._to_device = PrecisionSteps(host.engine, trainer, scale), to_device
        self._ahead: deque[tuple[Any, Batch]] = deque()  # Batches that have run before Lightning came to them.
        self._arrived: Batch | None = None
        self._position: tuple[int, int] | None = None
        self._per_rank, self._gradients = per_rank, host.gradients

    def close(self) -> None:
        self.precision.close()
        super().close()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.precision.after_backward(loss, last=not lightning_compat.accumulating(self._trainer))

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        return self.precision.step(optimizer, closure, **kwargs)

    def take_batch(self) -> tuple[Any] | None:
        position = self._trainer.current_epoch, lightning_compat.batch_index(self._trainer) + 1
        if position != self._position:  # A hook has ended the epoch.
            self._ahead.clear()
        self._arrived = None
        if not self._ahead:
            return None
        self._position = position[0], position[1] + 1
        batch, self._arrived = self._ahead.popleft()
        return (batch,)

    def training_step(self, args: tuple[Any, ...]) -> Any:
        batch, self._arrived = self._arrived or self._run(args), None
        for call in batch.logs:
            call.issue()
        self.precision.note_reads(self._gradients.were_read)
        self.precision.note(batch.output)
        return batch.output

    def _run(self, args: tuple[Any, ...]) -> Batch:
        trainer, engine = self._trainer, self._engine
        accumulation, index = trainer.accumulate_grad_batches, lightning_compat.batch_index(trainer)
        optimizer = trainer.optimizers[0]
        scale = self.precision.begin(window_start=index % accumulation == 0)
        cutting, dims, options = self.cutting, self._model.dims, self._model.options
        count = dims.microbatches(options, accumulation if self.overlap.on else 1)
        # Overlapping is for whole batches. Those that are cut exactly fill the pipeline by themselves.
        overlap = (
            self._per_rank is None
            and self.overlap.on
            and (count == 1 or cutting.asked_for or cutting.whole is not None)
        )
        count = count if overlap else dims.microbatches(options)
        later, last = prefetch.rest_of_window(trainer) if overlap else ([], not lightning_compat.accumulating(trainer))
        work = [Batch(args[0], args[1:])]
        for offset, batch in enumerate(later, 1):
            batch = self._to_device(lightning_compat.prepare_batch(trainer, batch))
            batch = engine.share_batch(
                batch, DataPosition("a window of training", index + offset, offset == len(later))
            )
            work.append(Batch(batch, tuple(index + offset for _ in args[1:])))
            self._ahead.append((batch, work[-1]))
        self._position = trainer.current_epoch, index + 1
        context = trainer.precision_plugin.train_step_context
        settings = BatchSettings(optimizer, context, scale / accumulation, last)
        self._check_batches([batch.value for batch in work], count)
        if self._per_rank is not None:
            with self._earlier_gradients(known=True):
                own = self._per_rank.train(args, settings)
            self._report(own)
            return own
        if index % accumulation == 0:  # DDP sends none while it accumulates.
            engine.broadcast_buffers()
        with self._earlier_gradients(known=not later):
            if not cutting.train(work, count, settings) and not self.overlap.train(work, settings):
                self._ahead.clear()
                self.overlap.train(work[:1], settings._replace(last=not lightning_compat.accumulating(trainer)))
        work[0].logs.extend(self._logs.take_from_backward(work[0].parts))
        if not cutting.undecided:
            self._report(work[0])
        return work[0]

    def _earlier_gradients(self, *, known: bool) -> contextlib.AbstractContextManager[None]:
        earlier = self.precision.for_step
        return self._gradients.batch(earlier[0] if known else None, spent=known and earlier[1])
