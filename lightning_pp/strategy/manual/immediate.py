"""The general form: each call takes effect where it is made, as in plain PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.engine.engine import Engine
from lightning_pp.engine.whole_steps import Backward, WholeSteps
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.standing_grads import StandingGradients
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.strategy.manual.calls import PLAIN_GRAD, BackwardCall, Interceptor, plain_backward
from lightning_pp.strategy.manual.differentiation import grad_across_ranks
from lightning_pp.strategy.manual.optimizer_state import check_values
from lightning_pp.strategy.manual.updates import Updates
from lightning_pp.strategy.pre_backward import InheritedPreBackward
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import mark_stepped
from lightning_pp.utils.trees import leaves, map_leaves

BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
UPDATE_HOOK = "on_before_optimizer_step"
SAME_CALLS = (
    "All replicas must make the same backward passes and updates. Base a decision to skip one on what they share, such "
    "as the gradients' norm or a value from `self.trainer.strategy.reduce`."
)
_NO_PIPELINE = "`pipeline_parallel_size=1`, which keeps the sharded optimizer"


class Immediate:
    """The handler of whole steps, and of hooks.

    Attributes:
        hooks: Those around a backward pass or an update that any rank overrides.
    """

    def __init__(self, engine: Engine, trainer: Any, scale: LossScaling | None) -> None:
        self._model, self._trainer, self._plugin = engine.model, trainer, trainer.precision_plugin
        module = engine.model.module
        self.steps = WholeSteps(engine)
        self.gradients = StandingGradients(module, engine.mesh, self._checked)
        self.updates = Updates(engine, trainer, self.gradients, scale)
        self.calls = Interceptor(module, self.gradients)
        self._patches = Patches()
        self._pre_backward = InheritedPreBackward(self._plugin, self._patches)
        names = (*BACKWARD_HOOKS, UPDATE_HOOK)
        flags = [lightning_compat.anyone_overrides(trainer, hook) for hook in names]
        self.hooks = list(compress(names, any_rank(flags, engine.mesh.world_host)))
        self._modules: list[Any] = list(filter(lightning_compat.is_lightning_module, module.modules()))
        self._dtype = torch.get_default_dtype()
        self._in_step = False
        self._model.call_before_meeting(self._announce)
        self._session = engine.runtime.session
        if self._session is not None:
            self._session.differentiate_with(self._handle_grad)

    def close(self) -> None:
        if self._session is not None:
            self._session.differentiate_with(None)
        if self._model.optimizer is not None:
            self._model.optimizer.use_state_through(None)
        self._model.call_before_meeting(None)
        self.calls.close()
        self._patches.undo()
        self.gradients.close()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around Lightning's call of the training step, in which alone it counts updates."""
        self._in_step = True
        try:
            with self.calls.handled_by(None), lightning_compat.steps_uncounted(self._trainer):
                yield
        finally:
            self._in_step = False

    def follow_state(self) -> None:
        """Once the sharded optimizer has taken up the user's."""
        if self._model.optimizer is not None:
            self._model.optimizer.use_state_through(self._handle_together)

    def counted(self, *, raw: bool) -> contextlib.AbstractContextManager[None]:
        return lightning_compat.counting_step(self._trainer) if self._in_step and not raw else contextlib.nullcontext()

    def name_of_step(self, optimizer: Optimizer) -> str:
        position = next((at for at, each in enumerate(self._trainer.optimizers) if each is optimizer), "?")
        return f"optimizers[{position}].step"

    def with_pre_backward(self, call: BackwardCall) -> BackwardCall:
        """With the loss that a precision plugin's own part of `pre_backward` makes."""
        if not call.manual or lightning_compat.is_lightnings(self._plugin.pre_backward):
            return call
        return call._replace(losses=[self._plugin.pre_backward(call.losses[0], self._model.module)])

    # The handler's methods.

    def before_meeting(self, what: str) -> None:
        if self.steps.current is not None:
            raise UnsupportedError(
                f"The step makes {what}, which needs all ranks of the pipeline at once. Move it to "
                f"`on_before_optimizer_step` or `on_train_batch_end`, or use {_NO_PIPELINE}."
            )

    def read_gradient(self, tensor: Tensor) -> Any:
        if tensor in self.gradients:
            return self._shown(partial(PLAIN_GRAD.__get__, tensor))
        if (step := self.steps.current) is not None and step.activations.own(tensor) is not None:
            raise UnsupportedError(
                "The step reads `.grad` of a tensor that it has made, which only one pipeline rank would have. Ask "
                f"`torch.autograd.grad` for it, or use {_NO_PIPELINE}."
            )
        return PLAIN_GRAD.__get__(tensor)

    def write_gradient(self, tensor: Tensor, value: Tensor | None) -> None:
        if tensor not in self.gradients:
            return PLAIN_GRAD.__set__(tensor, value)
        if (step := self.steps.current) is not None and value is not None and step.activations.own(value) is not None:
            raise UnsupportedError(
                "The step assigns a tensor that it has computed to a weight's `.grad`, but only one pipeline rank has "
                f"its values. Change `.grad` in place or in `on_before_optimizer_step`, or use {_NO_PIPELINE}."
            )
        if value is not None and self._in_step and step is None and not self.updates.is_allocated:
            self._with_replicas("grad = ...", self.updates.allocate)
        return self._shown(partial(PLAIN_GRAD.__set__, tensor, value))

    def zero(self, keys: list[int], set_to_none: bool, plainly: Callable[[], None]) -> None:
        self.steps.unrecorded(plainly if self.gradients.is_shown else partial(self.gradients.zero, keys, set_to_none))

    def backward(self, call: BackwardCall) -> None:
        weights = None if call.inputs is None else [tensor for tensor in call.inputs if tensor in self.gradients]
        if not call.manual and (not self._in_step or (weights == [] and self.steps.current is None)):
            self._shown(partial(self._autograd, call, 1.0))  # As for a saliency map, which one rank may make alone.
            return
        call, value = self.with_pre_backward(call), call.losses[0]
        factor, root = self.updates.loss_factor(manual=call.manual), None
        if self.steps.current is not None:
            if weights is not None and call.inputs is not None and len(weights) < len(call.inputs):
                raise UnsupportedError(
                    "`backward(inputs=...)` takes only parameters under a pipeline. Ask `torch.autograd.grad` for the "
                    f"gradients of other tensors, or use {_NO_PIPELINE}."
                )
            if not (root := call.as_one_loss()).requires_grad:
                raise RuntimeError("The loss of a backward pass does not require a gradient. Make it from the weights.")
            value = self._everywhere(value) if call.manual and BACKWARD_HOOKS[0] in self.hooks else value
        elif self._model.mesh.pipeline_size > 1:
            raise UnsupportedError(f"A backward pass outside `training_step` needs {_NO_PIPELINE}.")
        self._with_replicas("backward", partial(self._backward, call, factor, value, weights), root)

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        return grad_across_ranks(self.steps, self._model.mesh.device, *args, **kwargs)

    def clip_by_norm(self, keys: list[int], limit: float, order: float, error_if_nonfinite: bool) -> Tensor:
        work = partial(self.updates.clip_by_norm, keys, limit, order, error_if_nonfinite)
        return self._checked("clipping by the gradients' norm", work)

    def clip_by_value(self, keys: list[int], limit: float) -> None:
        self._together("clip_grad_value_", partial(self.updates.clip_by_value, keys, limit))

    def grad_norm(self, order: float) -> Tensor:
        return self._checked("`grad_norm`", partial(self.updates.grad_norm, order))

    def before_reading_scale(self) -> None:
        pass

    def before_using_state(self, optimizer: Optimizer) -> None:
        pass

    def together(self, what: str, work: Callable[[], Any]) -> Any:
        return work() if self.steps.current is None else self._together(what, work)

    def before_scaling(self, prepare: Callable[[], object]) -> None:
        self.steps.unrecorded(prepare)

    def use_scaler(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        """`args` begin with the scaler. It runs at a meeting, so all ranks have its tensors, and all lanes get them."""
        if self.steps.current is None:
            return method(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), Tensor, self._everywhere)

        def work() -> tuple[Any, dict[str, Tensor]]:
            with self.steps.as_own_step(for_hooks=UPDATE_HOOK in self.hooks), self.calls.handled_by(self):
                result = method(*args, **kwargs)
                tensors = {name: value for name, value in vars(args[0]).items() if isinstance(value, Tensor)}
            self.gradients.hide()
            return result, tensors

        result, tensors = self._together(f"GradScaler.{method.__name__}", work)
        vars(args[0]).update(tensors)
        for optimizer in leaves((args, kwargs), Optimizer) if method.__name__ == "step" else ():
            mark_stepped(getattr(optimizer, "optimizer", optimizer))
        return result

    def before_switch(self, name: str) -> None:
        pass

    def update(self, optimizer: Optimizer, kwargs: Kwargs, loss: Any, *, raw: bool) -> None:
        if (step := self.steps.current) is not None:
            check_values(optimizer, step)
        # A closure's loss is on one rank of a pipeline, and an optimizer may read it.
        loss = self._everywhere(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else loss

        def work() -> None:
            with self.counted(raw=raw), self.steps.as_own_step(for_hooks=UPDATE_HOOK in self.hooks):
                self.updates.update(optimizer, kwargs, loss, None if raw else partial(self._before_update, optimizer))
            self.follow_state()

        self._with_replicas(self.name_of_step(optimizer), work)
        mark_stepped(optimizer)  # Also for another rank's step, which has settings of its own.

    # The work behind them.

    def _announce(self, what: str) -> None:
        if (handler := self.calls.handler) is not None:
            handler.before_meeting(what)

    def _handle_grad(self, *args: Any, **kwargs: Any) -> Any:
        return None if (handler := self.calls.handler) is None else handler.grad(*args, **kwargs)

    def _handle_together(self, what: str, work: Callable[[], Any]) -> Any:
        return work() if (handler := self.calls.handler) is None else handler.together(what, work)

    def _backward(self, call: BackwardCall, factor: float, loss: Tensor, weights: list[Tensor] | None) -> None:
        module = self._model.module
        if call.manual and BACKWARD_HOOKS[0] in self.hooks:
            with self.steps.as_own_step(for_hooks=True), self._calling_hooks():
                self._pre_backward(loss, module)
        self.gradients.set_aside()
        here = weights and [weight for weight in weights if not is_placeholder(weight)]
        self.steps.backward(Backward(factor, call.retain_graph, here), partial(self._autograd, call, factor))
        self.updates.complete(factor)
        if call.manual and BACKWARD_HOOKS[1] in self.hooks:
            self.gradients.show(with_norms=True)
            with self.steps.as_own_step(for_hooks=True), self._calling_hooks():
                self._plugin.post_backward(loss, module)
            self.gradients.hide()

    def _autograd(self, call: BackwardCall, factor: float) -> None:
        with torch.enable_grad():
            losses = call.losses if factor == 1 else [_scaled(loss, factor) for loss in call.losses]
        plain_backward(losses, list(call.gradients), call.retain_graph, inputs=call.inputs)  # type: ignore[arg-type]

    def _before_update(self, optimizer: Optimizer) -> None:
        if UPDATE_HOOK in self.hooks:
            self.gradients.show(with_norms=True)
            with self._calling_hooks():
                lightning_compat.before_optimizer_step(self._plugin, self._model.module, optimizer)

    @contextlib.contextmanager
    def _calling_hooks(self) -> Iterator[None]:
        """They are no part of the step, so they log at once and see the Trainer itself."""
        with lightning_compat.trainer_replaced(self._modules, self._trainer) as patches, self.calls.handled_by(self):
            for module in self._modules:
                patches.set(Patch.LOG_CALLS, module, "log", partial(type(module).log, module))
            yield

    def _everywhere(self, loss: Tensor) -> Tensor:
        """A copy that all ranks of the pipeline have."""
        if self.steps.current is None:
            return loss
        return self.steps.unrecorded(partial(torch.tensor, loss.tolist(), dtype=loss.dtype, device=loss.device))

    def _shown(self, access: Callable[[], Any]) -> Any:
        def work() -> Any:
            with self.calls.handled_by(None):
                self.gradients.show()
                return access()

        return self.steps.unrecorded(work)

    def _together(self, name: str, work: Callable[[], Any], loss: Tensor | None = None) -> Any:
        def outside_the_step() -> Any:
            dtype = torch.get_default_dtype()
            torch.set_default_dtype(self._dtype)
            try:
                with self.calls.handled_by(None), torch.autocast(self._model.mesh.device.type, enabled=False):
                    return work()
            finally:
                torch.set_default_dtype(dtype)

        return self.steps.meet(name, outside_the_step, loss)

    def _with_replicas(self, name: str, work: Callable[[], Any], loss: Tensor | None = None) -> None:
        """A replica that has gone another way would otherwise hang them all, or pair up unlike collectives."""

        def after_meeting() -> None:
            if (mesh := self._model.mesh).replica_count > 1:
                self._model.distributed.checked_barrier(mesh, f"`{name}`", SAME_CALLS, whole_world=True)
            work()

        self._together(name, after_meeting, loss)

    def _checked(self, what: str, work: Callable[[], Any]) -> Any:
        """For what needs no communication under DDP, so that the user may well do it on one rank alone."""

        def after_meeting() -> Any:
            self._model.meet(what, across_replicas=self._model.mesh.shard_count > 1)
            return work()

        return self._together(what, after_meeting)


def _scaled(loss: Tensor, factor: float) -> Tensor:
    return loss.float() * factor if loss.dtype is torch.float16 else loss * factor
