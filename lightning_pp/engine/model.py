"""A model divided between the ranks. It stays so after the Trainer has finished, so this lives on the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.deferred_init.context import DeferredInit
from lightning_pp.deferred_init.oplog import is_deferred
from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.engine.config import Options
from lightning_pp.engine.parallel_dims import ParallelDims
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import redistribute
from lightning_pp.partition.placement import Placement, place
from lightning_pp.partition.tied_weights import TiedWeights
from lightning_pp.pipeline.executor import Recorder
from lightning_pp.pipeline.recompute import Recomputed
from lightning_pp.pipeline.runner import Microbatch, Runner
from lightning_pp.replay.coroutine import Environment
from lightning_pp.replay.patches import Wrapper
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import StateReader
from lightning_pp.tensors.placeholder import drop, is_placeholder, protect, unprotect
from lightning_pp.utils import rng
from lightning_pp.utils.dtypes import HALF
from lightning_pp.utils.torch_compat import call_attribute
from lightning_pp.utils.trees import tensors_in

_ATTRIBUTE = "_lightning_pp_split"
_ALL_RANKS = "Run it on every rank, or enter `with trainer.strategy.full_weights():` on every rank around it."


class PartitionedModel:
    """Construction distributes the weights as they are, and `settle` then converts them and takes over the modules.

    Attributes:
        engine: The sharded optimizer. It is built at the first training step, once the weights have their final places.
        masters: Until then, the values that this rank's trained parameters had before rounding.
        saved_state: Until then, the optimizer state of the checkpoint that is being resumed.
        empty: The weights that have no values until a checkpoint is loaded.
    """

    def __init__(
        self,
        model: nn.Module,
        dims: ParallelDims,
        options: Options,
        cluster: DistributedContext,
        deferred: DeferredInit | None,
    ) -> None:
        self.model, self.dims, self.options, self.cluster = model, dims, options, cluster
        self.mesh = mesh = cluster.mesh(dims.pipeline_size, dims.shard_count)
        self.recorder = Recorder(mesh.rank, mesh.device)
        self.lockstep = Lockstep(mesh.replicas_host if options.scatters(mesh) else None)
        self.optimizer: ShardedOptimizer | None = None
        self.masters: dict[str, Tensor] = {}
        self.saved_state: StateReader | None = None
        self.runner: Runner | None = None
        self.whole = False
        self._wrappers: list[Wrapper] = []
        self._calls = 0

        redistribute.check_same_model(model, mesh.world_host)
        self.model_blocks = dims.model_blocks(model, options)
        self.placement = place(self.model_blocks, dims.candidates[0].ranks, options.split_points or ())
        if (previous := PartitionedModel.of(model)) is not None:
            previous._dissolve()
        if deferred is not None:
            deferred.materialize(redistribute.held_by(self.model_blocks, self.placement, mesh.pipeline_rank))
            for weight in self.model_blocks.weights:
                if is_deferred(weight.tensor):
                    drop(weight.tensor, weight.name)
        self.empty = redistribute.distribute(self.model_blocks, self.placement, mesh)
        vars(model)[_ATTRIBUTE] = self

    @staticmethod
    def of(model: nn.Module) -> PartitionedModel | None:
        split = vars(model).get(_ATTRIBUTE)
        return split if split is not None and split.model is model else None

    def __reduce__(self) -> Any:
        return type(None), ()

    def suits(self, dims: ParallelDims, options: Options, cluster: DistributedContext) -> bool:
        """Whether the weights can stay where they are."""
        known = [id(weight.tensor) for weight in self.model_blocks.weights if weight.is_parameter]
        same = known == [id(parameter) for parameter in self.model.parameters()]
        return same and (dims, options, cluster) == (self.dims, self.options, self.cluster)

    def owned(self) -> list[dict[str, Any]]:
        """This rank's parameters, for each of its chunks, in the order of their use."""
        placement, position = self.placement, {block: index for index, block in enumerate(self.placement.order)}
        weights = sorted(enumerate(self.model_blocks.weights), key=lambda item: position.get(item[1].home, 0))
        return [
            {w.name: w.tensor for index, w in weights if w.is_parameter and placement.owner_of[index] == chunk}
            for chunk in self.chunks()
        ]

    def parameters(self) -> dict[str, Any]:
        """The same, for all chunks together."""
        return {name: parameter for chunk in self.owned() for name, parameter in chunk.items()}

    def chunks(self) -> list[int]:
        return [chunk for chunk, rank in enumerate(self.placement.ranks) if rank == self.mesh.pipeline_rank]

    def settle(self, convert: Callable[[nn.Module], Any], *, keep_masters: bool) -> None:
        if self.empty:
            raise UnsupportedError(
                f"`{self.empty[0]}` and {len(self.empty) - 1} more weights are on the meta device and got no values "
                "from a checkpoint. Pass a `ckpt_path` that has them, or build the model in `configure_model`, where "
                "it keeps its initialisation and is never whole on any rank."
            )
        self._unwrap()
        owned = self.parameters()
        exact = {name: p.data for name, p in owned.items() if keep_masters and p.dtype == torch.float32}
        exact = {name: value for name, value in exact.items() if owned[name].requires_grad}
        convert(self.model)
        self.model.to(self.mesh.device)
        self.masters.update({name: value.cpu() for name, value in exact.items() if owned[name].dtype in HALF})
        # Converting replaces the buffers' objects.
        for weight in self.model_blocks.weights:
            if not weight.is_parameter:
                weight.tensor = self.model.get_buffer(weight.name)
        if self.mesh.pipeline_size > 1:
            transport = self.cluster.transport(self.mesh)
            self.runner = Runner(self.model_blocks, self.placement, self.mesh, transport, self.recorder)
            self._wrappers += self.runner.weight_grads.wrappers
        if self.options.activation_checkpointing:
            for _, block in self.model_blocks.blocks:
                attribute = call_attribute(block)
                if any(True for _ in block.children()):  # Recomputing a single layer saves nothing.
                    self._wrappers.append(Recomputed(block, attribute))
        self._adopt(self.placement)
        self.wrap()

    def wrap(self) -> None:
        if self.runner is not None:
            self.runner.wrap(self._outside)

    def _unwrap(self) -> None:
        if self.runner is not None:
            self.runner.close()
            self.runner.unwrap()
        while self._wrappers:
            self._wrappers.pop().remove()

    def _adopt(self, placement: Placement) -> None:
        self.placement = placement
        self.ties = TiedWeights(self.model_blocks, placement, self.mesh, self.options.grad_dtype)
        if self.runner is not None:
            self.runner.relay.place(placement)
            for index, weight in enumerate(self.model_blocks.weights):
                unprotect(weight.tensor)
                if placement.owner(index) == self.mesh.pipeline_rank:
                    protect(weight.tensor, weight.name)

    def take_gradients(self) -> dict[str, Tensor]:
        """Before there is an engine: take what is in `.grad` of this rank's parameters, and of their tied copies."""
        names = {id(weight.tensor): weight.name for weight in self.model_blocks.weights}
        gradients: dict[str, Tensor] = {}

        def keep(parameter: Tensor, gradient: Tensor) -> None:
            name = names[id(parameter)]
            gradients[name] = gradients[name] + gradient if name in gradients else gradient.to_dense()

        for parameter in self.parameters().values():
            if parameter.grad is not None:
                keep(parameter, parameter.grad)
                parameter.grad = None
        self.ties.return_gradients(keep)
        return gradients

    def move(self, placement: Placement, *gradients: dict[str, Tensor]) -> None:
        """Take up another placement, with the gradients so far. Only before there is an engine."""
        redistribute.migrate(self.model_blocks, self.placement, placement, self.mesh, *gradients, self.masters)
        self._adopt(placement)

    def start_optimizer(self, optimizer: Optimizer) -> ShardedOptimizer:
        if self.optimizer is None:
            self.optimizer = ShardedOptimizer(
                optimizer,
                chunks=self.owned(),
                late=self.ties.lent,
                masters=self.masters,
                mesh=self.mesh,
                config=self.options,
                model=self.model,
            )
            self.masters = {}
        if self.saved_state is not None:
            reader, self.saved_state = self.saved_state, None
            self.optimizer.load_state(reader)
        return self.optimizer

    def stop_optimizer(self, *, widen: bool) -> None:
        """Keep the master weights for the next engine: aside or, with `widen`, as the parameters' own values."""
        if self.optimizer is not None:
            self.masters = self.optimizer.full_masters() if self.cluster.usable else {}
            self.optimizer.close()
            self.optimizer = None
        self.saved_state = None
        for name, parameter in self.parameters().items() if widen else ():
            if (master := self.masters.pop(name, None)) is not None:
                master = master.to(parameter.device)
                parameter.data = torch.where(master.to(parameter.dtype) == parameter.data, master, parameter.data)

    def _dissolve(self) -> None:
        """Leave each weight with its owner only, at full precision."""
        self.stop_optimizer(widen=True)
        self._unwrap()
        for index, weight in enumerate(self.model_blocks.weights):
            unprotect(weight.tensor)
            if self.placement.owner(index) != self.mesh.pipeline_rank and weight.is_parameter:
                drop(weight.tensor, weight.name)

    def connect_fetcher(self) -> None:
        runner, watchdog = self.runner, self.cluster.watchdog
        if runner is not None and watchdog is not None:
            watchdog.serve = lambda key: runner.relay.serve(*key)
            runner.relay.fetch = lambda rank, *key: watchdog.fetch(self.mesh.pipeline_ranks[rank], key)

    @contextlib.contextmanager
    def _in_company(self, what: str, remedy: str) -> Iterator[None]:
        """For collective work that the user starts, during or after a run of the Trainer."""
        self.cluster.checked_barrier(self.mesh, what, remedy)
        idle = self.cluster.watchdog is None
        with self.cluster.watched(self.mesh):
            self.connect_fetcher()
            try:
                yield
            finally:
                if idle and self.runner is not None:
                    self.runner.close()

    @contextlib.contextmanager
    def full_weights(self, device: torch.device) -> Iterator[None]:
        if self.whole or self.runner is None:
            yield
            return
        if self.runner.stepping:
            raise UnsupportedError("`full_weights` cannot be entered in a step. Call the model, or use it in a hook.")
        with contextlib.ExitStack() as stack:
            with self._in_company("`full_weights`", "Enter it on every rank, and test for rank 0 inside it."):
                stack.enter_context(redistribute.gathered(self.model, self.mesh, device))
            self.whole = True
            try:
                yield
            finally:
                self.whole = False

    def _outside(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module's call from a hook or after the run is relayed as a step of its own, without gradients."""
        runner, device = self.runner, self.mesh.device
        if runner is None or runner.stepping or self.whole:
            return forward(*args, **kwargs)
        name = type(getattr(forward, "__self__", forward)).__name__
        self._calls += 1
        with self._in_company(f"a call of `{name}` outside a step", _ALL_RANKS), torch.no_grad():
            # What a hook draws at random can differ between ranks: the first rank's arguments and generators count.
            inputs = [t for t in tensors_in((args, kwargs)) if type(t) is Tensor and not is_placeholder(t)]
            theirs, state = runner.share(inputs, rng.host_state())
            rng.set_host_state(state)
            for ours, their in zip(inputs, theirs, strict=True):
                if ours is not their and not (ours.shape == their.shape and torch.equal(ours, their)):
                    ours.data = their
            with (
                runner.batch(Environment(device)),
                rng.own_torch_stream(self.mesh.pipeline_rank, self._calls, device),
            ):
                output = runner.alone(Microbatch(lambda: forward(*args, **kwargs)), 0, StepProfile())
            rng.set_torch_states(runner.share(None, rng.torch_states(device))[1], device)
        return output
