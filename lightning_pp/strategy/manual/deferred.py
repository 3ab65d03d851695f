"""The common form: one backward pass, then clipping, updates and schedulers, whose results the step does not use.

Each micro-batch's step only notes those calls in a *script*, and hands its loss to the schedule as an automatic step
does. One script is played after the backward passes. The part of the step from its first such call on, its *tail*, thus
runs too early. It is watched, and anything by which it could tell is an *objection*: the batch then runs again, whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_pp.microbatch.calls import Obstacle
from lightning_pp.microbatch.operations import writes_in_place
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.replay.refs import QUERIES
from lightning_pp.replay.signature import name_of
from lightning_pp.sharding.groups import nested
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.logs import LogCall
from lightning_pp.strategy.manual.calls import PLAIN_GRAD, BackwardCall
from lightning_pp.strategy.manual.immediate import BACKWARD_HOOKS, UPDATE_HOOK, Immediate
from lightning_pp.strategy.manual.optimizer_state import StateTables
from lightning_pp.strategy.manual.settings import Settings, Values, changes, scheduler_tables
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.torch_compat import DisableTorchFunction, mark_stepped, step_hooks
from lightning_pp.utils.torch_flags import function_modes, set_function_modes
from lightning_pp.utils.trees import leaves, tensors_in

_USES_NORM = "the step computes with the gradients' norm, or keeps it, and does not only log it"
_OWN_SCALER = "the step uses a `GradScaler` of its own, not the Trainer's `precision`"
_USES_STATE = "the step uses or replaces an optimizer's state"


class _Stop(Exception):
    """The step has an objection, and cannot go on without what it has asked for."""


class _Action(NamedTuple):
    """`changes` are those to the settings since the action before. `key` is the same for all micro-batches."""

    changes: Values
    key: tuple[Any, ...]
    work: Callable[[], Any]


class Start:
    """The state before a batch, which all its steps must find again in their tails."""

    def __init__(self, trainer: Any) -> None:
        schedulers = scheduler_tables(config.scheduler for config in trainer.lr_scheduler_configs)
        self._trainer, self._schedulers = trainer, Settings(schedulers)
        self.optimizers = [each for optimizer in trainer.optimizers for each in nested(optimizer)]
        groups = {id(group): group for optimizer in self.optimizers for group in optimizer.param_groups}
        self.settings = Settings([*groups.values(), *map(vars, self.optimizers), *schedulers])
        self.progress = Settings(lightning_compat.step_counts(trainer))
        self._parameters = list(trainer.lightning_module.parameters())
        self._saved, self._saved_schedulers = self.settings.save(), self._schedulers.save()
        self._flags, self._saved_progress = self._read_flags(), self.progress.save()
        self._storages: set[int] | None = None

    def pretend_step(self) -> None:
        lightning_compat.pretend_step(self._trainer)

    def moved(self) -> str | None:
        if self._read_flags() != self._flags:
            return "the step switches `requires_grad`"
        if changes(self._saved_schedulers, self._schedulers.save()):
            return "the step advances a scheduler before its backward pass"
        return None

    def is_view_of_weight(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return False
        if self._storages is None:
            here = (each for each in self._parameters if type(each) is torch.nn.Parameter and not is_placeholder(each))
            self._storages = {each.untyped_storage().data_ptr() for each in here} - {0}
        return tensor.untyped_storage().data_ptr() in self._storages

    def restore_flags(self) -> None:
        with DisableTorchFunction():
            for parameter, flag in zip(self._parameters, self._flags, strict=True):
                if parameter.requires_grad != flag:
                    parameter.requires_grad = flag

    def restore(self) -> None:
        """A tail that uses another rank's weights is suspended, so tails may have ended out of order."""
        self.settings.restore(self._saved)
        self.progress.restore(self._saved_progress)
        self.restore_flags()

    def _read_flags(self) -> list[bool]:
        with DisableTorchFunction():
            return [parameter.requires_grad for parameter in self._parameters]


class Script:
    """The handler of one micro-batch's step.

    Attributes:
        changes_groups: Once it is played, whether an optimizer changed its groups or attributes. None if none could.
    """

    def __init__(self, start: Start, immediate: Immediate, watcher: Watcher | None) -> None:
        self.objection: str | None = None
        self.is_complete = False
        self.changes_groups: bool | None = None
        self._start, self._immediate, self._updates, self._watcher = start, immediate, immediate.updates, watcher
        self._before: list[_Action] = []  # Those before the backward pass, which only zero.
        self._after: list[_Action] = []
        self._loss: Tensor | None = None
        self._tail: _Tail | None = None
        self._tables = StateTables([])  # From the tail's start on.
        self._saved: tuple[Values, Values] = {}, {}  # The settings and the progress at the tail's start.
        self._latest: Values = {}
        self._norms: list[weakref.ref[PendingNorm]] = []
        self._logs: list[tuple[int, LogCall]] = []  # With the index of the action whose result they log.

    def record(self, step: Callable[[], Any], logs: list[LogCall]) -> dict[str, Any] | None:
        """Returns the step's output as "output", and the loss of its backward pass as "loss"."""
        self._depth = len(function_modes())
        try:
            with self._immediate.calls.handled_by(self):
                output = {"output": step()}
            self._begin_tail()
            self._add(("end",), lambda: None)
            self.is_complete = True
        except _Stop:
            return None
        finally:
            self._end_tail()
            loss, self._loss = self._loss, None
            self._logs = [(c.value.index, replace(c, value=None)) for c in logs if type(c.value) is PendingNorm]
            logs[:] = [call for call in logs if type(call.value) is not PendingNorm]
        if any(norm() is not None for norm in self._norms):
            self.object(_USES_NORM)
            return None
        return output if loss is None else {**output, "loss": loss}

    def key(self, *, with_settings: bool) -> str:
        def settings(action: _Action) -> list[Any]:
            return [(at, new.value if new.items is None else new.items) for at, new in action.changes.items()]

        actions = [(action.key, with_settings and settings(action)) for action in self._before + self._after]
        return repr((len(self._before), actions))

    def play(self, complete: Callable[[], None]) -> list[LogCall]:
        """`complete` completes the gradients. Returns the log calls that have waited for a result."""
        for action in self._before:
            action.work()
        complete()
        results = []
        for action in self._after:
            self._start.settings.put(action.changes)
            results.append(action.work())
        return [replace(call, value=results[index]) for index, call in self._logs]

    def outline(self) -> str:
        """What needs the other replicas, in words that are the same on all ranks."""
        return ", ".join(action.key[0] for action in self._after if action.key[0].startswith(("clip", "optimizers")))

    def zeroed_first(self) -> set[int]:
        """The parameters whose earlier gradients the step throws away."""
        return {key for action in self._before for key in action.key[1]}

    def object(self, reason: str) -> None:
        """The step goes on, but gets no backward pass if it can be denied one."""
        self.objection = self.objection or reason
        if self._watcher is not None:
            self._watcher.fail(Obstacle(self.objection))

    def stop(self, reason: str) -> NoReturn:
        self.object(reason)
        raise _Stop

    # The handler's methods.

    def before_meeting(self, what: str) -> NoReturn:
        self.stop(f"the step makes {what}")

    def read_gradient(self, tensor: Tensor) -> Any:
        if self._tail is not None or tensor in self._updates.gradients:
            self.stop("the step reads `.grad`")
        return PLAIN_GRAD.__get__(tensor)

    def write_gradient(self, tensor: Tensor, value: Tensor | None) -> None:
        if value is None and tensor in self._updates.gradients:
            self.zero([id(tensor)], True, lambda: None)
        elif self._tail is not None or tensor in self._updates.gradients:
            self.stop("the step sets `.grad`")
        else:
            PLAIN_GRAD.__set__(tensor, value)

    def zero(self, keys: list[int], set_to_none: bool, plainly: Callable[[], None]) -> None:
        key, work = ("zero", keys, set_to_none), partial(self._updates.gradients.zero, keys, set_to_none)
        if self._tail is None:
            self._before.append(_Action({}, key, work))
        else:
            self._add(key, work)

    def backward(self, call: BackwardCall) -> None:
        if self._tail is not None:
            self.stop("the step makes a backward pass after another one, or after an update")
        if call.inputs is not None:
            self.stop("the step's backward pass is given `inputs`")
        self._refuse_hooks(*BACKWARD_HOOKS * call.manual)
        if self._updates.loss_factor(manual=call.manual) != self._updates.loss_factor(manual=True):
            self.stop("the step's backward pass bypasses `manual_backward` and its loss scale")
        self._loss = self._immediate.with_pre_backward(call).as_one_loss()
        self._begin_tail()

    def grad(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.stop("the step calls `autograd.grad`")

    def clip_by_norm(self, keys: list[int], limit: float, order: float, error_if_nonfinite: bool) -> PendingNorm:
        self._begin_tail()
        arguments = keys, limit, order, error_if_nonfinite
        self._add(("clip", *arguments), partial(self._updates.clip_by_norm, *arguments))
        self._norms.append(weakref.ref(norm := PendingNorm(self, len(self._after) - 1)))
        return norm

    def clip_by_value(self, keys: list[int], limit: float) -> None:
        self._begin_tail()
        self._add(("clamp", keys, limit), partial(self._updates.clip_by_value, keys, limit))

    def grad_norm(self, order: float) -> Tensor:
        self.stop("the step calls `grad_norm`")

    def before_reading_scale(self) -> None:
        if any(action.key[0].startswith("optimizers") for action in self._after):
            self.stop("the step reads the loss scale after an update")

    def together(self, what: str, work: Callable[[], Any]) -> NoReturn:
        self.before_meeting(what)

    def before_using_state(self, optimizer: Optimizer) -> None:
        if any(optimizer is each for each in self._start.optimizers):
            self.stop(_USES_STATE)

    def before_scaling(self, prepare: Callable[[], Any]) -> NoReturn:
        self.stop(_OWN_SCALER)

    def use_scaler(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Kwargs) -> NoReturn:
        self.stop(_OWN_SCALER)

    def before_switch(self, name: str) -> None:
        self.stop(f"the step calls `{name}`")

    def update(self, optimizer: Optimizer, kwargs: Kwargs, loss: Any, *, raw: bool) -> None:
        self._refuse_hooks(*[UPDATE_HOOK] * (not raw))
        if any(registry for side in step_hooks(optimizer) for registry in side):
            self.stop("an optimizer has a step hook, which the step could depend on")
        if tensors_in(kwargs) or (loss is not None and not _is_torchs(optimizer)):
            self.stop(f"the step of {type(optimizer).__name__} is given a tensor or a closure's loss")
        self._begin_tail()
        mark_stepped(optimizer)
        with DisableTorchFunction():
            self._tables.pretend_update(optimizer)
        self._add((self._immediate.name_of_step(optimizer), kwargs, raw), partial(self._update, optimizer, kwargs, raw))
        if not raw:
            self._start.pretend_step()

    # The tail.

    def _update(self, optimizer: Optimizer, kwargs: Kwargs, raw: bool) -> None:
        before = None if _is_torchs(optimizer) else self._start.settings.save()
        with self._immediate.counted(raw=raw):
            self._updates.update(optimizer, kwargs, None, None if raw else lambda: None)
        if before is not None:
            self.changes_groups = bool(self.changes_groups or changes(before, self._start.settings.save()))

    def _refuse_hooks(self, *names: str) -> None:
        for name in (name for name in names if name in self._immediate.hooks):
            self.stop(f"`{name}` runs in the middle of the step, which could depend on it")

    def _begin_tail(self) -> None:
        if self._tail is not None:
            return
        if reason := self._start.moved():
            self._start.restore_flags()
            self.object(reason)  # It may be another step's doing, which not all ranks see. So this one goes on.
        self._saved = self._start.settings.save(), self._start.progress.save()
        with self._immediate.calls.handled_by(None):
            self._tables = StateTables(self._start.optimizers)
        self._tail, self._latest, modes = _Tail(self), self._start.settings.save(), function_modes()
        set_function_modes([*modes[: self._depth], self._tail, *modes[self._depth :]])  # Below the step's own.

    def _end_tail(self) -> None:
        if self._tail is not None:
            set_function_modes([mode for mode in function_modes() if mode is not self._tail])
            self._start.settings.restore(self._saved[0])
            self._start.progress.restore(self._saved[1])
            if self._tables.restore():
                self.object(_USES_STATE)
            if reason := self._start.moved():
                self.object(reason)
        if self.objection:
            self._start.restore_flags()
        self._tail = None

    def _add(self, key: tuple[Any, ...], work: Callable[[], Any]) -> None:
        latest, self._latest = self._latest, self._start.settings.save()
        found = changes(latest, self._latest)
        if any(key in ("state", "param_groups") for _, key in found):
            self.object(_USES_STATE)
        if tensors_in([new.value for new in found.values()]):
            self.object("the step gives a tensor to an optimizer's groups or to a scheduler")
        self._after.append(_Action(found, key, work))

    def check_tail(self, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> None:
        tensors, watcher = tensors_in((args, kwargs)), self._watcher
        writes = watcher is not None and not watcher.in_metric and (writes_in_place(name, kwargs) or "out" in kwargs)
        with DisableTorchFunction():
            if name.startswith("requires_grad"):
                self.object("the step switches `requires_grad`")
            elif any(tensor in self._updates.gradients or self._start.is_view_of_weight(tensor) for tensor in tensors):
                self.object("the step uses a weight after its backward pass")
            elif name == "grad" and len(args) > 1:
                self.stop("the step calls `autograd.grad` after its backward pass")
            elif writes:
                self.object("the step changes a tensor in place after its backward pass, which may need it")


def _is_torchs(optimizer: Optimizer) -> bool:
    """Those neither read the closure's loss nor write to their groups."""
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


class _Tail(TorchFunctionMode):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self._script = script

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in QUERIES and (name := name_of(func)) != "requires_grad":
            self._script.check_tail(name, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class PendingNorm:
    """What `clip_grad_norm_` returns before there are gradients. It can only be logged."""

    def __init__(self, script: Script, index: int) -> None:
        self._script, self.index = script, index

    def item(self) -> PendingNorm:
        return self

    detach = cpu = float = item

    def _stop(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._script.stop(_USES_NORM)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._stop()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(iter(leaves((args, kwargs), cls)))._stop()

    __bool__ = __float__ = __int__ = __index__ = __round__ = __format__ = __str__ = __array__ = _stop
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __neg__ = __abs__ = __pow__ = __rpow__ = _stop
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _stop
    __hash__ = object.__hash__
