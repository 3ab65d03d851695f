"""The sharded optimizer. One step is:

for each batch:  refresh, begin_batch, a backward_pass for each micro-batch and chunk, end_batch
finish; then grad_norm, clip_by_norm, clip_by_value or show_gradients at will; then step or zero
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import ShardingConfig, check_optimizer
from lightning_pp.sharding.grad_accumulator import GradAccumulator, product
from lightning_pp.sharding.grad_views import GradView, NormGradView, RealGradView
from lightning_pp.sharding.gradients import ReducedGrads, clamp, multiply
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_registry import ParamRegistry
from lightning_pp.sharding.param_shard import ParamShard, StateReader
from lightning_pp.sharding.pending_gathers import PendingGathers
from lightning_pp.sharding.reducers import Zero1Reducer
from lightning_pp.sharding.update import Updater
from lightning_pp.sharding.zero2 import Zero2Reducer
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import mark_stepped


class StepState(enum.Enum):
    # Between two batches or two steps. Gradients may have accumulated, but autograd is not watched.
    IDLE = enum.auto()
    # After `begin_batch`, until the first backward pass. ZeRO-2 can still add buckets.
    PRE_BACKWARD = enum.auto()
    # From a batch's first backward pass until `end_batch`.
    BACKWARD = enum.auto()
    # After `finish`, until `step` or `zero`: the gradients are averaged, and can be read and clipped.
    REDUCED = enum.auto()


@contextmanager
def _untracked() -> Iterator[None]:
    """No autograd, and no inference tensors: what is allocated during validation is written to in training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class ShardedOptimizer:
    """Accumulates and reduces the gradients of this rank's parameters, and updates them with the user's optimizer.

    Args:
        optimizer: Lists the whole model. Its groups keep the user's parameters except during the update; its `state`
            is keyed by this rank's shards.
        chunks: The parameters that this pipeline rank owns, in forward order, for each of its chunks.
        late: Parameters that get more gradient through `add` just before `finish`.
        masters: Values of half parameters from before rounding. Consumed.
        model: Needed to overlap the all-gather with the next forward pass. Without it, `step` waits.
    """

    @_untracked()
    def __init__(
        self,
        optimizer: Optimizer,
        *,
        chunks: list[dict[str, nn.Parameter]],
        late: set[str],
        masters: dict[str, Tensor],
        mesh: Mesh,
        config: ShardingConfig,
        model: nn.Module | None = None,
    ) -> None:
        check_optimizer(optimizer, config)
        self.optimizer = optimizer
        self._mesh = mesh
        self._collectives = Collectives(mesh, config)
        self._weights = MasterWeights(mesh.device, offload=config.offload_optimizer)
        self._gathers = PendingGathers(model if mesh.shard_count > 1 else None, mesh.device)
        self._registry = ParamRegistry(optimizer, chunks, late, self._weights, mesh, config)
        kind = Zero2Reducer if config.scatters(mesh) else Zero1Reducer
        self._reducer = kind(self._registry.buckets, self._collectives, mesh, release=config.release_grads)
        self._accumulator = GradAccumulator(self._reducer, release=config.release_grads)
        self._gradients = ReducedGrads(self._reducer, self._collectives, mesh)
        self._updater = Updater(optimizer, self._weights, self._gradients, self._collectives)
        self._state = StepState.IDLE
        self._grad_view: GradView | None = None
        self._non_finite: list[str] = []
        self._registry.refresh(masters)
        self._state_dict_guard = optimizer.register_state_dict_pre_hook(_refuse_state_dict)

    @_untracked()
    def refresh(self) -> None:
        """Pick up new groups and changes to `requires_grad`, which must be the same on all replicas."""
        self._registry.refresh({})

    def begin_batch(self) -> None:
        """Accumulate the gradients of the backward passes that follow, discarding any `.grad` that is already there."""
        if self._state is StepState.REDUCED:
            raise PipelineError("A batch began after the gradients were reduced. Call `step` or `zero` first.")
        self._registry.clear_unbucketed_grads()
        self._accumulator.begin()
        self._state = StepState.PRE_BACKWARD

    def end_batch(self) -> None:
        """Stop accumulating, and leave every `.grad` None. Collective over the replicas under ZeRO-2."""
        self._gathers.wait()
        if self._registry.has_unfrozen():
            self.refresh()
        self._accumulator.end()
        self._leave_batch()
        self._reducer.end_batch()

    def abort_batch(self) -> None:
        """Stop accumulating after an exception, without communication."""
        self._accumulator.abort()
        self._leave_batch()

    def backward_pass(
        self, chunks: Sequence[int], *, last: bool, expected: Iterable[Tensor] | None = None
    ) -> AbstractContextManager[None]:
        """Surrounds each pass that makes gradients. Under ZeRO-2, all replicas must make it, with the same `chunks`.

        Args:
            chunks: Those whose gradients for one micro-batch are complete after this pass.
            last: This is the last micro-batch before the optimizer step.
            expected: The only parameters that will get a gradient in this pass.
        """
        if self._state is StepState.PRE_BACKWARD:
            if self._reducer.scatters and self._replicas_unfroze_alike():
                self._registry.refresh_buckets()
                self.begin_batch()
            self._state = StepState.BACKWARD
        return self._accumulator.backward_pass(chunks, last=last, expected=expected)

    def _replicas_unfroze_alike(self) -> bool:
        """Whether all replicas have unfrozen the same parameters in this batch. If not, `end_batch` adds them."""
        if not (frozen := self._registry.frozen()):
            return False
        bucketed = [param.tensor for param in self._registry.params.values()]
        states = [tensor.requires_grad for tensor in frozen + bucketed]
        flags = any_rank(states + [not state for state in states], self._mesh.replicas_host)
        return any(states[: len(frozen)]) and sum(flags) == len(states)

    def take_sums(self, sums: dict[str, Tensor]) -> None:
        """Before a batch's first pass: consume a `FirstStepReducer`'s sums. Collective over the sharding group."""
        assert isinstance(self._reducer, Zero2Reducer)
        params = [param for param in self._registry.params.values() if param.trainable and param.name in sums]
        taken = {param: sums.pop(param.name) for param in params}
        sums.clear()
        self._reducer.take_sums(taken)

    def add(self, tensor: nn.Parameter, grad: Tensor) -> None:
        """Accumulate a gradient given by hand. Parameters that are not trained here are ignored."""
        if (param := self._registry.trained(tensor)) is not None:
            self._accumulator.add(param, grad)
        elif self._registry.is_unfrozen(tensor):
            grad = grad.detach().to(tensor.dtype, copy=True)
            tensor.grad = grad if tensor.grad is None else tensor.grad + grad

    def add_product(self, tensor: nn.Parameter, a: Tensor, b: Tensor) -> None:
        """Accumulate the matrix product ``a @ b``, without a temporary where the dtypes allow."""
        if (param := self._registry.trained(tensor)) is not None:
            self._accumulator.add_product(param, a, b)
        elif self._registry.is_unfrozen(tensor):
            self.add(tensor, product(a, b).reshape(tensor.shape))

    @phase(Phase.REDUCE_GRADIENTS)
    def finish(self, scale: float, *, check: bool) -> bool:
        """Average over the replicas and divide by `scale`. With `check`: did any rank see a non-finite gradient?"""
        if self._state is not StepState.REDUCED:
            self._reducer.finish()
            self._gradients.begin_step(scale)
            self._state = StepState.REDUCED
        if not check:
            return False
        self._non_finite = self._gradients.non_finite()
        return any_rank([bool(self._non_finite)], self._mesh.world_host)[0]

    def non_finite_names(self) -> list[str]:
        """The parameters that the last check found non-finite, in forward order by rank. Collective over the world."""
        names = sorted(self._non_finite, key=self._registry.positions.__getitem__)
        return list(dict.fromkeys(name for found in all_gather_values(names, self._mesh.world_host) for name in found))

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The whole model's gradient norm. Collective over the world."""
        order = float(norm_type)
        if not order > 0:
            raise ValueError(f"norm_type must be a positive number or 'inf', not {norm_type}.")
        gradients = self._finished()
        known = self._grad_view.known_norm(order) if self._grad_view else None
        return gradients.norm(order).clone() if known is None else known

    def clip_by_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip as `torch.nn.utils.clip_grad_norm_` does, and return the norm from before. Collective over the world."""
        norm = self.grad_norm(norm_type)
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        # On the CPU, reading the factor needs no synchronisation, and may save a pass over the gradients.
        if factor.device.type != "cpu" or factor.item() != 1:
            self._finished().edit_all(multiply(factor))
            if self._grad_view:
                self._grad_view.scaled(factor)
        else:
            # Whether a norm is cached decides whether it is a collective, so that must not depend on rounding.
            self._finished().forget_norms()
        return norm

    def clip_by_value(self, value: float) -> None:
        self._finished().edit_all(clamp(-float(value), float(value)))
        if self._grad_view:
            self._grad_view.clamped()

    @contextmanager
    def show_gradients(self, parameters: dict[str, nn.Parameter], *, ready: bool) -> Iterator[None]:
        """Fill `.grad` for a user's hook, as `grad_views` tells. With `ready`, entering is collective."""
        if self._grad_view is not None:
            yield
            return
        if self._state in (StepState.PRE_BACKWARD, StepState.BACKWARD):
            raise PipelineError("Gradients cannot be shown while autograd is writing them. Call `end_batch` first.")
        kind: type[GradView] = GradView
        if ready:
            kind = RealGradView if self._finished().complete else NormGradView
        with self._showing(kind, parameters):
            yield

    @phase(Phase.OPTIMIZER_STEP)
    def step(self, overlap: bool = False, /, **kwargs: Any) -> None:
        """Update the weights on all replicas and reset the gradients. Step hooks see one step of the whole model.

        Args:
            overlap: Return before the other ranks' shards have come, if whatever reads one can be made to wait for it.
        """
        self._gathers.wait()
        gradients, optimizer, buckets = self._finished(), self.optimizer, self._registry.buckets
        args: tuple[Any, ...] = (optimizer,)
        if hooks := self._updater.pre_hooks():
            # A step hook may be registered on one rank only, so its view of the gradients cannot need a collective.
            kind = RealGradView if gradients.complete else GradView
            with self._showing(kind, self._registry.listed_by_name()):
                for hook in hooks:
                    if (result := hook(optimizer, args, kwargs)) is not None:
                        args, kwargs = result
        guard = overlap and not self._updater.post_hooks() and self._gathers.can_guard(buckets)
        guard = guard and not any(map(self._weights.has_views, buckets))  # Asked now, as the gathers make views.
        with _untracked():
            self._gathers.expect(self._updater.update(args[1:], kwargs), guard=guard)
        self.zero()
        for hook in self._updater.post_hooks():
            hook(optimizer, args, kwargs)

    def zero(self) -> None:
        """Drop the gradients without an update."""
        if self._state is StepState.REDUCED:
            self._state = StepState.IDLE
        self._reducer.reset()
        mark_stepped(self.optimizer)

    @_untracked()
    def param_shards(self) -> list[ParamShard]:
        """What this rank updates, in forward order. Shard rank 0 adds the frozen parameters that have state."""
        self._gathers.wait()
        updated = self._registry.updated_shards()
        frozen = {} if self._mesh.shard_rank else self._registry.frozen_shards()
        return [*updated.values(), *(shard for shard in frozen.values() if shard.has_stepped)]

    @_untracked()
    def load_state(self, reader: StateReader) -> None:
        """Replace each shard's optimizer state by a copy of what `reader` gives for it."""
        self._gathers.wait()
        self._registry.load_state(reader)

    @_untracked()
    def full_masters(self) -> dict[str, Tensor]:
        """The fp32 values of the trained half parameters, on the host. Collective over the sharding group."""
        self._gathers.wait()
        return self._weights.full_masters(self._registry.buckets, self._collectives)

    def rest(self) -> None:
        """Finish gathering the weights, and end the background thread for now. Starts no communication."""
        self._reducer.rest()
        self._gathers.wait()

    def give_up(self) -> None:
        """After a failure: do not wait for peers any more."""
        self._gathers.abandon()

    @_untracked()
    def close(self) -> None:
        """Detach without communication. Parameters get storage of their own; the optimizer's state is freed."""
        self.give_up()
        self.abort_batch()
        self._state_dict_guard.remove()
        self._state = StepState.IDLE
        self._reducer.close()
        for master in self._weights.masters.values():
            self.optimizer.state.pop(master, None)
        self._weights.close()
        self._registry.close()

    def _leave_batch(self) -> None:
        self._registry.clear_unbucketed_grads()
        if self._state is not StepState.REDUCED:
            self._state = StepState.IDLE

    def _finished(self) -> ReducedGrads:
        if self._state is not StepState.REDUCED:
            raise PipelineError(
                "The gradients are complete only just before the optimizer step. "
                "Read or clip them in on_before_optimizer_step or configure_gradient_clipping."
            )
        if self._grad_view is not None:
            self._grad_view.take_changes()
        return self._gradients

    @contextmanager
    def _showing(self, kind: type[GradView], parameters: dict[str, nn.Parameter]) -> Iterator[None]:
        source = self._gradients if self._state is StepState.REDUCED else self._reducer
        view = kind(parameters, self._registry.params, source)
        try:
            view.open()
            self._grad_view = view
            yield
            view.take_changes()
        finally:
            self._grad_view = None
            view.close()


def _refuse_state_dict(optimizer: Optimizer) -> NoReturn:
    raise PipelineError(
        "The optimizer's state is sharded over the ranks, so `optimizer.state_dict()` would be incomplete. "
        "Call `trainer.save_checkpoint(path)` on all ranks instead."
    )
