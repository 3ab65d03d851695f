"""Every use of Lightning's and torchmetrics' private names. Each has a test.

The Trainer may come from `lightning.pytorch` or `pytorch_lightning`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from types import ModuleType
from typing import Any

import lightning.pytorch
from lightning.fabric.utilities import imports
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as all_reduce
from lightning.fabric.utilities.rank_zero import rank_zero_module
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_pp.replay.block_parts import INERT_HOOKS
from lightning_pp.utils.patching import Patch, Patches

__all__ = ["all_reduce"]

PACKAGES: list[ModuleType] = [lightning.pytorch]
_logger = rank_zero_module.log
with contextlib.suppress(ImportError):
    PACKAGES.append(importlib.import_module("pytorch_lightning"))
rank_zero_module.log = _logger  # That import points the messages of both packages at its own logger.

# These put a range around each module's call, for `PyTorchProfiler`.
MODULE_RANGES = tuple(
    importlib.import_module(f"{p.__name__}.profilers.pytorch").RegisterRecordFunction for p in PACKAGES
)
INERT_HOOKS.update(
    hook for kind in MODULE_RANGES for hook in (kind._start_recording_forward, kind._stop_recording_forward)
)

_AROUND_BATCHES = (
    *("on_train_batch_end", "on_train_batch_start"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
_OPTIMIZER_HOOKS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step")
_BETWEEN_STEPS = ("optimizer_step", "lr_scheduler_step", *_AROUND_BATCHES)
_BETWEEN_BATCHES = (
    *_AROUND_BATCHES,
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "optimizer_step",
)


def package_of(model: Any) -> Any:
    return next(package for package in PACKAGES if isinstance(model, package.LightningModule))


def _module(model: Any, name: str) -> Any:
    return importlib.import_module(f"{package_of(model).__name__}.{name}")


def create_optimizers(model: Any) -> tuple[list[Any], list[Any]]:
    return _module(model, "core.optimizer")._init_optimizers_and_lr_schedulers(model)


def plain_optimizer(optimizer: Any) -> Any:
    """Without Lightning's wrapper. A wrapper of the user's may have an attribute of the same name."""
    kinds = tuple(package.core.optimizer.LightningOptimizer for package in PACKAGES)
    return optimizer.optimizer if isinstance(optimizer, kinds) else optimizer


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


def hooks_follow_update(trainer: Any) -> bool:
    """Whether a hook that is not Lightning's own may run between this optimizer step and the next training step."""
    loop = trainer.fit_loop.epoch_loop
    if loop._num_ready_batches_reached() or trainer.should_stop or trainer.global_step + 1 == trainer.max_steps:
        return True
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]
    hooks = [getattr(owner, name) for owner in owners for name in _BETWEEN_STEPS if hasattr(owner, name)]
    return not all(map(is_lightnings, hooks)) or not batches_before_validation(trainer)


def hooks_between_batches(trainer: Any) -> list[str]:
    """The hooks that are not Lightning's own and run between two batches of an accumulation window."""
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]
    hooks = [(owner, name) for owner in owners for name in _BETWEEN_BATCHES if hasattr(owner, name)]
    return [f"{type(owner).__name__}.{name}" for owner, name in hooks if not is_lightnings(getattr(owner, name))]


def hooks_between_evaluation_batches(trainer: Any, step: str) -> list[str]:
    """Those that may run the user's code, as the hook of a subclass of Lightning's prediction writer does."""
    stage, package = step.removesuffix("_step"), package_of(trainer.lightning_module)
    names = [f"on_{stage}_batch_start", f"on_{stage}_batch_end", *_AROUND_BATCHES[2:]]
    owners = [(trainer.lightning_module, package.LightningModule), (trainer.datamodule, package.LightningDataModule)]
    owners += [(callback, package.Callback) for callback in trainer.callbacks if not is_lightnings(type(callback))]
    found = [
        (owner, name)
        for owner, base in owners
        for name in names
        if hasattr(owner, name) and hasattr(base, name) and _differs(owner, base, name)
    ]
    found += [
        (callback, name)
        for callback in trainer.callbacks
        for name in names[:2]
        if not is_lightnings(getattr(callback, name))
    ]
    return [f"{type(owner).__name__}.{name}" for owner, name in found]


def users_hooks(trainer: Any) -> list[tuple[str, str]]:
    """The hooks of the "module" and of the "callbacks" that are not Lightning's own."""
    owners = [("module", trainer.lightning_module), *(("callbacks", callback) for callback in trainer.callbacks)]
    package = package_of(trainer.lightning_module)
    bases = {"module": package.LightningModule, "callbacks": package.Callback}
    return [
        (kind, name)
        for kind, owner in owners
        for name in dir(bases[kind])
        if name.startswith("on_") or name in _OPTIMIZER_HOOKS
        if callable(getattr(bases[kind], name)) and not is_lightnings(getattr(owner, name))
    ]


def surround_hooks(trainer: Any, around: Callable[[str, str], Any], logged: Callable[[Any], Any]) -> Patches:
    """Run each hook in the context `around(owner, name)`, named as by `users_hooks`, and log `logged(value)`."""
    calls = _module(trainer.lightning_module, "trainer.call")
    results = _module(trainer.lightning_module, "trainer.connectors.logger_connector.result")._ResultCollection
    plain_log = results.log

    def surrounded(plain: Callable[..., Any], owner: str) -> Callable[..., Any]:
        def call(caller: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
            with around(owner, hook_name) if caller is trainer else contextlib.nullcontext():
                return plain(caller, hook_name, *args, **kwargs)

        return call

    @functools.wraps(plain_log)
    def log(collection: Any, fx: str, name: str, value: Any, **options: Any) -> None:
        plain_log(collection, fx, name, logged(value), **options)

    patches = Patches().set(Patch.HOOK_CALLS, results, "log", log)
    for name, owner in (("_call_lightning_module_hook", "module"), ("_call_callback_hooks", "callbacks")):
        patches.set(Patch.HOOK_CALLS, calls, name, surrounded(getattr(calls, name), owner))
    return patches


def is_restoring(trainer: Any, checkpoint: object) -> bool:
    """Whether the Trainer itself is loading this checkpoint."""
    return trainer._checkpoint_connector._loaded_checkpoint is checkpoint


def compute_epoch_values(trainer: Any) -> bool:
    """Reduce what has been logged for the epoch, as `callback_metrics` does. Returns whether that had begun."""
    had_begun = any(logged._computed is not None for logged in trainer._results.values())
    trainer._results.metrics(on_step=False)
    return had_begun


def forget_epoch_values(trainer: Any) -> None:
    """The next reader reduces them again."""
    for logged in trainer._results.values():
        logged._computed = None


def is_lightnings(code: Any) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in ("lightning", "pytorch_lightning")


def is_lightning_module(module: object) -> bool:
    return isinstance(module, tuple(package.LightningModule for package in PACKAGES))


def trainer_replaced(modules: list[Any], view: object) -> Patches:
    """Have LightningModules see `view` as their Trainer."""
    patches = Patches()
    for module in modules:
        if module._trainer is not None:
            patches.set(Patch.TRAINER_VIEW, module, "_trainer", view)
    return patches


def set_device_mesh(model: Any, mesh: DeviceMesh | None) -> None:
    model._device_mesh = mesh


def before_optimizer_step(plugin: Any, model: Any, optimizer: Any) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(model, optimizer)


def _manual_loop(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.manual_optimization


def steps_uncounted(trainer: Any) -> Patches:
    """Lightning's wrappers of the optimizers leave `global_step` and the profiler alone. See `counting_step`."""
    patches = Patches()
    for wrapper, name in itertools.product(trainer.strategy._lightning_optimizers, ("before", "after")):
        patches.set(Patch.MANUAL_OPTIMIZATION, wrapper, f"_on_{name}_step", lambda: None)
    return patches


@contextlib.contextmanager
def counting_step(trainer: Any) -> Iterator[None]:
    """What those wrappers do around an update under manual optimization."""
    _manual_loop(trainer)._on_before_step()
    yield
    _manual_loop(trainer)._on_after_step()


def step_counts(trainer: Any) -> list[dict[str, Any]]:
    """The fields that `counting_step` changes."""
    progress = _manual_loop(trainer).optim_step_progress
    return [vars(progress.total), vars(progress.current)]


def pretend_step(trainer: Any) -> None:
    """Change only those."""
    _manual_loop(trainer).optim_step_progress.increment_ready()
    _manual_loop(trainer).optim_step_progress.increment_completed()


def is_hook_call(model: Any, hook: str) -> bool:
    """Whether Lightning's loop is calling the strategy's `hook`, and not the user."""
    return model._current_fx_name == hook


def accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()


def batch_index(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def fetcher(trainer: Any) -> Any:
    return trainer._active_loop._data_fetcher


def before_loop_ends(trainer: Any, finish: Callable[[], None]) -> Patches:
    """Call `finish` after the last batch of the evaluation or prediction that is starting."""
    loop, patches = trainer._active_loop, Patches()

    def on_run_end() -> Any:
        patches.undo()
        finish()
        return loop.on_run_end()

    return patches.set(Patch.LOOP_END, loop, "on_run_end", on_run_end)


def act_as_rank(patches: Patches, trainer: Any, rank: int, applies: Callable[[], bool]) -> None:
    """Have the Trainer give `rank` as this one's where it `applies`. `rank_zero_only` code runs on the real rank 0."""
    environment, plain = trainer.strategy.cluster_environment, trainer.strategy.cluster_environment.global_rank
    patches.set(Patch.OTHER_RANKS_STEP, environment, "global_rank", lambda: rank if applies() else plain())
    if rank:
        patches.set(Patch.OTHER_RANKS_STEP, package_of(trainer.lightning_module).utilities.rank_zero_only, "rank", rank)


def wrap_iterator(trainer: Any, kind: type) -> Any:
    """The active fetcher's iterator, wrapped once in `kind(iterator, loader)`."""
    if not isinstance((source := fetcher(trainer)).iterator, kind):
        source.iterator = kind(source.iterator, source.combined_loader)
    return source.iterator


def sampler_shuffles(trainer: Any) -> bool:
    """Whether Lightning may have put its distributed sampler, which shuffles, into a training loader."""
    samplers = [getattr(loader, "sampler", None) for loader in trainer.fit_loop._combined_loader.flattened]
    shuffles = any(isinstance(sampler, DistributedSampler) and sampler.shuffle for sampler in samplers)
    return shuffles and trainer._accelerator_connector.use_distributed_sampler


def batch_counts(trainer: Any) -> list[float]:
    return [trainer.num_training_batches] if trainer.training else trainer._active_loop.max_batches


def length_of(loader: Any) -> int | None:
    return sized_len(loader)


def is_sequential(trainer: Any) -> bool:
    """Whether an evaluation's loaders follow each other, and do not give one batch together."""
    return fetcher(trainer).combined_loader._mode == "sequential"


def has_timed_validation(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def avoid_inference_mode(trainer: Any) -> None:
    """Inference tensors have no version counter, by which replay sees in-place changes."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def prepare_batch(trainer: Any, batch: Any, loader: int = 0) -> Any:
    """What a loop does to a batch before it asks the strategy to move it."""
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)


def batches_before_validation(trainer: Any) -> float:
    """How many training batches follow the current one before a validation in mid-epoch."""
    interval, loop = trainer.val_check_batch, trainer.fit_loop.epoch_loop
    if not loop._should_check_val_epoch() or interval in (None, float("inf")):
        return float("inf")
    index = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
    return -(index + 1) % interval


def loader_states(loader: Any) -> list[Any]:
    return type(loader)._state_dicts(loader)


def pin_loader_states(loader: Any, states: list[Any]) -> Patches:
    """Have a checkpoint save `states` for the stateful loaders."""
    return Patches().set(Patch.LOADER_STATES, loader, "_state_dicts", lambda: states)


def keep_signals_local(trainer: Any, on_requeue: Callable[[int], None]) -> None:
    """Lightning's signal handlers start collectives with ranks that may be waiting for this one. These do not."""
    connector = trainer._signal_connector

    def note_sigterm(signum: int, _: Any) -> None:
        if not trainer.received_sigterm and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signum)
        connector.received_sigterm = True

    patches = Patches().set(Patch.SIGNALS, connector, "_sigterm_notifier_fn", note_sigterm)
    patches.set(Patch.SIGNALS, connector, "_slurm_sigusr_handler_fn", lambda signum, _: on_requeue(signum))
    # A rank that stops tells the others anyway, and this would synchronise all ranks and devices before each batch.
    patches.set(Patch.SIGNALS, trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)


def save_and_requeue(trainer: Any, signum: int) -> None:
    connector = trainer._signal_connector
    type(connector)._slurm_sigusr_handler_fn(connector, signum, None)


def finetuning_by_identity(model: Any) -> Patches:
    """`BaseFinetuning` finds a parameter in the optimizer by comparing values, which most ranks do not have."""

    def unlisted(optimizer: Any, params: Any) -> list[Any]:
        listed = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [parameter for parameter in params if id(parameter) not in listed]

    base = package_of(model).callbacks.BaseFinetuning
    return Patches().set(Patch.FINETUNING, base, "filter_on_optimizer", staticmethod(unlisted))


def uncompile(model: Any) -> None:
    """Undo what the Trainer has done to a module that came from `torch.compile`."""
    if model._compiler_ctx is not None:
        _module(model, "utilities.compile").to_uncompiled(model)


def surround_lr_search(model: Any, around: Callable[[], contextlib.AbstractContextManager[None]]) -> Patches:
    finder = package_of(model).callbacks.LearningRateFinder
    plain = finder.lr_find

    @functools.wraps(plain)
    def lr_find(*args: Any, **kwargs: Any) -> None:
        with around():
            plain(*args, **kwargs)

    return Patches().set(Patch.LR_SEARCH, finder, "lr_find", lr_find)


def is_tuning(callback: Any) -> bool:
    """Whether the Tuner has added it, to end the fit once it has its result."""
    return getattr(callback, "_early_exit", False)


def is_interactive() -> bool:
    return imports._IS_INTERACTIVE


def spawning_launcher(strategy: Any, start_method: str, send: Callable[..., Any], receive: Callable[..., Any]) -> Any:
    """Lightning's own, since its loops test for the class. `send` and `receive` get the methods that they replace."""
    package = next(p for p in PACKAGES if isinstance(strategy.accelerator, p.accelerators.Accelerator))
    kind = importlib.import_module(f"{package.__name__}.strategies.launchers")._MultiProcessingLauncher
    launcher = kind(strategy, start_method)
    for name, around in (("_collect_rank_zero_results", send), ("_recover_results_in_main_process", receive)):
        plain = functools.partial(getattr(kind, name), launcher)
        Patches().set(Patch.SPAWNED_WEIGHTS, launcher, name, functools.partial(around, plain))
    return launcher


def surround_checkpoint_loading(around: Callable[..., Any]) -> Patches:
    """`load_from_checkpoint` calls `around` with Lightning's loader and that one's arguments."""
    patches = Patches()
    for saving in (package.core.saving for package in PACKAGES):
        patches.set(Patch.CHECKPOINT_FOLDERS, saving, "pl_load", functools.partial(around, saving.pl_load))
    return patches


class CheckpointIOView:
    """Implements the checkpoint writer's `CheckpointPlugin`."""

    def __init__(self, plugin: Any) -> None:
        self.plugin = plugin
        self._layers: list[Any] = [plugin]
        modules = [importlib.import_module(f"{package.__name__}.plugins.io.wrapper") for package in PACKAGES]
        wrappers: Any = tuple(module._WrappingCheckpointIO for module in modules)
        while isinstance(self._layers[-1], wrappers):
            self._layers.append(self._layers[-1].checkpoint_io)
        asynchronous = tuple(package.plugins.AsyncCheckpointIO for package in PACKAGES)
        self._writer: Any = next((layer for layer in self._layers if isinstance(layer, asynchronous)), None)

    @property
    def executor(self) -> Executor | None:
        return self._writer and self._writer._executor

    def take_error(self) -> BaseException | None:
        if self._writer is None:
            return None
        error, self._writer._error = self._writer._error, None
        return error

    def is_stock(self, method: str) -> bool:
        stock = {f"{name}.{method}" for name in ["TorchCheckpointIO", "AsyncCheckpointIO", "_WrappingCheckpointIO"]}
        return all(getattr(getattr(layer, method), "__qualname__", None) in stock for layer in self._layers)


def batch_value(metric: Metric) -> Any:
    """What its last `forward` gave, which `self.log` takes for the step's value."""
    return metric._forward_cache


def set_batch_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def batch_state(metric: Metric) -> dict[str, Any] | None:
    """From `compute`: the state of one batch alone, if `forward` is computing its value."""
    states = {} if metric._should_unsync else {name: getattr(metric, name) for name in metric._defaults}
    return {name: list(state) if isinstance(state, list) else state for name, state in states.items()} or None


def compute_from(metric: Metric, states: list[dict[str, Any]]) -> Any:
    """The metric's value for the rows of all these `batch_state`s together."""
    saved, count = {name: getattr(metric, name) for name in metric._defaults}, metric._update_count
    try:
        for index, state in enumerate(states):
            earlier = {name: getattr(metric, name) for name in saved}
            vars(metric).update(state, _update_count=index + 1)
            if index:
                metric._reduce_states(earlier)
        return type(metric).compute(metric)
    finally:
        vars(metric).update(saved, _update_count=count)
