"""Differentiating a step whose graph is spread over the ranks of a pipeline, to any order.

The graph consists of *pieces*. A piece's leaves are what it has received, and its edges are what it has sent. Each
stage is one. `autograd.grad` goes back through the pieces, and with `create_graph` each such visit leaves a new one:

    rank 0   stage 0 |         |        | back 0 |
    rank 1           | stage 1 | back 1 |        | the stage that goes on, with the results as leaves

A later pass takes them from right to left. But `back 1` also leads into `stage 1`, through what that has saved. So at
`back 1` only the gradients of its own leaves are computed, and its roots wait to join those of `stage 1`. Each of the
step's nodes thus runs once in a pass and gets its whole gradient, as hooks and custom functions expect.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_pp.distributed.p2p import MessageKey, Transport
from lightning_pp.engine.reachability import Reach
from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.activations import ActivationGrads, ActivationStore, values_of
from lightning_pp.replay.gradients import LATE_HOOK
from lightning_pp.replay.refs import EVERYWHERE, is_here
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.torch_compat import run_backward

Place = tuple[int, int]
"""Of a piece, in the order of their making: a stage and 0, or from 1 on those of the meeting that ended the stage."""
Port = tuple[int, int, int]
"""A piece's place and the number of one of its edges, or `_INPUT` and the index of an input."""
Surround = Callable[[], contextlib.AbstractContextManager[object]]

_INPUT: Place = (-1, 0)
_KEY = MessageKey("gradients of `autograd.grad`")


class GradCall(NamedTuple):
    """The arguments of `autograd.grad`. `surround` puts in place what the step's thread had set."""

    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    surround: Surround


class _Piece(NamedTuple):
    edges: dict[int, GradientEdge]
    leaves: dict[Port, Tensor]


class _Parcel(NamedTuple):
    """A gradient for `port`. If it has a history, that is at `origin`."""

    port: Port
    origin: Port | None
    value: Tensor


class SpreadGraph:
    """This rank's pieces of a step that goes round the ring. All ranks call the same methods, but for `backward`."""

    def __init__(self, activations: ActivationStore, transport: Transport) -> None:
        self._activations, self._transport = activations, transport
        self._stages: dict[Place, int] = {}  # For all ranks' pieces that are no stage: the one that they lead into.
        self._pieces: dict[Place, _Piece] = {}
        self._results: dict[int, dict[Port, Tensor]] = defaultdict(dict)  # As leaves, by the stage that has got them.
        self._roots: dict[int, list[tuple[Any, Tensor | None]]] = defaultdict(list)  # By the stage that they wait for.
        self._parcels: list[_Parcel] = []

    # `autograd.grad`

    def grad(self, last: int, call: GradCall, visit: Surround) -> None:
        """For a call at the end of stage `last`, whose rank then has the `results`."""
        places = sorted([*((stage, 0) for stage in range(last + 1)), *self._stages])
        own = {place: self._piece(place) for place in places if self._is_here(place)}
        inputs, roots = self._find_inputs(last, call.inputs, own), []
        if self._is_here((last, 0)):
            self._roots[last], roots = list(zip(call.outputs, call.seeds, strict=True)), list(call.outputs)
        live = self._live_ports((last, 0, -1), roots, inputs, own)
        stages = {self._stage(port[:2]) for port in live}
        holder = last
        for count, place in enumerate((place for place in reversed(places) if self._stage(place) in stages), 1):
            holder, made = self._move(holder, self._stage(place)), (last, count) if call.create_graph else None
            if made is not None:
                self._stages[made] = holder
            if place in own:
                targets = {**own[place].leaves, **({} if place[1] else inputs)}
                with visit(), call.surround():
                    self._pass(place, targets, live, made, retain_graph=call.retain_graph or place[1] > 0)
        self._move(holder, last)
        self._roots.clear()

    def results(self, inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        """In the stage that goes on after `grad`."""
        parcels, self._parcels = self._parcels, []
        found: list[Tensor | None] = [None] * len(inputs)
        with torch.enable_grad():
            for (_, _, index), origin, value in parcels:
                if origin is not None:
                    value = self._results[self._activations.stage][origin] = value.requires_grad_()
                if (earlier := found[index]) is not None and is_hooked(inputs[index]):
                    raise UnsupportedError(
                        "An input of `autograd.grad` has a gradient hook and is used in several pipeline stages, so "
                        "the hook would get its gradient in parts. Apply the hook's function to the result instead."
                    )
                found[index] = value.clone() if earlier is None else earlier + value
        return tuple(found)

    def _find_inputs(self, last: int, inputs: Sequence[Tensor], own: dict[Place, _Piece]) -> dict[Port, GradientEdge]:
        """Where their gradients arrive on this rank: for a tensor of the step, in the stage that gave it a history."""
        sources = self._gather(pair for place, piece in own.items() for pair in _handed_on(place, piece))
        found = {}
        for index, tensor in enumerate(inputs):
            if (ref := self._activations.own(tensor)) is not None and ref.stage != EVERYWHERE:
                port = last, 0, ref.number
                while port in sources:
                    port = sources[port]
                if port[:2] in own and (edge := own[port[:2]].edges.get(port[2])) is not None:
                    if LATE_HOOK in edge.node.metadata:  # type: ignore[operator]
                        raise UnsupportedError(
                            "An input of `autograd.grad` has got a gradient hook in a later pipeline stage than made "
                            "it, so the result would miss that hook. Register it right after making the tensor."
                        )
                    found[(*_INPUT, index)] = edge
            elif is_here(tensor):
                found[(*_INPUT, index)] = get_gradient_edge(tensor)
        return found

    def _live_ports(
        self, start: Port, roots: list[Tensor], inputs: dict[Port, GradientEdge], own: dict[Place, _Piece]
    ) -> set[Port]:
        """Those between the outputs and the inputs. As in torch, nothing else runs: its graph may be spent."""
        leaves = [(port, get_gradient_edge(leaf)) for piece in own.values() for port, leaf in piece.leaves.items()]
        reach = Reach([*leaves, *inputs.items()])
        pairs = [((*at, n), reach.of([edge])) for at, piece in own.items() for n, edge in piece.edges.items()]
        links = self._gather(pairs + ([(start, reach.of(map(get_gradient_edge, roots)))] if roots else []))
        useful: dict[Port, list[Port]] = {}
        for port in sorted(links):  # A port leads only to earlier ones.
            if onward := [each for each in links[port] if each[:2] == _INPUT or each in useful]:
                useful[port] = onward
        live = {start}
        for port in (port for port in reversed(useful) if port in live):
            live.update(useful[port])
        return live

    # A backward pass, which accumulates.

    def meetings(self) -> list[int]:
        """The stages after which pieces were made, in order."""
        return sorted({stage for stage, _ in self._stages})

    def backward_through(self, meeting: int, visit: Surround) -> None:
        """A meeting's pieces. The later stages have had their `backward`, and the others have not."""
        holder = meeting
        for place in sorted((place for place in self._stages if place[0] == meeting), reverse=True):
            holder = self._move(holder, self._stage(place))
            if self._is_here(place):
                with visit():
                    self._pass(place, leaves := self._pieces[place].leaves, leaves, None, retain_graph=True)

    def backward(
        self, stage: int, gradients: ActivationGrads, retain_graph: bool, weights: Sequence[Tensor] | None
    ) -> ActivationGrads:
        """The result is `gradients`, less this stage's, plus those of its inputs. With `weights`, only for those."""
        (edges, leaves), pairs = self._piece((stage, 0)), self._roots.pop(stage, [])
        pairs += [(edges[key[1]], gradients.pop(key)) for key in list(gradients) if key[0] == stage]
        inputs = () if weights is None else (*weights, *leaves.values())
        if pairs and (inputs or weights is None):
            roots, seeds = zip(*pairs, strict=True)
            run_backward(roots, seeds, retain_graph=retain_graph, inputs=inputs)
        for leaf in (leaf for piece in self._pieces.values() for leaf in piece.leaves.values()):
            leaf.grad = None  # It has been sent already.
        for port, leaf in leaves.items():
            gradient, leaf.grad, key = leaf.grad, None, (port[0], port[2])
            if gradient is not None and port[1]:
                self._parcels.append(_Parcel(port, None, gradient))
            elif gradient is not None:
                gradients[key] = gradient + gradients[key] if key in gradients else gradient
        return gradients

    # One piece.

    def _pass(
        self, place: Place, targets: dict[Port, Any], live: Container[Port], made: Place | None, *, retain_graph: bool
    ) -> None:
        """Exchange the piece's parcels for those of the `live` targets. With `made`, their history is that piece."""
        edges, roots, new = self._piece(place).edges, self._roots[self._stage(place)], _Piece({}, {})
        for port, origin, value in (parcel for parcel in self._parcels if parcel.port[:2] == place):
            if origin is not None:
                new.leaves[origin] = value.requires_grad_()
            roots.append((edges[port[2]], value))
        self._parcels = [parcel for parcel in self._parcels if parcel.port[:2] != place]
        if made is not None:
            self._pieces[made] = new
        if not roots or not (targets := {port: target for port, target in targets.items() if port in live}):
            return
        outputs, seeds = zip(*roots, strict=True)
        found = torch.autograd.grad(
            outputs, list(targets.values()), seeds, retain_graph, made is not None, allow_unused=True
        )
        for port, gradient in zip(targets, found, strict=True):
            if gradient is not None:
                origin = (*made, len(new.edges)) if made is not None and gradient.requires_grad else None
                if origin is not None:
                    new.edges[origin[2]] = get_gradient_edge(gradient)
                self._parcels.append(_Parcel(port, origin, values_of(gradient).to_dense()))

    def _piece(self, place: Place) -> _Piece:
        if place[1]:
            return self._pieces[place]
        edges, leaves = self._activations.graph_of(place[0])
        received = {(source, 0, number): leaf for (source, number), leaf in leaves.items()}
        return _Piece(edges, {**received, **self._results[place[0]]})

    def _stage(self, place: Place) -> int:
        return self._stages.get(place, place[0])

    def _is_here(self, place: Place) -> bool:
        return self._stage(place) % self._transport.size == self._transport.rank

    # Between the ranks.

    def _gather(self, pairs: Iterable[tuple[Port, Any]]) -> dict[Port, Any]:
        return dict(pair for found in self._transport.all_gather(list(pairs)) for pair in found)

    def _move(self, source: int, target: int) -> int:
        """Take the parcels from one stage's rank to another's, the shorter way round. Returns `target`."""
        transport, size = self._transport, self._transport.size
        step = 1 if (target - source) % size <= size // 2 else -1
        while (sender := source % size) != target % size:
            source += step
            if transport.rank == sender:
                parcels, self._parcels = self._parcels, []
                transport.send(source % size, _KEY, [each[:2] for each in parcels], [each.value for each in parcels])
            elif transport.rank == source % size:
                labels, values = transport.receive(sender, _KEY)
                self._parcels = [_Parcel(at, origin, value) for (at, origin), value in zip(labels, values, strict=True)]
        return target


def _handed_on(place: Place, piece: _Piece) -> Iterable[tuple[Port, Port]]:
    """What a stage has sent on as it came, with its source. Only the copy that is made on arrival uses a leaf."""
    sources = {get_gradient_edge(leaf).node: port for port, leaf in piece.leaves.items() if not port[1]}
    for number, edge in piece.edges.items():
        for node, _ in edge.node.next_functions:
            if node in sources:
                yield (*place, number), sources[node]
