"""What one call of fit, validate, test or predict builds up, in the order in which Lightning lets it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_pp.checkpoint.manager import CheckpointManager
from lightning_pp.checkpoint.torch_save import open_files_late
from lightning_pp.deferred_init.context import DeferredInit
from lightning_pp.distributed.collectives import all_reduce_max, any_rank
from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.engine.batch_sharing import DataPosition
from lightning_pp.engine.config import Options
from lightning_pp.engine.engine import Context, Engine, Microbatch
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.engine.parallel_dims import ParallelDims, needs_model, resolve_dims
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.multibatch.lane import refuse
from lightning_pp.partition import held_copies, rank_zero_writes
from lightning_pp.replay.calls import call_operation
from lightning_pp.sharding.config import check_optimizer
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.refusals import check_parameters
from lightning_pp.strategy import lightning_compat, validation
from lightning_pp.strategy.compiling import compile_blocks_instead
from lightning_pp.strategy.evaluating import Evaluating
from lightning_pp.strategy.fitting import AutomaticFitting, Fitting
from lightning_pp.strategy.hooks import Hooks, held_tensors
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.logs import LogCollector
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.strategy.lr_search import LrSearch
from lightning_pp.strategy.manual.fitting import ManualFitting
from lightning_pp.strategy.manual.host import ManualHost
from lightning_pp.strategy.per_rank import PerRank
from lightning_pp.strategy.prediction_writers import write_rows_once
from lightning_pp.strategy.profiled_ranges import share_ranges
from lightning_pp.strategy.replica_collectives import sync_metrics_over
from lightning_pp.tensors.placeholder import fetched
from lightning_pp.utils.patching import Patches
from lightning_pp.utils.profiling import logger

_COMPARED_BATCHES = 3


class Session:
    """The dimensions, the mesh and the partitioned model come into being when they are first needed."""

    engine: Engine
    fitting: Fitting

    def __init__(
        self,
        options: Options,
        model: Any,
        node_size: int,
        world_size: int,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.distributed = distributed
        self.requeue_signals: list[int] = []
        self._options, self._model, self._sizes = options, model, (node_size, world_size)
        self._deferred: DeferredInit | None = None
        self._built = model is not None and (
            not lightning_compat.overrides(model, "configure_model") or PartitionedModel.of(model) is not None
        )
        self._undo = contextlib.ExitStack()
        self.hooks: Hooks | None = None
        self.lr_search = LrSearch()
        self._per_rank: PerRank | None = None
        self._evaluating: Evaluating | None = None
        self._loop_end = Patches()
        self._epoch: int | None = None
        self._trainer: Trainer | None = None  # The module's own may be a later one.
        self._compared = Counter[str]()  # Batches of each loader that were compared with the first rank's.

    @property
    def trainer(self) -> Trainer:
        return self._model.trainer

    @property
    def is_manual(self) -> bool:
        return self.trainer.state.fn == "fit" and not self._model.automatic_optimization

    @property
    def interrupted(self) -> bool:
        return self._trainer is not None and self._trainer.interrupted

    @property
    def world_host(self) -> dist.ProcessGroup:
        return self._connected().world_host

    def _connected(self) -> DistributedContext:
        if self.distributed is None:
            raise PipelineError("The ranks are not connected yet. Call this during or after `fit`, `test` or the like.")
        return self.distributed

    @cached_property
    def dims(self) -> ParallelDims:
        if not self._built and needs_model(self._options, self._sizes[1]):
            raise PipelineError(
                'With `pipeline_parallel_size="auto"`, the number of replicas is not known until the model is built. '
                "Give `pipeline_parallel_size`, or ask after `configure_model`, such as in `configure_optimizers`."
            )
        dims = resolve_dims(self._options, self._model, *self._sizes)
        logger.debug("%s", dims)
        return dims

    @cached_property
    def mesh(self) -> Mesh:
        mesh = self.dims.mesh(self._connected())
        lightning_compat.set_device_mesh(self._model, mesh.device_mesh)
        return mesh

    def make_mesh_early(self) -> None:
        """So that `setup` and `configure_model` have `device_mesh`, unless the model has to tell its shape."""
        lightning_compat.set_device_mesh(self._model, None)
        if not needs_model(self._options, self._sizes[1]):
            _ = self.mesh

    @cached_property
    def partitioned(self) -> PartitionedModel:
        distributed, self._built = self._connected(), True
        validation.check_plain_parameters(self._model)
        partitioned, deferred, self._deferred = PartitionedModel.of(self._model), self._deferred, None
        if partitioned is not None:
            partitioned.begin_run(distributed)
        if partitioned is None or not partitioned.suits(self.dims, self._options, distributed):
            return PartitionedModel(self._model, self.dims, self._options, distributed, deferred)
        if deferred is not None:
            deferred.materialize(self._model.buffers())
        return partitioned

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Around `configure_model`. If every rank needs every weight, there is nothing to defer."""
        may_divide = needs_model(self._options, self._sizes[1]) or self.dims.pipeline_size > 1
        if self._deferred is None and (may_divide or (self._options.sharding_stage == 3 and self.dims.shard_count > 1)):
            self._deferred = DeferredInit()
        with self._deferred or contextlib.nullcontext():
            yield
        self._built = True

    def start(self, trainer: Trainer, convert: Callable[[nn.Module], Any], to_device: Callable[[Any], Any]) -> None:
        self._trainer = trainer
        compile_blocks_instead(self.partitioned)
        self.engine = Engine(self.partitioned, self.partitioned.settle(convert, keep_masters=trainer.state.fn == "fit"))
        self._logs = LogCollector(self.engine)
        host = ManualHost if self.is_manual else StepHost
        self._host, self._to_device = host(trainer, self.engine, self._logs), to_device
        has_pipeline, per_rank = self.mesh.pipeline_size > 1, self.dims.lanes > 1
        replicas = self.mesh.replicas if has_pipeline and not per_rank else None
        self._undo.enter_context(sync_metrics_over(self._model, self.mesh, replicas))
        if not has_pipeline:
            return
        lightning_compat.avoid_inference_mode(trainer)
        for name, module in self._model.named_modules():
            if isinstance(module, nn.SyncBatchNorm) and per_rank and trainer.state.fn == "fit":
                refuse(f"`{name}` is a SyncBatchNorm, at which all would have to meet", "Use plain BatchNorm")
            if isinstance(module, nn.SyncBatchNorm) and module.process_group is None:
                module.process_group = replicas
        open_files_late(self._model)
        if self.mesh.pipeline_size > 1:
            self._undo.enter_context(share_ranges(trainer.profiler))  # type: ignore[attr-defined]
        self.engine.recall_evaluation()
        self.hooks = Hooks(trainer, self.engine)
        if per_rank:
            self._per_rank = PerRank(trainer, self._host)
            self.hooks.tell(self._per_rank.rounds.hook_writes)
        else:
            self._undo.enter_context(write_rows_once(trainer, self.engine))

    @contextlib.contextmanager
    def full_weights(self, device: torch.device) -> Iterator[None]:
        """The model's own, and the copies of them that it or the callbacks hold."""
        runtime, mesh = self.partitioned.runtime, self.partitioned.mesh
        if runtime is None or runtime.session is None or runtime.has_full_weights:
            with self.partitioned.unsharded(device):
                yield
            return
        with (
            self.partitioned.unsharded(device),
            rank_zero_writes.across_gathering(self._model, mesh, runtime.full_weights(device)),
            held_copies.gathered(held_tensors(self._model, self._trainer), mesh, device),
        ):
            yield

    def start_fitting(self, trainer: Trainer, scale: LossScaler | None) -> None:
        partitioned, optimizers = self.partitioned, trainer.optimizers
        if not optimizers or lightning_compat.is_mock(self._model, optimizers[0]):
            raise UnsupportedError("`configure_optimizers` returned None. Return an optimizer, or call `validate`.")
        for optimizer in optimizers:
            check_optimizer(optimizer, self._options)
            check_parameters(self._model, optimizer)
        if partitioned.optimizer is not None and not partitioned.optimizer.uses(*optimizers):
            partitioned.stop_optimizer(widen=False)
        elif partitioned.optimizer is not None:
            partitioned.optimizer.zero()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scaling = None if scale is None else LossScaling(partitioned, scale, scaler)
        self._begin_fitting()
        self._undo.callback(lambda: self.fitting.close())
        self._undo.enter_context(lightning_compat.finetuning_by_identity(self._model))
        self._undo.enter_context(self.lr_search.following(trainer, self.hooks))

    def after_loading(self, convert: Callable[[nn.Module], Any]) -> None:
        """In mid-run, as after a search for the learning rate, the fit starts over from the loaded weights."""
        if self.lr_search.is_following:
            self.engine.discard_gradients()
            self.partitioned.convert(convert, keep_masters=True)
            self.fitting.close()
            self._begin_fitting()

    def _begin_fitting(self) -> None:
        trainer, scaling = self.trainer, self._scaling
        if isinstance(self._host, ManualHost):
            self.fitting = ManualFitting(trainer, self._host, self._per_rank, scaling)
        else:
            self.fitting = AutomaticFitting(trainer, self._host, self._per_rank, scaling, self._to_device)

    def reconnect(self) -> bool:
        """Before any run: use the connections of the run that has divided the model. Returns whether there are any."""
        earlier = PartitionedModel.of(self._model)
        if self.distributed is None and earlier is not None:
            self.distributed, self.partitioned, self.mesh = earlier.distributed, earlier, earlier.mesh
        return self.distributed is not None

    def optimizer_for_saving(self) -> ShardedOptimizer | None:
        """Master weights are saved through the sharded optimizer, so a save before the first step starts it early."""
        partitioned = self.partitioned
        partitioned.deliver_edits()
        if hasattr(self, "fitting") and self._trainer is not None:
            self.engine.take_up(*self.trainer.optimizers)
        waiting = partitioned.optimizer is None and self._trainer is not None and self.trainer.optimizers
        if waiting and any_rank([bool(partitioned.masters)], self.world_host)[0]:
            partitioned.start_optimizer(*self.trainer.optimizers)
        return partitioned.optimizer

    def start_loop(self, step: str, context: Context) -> None:
        trainer, per_rank = self.trainer, self._per_rank
        validation.check_same_loaders(trainer, self.mesh, per_rank=per_rank is not None)
        # After its first manual step, DDP broadcasts no buffers.
        if per_rank.rounds.syncs_buffers if per_rank else not (self.is_manual and trainer.validating):
            self.engine.broadcast_buffers()
        if not trainer.training and self.partitioned.shards is not None:
            uneven = validation.has_uneven_batches(trainer, self.mesh.replicas_host)
            self.engine.begin_evaluation(uneven=uneven)
        self.partitioned.tied_weights.refresh(frozen=True)  # A hook may have changed only some copies.
        if per_rank is not None and self.hooks is not None:
            per_rank.start_loop()
            self.hooks.start_loop(
                uneven=not trainer.training and validation.has_uneven_batches(trainer, self.mesh.pipeline_host)
            )
        if not trainer.training and self.mesh.pipeline_size > 1:
            self._evaluating = Evaluating(trainer, self._host, per_rank, step, context, self._to_device)
            self._loop_end = lightning_compat.before_loop_ends(trainer, self._finish_evaluating)

    def _finish_evaluating(self) -> None:
        evaluating, self._evaluating = self._evaluating, None
        assert evaluating is not None
        evaluating.finish()

    def evaluate(self, name: str, args: tuple[Any, ...], context: Context) -> Any:
        """A validation, test or prediction step."""
        if self._evaluating is not None:
            return self._evaluating.step(args)
        return self.engine.eval_batches([Microbatch(partial(getattr(self._model, name), *args))], [name], context)[0]

    def next_batch(self, batch: Any, move: Callable[[Any], Any], loader: int) -> Any:
        self._connected().raise_if_failed()
        trainer = self.trainer
        fetcher = lightning_compat.fetcher(trainer)
        if trainer.training:
            validation.check_training_batch(trainer, self.mesh, new_epoch=self._epoch != trainer.current_epoch)
            self._epoch = trainer.current_epoch
            if ahead := self.fitting.take_batch():
                return ahead[0]
        elif self._evaluating is not None and (ahead := self._evaluating.take_batch(loader)):
            return ahead[0]
        if self._per_rank is not None:
            return move(batch)
        # A limit may end the loop before the loader, and only its end has to agree.
        done = fetcher.done and fetcher.length is None
        loop = f"loader {loader} of {trainer.state.stage and trainer.state.stage.value}"
        own, position = move(batch), DataPosition(loop, fetcher.fetched - len(fetcher.batches), done)
        shared = self.engine.share_batch(own, position)
        if self.mesh.pipeline_rank == 1 and self._compared[loop] < _COMPARED_BATCHES:
            differs = validation.warn_of_dropped_data(fetcher.combined_loader.flattened, own, shared, self.mesh)
            self._compared[loop] += _COMPARED_BATCHES if differs else 1
        return shared

    def requeue_if_signalled(self) -> None:
        """SLURM's signal saves a checkpoint, which all ranks must do together, between two optimizer steps."""
        trainer = self.trainer
        if trainer.training and (lightning_compat.batch_index(trainer) + 1) % trainer.accumulate_grad_batches == 0:
            (signum,) = all_reduce_max([max(self.requeue_signals, default=0)], self.world_host)
            if signum:
                self.requeue_signals.clear()
                lightning_compat.save_and_requeue(trainer, int(signum))

    def collective(self, function: Callable[..., Any], tensor: Tensor, group: Any, **options: Any) -> Any:
        """A collective over the replicas. In a step it is one call, which only the rank that computes makes."""
        if group in (None, dist.group.WORLD):
            group = dist.group.WORLD if self._options.batch_per_rank else self.mesh.replicas
        runtime = self.partitioned.runtime if "partitioned" in vars(self) else None

        def call(value: Tensor) -> Any:
            if runtime is not None and self._connected().usable:
                self.mesh.meet_on_host(group)
            return function(value, group=group, **options)

        step = runtime.session.current if runtime and runtime.session else None
        if step is None or step.paused:
            return call(fetched(tensor, "A collective"))
        return step.enter(call_operation, f"distributed.{function.__name__}", call, (tensor,), {})

    def fail(self, error: BaseException) -> None:
        if self.distributed is not None:
            self.distributed.fail(error)

    def finish(self, checkpoints: CheckpointManager) -> None:
        self._undo.close()
        self._loop_end.undo()
        if self.hooks is not None:
            self.hooks.close(failed=self.trainer.interrupted)
        distributed = self.distributed
        if distributed is None:
            return
        try:
            if distributed.usable and not self.trainer.interrupted:
                checkpoints.teardown(distributed.world_host)
                dist.barrier(distributed.world_host)  # Until here, a rank may still ask another for a tensor.
                if "partitioned" in vars(self) and self.partitioned.optimizer is not None:
                    self.partitioned.optimizer.gradients.writes.compare()
        except BaseException as error:
            distributed.fail(error)
            raise
        finally:
            if "partitioned" in vars(self) and self.partitioned.runtime is not None:
                self.partitioned.runtime.rest()
                self.partitioned.end_run()
            distributed.unwatch()
            if not distributed.usable:  # Its groups are closed.
                lightning_compat.set_device_mesh(self._model, None)
