"""The one interpreter of programs: with a pipeline or without, for training, for the first step and forward only."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from lightning_pp.distributed.p2p import Message, MessageKey, Transport
from lightning_pp.errors import add_context
from lightning_pp.pipeline.lowering import Action, ActionKind
from lightning_pp.pipeline.split_backward import LinearGrads, Product
from lightning_pp.pipeline.timeline import WAIT, Timeline
from lightning_pp.replay.messages import ActivationMessage, GradientMessage
from lightning_pp.replay.recorder import StepPhase
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.watcher import Watcher
from lightning_pp.utils.loss import loss_seeds
from lightning_pp.utils.profiling import profiler_range
from lightning_pp.utils.torch_compat import is_profiling, run_backward

_ACTIVATIONS, _GRADIENTS = "activations", "gradients"
_PASSES = {
    ActionKind.FORWARD: ("F", "forward pass"),
    ActionKind.BACKWARD: ("B", "backward pass"),
    ActionKind.BACKWARD_INPUT: ("B", "backward pass"),
    ActionKind.BACKWARD_WEIGHT: ("W", "weight gradients"),
}


class Run(Protocol):
    """One micro-batch on this rank: a `MicrobatchRun`, or without a pipeline a `LocalRun`."""

    output: Any

    @property
    def last_rank(self) -> int | None:
        """The rank on which the step has ended, once this one knows."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """Those of the stages so far."""

    def forward(self, stop_chunk: int | None = None) -> None: ...

    def backward(self, stage: int, factor: float) -> None: ...


class LocalRun:
    """The whole step is one stage, so it is simply called."""

    ranks = (0,)

    def __init__(self, step: Callable[[], Any], watcher: Watcher | None) -> None:
        self.last_rank: int | None = None
        self.output: Any = None
        self._step, self._watcher = step, watcher

    def forward(self, stop_chunk: int | None = None) -> None:
        self.output, self.last_rank = self._step(), 0

    def backward(self, stage: int, factor: float) -> None:
        for loss, gradient in loss_seeds(self.output, 0.0 if self._watcher and self._watcher.forfeits else factor):
            run_backward((loss,), (gradient,))


class Sink:
    """Takes the gradients of this rank's parameters. This one leaves them to autograd, and so in `.grad`."""

    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds a pass, which completes a micro-batch's gradients for `chunks`. `final` marks a batch's last."""
        return contextlib.nullcontext()

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds one that all replicas make, if the weights are sharded."""
        return contextlib.nullcontext()

    def take_product(self, product: Product) -> bool:
        """Compute and accumulate a weight's gradient. Returns False if autograd has to."""
        return False

    def before_backward(self, run: Run) -> None:
        pass

    def after_backward(self, microbatch: int) -> None:
        pass


class Surroundings:
    """A step's watcher may be one too, and then surrounds its passes."""

    def around(self, run: MicrobatchRun, backward: bool) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def note(self) -> Any:
        """Builtin values that go with each message of the step, to the other rank's `take_note`."""

    def take_note(self, note: Any) -> None:
        pass

    def carried(self) -> list[dict[str, Tensor]]:
        """Tensors, by the names of weights, that must follow those if they move."""
        return []


class BatchState:
    """What a program works on. Its micro-batch `m` is `runs[m]`, and is known to other ranks as `first + m`.

    Attributes:
        factors: Those of the losses. Empty in evaluation, whose backward passes only replay the step's end.
        unfinished: The micro-batches whose step had not ended where the program's route does, in order.
    """

    def __init__(
        self, runs: Sequence[Run], factors: Sequence[float] = (), sink: Sink | None = None, first: int = 0
    ) -> None:
        self.runs, self.factors, self.sink, self.first = runs, factors, sink or Sink(), first
        watchers = (run.recorder.watcher if isinstance(run, MicrobatchRun) else None for run in runs)
        self.surroundings = [watcher if isinstance(watcher, Surroundings) else None for watcher in watchers]
        self.unfinished: dict[int, None] = {}
        self.deferred: dict[tuple[int, int], list[Product]] = {}
        self.open_pass = contextlib.ExitStack()

    def begin_pass(self, action: Action, expected: Sequence[Tensor] | None = None) -> None:
        final = action.microbatch == len(self.runs) - 1
        self.open_pass.enter_context(self.sink.backward_pass(action.completes, final, expected))


class Executor:
    def __init__(
        self, transport: Transport, linear_grads: Callable[[], LinearGrads | None], timeline: Timeline
    ) -> None:
        self._transport, self._linear_grads, self._timeline = transport, linear_grads, timeline
        self._handlers: dict[ActionKind, Callable[[Action, BatchState], object]] = {
            ActionKind.FORWARD: self._forward,
            ActionKind.BACKWARD: self._backward,
            ActionKind.BACKWARD_INPUT: self._backward,
            ActionKind.BACKWARD_WEIGHT: self._backward_weight,
            ActionKind.EMPTY_BACKWARD: lambda action, batch: batch.begin_pass(action, expected=()),
            ActionKind.REDUCE: lambda action, batch: batch.open_pass.close(),
            ActionKind.UNSHARD: lambda action, batch: batch.open_pass.enter_context(batch.sink.forward_pass()),
            ActionKind.RESHARD: lambda action, batch: batch.open_pass.close(),
            ActionKind.SEND_F: self._send_activations,
            ActionKind.SEND_B: self._send_gradients,
            ActionKind.RECV_F: partial(self._receive, _ACTIVATIONS, ActivationMessage.unpack),
            ActionKind.RECV_B: partial(self._receive, _GRADIENTS, GradientMessage.unpack),
            ActionKind.PREFETCH_F: partial(self._prefetch, _ACTIVATIONS),
            ActionKind.PREFETCH_B: partial(self._prefetch, _GRADIENTS),
        }

    def run(self, program: Iterable[Action], batch: BatchState) -> None:
        observed = self._timeline.is_recording or is_profiling()
        with batch.open_pass:
            for action in program:
                try:
                    if observed:
                        self._observe(action, batch)
                    else:
                        self._handlers[action.kind](action, batch)
                except Exception as error:
                    if action.kind in _PASSES and (batch.factors or self._transport.size > 1):
                        where = f"{_PASSES[action.kind][1]} of stage {action.stage}"
                        microbatch = batch.first + action.microbatch
                        add_context(error, f"[rank {self._timeline.rank}, {where}, micro-batch {microbatch}]")
                    raise

    def _observe(self, action: Action, batch: BatchState) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(profiler_range(action.kind.name.lower()))
            if action.kind in _PASSES:
                name = _PASSES[action.kind][0]
                stack.enter_context(self._timeline.span(name, action.stage, batch.first + action.microbatch))
            elif action.kind in (ActionKind.RECV_F, ActionKind.RECV_B):
                stack.enter_context(self._timeline.span(WAIT))
            self._handlers[action.kind](action, batch)

    def _forward(self, action: Action, batch: BatchState) -> None:
        run, surroundings = batch.runs[action.microbatch], batch.surroundings[action.microbatch]
        if surroundings is None or _replayed(action, batch).recorder.phase is StepPhase.ENDED:
            run.forward(action.stop_chunk)
        else:
            with surroundings.around(_replayed(action, batch), backward=False):
                run.forward(action.stop_chunk)

    def _backward(self, action: Action, batch: BatchState) -> None:
        run, surroundings = batch.runs[action.microbatch], batch.surroundings[action.microbatch]
        if run.last_rank is None:
            batch.unfinished[action.microbatch] = None
        elif surroundings is not None or not batch.factors:
            self._forward(action, batch)
        if not batch.factors:
            _replayed(action, batch).release(action.stage)
        elif surroundings is None or run.last_rank is None:
            self._differentiate(action, batch)
        else:
            with surroundings.around(_replayed(action, batch), backward=True):
                self._differentiate(action, batch)

    def _differentiate(self, action: Action, batch: BatchState) -> None:
        run, sink, linear_grads = batch.runs[action.microbatch], batch.sink, self._linear_grads()
        take: Callable[[Product], bool] = sink.take_product
        if action.kind is ActionKind.BACKWARD_INPUT:
            take = partial(_defer, batch.deferred.setdefault((action.stage, action.microbatch), []))
        if run.last_rank is not None:
            sink.before_backward(run)
        batch.begin_pass(action)
        if run.last_rank is not None:
            with linear_grads.handing_to(take) if linear_grads and linear_grads.enabled else contextlib.nullcontext():
                run.backward(action.stage, batch.factors[action.microbatch])
            sink.after_backward(batch.first + action.microbatch)

    def _backward_weight(self, action: Action, batch: BatchState) -> None:
        products = batch.deferred.pop((action.stage, action.microbatch))[::-1]
        batch.begin_pass(action, [product.weight for product in products])
        with torch.no_grad():
            while products:  # Each is freed as soon as it has been used.
                batch.sink.take_product(products.pop())

    def _send_activations(self, action: Action, batch: BatchState) -> None:
        self._send(_ACTIVATIONS, _replayed(action, batch).activations_for(action.peer).pack(), action, batch)

    def _send_gradients(self, action: Action, batch: BatchState) -> None:
        message = _replayed(action, batch).gradients_for(action.stage, action.with_tape)
        self._send(_GRADIENTS, message.pack(), action, batch)

    def _send(self, what: str, message: Message, action: Action, batch: BatchState) -> None:
        surroundings = batch.surroundings[action.microbatch]
        values = message.values if surroundings is None else (message.values, surroundings.note())
        self._transport.send(action.peer, _key(what, action, batch), values, message.tensors)

    def _receive(
        self,
        what: str,
        unpack: Callable[[Message], ActivationMessage | GradientMessage],
        action: Action,
        batch: BatchState,
    ) -> None:
        message = self._transport.receive(action.peer, _key(what, action, batch))
        if (surroundings := batch.surroundings[action.microbatch]) is not None:
            surroundings.take_note(message.values[1])
            message = Message(message.values[0], message.tensors)
        _replayed(action, batch).receive(unpack(message))

    def _prefetch(self, what: str, action: Action, batch: BatchState) -> None:
        self._transport.await_key(action.peer, _key(what, action, batch))


def _replayed(action: Action, batch: BatchState) -> MicrobatchRun:
    return cast(MicrobatchRun, batch.runs[action.microbatch])  # Only a pipeline's programs have messages.


def _key(what: str, action: Action, batch: BatchState) -> MessageKey:
    return MessageKey(what, action.stage, batch.first + action.microbatch)


def _defer(products: list[Product], product: Product) -> bool:
    products.append(product)
    return True
