"""Running micro-batches through the ranks: overlapped by a schedule, or one at a time around the ring.

The ring needs no knowledge of the step. Whoever has it computes for as long as it can and hands it to the next rank.
It serves for the step that learns, for evaluation, and for a micro-batch that has not ended where its route does.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.distributed.p2p import Transport
from lightning_pp.errors import add_context
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import Kind, build_schedule
from lightning_pp.pipeline.simulator import lookahead
from lightning_pp.pipeline.split_backward import Product, WeightGrads
from lightning_pp.pipeline.timeline import Span
from lightning_pp.replay.activations import ActivationGrads, StageOutput
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.tape import pack_segments, unpack_segment
from lightning_pp.utils.dtypes import widened

_ACTIVATIONS, _GRADIENTS = "activations", "gradients"
_NOTHING = StageOutput([], [], [])
_PASSES = {"F": "forward pass", "B": "backward pass", "W": "weight gradients", "update": "update"}


class Sink(Protocol):
    """Takes the gradients of this rank's parameters."""

    lockstep: Lockstep

    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds a pass, which completes a micro-batch's gradients for `chunks`. `final` marks a batch's last."""

    def add(self, parameter: Tensor, gradient: Tensor) -> None: ...
    def add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None: ...
    def after_backward(self) -> None: ...


class Recorder:
    """Names the work in progress for error messages and, while `spans` is a list, times it."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.spans: list[Span] | None = None
        self._rank, self._device = rank, device

    def call(self, name: str, stage: int | None, microbatch: int | None, work: Callable[..., Any], *args: Any) -> Any:
        start = self._now() if self.spans is not None else 0.0
        try:
            result = work(*args)
        except Exception as error:
            if name in _PASSES and stage is not None:
                add_context(error, f"[rank {self._rank}, {_PASSES[name]} of stage {stage}, micro-batch {microbatch}]")
            raise
        if self.spans is not None:
            self.spans.append(Span(self._rank, name, stage, microbatch, start, self._now()))
        return result

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.time()


def loss_of(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def loss_seeds(output: Any, factor: float) -> list[tuple[Tensor, Tensor]]:
    """The loss in a training step's output, with the gradient to start from."""
    loss = loss_of(output)
    if not isinstance(loss, Tensor) or factor == 0:
        return []  # Lightning reports a wrong output, and a micro-batch without weight may well have a NaN loss.
    if not loss.requires_grad or loss.numel() != 1:
        problem = "does not require a gradient" if loss.numel() == 1 else f"has shape {tuple(loss.shape)}"
        raise RuntimeError(f"The loss that `training_step` returned {problem}. Return a scalar made from the weights.")
    wide = widened(loss.dtype)
    return [(loss, torch.full_like(loss, factor, dtype=wide).to(loss.dtype))]


class Executor:
    def __init__(self, transport: Transport, weight_grads: WeightGrads, recorder: Recorder) -> None:
        self._transport, self._weight_grads, self._recorder = transport, weight_grads, recorder
        self._rank, self._size = transport.rank, transport.size

    def follow(
        self,
        name: str,
        route: Route,
        runs: Sequence[MicrobatchRun],
        factors: Sequence[float],
        sink: Sink,
        first: int,
        count: int,
        split: bool,
        ahead: bool,
    ) -> list[int]:
        """Run a schedule on the micro-batches numbered from `first`, and return the positions of any that go on.

        The schedule is for `count` micro-batches, which another replica may have if this one has fewer. Without
        `split`, this rank's backward passes are whole, and it has nothing to do in a weight pass.
        """
        schedule = build_schedule(name, route.ranks, count)
        early = lookahead(schedule, route.ranks)[self._rank] if ahead and self._transport.direct else {}
        last, call = len(route.ranks) - 1, self._recorder.call
        unfinished: dict[int, None] = {}
        deferred: dict[tuple[int, int], list[Product]] = {}
        for index, (kind, stage, position) in enumerate(schedule[self._rank]):
            for action in early.get(index, ()):
                if action.microbatch < len(runs):
                    self._transport.await_key(*_source(route, action.kind, action.stage, first + action.microbatch))
            if kind is Kind.WEIGHT and not split:
                continue
            chunks = () if split and kind is Kind.BACKWARD else route.completes[stage]
            if position >= len(runs):
                if kind is not Kind.FORWARD:
                    empty_passes(sink, 1, chunks)
                continue
            run, microbatch = runs[position], first + position
            if kind is Kind.FORWARD:
                cut = self._receive_forward(run, *_source(route, kind, stage, microbatch)) if stage else None
                call("F", stage, microbatch, run.advance, cut, route.stops[stage])
                if stage < last:
                    self._send_forward(run, route.ranks[stage + 1], (_ACTIVATIONS, stage + 1, microbatch))
                continue

            if kind is Kind.BACKWARD:
                gradients = self._receive_backward(run, route.ranks, stage, microbatch) if stage < last else {}
                if not run.tape.complete:
                    unfinished[position] = None
            final = position == len(runs) - 1 and not unfinished
            if kind is Kind.WEIGHT:
                call("W", stage, microbatch, _weights, deferred.pop((stage, microbatch)), sink, chunks, final)
                continue
            if split:
                deferred[stage, microbatch] = []
            with sink.backward_pass(chunks, final):
                products = deferred[stage, microbatch] if split else None
                self._backward(run, route.ranks, stage, microbatch, gradients, factors[position], sink, products)
        return list(unfinished)

    def circulate(self, run: MicrobatchRun, microbatch: int, holder: int = 0) -> None:
        """Pass a step round the ring, from `holder`, until every rank has seen its end."""
        following, previous = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        key, tape = (_ACTIVATIONS, None, microbatch), run.tape
        if self._rank == holder and not tape.segments:
            self._recorder.call("F", 0, microbatch, run.advance)
        has_turn = self._rank == holder
        while True:
            if not has_turn:
                cut = self._receive_forward(run, previous, key)
                self._recorder.call("F", len(tape.segments), microbatch, run.advance, cut)
            if not (tape.complete and tape.segments[-1].rank == following):
                self._send_forward(run, following, key)
            if tape.complete:
                return
            has_turn = False

    def retrace(self, run: MicrobatchRun, microbatch: int, factor: float, sink: Sink) -> None:
        """The backward pass of a step that has ended on every rank, back along the way that it took."""
        ranks = tuple(segment.rank for segment in run.tape.segments)
        stages = [stage for stage, rank in enumerate(ranks) if rank == self._rank]
        self.stand_by(sink, len(stages))
        for stage in reversed(stages):
            gradients = self._receive_backward(run, ranks, stage, microbatch) if stage < len(ranks) - 1 else {}
            products: list[Product] = []
            with sink.backward_pass():
                self._backward(run, ranks, stage, microbatch, gradients, factor, sink, products, tell=False)
                _add_products(products, sink)

    def stand_by(self, sink: Sink, stages: int = 0) -> None:
        """Wait while other replicas retrace the stages that they have on this rank beyond `stages`.

        Round the ring, the replicas' ways differ only in length, so the passes that remain then pair up.
        """
        (most,) = sink.lockstep.most(stages)
        empty_passes(sink, most - stages)

    def _backward(
        self,
        run: MicrobatchRun,
        ranks: tuple[int, ...],
        stage: int,
        microbatch: int,
        gradients: ActivationGrads,
        factor: float,
        sink: Sink,
        products: list[Product] | None,
        tell: bool = True,
    ) -> None:
        def work() -> ActivationGrads:
            run.advance()
            seeded = stage == len(run.tape.segments) - 1 and not (run.watcher and run.watcher.forfeits)
            seeds = loss_seeds(run.output, factor) if seeded else []
            self._weight_grads.products = products
            try:
                with run.attributes.as_at_the_end() if run.attributes.writes else contextlib.nullcontext():
                    result = run.values.backward(stage, gradients, seeds)
            finally:
                self._weight_grads.products = None
            sink.after_backward()
            if stage == ranks.index(self._rank):
                run.values.kept.clear()
            return result

        if run.tape.complete:
            gradients = self._recorder.call("B", stage, microbatch, work)
        if stage:
            peer, tensors = ranks[stage - 1], list(gradients.values())
            # A rank with a later stage has had the tape's end already.
            news = run.tape.segments[stage:] if tell and run.tape.complete and peer not in ranks[stage:] else []
            values = list(gradients), stage, pack_segments(news, tensors)
            self._transport.send(peer, (_GRADIENTS, stage - 1, microbatch), values, tensors)

    def _send_forward(self, run: MicrobatchRun, peer: int, key: Any) -> None:
        segments, cut = run.tape.segments, run.cut or _NOTHING
        start = next((stage + 1 for stage in reversed(range(len(segments))) if segments[stage].rank == peer), 0)
        tensors = list(cut.tensors)
        values = cut.numbers, cut.aliases, start, pack_segments(segments[start:], tensors)
        self._transport.send(peer, key, values, tensors)
        run.cut = None

    def _receive_forward(self, run: MicrobatchRun, peer: int, key: Any) -> StageOutput:
        (numbers, aliases, start, packed), tensors = self._receive(peer, key)
        run.absorb(start, [unpack_segment(segment, tensors) for segment in packed])
        return StageOutput(numbers, aliases, tensors[: len(numbers)])

    def _receive_backward(
        self, run: MicrobatchRun, ranks: tuple[int, ...], stage: int, microbatch: int
    ) -> ActivationGrads:
        (keys, start, packed), tensors = self._receive(ranks[stage + 1], (_GRADIENTS, stage, microbatch))
        if packed:
            run.absorb(start, [unpack_segment(segment, tensors) for segment in packed])
        return dict(zip(keys, tensors, strict=False))

    def _receive(self, peer: int, key: Any) -> Any:
        return self._recorder.call("wait", None, None, self._transport.receive, peer, key)


def _source(route: Route, kind: Kind, stage: int, microbatch: int) -> tuple[int, Any]:
    if kind is Kind.FORWARD:
        return route.ranks[stage - 1], (_ACTIVATIONS, stage, microbatch)
    return route.ranks[stage + 1], (_GRADIENTS, stage, microbatch)


def empty_passes(sink: Sink, count: int, chunks: Sequence[int] = ()) -> None:
    """Take part in the reductions of passes that only other replicas have work for."""
    for _ in range(count):
        with sink.backward_pass(chunks, expected=()):
            pass


def _weights(products: list[Product], sink: Sink, chunks: Sequence[int], final: bool) -> None:
    expected = [parameter for product in products for parameter in product[:2] if parameter is not None]
    with sink.backward_pass(chunks, final, expected):
        _add_products(products, sink)


@torch.no_grad()
def _add_products(products: list[Product], sink: Sink) -> None:
    products.reverse()
    while products:
        weight, bias, gradient, inputs = products.pop()
        gradient = gradient.view(-1, weight.shape[0])
        if bias is not None and bias.requires_grad:
            sink.add(bias, gradient.sum(0))
        sink.add_product(weight, gradient.t(), inputs.reshape(-1, weight.shape[1]))
