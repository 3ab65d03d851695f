"""The gradients of the sharded optimizer. One step is:

for each batch:  refresh, begin_batch, a backward_pass for each micro-batch and chunk, end_batch
finish; then grad_norm, clip_by_norm, clip_by_value or show_gradients at will; then step or zero

Gradients can also be shown between batches, and after the update until the next batch begins.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import Bucket
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.divided import Meeting
from lightning_pp.sharding.grad_accumulator import GradAccumulator, product
from lightning_pp.sharding.grad_views import (
    GradView,
    Norms,
    ProxyGradView,
    RealGradView,
    SpentGradView,
    UnreducedGradView,
)
from lightning_pp.sharding.gradients import Gradients, ReducedGrads, ReplicaGrads, clamp, multiply
from lightning_pp.sharding.param_registry import ParamRegistry
from lightning_pp.sharding.reducers import Reducer, Zero1Reducer
from lightning_pp.sharding.unsharding import Unsharder
from lightning_pp.sharding.zero2 import Zero2Reducer
from lightning_pp.sharding.zero3 import Zero3Reducer
from lightning_pp.utils.profiling import Phase, phase


class StepState(enum.Enum):
    # Between two batches or two steps. Gradients may have accumulated, but autograd is not watched.
    IDLE = enum.auto()
    # After `begin_batch`, until the first backward pass. ZeRO-2 can still add buckets.
    PRE_BACKWARD = enum.auto()
    # From a batch's first backward pass until `end_batch`.
    BACKWARD = enum.auto()
    # After `finish`, until `step` or `zero`: the gradients are averaged, and can be read and clipped.
    REDUCED = enum.auto()
    # After `step`, or `zero` in its place, until the next batch. As in Lightning, hooks still find the gradients.
    SPENT = enum.auto()


@contextmanager
def untracked() -> Iterator[None]:
    """No autograd, and no inference tensors: what is allocated during validation is written to in training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class ShardedGradients:
    """Accumulates and reduces the gradients of the `registry`'s parameters, and shows them to the user's code."""

    def __init__(
        self,
        registry: ParamRegistry,
        mesh: Mesh,
        config: ShardingConfig,
        meet: Meeting | None,
        unsharder: Unsharder | None,
    ) -> None:
        self._registry, self._mesh, self._config, self._meet = registry, mesh, config, meet
        self._collectives = Collectives(mesh, config)
        kind: Callable[..., Reducer] = Zero2Reducer if config.scatters(mesh) else Zero1Reducer
        if unsharder is not None:
            kind = partial(Zero3Reducer, unsharder=unsharder)
        self._reducer = kind(self._registry.buckets, self._collectives, mesh, release=config.release_grads)
        self._accumulator = GradAccumulator(self._reducer, release=config.release_grads)
        self._gradients = ReducedGrads(self._reducer, self._collectives, mesh)
        self._state = StepState.IDLE
        self._grad_view: GradView | None = None
        self._dropped_view: GradView | None = None
        self._shown: Gradients | None = None  # What that view reaches.
        self._kept: set[Bucket] = set()
        self._has_launched = False  # A window's last pass has begun, so buckets may be under way.
        self._non_finite: list[str] = []

    def own(self, chunks: list[dict[str, nn.Parameter]], late: set[str]) -> None:
        """Take up parameters that the model has gained."""
        self._registry.own(chunks, late)

    @untracked()
    def refresh(self) -> None:
        """Pick up new groups and changes to `requires_grad`, which must be the same on all replicas."""
        self._registry.refresh({})

    def begin_batch(self) -> None:
        """Accumulate the gradients of the backward passes that follow, discarding any `.grad` that is already there."""
        if self._state is StepState.REDUCED:
            raise PipelineError("A batch began after the gradients were reduced. Call `step` or `zero` first.")
        self.hide()
        self._forget_spent()
        self._registry.clear_unbucketed_grads()
        self._accumulator.begin()
        self._state = StepState.PRE_BACKWARD

    def end_batch(self) -> None:
        """Stop accumulating, and leave every `.grad` None. Collective over the replicas under ZeRO-2."""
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
        self._has_launched |= last and self._mesh.replica_count > 1
        return self._accumulator.backward_pass(chunks, last=last, expected=expected)

    def not_accumulating(self) -> AbstractContextManager[None]:
        """Inside, what autograd puts into an empty `.grad` stays there."""
        return self._accumulator.paused()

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
            grad = grad.detach().to_dense().to(tensor.dtype, copy=True)
            tensor.grad = grad if tensor.grad is None else tensor.grad + grad
        else:
            self._registry.note_dropped(tensor)

    def add_product(self, tensor: nn.Parameter, a: Tensor, b: Tensor) -> None:
        """Accumulate the matrix product ``a @ b``, without a temporary where the dtypes allow."""
        if (param := self._registry.trained(tensor)) is not None:
            self._accumulator.add_product(param, a, b)
        elif self._registry.is_unfrozen(tensor):
            self.add(tensor, product(a, b).reshape(tensor.shape))
        else:
            self._registry.note_dropped(tensor)

    @phase(Phase.REDUCE_GRADIENTS)
    def finish(self, scale: float, *, check: bool) -> bool:
        """Average over the replicas and divide by `scale`. With `check`: did any rank see a non-finite gradient?"""
        if self._state is not StepState.REDUCED:
            self.hide()
            self._forget_spent()
            self._reducer.finish()
            self._registry.agree_on_dropped()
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
                self._grad_view.changed(factor)
        else:
            # Whether a norm is cached decides whether it is a collective, so that must not depend on rounding.
            self._finished().forget_norms()
        return norm

    def clip_by_value(self, value: float) -> None:
        self._finished().edit_all(clamp(-float(value), float(value)))
        if self._grad_view:
            self._grad_view.changed(None)

    def show(self, *, with_norms: bool, parameters: dict[str, nn.Parameter] | None = None) -> None:
        """Fill `.grad` for the user's hooks until `hide`, as `grad_views` tells, unless it is filled already.

        Args:
            with_norms: Work out the norms now, which is collective. A rank can then read them by itself.
        """
        if self._grad_view is not None:
            return
        if self._state in (StepState.PRE_BACKWARD, StepState.BACKWARD):
            raise PipelineError("Gradients cannot be shown while autograd is writing them. Call `end_batch` first.")
        parameters, params, norms = self._show_dropped(parameters), self._registry.params, None
        source = self._source()
        view: GradView
        if source is None and self._state is StepState.SPENT:
            view = SpentGradView(parameters, params, "has been freed, as `release_grads=True` asks")
        elif source is None:
            view = UnreducedGradView(parameters, params, self._reducer)
        elif source.complete:
            view = RealGradView(parameters, params, source)
        else:
            view = ProxyGradView(parameters, params, source, self._meet, spent=self._state is StepState.SPENT)
            if with_norms:
                norms = view.norms()
            elif self._mesh.pipeline_size == 1:
                norms = {name: None for name, tensor in parameters.items() if source.has(params.get(id(tensor)))}
        view.open(norms)
        self._grad_view, self._shown = view, source

    def norms(self) -> Norms | None:
        """Those of the gradients that there are between two batches, if they can be had. Collective."""
        self.hide()
        if (source := self._source()) is None:
            return None
        return ProxyGradView(self._registry.visible(), self._registry.params, source, None).norms()

    def show_earlier(self, norms: Norms | None, *, spent: bool) -> GradView:
        """After a batch, for hooks that Lightning calls before its backward pass: the `norms` from before it."""
        self.hide()
        kind, reason = SpentGradView if spent else GradView, "has this batch in it already, which runs its passes early"
        view = self._grad_view = kind(self._show_dropped(None), self._registry.params, reason)
        view.open(norms)
        return view

    def withhold(self, reason: str) -> None:
        """Until `hide`, a hook that uses a gradient gets an error. `reason` says what that gradient is."""
        self.hide()
        self._grad_view = GradView(self._show_dropped(None), self._registry.params, reason)
        self._grad_view.open()

    def hide(self) -> None:
        """Take over what hooks have done to the gradients, and leave every `.grad` None."""
        if (view := self._grad_view) is not None:
            try:
                with untracked():
                    view.take_changes()
            finally:
                self._close_view()

    @contextmanager
    def show_gradients(self, parameters: dict[str, nn.Parameter] | None = None, *, ready: bool) -> Iterator[None]:
        """`show` for one hook. With `ready`, entering is collective."""
        self.show(with_norms=ready, parameters=parameters)
        try:
            yield
        except BaseException:
            self._close_view()
            raise
        self.hide()

    def zero(self) -> None:
        """Drop the gradients without an update."""
        self._close_view()
        if self._state is StepState.REDUCED:
            self._state = StepState.SPENT
        if self._state is not StepState.SPENT or self._config.release_grads:
            self._reset()

    # For manual optimization, under which `standing_grads.py` decides how long gradients last.

    @property
    def gradients(self) -> ReducedGrads:
        return self._gradients

    @property
    def registry(self) -> ParamRegistry:
        return self._registry

    @property
    def is_reduced(self) -> bool:
        return self._state is StepState.REDUCED

    def forget(self) -> None:
        """Drop the gradients at once."""
        self._close_view()
        self._state = StepState.IDLE
        self._reset()

    def leave_to_user(self, buckets: set[Bucket]) -> None:
        """The user holds gradients in their memory, so the next ones go elsewhere."""
        self._kept |= buckets

    def note_non_finite(self, names: list[str]) -> None:
        self._non_finite = names

    def _leave_batch(self) -> None:
        self._registry.clear_unbucketed_grads()
        if self._state in (StepState.PRE_BACKWARD, StepState.BACKWARD):
            self._state = StepState.IDLE

    def _source(self) -> Gradients | None:
        if self._state is StepState.IDLE:
            unreduced = not self._reducer.scatters and not self._has_launched
            return ReplicaGrads(self._reducer, self._mesh) if unreduced else None
        return None if self._state is StepState.SPENT and self._config.release_grads else self._gradients

    def _finished(self) -> Gradients:
        if self._grad_view is not None:
            with untracked():
                self._grad_view.take_changes()
        source = self._shown if self._grad_view is not None else self._source()
        if source is None or (self._grad_view is None and self._state not in (StepState.REDUCED, StepState.SPENT)):
            raise PipelineError(
                "The gradients are complete only just before the optimizer step. "
                "Read or clip them in on_before_optimizer_step or configure_gradient_clipping."
            )
        return source

    def _show_dropped(self, parameters: dict[str, nn.Parameter] | None) -> dict[str, nn.Parameter]:
        """Give proxies that raise to the parameters whose gradients are not kept, and return the others."""
        parameters = parameters or self._registry.visible()
        dropped = {name: tensor for name, tensor in parameters.items() if self._registry.is_dropped(tensor)}
        reason = "is not kept, as the optimizer lacks that parameter. Freeze it with `requires_grad_(False)`"
        self._dropped_view = SpentGradView(dropped, {}, reason)
        self._dropped_view.open()
        return {name: tensor for name, tensor in parameters.items() if name not in dropped}

    def _close_view(self) -> None:
        if self._dropped_view is not None:
            self._dropped_view.close()
            self._dropped_view = None
        view, self._grad_view, self._shown = self._grad_view, None, None
        if view is not None:
            view.close()
        if isinstance(view, RealGradView):
            self._kept |= view.kept

    def _forget_spent(self) -> None:
        if self._state is StepState.SPENT:
            self._state = StepState.IDLE
            self._reset()

    def _reset(self) -> None:
        self._reducer.reset(self._kept)
        self._gradients.end_step()
        self._kept, self._has_launched = set(), False
