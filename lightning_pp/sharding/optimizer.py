"""The sharded optimizer: it updates this rank's shards with the user's optimizers, and gathers the new weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.config import ShardingConfig, check_optimizer
from lightning_pp.sharding.divided import Meeting
from lightning_pp.sharding.groups import nested
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_registry import ParamRegistry
from lightning_pp.sharding.param_shard import ParamShard, StateReader
from lightning_pp.sharding.probe import Needs
from lightning_pp.sharding.refusals import check_needs, retrials_of
from lightning_pp.sharding.retrials import Retrials
from lightning_pp.sharding.sharded_grads import ShardedGradients, StepState, untracked
from lightning_pp.sharding.sharded_masters import ShardedMasters
from lightning_pp.sharding.state import ShardedState
from lightning_pp.sharding.state_entry import StateEntry, Together
from lightning_pp.sharding.update import Updater
from lightning_pp.sharding.weight_shards import WeightShards
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import has_state_dict_hooks, mark_stepped


class _Member(NamedTuple):
    """What belongs to one of the user's optimizers."""

    updater: Updater
    state: ShardedState
    retrials: Retrials


class ShardedOptimizer(ShardedGradients):
    """One for all of the user's optimizers, since a parameter has one gradient and one master, whoever updates it.

    Args:
        optimizers: They list the whole model. Their groups and their `state` keep the user's parameters.
        chunks: The parameters that this pipeline rank owns, in forward order, for each of its chunks.
        late: Parameters that get more gradient through `add` just before `finish`.
        masters: Values of half parameters from before rounding. Consumed.
        model: Needed to name the parameters as the user does.
        meet: Needed for hooks to read more of a sharded gradient than the norms that it is shown with.
        shards: The weights, under ZeRO-3.
    """

    @untracked()
    def __init__(
        self,
        *optimizers: Optimizer,
        chunks: list[dict[str, nn.Parameter]],
        late: set[str],
        masters: dict[str, Tensor],
        mesh: Mesh,
        config: ShardingConfig,
        model: nn.Module | None = None,
        meet: Meeting | None = None,
        shards: WeightShards | None = None,
    ) -> None:
        device, offload = mesh.device, config.offload_optimizer
        self._weights = (
            ShardedMasters(shards, device, offload=offload) if shards else MasterWeights(device, offload=offload)
        )
        registry = ParamRegistry(optimizers, chunks, late, self._weights, mesh, config, model)
        super().__init__(registry, mesh, config, meet, shards.unsharder if shards else None)
        self._members: dict[int, _Member] = {}  # By the optimizer's `id`.
        self._state_dict_guards: list[RemovableHandle] = []
        self.use(*optimizers, masters=masters)

    def uses(self, *optimizers: Optimizer) -> bool:
        return list(self._members) == list(map(id, optimizers))

    def suits(self, *optimizers: Optimizer) -> bool:
        """Whether the optimizers can take over the shards as they are cut."""
        return all(map(self._registry.suits, optimizers))

    @untracked()
    def use(self, *optimizers: Optimizer, masters: dict[str, Tensor] | None = None) -> None:
        """Update with these optimizers from now on. The last ones keep their state. Collective over the world."""
        config, mesh = self._config, self._mesh
        for optimizer in optimizers:
            check_optimizer(optimizer, config)
        needs = [check_needs(optimizer, config, mesh) for optimizer in optimizers]
        self.optimizers, self._members = optimizers, {}
        self._registry.use(optimizers)
        self._registry.refresh({} if masters is None else masters)
        self._remove_guards()
        for optimizer, need in zip(optimizers, needs, strict=True):
            hides = need not in (Needs.ITS_POSITION, Needs.ALL_PARAMETERS)
            updater = Updater(optimizer, self._weights, self._gradients, self._collectives, hides_others=hides)
            state = ShardedState(optimizer, self._registry, self._weights, mesh, self._meet)
            self._members[id(optimizer)] = _Member(updater, state, retrials_of(optimizer, config, mesh))
            state.take()
            if mesh.pipeline_size * mesh.shard_count > 1:
                guarded = filter(has_state_dict_hooks, nested(optimizer))
                self._state_dict_guards += [each.register_state_dict_pre_hook(_refuse_state_dict) for each in guarded]

    def use_state_through(self, together: Together | None) -> None:
        """What the user's code does with the present optimizers' state is handed to `together`."""
        for member in self._members.values():
            member.state.use_through(together)

    def step(self, /, **kwargs: Any) -> None:
        """Update the weights with the only optimizer, and reset the gradients."""
        (optimizer,) = self.optimizers
        self.update(optimizer, kwargs)

    @phase(Phase.OPTIMIZER_STEP)
    def update(
        self, optimizer: Optimizer, kwargs: Kwargs, has_gradient: Callable[[Tensor], bool] | None = None
    ) -> None:
        """Update an optimizer's weights on all replicas. Its step hooks see one step of the whole model.

        Args:
            has_gradient: From a caller that keeps track of the gradients. Otherwise they are reset afterwards.
        """
        updater, state, retrials = self._members[id(optimizer)]
        if self._state is not StepState.REDUCED:
            raise PipelineError("The gradients are not reduced. Call `finish` first.")
        args: tuple[Any, ...] = (optimizer,)
        if hooks := updater.pre_hooks():
            # A step hook may be registered on one rank only, so showing it the gradients cannot need a collective.
            with self.show_gradients(ready=False):
                for hook in hooks:
                    if (result := hook(optimizer, args, kwargs)) is not None:
                        args, kwargs = result
        self.hide()
        with retrials.around_update(), untracked():
            self._registry.refresh({})
            with state.for_update(has_gradient or self._gets_state):
                updater.update(args[1:], kwargs)
        self._gradients.forget_norms()
        mark_stepped(optimizer)
        if has_gradient is None:
            self.zero()
        if hooks := updater.post_hooks():
            with self.show_gradients(ready=False):
                for hook in hooks:
                    hook(optimizer, args, kwargs)

    def zero(self) -> None:
        super().zero()
        for optimizer in self.optimizers:
            mark_stepped(optimizer)

    @untracked()
    def param_shards(self, optimizer: Optimizer | None = None) -> list[ParamShard]:
        """What this rank updates, in forward order. Shard rank 0 adds the frozen parameters that have state.

        Args:
            optimizer: The one whose state they have. None: the first.
        """
        self._take_edits()
        shards = self._state_of(optimizer).shards(frozen=not self._mesh.shard_rank)
        return [shard for tensor, shard in shards if id(tensor) in self._registry.params or shard.has_stepped]

    @untracked()
    def load_state(self, reader: StateReader, optimizer: Optimizer | None = None) -> None:
        """Replace each shard's optimizer state by a copy of what `reader` gives for it. Collective."""
        self._take_edits()
        self._state_of(optimizer).load(reader)

    @untracked()
    def full_masters(self) -> dict[str, Tensor]:
        """The fp32 values of the trained half parameters, on the host. Collective over the sharding group."""
        return self._weights.full_masters(self._registry.buckets, self._collectives)

    def rest(self) -> None:
        """End the background thread for now. Starts no communication."""
        self._close_view()
        self._reducer.rest()

    @untracked()
    def close(self, *, keep_state: bool = False) -> None:
        """Detach without communication. Parameters get storage of their own, and the optimizer's state is freed."""
        self._close_view()
        self.abort_batch()
        self._remove_guards()
        self._state = StepState.IDLE
        self._reducer.close()
        for member in () if keep_state else self._members.values():
            member.state.free()
        self._weights.close()
        self._registry.close()

    def _state_of(self, optimizer: Optimizer | None) -> ShardedState:
        return self._members[id(self.optimizers[0] if optimizer is None else optimizer)].state

    def _take_edits(self) -> None:
        self._registry.refresh({})
        for bucket in self._registry.buckets:
            self._weights.take_edits(bucket)

    def _gets_state(self, tensor: Tensor) -> bool:
        """All ranks must answer alike, and none knows whether another stage's parameter has a gradient."""
        if self._mesh.pipeline_size > 1:
            return tensor.requires_grad
        return self._gradients.has(self._registry.params.get(id(tensor)))

    def _remove_guards(self) -> None:
        while self._state_dict_guards:
            self._state_dict_guards.pop().remove()


def _refuse_state_dict(optimizer: Optimizer) -> None:
    if not any(isinstance(entry, StateEntry) for entry in optimizer.state.values()):
        return
    raise PipelineError(
        "The optimizer's state is sharded over the ranks, so `optimizer.state_dict()` would be incomplete. "
        "Call `trainer.save_checkpoint(path)` on all ranks instead."
    )
