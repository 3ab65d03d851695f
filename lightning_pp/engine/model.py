"""A model divided between the ranks. It stays so after the Trainer has finished, so this lives on the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.deferred_init.context import DeferredInit
from lightning_pp.deferred_init.oplog import is_deferred
from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.engine.config import Options
from lightning_pp.engine.evaluation import Evaluation
from lightning_pp.engine.parallel_dims import ParallelDims
from lightning_pp.engine.runtime import RankRuntime
from lightning_pp.engine.shard_keeper import ShardKeeper
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import belongings, rank_zero_writes, redistribute
from lightning_pp.partition.placement import Placement, extend, place
from lightning_pp.partition.tied_weights import TiedWeights
from lightning_pp.pipeline.timeline import Timeline
from lightning_pp.sharding.groups import listed, state_tables
from lightning_pp.sharding.lone_edits import LoneEdits
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import StateReader
from lightning_pp.sharding.refusals import check_parameters
from lightning_pp.sharding.weight_shards import WeightShards
from lightning_pp.tensors.placeholder import drop, is_placeholder, protect, unprotect
from lightning_pp.tensors.sharded_weight import is_sharded
from lightning_pp.utils.dtypes import HALF
from lightning_pp.utils.profiling import logger

Context = contextlib.AbstractContextManager[None]

_ATTRIBUTE = "_lightning_pp_split"
_ON_ALL_RANKS = (
    "Make it in a hook, on every rank, and test for rank 0 afterwards. One rank alone can read a gradient's norms in "
    "`on_before_optimizer_step`."
)


class PartitionedModel:
    """Construction distributes the weights as they are, and `settle` then converts them and takes over the modules.

    Attributes:
        optimizer: It is built at the first training step, once the weights have their final places.
        masters: Until then, the values that this rank's trained parameters had before rounding.
        saved_states: Until then, each optimizer's state in the checkpoint that is being resumed.
        shards: The weights that are sharded, under ZeRO-3. They keep their masters themselves.
        runtime: What runs steps, from `settle` on.
        empty: The weights that have no values until a checkpoint is loaded.
    """

    def __init__(
        self,
        model: nn.Module,
        dims: ParallelDims,
        options: Options,
        distributed: DistributedContext,
        deferred: DeferredInit | None,
    ) -> None:
        self.module, self.dims, self.options, self.distributed = model, dims, options, distributed
        self.mesh = mesh = dims.mesh(distributed)
        self.timeline = Timeline(mesh.rank, mesh.device)
        self.lockstep = Lockstep(mesh.replicas_host if options.scatters(mesh) else None)
        self.optimizer: ShardedOptimizer | None = None
        self.masters: dict[str, Tensor] = {}
        self.saved_states: list[tuple[Optimizer, StateReader]] = []
        self.runtime: RankRuntime | None = None
        self._users_optimizers: tuple[Optimizer, ...] = ()
        self._before_meeting: Callable[[str], object] | None = None
        self.evaluation = Evaluation()
        redistribute.check_same_model(model, mesh.world_host)
        self.model_blocks = dims.model_blocks(model, options)
        self.placement = place(self.model_blocks, dims.candidates[0].ranks, options.split_points or ())
        if (previous := PartitionedModel.of(model)) is not None:
            previous._dissolve()
        self._views = belongings.WeightViews(self.model_blocks, mesh)
        if any(weight.everywhere for weight in self.model_blocks.weights):
            self.placement = place(self.model_blocks, dims.candidates[0].ranks, options.split_points or ())
        self.shards: WeightShards | None = None
        self.lone_edits: LoneEdits | None = None
        self._keeper: ShardKeeper | None = None
        if options.shards_weights(mesh):
            self.shards = WeightShards(mesh, options, self._is_anyone_busy)
            self.lone_edits = LoneEdits(self.shards)
            rank, is_shared = mesh.pipeline_rank, self._views.is_shared
            self._keeper = ShardKeeper(self.shards, self.model_blocks, rank, options.unit_bytes, is_shared)
        if deferred is not None:
            self._materialize(deferred)
        whole = partial(self._whole, self.placement, earlier=previous.shards if previous else None)
        with deferred.realizing() if deferred and self.shards else contextlib.nullcontext():
            self.empty = redistribute.distribute(self.model_blocks, self.placement, mesh, whole)
        vars(model)[_ATTRIBUTE] = self

    def _materialize(self, deferred: DeferredInit) -> None:
        """The weights that are to be sharded stay deferred until it is their turn."""

        def waits(tensor: Tensor) -> bool:
            return self._keeper is not None and self._keeper.is_sharded(tensor, self.placement)

        held = redistribute.held_by(self.model_blocks, self.placement, self.mesh.pipeline_rank)
        deferred.materialize(filterfalse(waits, held))
        for weight in self.model_blocks.weights:
            if is_deferred(weight.tensor) and not waits(weight.tensor):
                drop(weight.tensor, weight.name)

    def _whole(self, placement: Placement, tensor: Tensor, earlier: WeightShards | None = None) -> Context:
        if earlier is not None and tensor in earlier:
            earlier.release(tensor)
        return self._keeper.whole(placement, self.masters, tensor) if self._keeper else contextlib.nullcontext()

    def _is_anyone_busy(self) -> bool | None:
        return None if (watchdog := self.distributed.watchdog) is None else watchdog.is_anyone_busy()

    @staticmethod
    def of(model: nn.Module) -> PartitionedModel | None:
        split = vars(model).get(_ATTRIBUTE)
        return split if split is not None and split.module is model else None

    def __reduce__(self) -> Any:
        return type(None), ()

    def begin_run(self, distributed: DistributedContext) -> None:
        """Any after the first: as under DDP, all ranks get what rank 0 has done to the weights since. Collective."""
        rank_zero_writes.finish(self.module, mesh := self.dims.mesh(distributed))
        if self.shards is not None and self.lone_edits is not None:
            self.shards.begin_run(mesh)
            self.lone_edits.take()

    def end_run(self) -> None:
        rank_zero_writes.watch(self.module, self.mesh)
        if self.shards is not None:
            self.shards.end_run()

    def deliver_edits(self) -> None:
        """The same before a checkpoint is saved. Collective."""
        rank_zero_writes.deliver(self.module, self.mesh)
        if self.lone_edits is not None:
            self.lone_edits.take()

    def suits(self, dims: ParallelDims, options: Options, distributed: DistributedContext) -> bool:
        """Whether the weights can stay where they are."""
        known = [id(weight.tensor) for weight in self.model_blocks.weights if weight.is_parameter]
        same = known == [id(parameter) for parameter in self.module.parameters()]
        return same and (dims, options, distributed) == (self.dims, self.options, self.distributed)

    def owned(self) -> list[dict[str, nn.Parameter]]:
        """This rank's parameters, for each of its chunks, in the order of their use."""
        placement, position = self.placement, {block: index for index, block in enumerate(self.placement.order)}
        weights = sorted(enumerate(self.model_blocks.weights), key=lambda item: position.get(item[1].home, 0))
        return [
            {
                w.name: cast(nn.Parameter, w.tensor)
                for index, w in weights
                if w.is_parameter and placement.owner_of[index] == chunk
            }
            for chunk in self.chunks()
        ]

    def parameters(self) -> dict[str, nn.Parameter]:
        """The same, for all chunks together."""
        return {name: parameter for chunk in self.owned() for name, parameter in chunk.items()}

    def chunks(self) -> list[int]:
        return [chunk for chunk, rank in enumerate(self.placement.ranks) if rank == self.mesh.pipeline_rank]

    def settle(self, convert: Callable[[nn.Module], Any], *, keep_masters: bool) -> RankRuntime:
        if self.empty:
            raise UnsupportedError(
                f"`{self.empty[0]}` and {len(self.empty) - 1} more weights are on the meta device and got no values "
                "from a checkpoint. Pass a `ckpt_path` that has them, or build the model in `configure_model`, where "
                "it keeps its initialisation and is never whole on any rank."
            )
        self._unwrap()
        self.convert(convert, keep_masters=keep_masters)
        recompute = self.options.activation_checkpointing
        self.runtime = RankRuntime(
            self.model_blocks,
            self.placement,
            self.distributed,
            self.mesh,
            self.timeline,
            recompute,
            self.dims.lanes,
            self.shards is not None,
        )
        self._adopt(self.placement)
        return self.runtime

    def convert(self, convert: Callable[[nn.Module], Any], *, keep_masters: bool) -> None:
        """To the precision and the device of the run."""
        owned = self.parameters()
        exact = {name: p.data for name, p in owned.items() if keep_masters and p.dtype == torch.float32}
        exact = {name: value for name, value in exact.items() if owned[name].requires_grad and not is_sharded(value)}
        with self.shards.converting(keep_masters) if self.shards else contextlib.nullcontext():
            convert(self.module)
            self.module.to(self.mesh.device)
        self.masters.update({name: value.cpu() for name, value in exact.items() if owned[name].dtype in HALF})
        self.model_blocks.find_buffers_again()

    def _unwrap(self) -> None:
        if self.runtime is not None:
            self.runtime.remove()

    def _adopt(self, placement: Placement) -> None:
        self.placement = placement
        self.tied_weights = TiedWeights(self.model_blocks, placement, self.mesh, self.options.grad_dtype)
        if self.runtime is not None and self.runtime.session is not None:
            self.runtime.session.local.place(placement)
            for index, weight in enumerate(self.model_blocks.weights):
                unprotect(weight.tensor)
                if placement.owner(index) == self.mesh.pipeline_rank:
                    protect(weight.tensor, weight.name)

    def prepare_loading(self, *, widen: bool) -> None:
        """Before a fit's weights are loaded. With `widen` they are loaded in full precision, to become the masters."""
        self.stop_optimizer(widen=False)
        self.masters.clear()
        if self.shards is not None:
            self.shards.forget_masters()
        for parameter in self.module.parameters() if widen else ():
            if parameter.requires_grad and parameter.dtype in HALF and not is_placeholder(parameter):
                parameter.data = parameter.data.float()

    def note_loaded(self, names: Container[str]) -> None:
        self.empty = [name for name in self.empty if name not in names]

    def resume_from(self, states: Iterable[tuple[Optimizer, StateReader]]) -> None:
        self.saved_states = list(states)

    def take_gradients(self) -> dict[str, Tensor]:
        """Before there is an optimizer: take what is in `.grad` of this rank's parameters, and of their tied copies."""
        names = {id(weight.tensor): weight.name for weight in self.model_blocks.weights}
        gradients: dict[str, Tensor] = {}

        def keep(parameter: Tensor, gradient: Tensor) -> None:
            name = names[id(parameter)]
            gradients[name] = gradients[name] + gradient if name in gradients else gradient.to_dense()

        self.tied_weights.end_batch()
        for parameter in self.parameters().values():
            if parameter.grad is not None:
                keep(parameter, parameter.grad)
                parameter.grad = None
        self.tied_weights.return_gradients(keep)
        return gradients

    def may_move(self, placement: Placement) -> bool:
        """The weights stay if the user has copies of them, which could not follow. Collective."""
        return not belongings.would_strand_copies(
            self.model_blocks, self.placement, placement, self.mesh, self._states()
        )

    def _states(self) -> belongings.States:
        return [table.state for optimizer in self._users_optimizers for table in state_tables(optimizer)]

    def move(self, placement: Placement, *gradients: dict[str, Tensor]) -> None:
        """Take up another placement, with the gradients so far. Only before there is an optimizer."""
        self.masters.update(self._keeper.masters() if self._keeper else {})
        whole = partial(self._whole, placement)
        redistribute.migrate(
            self.model_blocks, self.placement, placement, self.mesh, *gradients, self.masters, whole=whole
        )
        self.masters = {name: master for name, master in self.masters.items() if master.numel()}
        if self.shards is not None:
            self.shards.pack()
        belongings.move_states(self.model_blocks, self.placement, placement, self.mesh, self._states())
        self._adopt(placement)
        self.tied_weights.begin_batch()
        logger.debug("Placement: chunks on ranks %s, blocks in chunks %s.", placement.ranks, placement.chunk_of)

    def take_up(self, *optimizers: Optimizer, has_gradients: bool = False) -> bool:
        """Train with these optimizers from now on. Returns whether they have new parameters. Collective."""
        self._views.check_trainable()
        self.saved_states = [saved for saved in self.saved_states if saved[0] in optimizers]
        self._users_optimizers, sharded = optimizers, self.optimizer
        known = {id(weight.tensor) for weight in self.model_blocks.weights}
        unknown = any(listed(optimizer).keys() - known for optimizer in optimizers)
        if unknown:
            self._add_parameters(optimizers)
        if sharded is None or sharded.uses(*optimizers):
            return unknown
        if sharded.suits(*optimizers):
            sharded.use(*optimizers)
        elif has_gradients:
            name = next(type(optimizer).__name__ for optimizer in optimizers if not sharded.suits(optimizer))
            raise UnsupportedError(
                f"The new {name} needs whole tensors, but the gradients so far are in slices. "
                "Replace the optimizer between two updates, or use `sharding_layout='parameter'`."
            )
        else:
            self.stop_optimizer(widen=False, keep_state=True)
            self.start_optimizer()
        return unknown

    def _add_parameters(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            check_parameters(self.module, optimizer)
        redistribute.check_same_model(self.module, self.mesh.world_host)
        self.return_tied_gradients()
        new = self.model_blocks.add_new_parameters()
        placement = extend(self.placement, new)
        for name in redistribute.distribute_last(self.model_blocks, placement, self.mesh, len(new)):
            raise UnsupportedError(
                f"The new parameter `{name}` has values on no rank. Make it inside `trainer.strategy.full_weights()`."
            )
        self._adopt(placement)
        if self.optimizer is not None:
            self.optimizer.own(self.owned(), self.tied_weights.lent)

    def return_tied_gradients(self) -> None:
        """Between two batches: give the owners what they would get with the window's last. Collective."""
        if self.optimizer is not None:
            self.tied_weights.return_gradients(self.optimizer.add)  # type: ignore[arg-type]

    def call_before_meeting(self, callback: Callable[[str], object] | None) -> None:
        self._before_meeting = callback

    def meet(self, what: str, *, across_replicas: bool) -> None:
        if self._before_meeting is not None:
            self._before_meeting(what)
        if across_replicas or self.mesh.pipeline_size > 1:
            self.distributed.checked_barrier(self.mesh, what, _ON_ALL_RANKS, whole_world=across_replicas)

    def forward_pass(self) -> Context:
        """Around one that all replicas make."""
        return self.shards.unsharder.forward_pass() if self.shards else contextlib.nullcontext()

    @contextlib.contextmanager
    def unsharded(self, device: torch.device) -> Iterator[None]:
        """Inside, the weights of this rank's stages are whole. Collective over the world."""
        if self.shards is None or self.lone_edits is None or self.lone_edits.is_lent:
            yield
            return
        if self.shards.unsharder.is_in_pass:
            raise UnsupportedError("`full_weights` cannot be entered in a step. Call the model, or use it in a hook.")
        remedy = "Enter it on every rank, and test for rank 0 inside it."
        self.distributed.checked_barrier(self.mesh, "`full_weights`", remedy, whole_world=True)
        rank_zero_writes.deliver(self.module, self.mesh)
        with self.lone_edits.lent(device):
            yield

    def start_optimizer(self, *optimizers: Optimizer) -> ShardedOptimizer:
        """With those that were last taken up, if any."""
        if self.optimizer is None:
            self.optimizer = ShardedOptimizer(
                *(self._users_optimizers or optimizers),
                chunks=self.owned(),
                late=self.tied_weights.lent,
                masters=self.masters,
                mesh=self.mesh,
                config=self.options,
                model=self.module,
                meet=self.meet,
                shards=self.shards,
            )
            self.masters = {}
        while self.saved_states:
            optimizer, reader = self.saved_states.pop(0)
            self.optimizer.load_state(reader, optimizer)
        return self.optimizer

    def stop_optimizer(self, *, widen: bool, keep_state: bool = False) -> None:
        """Keep the master weights for the next optimizer: aside or, with `widen`, as the parameters' own values."""
        if self.optimizer is not None:
            self.masters = self.optimizer.full_masters() if self.distributed.usable else {}
            self.optimizer.close(keep_state=keep_state)
            self.optimizer = None
        self.saved_states = []
        for name, parameter in self.parameters().items() if widen else ():
            if (master := self.masters.pop(name, None)) is not None:
                master = master.to(parameter.device)
                parameter.data = torch.where(master.to(parameter.dtype) == parameter.data, master, parameter.data)
            elif self.shards is not None and (master := self.shards.masters_of(parameter)) is not None:
                parameter.data = master

    def _dissolve(self) -> None:
        """Leave each weight with its owner only, at full precision."""
        self.stop_optimizer(widen=True, keep_state=True)
        self._unwrap()
        for index, weight in enumerate(self.model_blocks.weights):
            unprotect(weight.tensor)
            if self.placement.owner(index) != self.mesh.pipeline_rank and weight.is_parameter:
                redistribute.drop_weight(weight.tensor, weight.name)
