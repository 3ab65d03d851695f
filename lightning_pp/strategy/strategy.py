"""The strategy: Lightning's interface, with the work handed elsewhere."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pp.checkpoint.manager import CheckpointManager
from lightning_pp.deferred_init.default_device import DefaultDevice
from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.mesh import Mesh, backend_timeout, is_direct
from lightning_pp.engine.config import PARSERS, check_devices, parse_options, parse_timeout
from lightning_pp.engine.self_test import check_torch
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.strategy import lightning_compat, spawning, summary, validation
from lightning_pp.strategy.folder_loading import load_file_or_folder
from lightning_pp.strategy.manual.fitting import ManualFitting
from lightning_pp.strategy.replica_collectives import all_gather
from lightning_pp.strategy.session import Session
from lightning_pp.utils.collector import collecting_only_the_young

ALIAS, DDP_ALIAS, NOTEBOOK_ALIAS = "pp_sharding", "pp_sharding_ddp", "pp_sharding_notebook"


class PipelineShardingStrategy(DDPStrategy):
    """Trains an unchanged LightningModule with pipeline parallelism and a sharded optimizer.

    Args:
        pipeline_parallel_size: Ranks in one pipeline; the rest are data-parallel replicas. "auto" is the largest
            divisor of a node's devices that the model has blocks for.
        batch_per_rank: Every rank loads batches of its own, and training is that of DDP on all devices. Otherwise a
            whole pipeline takes one batch, and training is that of DDP with a device for each replica.
        rank_order: Which ranks are adjacent, and so share a node: those of a pipeline ("pipeline_first"), or the
            replicas of a stage ("replica_first").
        num_microbatches: Parts that a training batch is cut into. "auto" is enough to fill the pipeline, or one if
            cutting would change the result.
        microbatch_weight: Gives a micro-batch's weight in the loss, and has batches cut. None: found from the loss.
        overlap_accumulation: Send all batches of an `accumulate_grad_batches` window through the pipeline together.
            "auto" does so if batches stay whole and none of your code could tell.
        schedule: "gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v", or "auto" for the fastest that needs
            about the memory of "1f1b".
        stages_per_rank: Stages on each rank, for "interleaved".
        split_points: Names of the submodules at which a new stage begins. None: balanced by cost.
        sync_recv: True receives where a value is needed, False ahead of time, behind computation.
        sharding_stage: 0 shards nothing, 1 the optimizer state and master weights, 2 the gradients as well, and 3 the
            weights too.
        sharding_layout: "parameter" (whole tensors), "flat" (equal slices), or "auto": flat for elementwise optimizers.
        sharding_group_size: Shard inside groups of this many replicas and all-reduce across them. None: all replicas.
        all_reduce_dtype: Wire dtype of gradient reduction. None: the gradient's own.
        reduce_scatter_dtype: Overrides `all_reduce_dtype` inside a sharding group.
        grad_dtype: Dtype in which micro-batch gradients accumulate. None: float32.
        release_grads: Free all gradient storage after the optimizer step.
        offload_optimizer: Keep master weights and optimizer state, and run the update, in host memory.
        activation_checkpointing: Recompute blocks in the backward pass.
        bucket_cap_mb: Size of a communication bucket, in MiB. None: 16, and 4 for the blocks that stage 3 joins.
        state_dict_type: "full" saves one ordinary Lightning file, "sharded" a folder with a part from each rank.
        timeout: How long a rank waits for another, as a timedelta or in seconds.
        process_group_backend: "nccl" or "gloo". None: the device's usual one.
        start_method: "popen" runs the script again for each rank. With "spawn", "fork" or "forkserver", the ranks last
            for one run, and this process then has the whole trained model.
    """

    def __init__(
        self,
        *,
        pipeline_parallel_size: int | str = "auto",
        batch_per_rank: bool = False,
        rank_order: str = "pipeline_first",
        num_microbatches: int | str = "auto",
        microbatch_weight: Callable[[Any], Any] | None = None,
        overlap_accumulation: bool | str = "auto",
        schedule: str = "auto",
        stages_per_rank: int | str = "auto",
        split_points: list[str] | str | None = None,
        sync_recv: bool | str = "auto",
        sharding_stage: int = 1,
        sharding_layout: str = "auto",
        sharding_group_size: int | None = None,
        all_reduce_dtype: str | torch.dtype | None = None,
        reduce_scatter_dtype: str | torch.dtype | None = None,
        grad_dtype: str | torch.dtype | None = None,
        release_grads: bool = False,
        offload_optimizer: bool = False,
        activation_checkpointing: bool = False,
        bucket_cap_mb: float | None = None,
        state_dict_type: str = "full",
        timeout: float | timedelta | None = 1800.0,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        given = locals()
        self._options = parse_options(**{name: given[name] for name in PARSERS})
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            start_method=spawning.parse_start_method(start_method),
            timeout=parse_timeout(1800 if timeout is None else timeout),
        )
        self._checkpoints = CheckpointManager(self._options.state_dict_type)
        self._current: Session | None = None
        self._default_device: DefaultDevice | None = None
        self._scale: LossScaler | None = None
        self._timelines: dict[int | None, Path] = {}
        self._told_of_folders = False

    # What this strategy adds to Lightning's interface.

    @property
    def data_parallel_size(self) -> int:
        """The number of replicas, each of which sees its own data. With `batch_per_rank`, that of the ranks."""
        return self.world_size if self._options.batch_per_rank else self._state.dims.replica_count

    @property
    def data_parallel_rank(self) -> int:
        """This rank's replica. With `batch_per_rank`, the rank itself."""
        return self.global_rank if self._options.batch_per_rank else self._state.dims.coordinate(self.global_rank)[0]

    @property
    def pipeline_rank(self) -> int:
        """This rank's place in its pipeline."""
        return self._state.dims.coordinate(self.global_rank)[1]

    @property
    def loss_scale(self) -> float:
        """The current loss scale: dynamic under float16, and otherwise 1."""
        if self._scale and isinstance(fitting := getattr(self._current, "fitting", None), ManualFitting):
            fitting.before_reading_scale()
        return self._scale.value if self._scale else 1.0

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The whole model's gradient norm, unscaled. For `on_before_optimizer_step`."""
        if isinstance(fitting := getattr(self._state, "fitting", None), ManualFitting):
            return fitting.grad_norm(float(norm_type))
        if (optimizer := self._state.partitioned.optimizer) is None:
            raise PipelineError("There are no gradients yet. Read their norm in `on_before_optimizer_step`.")
        return optimizer.grad_norm(norm_type)

    def full_weights(self, device: torch.device | str | None = None) -> contextlib.AbstractContextManager[None]:
        """A context, to be entered on all ranks, in which each has the whole model: to save, export or inspect it.

        Args:
            device: Where the other ranks' weights are put. None: this rank's device.
        """
        if self._start_method != "popen" and not self._state.reconnect():  # The ranks' parent has them anyway.
            return contextlib.nullcontext()
        return self._state.full_weights(torch.device(device or self.root_device))

    def record_timeline(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        """Time one optimizer step, and write a picture to `path`.svg and a Perfetto trace to `path`.json.

        Args:
            step: The `global_step` to record. None: the next one. Call this on all ranks.
        """
        self._timelines[step] = Path(path)

    # Setting up and tearing down.

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        if ALIAS not in strategy_registry:
            strategy_registry.register(ALIAS, cls, description="Pipeline parallelism with a sharded optimizer")
        if DDP_ALIAS not in strategy_registry:
            description = "The same, with a batch for each rank as under DDP"
            strategy_registry.register(DDP_ALIAS, cls, description=description, batch_per_rank=True)
        if NOTEBOOK_ALIAS not in strategy_registry:
            description = f"{ALIAS} with forked ranks, for notebooks"
            strategy_registry.register(NOTEBOOK_ALIAS, cls, description=description, start_method="fork")

    @property
    def _state(self) -> Session:
        if self._current is None:
            self._current = Session(self._options, self.lightning_module, self.num_processes, self.world_size)
        return self._current

    @override
    def connect(self, model: Any) -> None:
        if model is not self.lightning_module:
            self._current = None
        super().connect(model)

    @property
    def _mesh(self) -> Mesh:
        return self._state.mesh

    @property
    @override
    def is_distributed(self) -> bool:
        return True

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    @override
    def _configure_launcher(self) -> None:
        check_devices(self._options, self.num_nodes * self.num_processes)
        spawning.check_start_method(self._start_method)
        if self._start_method == "popen":
            super()._configure_launcher()
        else:
            send = partial(spawning.send_whole_model, self._whole_state_dict)
            self._launcher = lightning_compat.spawning_launcher(
                self, self._start_method, send, spawning.receive_whole_model
            )

    def _whole_state_dict(self) -> dict[str, Any]:
        """In rank 0's host memory, as a spawned rank's last act."""
        self._checkpoints = CheckpointManager("full")
        return self.lightning_module_state_dict()

    @override
    def setup_distributed(self) -> None:
        timeout = self._timeout
        assert timeout is not None
        self._timeout = backend_timeout(self._get_process_group_backend(), timeout)
        try:
            super().setup_distributed()
        finally:
            self._timeout = timeout

    @override
    def setup_environment(self) -> None:
        assert self.lightning_module is not None and self._timeout is not None
        trainer = self.lightning_module.trainer
        check_torch()
        if self._start_method != "popen":
            validation.check_not_tuning(trainer)
            spawning.unshare(self.lightning_module)
        super().setup_environment()
        distributed = DistributedContext.join(self.root_device, self._timeout)
        self._current = Session(self._options, self.lightning_module, self.num_processes, self.world_size, distributed)
        distributed.watch(distributed.world_host)
        validation.check_same_options(self._options, trainer, distributed.world_host)
        validation.check_trainer(trainer, self.world_size)
        self._current.make_mesh_early()
        lightning_compat.keep_signals_local(trainer, self._current.requeue_signals.append)
        if trainer.state.fn == "fit":
            self._scale = LossScaler() if trainer.precision in ("16-true", "16-mixed") else None

    @contextlib.contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        place: contextlib.AbstractContextManager[Any] = self.root_device
        if empty_init:
            place = torch.device("meta")
        elif self.root_device.type == "cpu":
            place = contextlib.nullcontext()
        elif self.world_size > 1 and self._options.pipeline_parallel_size != 1:
            # Weights go to the device once it is known which of them this rank keeps.
            place = self._default_device = self._default_device or DefaultDevice()
        with place, self.precision_plugin.tensor_init_context():
            yield

    @override
    def model_sharded_context(self) -> Any:
        return self._state.building()

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        state, fitting = self._state, trainer.state.fn == "fit"
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        default_device, self._default_device = self._default_device, None
        if default_device is not None:
            default_device.move(state.partitioned.module, self.root_device)
        state.start(trainer, self.precision_plugin.convert_module, super().batch_to_device)
        if fitting:
            self.setup_optimizers(trainer)
            state.start_fitting(trainer, self._scale)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        self.optimizers, self.lr_scheduler_configs = lightning_compat.create_optimizers(self.lightning_module)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._current is not None:
            self._current.fail(exception)

    @override
    def teardown(self) -> None:
        # The weights stay where they are: they are views of the sharded optimizer's buckets.
        assert self.cluster_environment is not None and self.accelerator is not None
        try:
            if self._current is not None:
                self._current.finish(self._checkpoints)
        finally:
            self.cluster_environment.teardown()
            self.precision_plugin.teardown()
            self.accelerator.teardown()
            self.checkpoint_io.teardown()

    # Steps.

    @override
    def process_dataloader(self, dataloader: object) -> object:
        validation.check_sampler(dataloader, self.data_parallel_size, self.world_size)
        if self._options.batch_per_rank and self._state.distributed is not None and self._state.dims.lanes > 1:
            validation.check_not_empty(dataloader, self._state.world_host)
        return dataloader

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        move = partial(super().batch_to_device, device=device, dataloader_idx=dataloader_idx)
        if self._current is None or not lightning_compat.is_hook_call(self.lightning_module, "batch_to_device"):
            return move(batch)
        if getattr(self.cluster_environment, "auto_requeue", False):
            self._current.requeue_if_signalled()
        return self._current.next_batch(batch, move, dataloader_idx)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._state.trainer.global_step in self._timelines or None in self._timelines:
            self._state.partitioned.timeline.start()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = self._state.trainer.global_step
        with collecting_only_the_young():
            output = self._state.fitting.training_step(args)
        if self._state.is_manual:
            self._save_timeline(step)
        if self._state.hooks is not None:
            self._state.hooks.after_training_step()
        return output

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        return self._state.fitting.backward(closure_loss, *args, **kwargs)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        state = self._state
        with state.hooks.updating() if state.hooks else contextlib.nullcontext():
            result = state.fitting.optimizer_step(optimizer, closure, **kwargs)
        if not state.is_manual:
            self._save_timeline(state.trainer.global_step)
        return result

    def _save_timeline(self, step: int) -> None:
        if self._state.partitioned.timeline.is_recording:
            self._state.fitting.save_timeline(self._timelines.pop(step if step in self._timelines else None))

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._state.evaluate("validation_step", args, self.precision_plugin.val_step_context)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._state.evaluate("test_step", args, self.precision_plugin.test_step_context)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._state.evaluate("predict_step", args, self.precision_plugin.predict_step_context)

    @override
    def on_train_start(self) -> None:
        self._state.start_loop("training_step", self.precision_plugin.train_step_context)

    @override
    def on_validation_start(self) -> None:
        self._state.start_loop("validation_step", self.precision_plugin.val_step_context)

    @override
    def on_test_start(self) -> None:
        self._state.start_loop("test_step", self.precision_plugin.test_step_context)

    @override
    def on_predict_start(self) -> None:
        self._state.start_loop("predict_step", self.precision_plugin.predict_step_context)

    # Collectives. `barrier` and `broadcast` keep meaning the whole world.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if (group := self._instead_of_nccl()) is None:
            return super().barrier(*args, **kwargs)
        dist.barrier(group)
        torch.accelerator.current_stream(self.root_device).synchronize()  # As NCCL's barrier does.

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if (group := self._instead_of_nccl()) is None:
            return super().broadcast(obj, src)
        dist.broadcast_object_list(box := [obj], src, group)
        return box[0]

    def _instead_of_nccl(self) -> dist.ProcessGroup | None:
        """A rank that waits in NCCL occupies its device, and could not serve a weight to the rank that it waits for."""
        context = self._current.distributed if self._current else None
        return context.world_host if context and context.usable and is_direct(self.root_device) else None

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or not dist.is_initialized():
            return tensor
        return self._state.collective(lightning_compat.all_reduce, tensor, group, reduce_op=reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self._state.collective(all_gather, tensor, group, sync_grads=sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        some, not_all = any_rank([bool(decision), not decision], self._state.world_host)
        return not not_all if all else some

    # Checkpoints.

    @property
    def _checkpoint_plugin(self) -> lightning_compat.CheckpointIOView:
        return lightning_compat.CheckpointIOView(self.checkpoint_io)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self._state
        if not state.reconnect():  # The model is whole, and Lightning's own methods will do.
            return super().lightning_module_state_dict()
        if (error := sys.exc_info()[1]) is not None and state.interrupted and self.world_size > 1:
            rank_zero_warn("No checkpoint is saved after an exception, because saving needs all ranks.")
            self.on_exception(error)
            self.teardown()  # Lightning does not get that far.
            raise error
        return self._checkpoints.model_state(state.partitioned.module, state.optimizer_for_saving(), self._mesh)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        partitioned = self._state.partitioned
        return self._checkpoints.optimizer_state(
            partitioned.module, lightning_compat.plain_optimizer(optimizer), partitioned.optimizer, self._mesh
        )

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self._state.reconnect():
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        extra = {"loss_scale": self._scale.state_dict()} if self._scale else {}
        self._checkpoints.save(checkpoint, filepath, self._mesh, self._checkpoint_plugin, storage_options, extra)
        if self._options.state_dict_type == "sharded" and not self._told_of_folders:
            self._told_of_folders = True
            rank_zero_info(summary.SHARDED_CHECKPOINTS)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self._checkpoints.remove(filepath, self._mesh, self._checkpoint_plugin)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._state.lr_search.raise_if_failed()
        return self._checkpoints.load(checkpoint_path, self._state.world_host, self._checkpoint_plugin, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        partitioned, trainer = self._state.partitioned, self._state.trainer
        # A hook may load weights alone. The fit then goes on, with its gradients and its optimizers' state.
        is_training = self._state.lr_search.is_following and partitioned.optimizer is not None
        starts_over = not is_training or lightning_compat.is_restoring(trainer, checkpoint)
        if trainer.state.fn == "fit" and starts_over:
            partitioned.prepare_loading(widen=trainer.precision.endswith("16-true"))
        self._checkpoints.load_model(dict(checkpoint), partitioned.module, partitioned.mesh, strict)
        partitioned.note_loaded(checkpoint["state_dict"])
        if starts_over:
            self._state.after_loading(self.precision_plugin.convert_module)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        partitioned, saved = self._state.partitioned, dict(checkpoint)
        readers = self._checkpoints.load_optimizers(saved, partitioned.module, self.optimizers)
        partitioned.resume_from(zip(self.optimizers, readers, strict=True))
        if self._scale is not None:
            self._scale.load_state_dict(
                self._checkpoints.extra(saved).get("loss_scale") or saved.get("MixedPrecision", {})
            )


def session_of(strategy: PipelineShardingStrategy) -> Session:
    """For `check`, which reports what the strategy has decided."""
    return strategy._state


def register() -> None:
    """Make the aliases, the class and its checkpoint folders acceptable to both of Lightning's packages."""
    lightning_compat.surround_checkpoint_loading(load_file_or_folder)
    for package in lightning_compat.PACKAGES:
        package.strategies.DDPStrategy.register(PipelineShardingStrategy)
        PipelineShardingStrategy.register_strategies(package.strategies.StrategyRegistry)
