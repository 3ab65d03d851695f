"""One short `fit` in a worker process, under the strategy or without it, which leaves its gradients in a file.

Gradients are read from the weights: plain SGD steps at so high a rate that the old weight, and with it the rounding
of the subtraction, is negligible. Then the weights are put back, so every step of every run starts from the same.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.commands import fixed_rng
from lightning_pp.commands.batches import first_batches
from lightning_pp.commands.project import DATA_MODULES, Project
from lightning_pp.commands.workers import CannotCheckError
from lightning_pp.microbatch.cutter import Cutter, weigh
from lightning_pp.microbatch.merging import merge
from lightning_pp.sharding.config import check_optimizer
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.strategy import PipelineShardingStrategy, session_of
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.loss import loss_of

Gradients = list[dict[str, Tensor]]
"""For each step, by parameter name."""

_RATE = 2.0**50


class RunResult(NamedTuple):
    """The fields with defaults are known only under the strategy. `whole` and `inexact` are as in `Cutting`."""

    gradients: Gradients
    unfixed_draws: bool
    pipeline_size: int = 1
    parts: int = 1
    whole: str | None = None
    inexact: str | None = None


@dataclass
class CheckRun:
    """The run under the strategy comes first. It leaves its batches and weights in `folder` for the others.

    Attributes:
        microbatches: Without the strategy, the parts to cut a batch into. None: under the strategy.
        changes: To the strategy's options.
        jitter: A seed with which to move every weight by about its rounding error.
    """

    project: Project
    data: Callable[[], Any]
    folder: Path
    name: str
    steps: int
    precision: str
    microbatches: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    jitter: int | None = None

    def __call__(self) -> None:
        fixed_rng.reseed()
        self._model, data = self.project.model(), self.data()
        if not self._model.automatic_optimization:
            raise CannotCheckError(
                "`check` reads one gradient for each batch, so it cannot judge manual optimization, which the "
                'strategy supports. To compare, train a few steps with `strategy="ddp"` and with "pp_sharding_ddp".'
            )
        self._package = lightning_compat.package_of(self._model)
        self._gradients: Gradients = []
        self._unfixed_draws = False
        self._initial: dict[str, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._cutter = Cutter()
        datamodule = data if isinstance(data, DATA_MODULES) else None
        self._replace_loader(datamodule or self._model, None if datamodule else data)
        self._replace_optimizer()
        self._replace_step()
        self._trainer = self._make_trainer()
        self._trainer.fit(self._model, datamodule=datamodule)
        result = RunResult(self._gradients, self._unfixed_draws)
        if self.microbatches is None:
            session = session_of(self._trainer.strategy)
            size, cutting = session.dims.pipeline_size, session.fitting.cutting
            result = result._replace(pipeline_size=size, parts=cutting.most_parts)
            result = result._replace(whole=cutting.whole, inexact=cutting.inexact)
        if dist.get_rank() == 0:
            torch.save(result._asdict(), self.folder / self.name)

    def result(self) -> RunResult:
        return RunResult(**torch.load(self.folder / self.name, mmap=True))

    def _make_trainer(self) -> Any:
        package, partitioned = self._package, self.microbatches is None
        environments = importlib.import_module(f"{package.__name__}.plugins.environments")
        callback = package.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: self._start(),
            on_after_backward=lambda *_: self._hand_over_gradients(),
            on_train_batch_end=lambda *_: self._read_gradients(),
        )
        return package.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=PipelineShardingStrategy(**vars(self.project.options) | self.changes) if partitioned else "auto",
            plugins=[environments.LightningEnvironment()],  # Not SLURM's, even inside a job.
            precision=self.precision,
            accumulate_grad_batches=self.project.accumulation,
            callbacks=[callback],
            logger=package.loggers.logger.DummyLogger(),
            default_root_dir=self.folder,
            max_epochs=1000,  # The callback stops it. Some schedulers cannot be made for a run of a few steps.
            limit_val_batches=0,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def _replace_loader(self, owner: Any, given: Any) -> None:
        original, path = owner.train_dataloader, self.folder / "batches"

        def train_dataloader() -> Any:
            if dist.get_rank() == 0 and not path.exists():
                torch.save(self._first_batches(original() if given is None else given), path)
            dist.barrier()
            loaded = torch.load(path, weights_only=False)
            return torch.utils.data.DataLoader(loaded, batch_size=None, collate_fn=lambda batch: batch)

        owner.train_dataloader = train_dataloader

    def _first_batches(self, loader: Any) -> list[Any]:
        count = self.steps * self.project.accumulation
        taken = first_batches(loader, count, self._package)
        return [copy.deepcopy(batch) for batch in itertools.islice(itertools.cycle(taken), count)]

    def _replace_optimizer(self) -> None:
        model, original = self._model, self._model.configure_optimizers

        def set_rate(optimizer: Any, *_: Any) -> None:
            optimizer.param_groups[0]["lr"] = _RATE  # At each step, because a hook may have set its own.

        def configure_optimizers() -> Any:
            model.configure_optimizers = original
            theirs = lightning_compat.create_optimizers(model)[0][0]
            if lightning_compat.is_mock(model, theirs):
                return None
            check_optimizer(theirs, self.project.options)
            self._trained = [parameter for group in theirs.param_groups for parameter in group["params"]]
            ours = torch.optim.SGD(self._trained)
            ours.register_step_pre_hook(set_rate)
            return [ours], [torch.optim.lr_scheduler.ConstantLR(ours, factor=1.0)]  # A step may log its rate.

        model.configure_optimizers = configure_optimizers
        for hook in ("optimizer_step", "lr_scheduler_step"):  # Overrides are written for the user's own.
            setattr(model, hook, MethodType(getattr(self._package.LightningModule, hook), model))

    def _replace_step(self) -> None:
        original, partitioned = self._model.training_step, self.microbatches is None

        def seeded(*args: Any) -> Any:
            # The strategy's own trial has to see the step as it is.
            watcher = session_of(self._trainer.strategy).engine.current_watcher() if partitioned else None
            if watcher is None or watcher.laboratory is None:
                fixed_rng.reseed()
            return original(*args)

        def accumulating(batch: Any, *args: Any) -> Any:
            parts, sizes = [batch], [1]
            if self.microbatches and self.microbatches > 1:
                parts, sizes = self._cutter.cut(batch, self.microbatches)
            weights = weigh(parts, sizes, self.project.options.microbatch_weight)
            outputs = [self._backward(seeded(part, *args), weight) for part, weight in zip(parts, weights, strict=True)]
            output = merge(outputs, weights, sizes) if len(parts) > 1 else outputs[0]
            # Lightning calls `backward` on what it gets, and `_hand_over_gradients` follows that.
            loss = loss_of(output)
            loss = (torch.zeros(()) if loss is None else loss.detach()).requires_grad_()
            return {**output, "loss": loss} if isinstance(output, Mapping) else loss

        self._model.training_step = functools.wraps(original)(seeded if partitioned else accumulating)

    def _backward(self, output: Any, weight: float) -> Any:
        fresh = torch.Generator().manual_seed(0).get_state()
        self._unfixed_draws |= not torch.equal(torch.get_rng_state(), fresh)
        loss = loss_of(output)
        if loss is not None and weight:
            self._model.zero_grad()
            with torch.autocast("cpu", enabled=False):
                (loss * (weight / self.project.accumulation)).backward()
            for parameter in (parameter for parameter in self._trained if parameter.grad is not None):
                gradient = parameter.grad.to_dense().to(widened(parameter.dtype))
                self._sums[parameter] = gradient + self._sums.get(parameter, 0)
        return output

    def _hand_over_gradients(self) -> None:
        for parameter, gradient in self._sums.items():
            parameter.grad = gradient.to(parameter.dtype, copy=True)

    def _whole(self) -> Any:
        return self._trainer.strategy.full_weights() if self.microbatches is None else contextlib.nullcontext()

    @torch.no_grad()
    def _start(self) -> None:
        fixed_rng.reseed()
        if self._initial:
            return
        model, path = self._model, self.folder / "weights"
        with self._whole():
            tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
            if dist.get_rank() == 0 and not path.exists():
                torch.save({name: tensor.detach().clone() for name, tensor in tensors.items()}, path)
            dist.barrier()
            self._initial = torch.load(path, mmap=True)
            if self.jitter is not None:
                self._jitter([name for name, _ in model.named_parameters()], torch.Generator().manual_seed(self.jitter))
            for name, tensor in tensors.items():
                tensor.copy_(self._initial[name])
        self._kernels = fixed_rng.fix_draws()

    def _jitter(self, names: list[str], generator: torch.Generator) -> None:
        for name in (name for name in names if self._initial[name].is_floating_point()):
            weight = self._initial[name]
            signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
            error = torch.finfo(torch.bfloat16 if "16" in self.precision else weight.dtype).eps
            self._initial[name] = weight + weight * signs * error

    @torch.no_grad()
    def _read_gradients(self) -> None:
        steps = self._gradients
        if self._trainer.global_step == len(steps):
            return
        steps.append({})
        self._sums.clear()
        trained = {id(parameter) for parameter in self._trained}
        with self._whole():
            for name, parameter in self._model.named_parameters():
                if id(parameter) in trained and parameter.requires_grad:
                    before = self._initial[name].to(parameter.dtype)
                    if dist.get_rank() == 0:
                        steps[-1][name] = (before - parameter) / _RATE
                    parameter.copy_(before)
        self._trainer.should_stop = len(steps) == self.steps
