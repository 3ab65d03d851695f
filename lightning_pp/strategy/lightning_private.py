"""Every use of Lightning's private names. The Trainer may come from `lightning.pytorch` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import lightning.pytorch
from lightning.fabric.utilities.distributed import _all_gather_ddp_if_available as all_gather
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as all_reduce

__all__ = ["all_gather", "all_reduce"]

PACKAGES: list[ModuleType] = [lightning.pytorch]
with contextlib.suppress(ImportError):
    PACKAGES.append(importlib.import_module("pytorch_lightning"))


def package_of(model: Any) -> Any:
    return next(package for package in PACKAGES if isinstance(model, package.LightningModule))


def _module(model: Any, name: str) -> Any:
    return importlib.import_module(f"{package_of(model).__name__}.{name}")


def create_optimizers(model: Any) -> tuple[list[Any], list[Any]]:
    return _module(model, "core.optimizer")._init_optimizers_and_lr_schedulers(model)


def is_mock(model: Any, optimizer: Any) -> bool:
    return isinstance(optimizer, _module(model, "core.optimizer")._MockOptimizer)


def overrides(model: Any, hook: str) -> bool:
    return _differs(model, package_of(model).LightningModule, hook)


def anyone_overrides(trainer: Any, hook: str) -> bool:
    base = package_of(trainer.lightning_module).Callback
    callbacks = hasattr(base, hook) and any(_differs(callback, base, hook) for callback in trainer.callbacks)
    return callbacks or overrides(trainer.lightning_module, hook)


def _differs(instance: Any, base: type, hook: str) -> bool:
    return getattr(getattr(instance, hook), "__func__", None) is not getattr(base, hook)


def before_optimizer_step(plugin: Any, model: Any, optimizer: Any) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(model, optimizer)


def is_hook_call(model: Any, hook: str) -> bool:
    """Whether Lightning's loop is calling the strategy's `hook`, and not the user."""
    return model._current_fx_name == hook


def accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()


def batch_index(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def fetcher(trainer: Any) -> Any:
    return trainer._active_loop._data_fetcher


def has_timed_validation(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def avoid_inference_mode(trainer: Any) -> None:
    """Inference tensors have no version counter, by which the relay sees in-place changes."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def prepare_batch(trainer: Any, batch: Any) -> Any:
    """What the training loop does to a batch before it asks the strategy to move it."""
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)


def batches_before_validation(trainer: Any) -> float:
    """How many training batches follow the current one before a validation in mid-epoch."""
    interval, loop = trainer.val_check_batch, trainer.fit_loop.epoch_loop
    if not loop._should_check_val_epoch() or interval in (None, float("inf")):
        return float("inf")
    index = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
    return -(index + 1) % interval


def loader_states(loader: Any) -> list[Any]:
    return type(loader)._state_dicts(loader)


def pin_loader_states(loader: Any, states: list[Any] | None) -> None:
    """Have a checkpoint save `states` for the stateful loaders, or with None their own."""
    vars(loader).pop("_state_dicts", None)
    if states is not None:
        loader._state_dicts = lambda: states


@contextlib.contextmanager
def as_hook(model: Any, hook: str) -> Iterator[None]:
    previous, model._current_fx_name = model._current_fx_name, hook
    try:
        yield
    finally:
        model._current_fx_name = previous
