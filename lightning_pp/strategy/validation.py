"""Refusing, before the first step, what cannot be made right."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader, IterableDataset

from lightning_pp.distributed.collectives import all_agree, all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.engine.config import Options
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.strategy import lightning_compat
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.trees import leaves

_STEPS: dict[str, tuple[str, ...]] = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}
_SAME_LENGTH = (
    "Give every rank the same number of batches, or cap them with `limit_train_batches` or `limit_val_batches`; "
    "divide data by `trainer.strategy.data_parallel_rank`, not by the global rank."
)
_PER_RANK = '`strategy="pp_sharding_ddp"`, under which every rank has batches of its own'
_SHARED_FLAGS = (
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "max_steps",
    "max_epochs",
    "num_sanity_val_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
)


def check_trainer(trainer: Trainer, world_size: int) -> None:
    model = trainer.lightning_module
    package = lightning_compat.package_of(model)
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise UnsupportedError('This strategy runs on CPU and CUDA. Pass `accelerator="cpu"` or `accelerator="cuda"`.')
    _check_precision(trainer.precision_plugin, package.plugins)
    for name in _STEPS[_running(trainer)]:
        step = getattr(model, name)  # Setting it to None switches an inherited step off.
        if step is not None and "dataloader_iter" in inspect.signature(step).parameters:
            raise UnsupportedError(
                f"`{name}(dataloader_iter)` takes batches by itself, so they cannot be cut or shared between stages. "
                f"Write it as `{name}(batch, batch_idx)`."
            )
    if trainer.state.fn != "fit":
        return
    if lightning_compat.overrides(model, "backward"):
        raise UnsupportedError(
            "The LightningModule overrides `backward`, but the strategy runs the backward passes itself and would "
            "not call it. Remove it, and move extra work to `on_before_backward` or `on_after_backward`."
        )
    if world_size > 1 and lightning_compat.has_timed_validation(trainer):
        raise UnsupportedError(
            "A `val_check_interval` in time follows each rank's own clock, so the ranks would part ways and hang. "
            "Give it in batches or as a fraction of an epoch."
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        _check_callback(callback, package.callbacks, world_size)


def check_not_tuning(trainer: Trainer) -> None:
    """In spawned or forked ranks."""
    if any(map(lightning_compat.is_tuning, trainer.callbacks)):  # type: ignore[attr-defined]
        raise UnsupportedError(
            "Lightning's Tuner cannot get a result out of spawned or forked ranks. Give the Trainer a "
            "`LearningRateFinder` callback, which sets the learning rate at the start of `fit`."
        )


def _running(trainer: Trainer) -> str:
    assert trainer.state.fn is not None
    return trainer.state.fn.value


def _check_precision(plugin: Any, plugins: Any) -> None:
    stock = (plugins.Precision, plugins.HalfPrecision, plugins.MixedPrecision, plugins.DoublePrecision)
    base = next(kind for kind in type(plugin).__mro__ if kind in stock)
    methods = ("backward", "optimizer_step", "clip_gradients", "clip_grad_by_norm", "clip_grad_by_value")
    changed = [name for name in methods if getattr(type(plugin), name) is not getattr(base, name)]
    if changed or isinstance(plugin, (plugins.TransformerEnginePrecision, plugins.BitsandbytesPrecision)):
        raise UnsupportedError(
            f"The precision plugin {type(plugin).__name__} takes over {', '.join(changed) or 'the layers'}, which the "
            'strategy must control. Use `precision="32-true"`, "64-true", "16-true", "bf16-true" or a mixed mode.'
        )


def _check_callback(callback: Any, callbacks: Any, world_size: int) -> None:
    if isinstance(callback, callbacks.StochasticWeightAveraging):
        raise UnsupportedError(
            "StochasticWeightAveraging runs extra steps without a backward pass. Use Lightning's `WeightAveraging`."
        )
    if isinstance(callback, (callbacks.ModelPruning, callbacks.BatchSizeFinder)):
        raise UnsupportedError(
            f"{type(callback).__name__} replaces or restores parameters in mid-run, which a sharded optimizer cannot "
            "follow. Run it on a single device."
        )
    on_exception = isinstance(callback, callbacks.OnExceptionCheckpoint) or getattr(
        callback, "save_on_exception", False
    )
    if on_exception and world_size > 1:
        raise UnsupportedError(
            f"{type(callback).__name__} saves when an exception occurs, but saving needs all ranks, and after an "
            "exception they are not all there. Save with `every_n_train_steps` or `train_time_interval`."
        )


@phase(Phase.VALIDATE_SETUP)
def check_same_options(options: Options, trainer: Trainer, group: dist.ProcessGroup) -> None:
    ours = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    ours["microbatch_weight"] = ours["microbatch_weight"] is not None
    ours["Trainer.state.fn"] = _running(trainer)
    ours.update({name: getattr(trainer, name, None) for name in _SHARED_FLAGS})
    first, *others = all_gather_values({name: str(value) for name, value in ours.items()}, group)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if first[name] != theirs[name]):
            raise ValueError(
                f"`{name}` is {first[name]} on rank 0 and {theirs[name]} on rank {rank}. Give all ranks the same."
            )


def check_sampler(loader: Any, replicas: int, world_size: int) -> None:
    samplers = getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if replicas < world_size and any(getattr(sampler, "num_replicas", None) == world_size for sampler in samplers):
        raise UnsupportedError(
            f"A loader's sampler divides the data between all {world_size} ranks, but only {replicas} replica(s) take "
            "data, so the rest would be left out. Leave the sampler to Lightning, or give it "
            "`num_replicas=trainer.strategy.data_parallel_size, rank=trainer.strategy.data_parallel_rank`. "
            f"Or keep it, and use {_PER_RANK}."
        )


def check_plain_parameters(model: nn.Module) -> None:
    dtensors = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for name in (name for name, parameter in model.named_parameters() if isinstance(parameter, dtensors)):
        raise UnsupportedError(
            f"`{name}` is a DTensor, as `fully_shard` and `parallelize_module` make them, but this strategy divides "
            "the weights itself. Remove those calls, and save memory with `pipeline_parallel_size` and "
            "`sharding_stage`; or keep them, and use Lightning's `ModelParallelStrategy`."
        )


def warn_of_dropped_data(loaders: Sequence[Any], own: Any, shared: Any, mesh: Mesh) -> bool:
    """If an iterable dataset has given this rank another batch than the first rank's. Returns whether it has."""
    if all(isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset) for loader in loaders):
        return False
    ours, theirs = ([_comparable(leaf) for leaf in leaves(batch, (Tensor, np.ndarray, str))] for batch in (own, shared))
    if ours != theirs:
        warnings.warn(
            f"An iterable dataset gives ranks {mesh.pipeline_ranks[0]} and {mesh.rank} different batches, but they are "
            "stages of one pipeline, which takes the first one's: the other ranks' data is dropped. If the dataset "
            "divides itself by the global rank, use `trainer.strategy.data_parallel_rank` and `data_parallel_size` "
            f"instead, or {_PER_RANK}. If it only shuffles or augments differently on each rank, nothing is lost.",
            stacklevel=1,
        )
    return ours != theirs


def _comparable(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return fingerprint(leaf) if type(leaf) is Tensor and leaf.layout == torch.strided else None
    return leaf if isinstance(leaf, str) else str(leaf)


def check_not_empty(loader: Any, group: dist.ProcessGroup) -> None:
    """With a batch for each rank. Lightning skips the loop of a rank without batches, whose stages the others need."""
    empty = lightning_compat.length_of(loader) == 0
    if all(any_rank([empty, not empty], group)):
        raise UnsupportedError(
            "A loader has the length 0 on some ranks, but those have to compute their stages of the other ranks' "
            "batches. Give every rank at least one batch, or use an iterable without a length."
        )


def has_uneven_batches(trainer: Trainer, group: ProcessGroup) -> bool:
    """Whether the ranks of a gloo group may have different numbers of batches in the loop that is starting."""
    counts = lightning_compat.batch_counts(trainer)
    return not all_agree(repr(counts), group) or lightning_compat.fetcher(trainer).length is None


def check_same_loaders(trainer: Trainer, mesh: Mesh, *, per_rank: bool) -> None:
    """At a loop's start, because a rank whose loader is empty never comes to a batch, where the other checks are.

    Replicas may evaluate on different amounts of data, but the ranks of a pipeline only with a batch `per_rank`.
    """
    fetcher, counts = lightning_compat.fetcher(trainer), lightning_compat.batch_counts(trainer)
    own = _describe_loaders(counts, sized=fetcher.length is not None, empty=fetcher.done and not fetcher.fetched)
    if trainer.training:
        _check_same("training loaders have different lengths", own, mesh.world_host)
        own = _describe_loaders(trainer.num_val_batches if trainer.enable_validation else [])
    if not per_rank:
        _check_same("evaluation loaders have different lengths", own, mesh.pipeline_host, f" Or use {_PER_RANK}.")


def check_training_batch(trainer: Trainer, mesh: Mesh, *, new_epoch: bool) -> None:
    """Loaders may be made anew for each epoch, and one without a length may end at any batch."""
    fetcher, count = lightning_compat.fetcher(trainer), trainer.num_training_batches
    if new_epoch:
        _check_same("training loaders have different lengths", _describe_loaders([count]), mesh.world_host)
    if fetcher.length is None:
        last = fetcher.done or lightning_compat.batch_index(trainer) + 2 == count
        _check_same("training loaders end at different times", "it ends" if last else "it goes on", mesh.world_host)


def _describe_loaders(counts: Sequence[float], *, sized: bool = True, empty: bool = False) -> str:
    if empty or not any(counts):
        return "no batches"
    known = " + ".join("any number of" if count == float("inf") else f"{count:.0f}" for count in counts)
    return f"{known} batches{'' if sized else ' from a loader without a length'}"


@phase(Phase.VALIDATE_SETUP)
def _check_same(problem: str, own: str, group: dist.ProcessGroup, remedy: str = "") -> None:
    if not all_agree(own, group):
        (rank, first), *others = zip(dist.get_process_group_ranks(group), all_gather_values(own, group), strict=True)
        other, theirs = next((other, theirs) for other, theirs in others if theirs != first)
        raise PipelineError(
            f"The ranks' {problem}: {first} on rank {rank}, and {theirs} on rank {other}. {_SAME_LENGTH}{remedy}"
        )
