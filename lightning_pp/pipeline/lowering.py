"""Lowering: from a rank's passes to its program, in which communication is explicit.

    F(1,0) B(1,0)   ->   RECV_F(1,0) F(1,0) SEND_F(2,0) RECV_B(1,0) B(1,0) SEND_B(0,0) REDUCE(1,0)

A message is named by the stage that it is for, so a send and its receive have the same stage and micro-batch.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import B, F, Pass, W


class ActionKind(enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"
    BACKWARD_INPUT = "I"  # Leaves the weight gradients of linear layers to BACKWARD_WEIGHT.
    BACKWARD_WEIGHT = "W"
    EMPTY_BACKWARD = "E"  # For a pass that only other replicas have, so that all issue the same reduce-scatters.
    REDUCE = "REDUCE"  # Ends each of the four above, and starts to reduce what it has completed.
    SEND_F = "SEND_F"  # Activations, and the part of the tape that the peer lacks.
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"  # Gradients, and perhaps the end of the tape.
    RECV_B = "RECV_B"
    PREFETCH_F = "PREFETCH_F"  # Posts the device transfer of a later RECV_F, to run behind computation.
    PREFETCH_B = "PREFETCH_B"

    __hash__ = object.__hash__  # Enum's own is written in Python, and the executor looks up every action's kind.


class Action(NamedTuple):
    """
    Attributes:
        peer: The other rank of a message.
        stop_chunk: A forward pass ends before this chunk, although it is on the same rank.
        completes: The chunks whose gradients for the micro-batch are complete after this pass.
        with_tape: The peer has no later stage, so the end of the tape reaches it only with these gradients.
    """

    kind: ActionKind
    stage: int
    microbatch: int
    peer: int = -1
    stop_chunk: int | None = None
    completes: tuple[int, ...] = ()
    with_tape: bool = False

    def __repr__(self) -> str:
        return f"{self.kind.value}({self.stage},{self.microbatch})"


Program = Sequence[Action]


def lower(
    passes: Sequence[Pass],
    route: Route,
    *,
    split_backward: bool,
    microbatches: int | None = None,
    prefetch: Mapping[int, Sequence[Pass]] | None = None,
    return_tape: bool = True,
) -> Program:
    """The program for one rank's passes.

    Args:
        split_backward: If false, backward passes are whole and weight passes are left out.
        microbatches: Those of this replica, if the passes are for another that has more.
        prefetch: By the index of a pass, the later passes whose messages are to be posted before it.
    """
    ranks, last, program = route.ranks, len(route.ranks) - 1, []

    def message(kind: ActionKind, stage: int, microbatch: int, peer_stage: int, with_tape: bool = False) -> None:
        if 0 <= stage <= last and 0 <= peer_stage <= last and (microbatches is None or microbatch < microbatches):
            program.append(Action(kind, stage, microbatch, ranks[peer_stage], with_tape=with_tape))

    def receive(which: Pass, forward: ActionKind, backward: ActionKind) -> None:
        kind, stage, microbatch = which
        if kind is not W:
            message(forward if kind is F else backward, stage, microbatch, stage - 1 if kind is F else stage + 1)

    for index, (kind, stage, microbatch) in enumerate(passes):
        has_work = microbatches is None or microbatch < microbatches
        receive(passes[index], ActionKind.RECV_F, ActionKind.RECV_B)
        for later in prefetch.get(index, ()) if prefetch else ():
            receive(later, ActionKind.PREFETCH_F, ActionKind.PREFETCH_B)
        if kind is F and has_work:
            program.append(Action(ActionKind.FORWARD, stage, microbatch, stop_chunk=route.stops[stage]))
            message(ActionKind.SEND_F, stage + 1, microbatch, stage + 1)
        elif kind is B or (kind is W and split_backward):
            whole = ActionKind.BACKWARD_WEIGHT if kind is W else ActionKind.BACKWARD
            work = ActionKind.BACKWARD_INPUT if kind is B and split_backward else whole
            completes = () if work is ActionKind.BACKWARD_INPUT else route.completes[stage]
            program.append(
                Action(work if has_work else ActionKind.EMPTY_BACKWARD, stage, microbatch, completes=completes)
            )
            if kind is B:  # Before REDUCE, which may wait for other replicas.
                with_tape = return_tape and ranks[stage - 1] not in ranks[stage:]
                message(ActionKind.SEND_B, stage - 1, microbatch, stage - 1, with_tape)
            program.append(Action(ActionKind.REDUCE, stage, microbatch))
    return tuple(program)


def lower_ring(
    rank: int, size: int, last_rank: Callable[[int], int | None], done: Sequence[int] = ()
) -> Iterator[Action]:
    """The forward passes of one micro-batch whose route is not known. It goes from rank to rank, round and round.

    Each rank computes for as long as it can. After the step's end, the tape goes on until every rank has replayed it.
    The actions are made as they are run, since their number is not known either.

    Args:
        last_rank: Called after the forward pass of a stage. Gives the rank on which the step has ended, if it has.
        done: The ranks of the stages that have run already.
    """
    stage, holder = (len(done) - 1, done[-1]) if done else (0, 0)
    stage += (rank - holder) % size
    while True:
        if stage >= len(done):
            if stage:
                yield Action(ActionKind.RECV_F, stage, 0, (rank - 1) % size)
            yield Action(ActionKind.FORWARD, stage, 0)
        if (ended_on := last_rank(stage)) != (following := (rank + 1) % size):
            yield Action(ActionKind.SEND_F, stage + 1, 0, following)
        if ended_on is not None:
            return
        stage += size


def lower_way_back(rank: int, ranks: tuple[int, ...], passes: int) -> Program:
    """The backward passes of a micro-batch that went round the ring through `ranks`, padded to `passes`.

    On the ring, the replicas' ways differ only in length. So the empty passes go first, and the rest then pair up.
    """
    own = [Pass(B, stage, 0) for stage in reversed(range(len(ranks))) if ranks[stage] == rank]
    empty = (Action(ActionKind.EMPTY_BACKWARD, 0, 0), Action(ActionKind.REDUCE, 0, 0)) * (passes - len(own))
    return (*empty, *lower(own, Route(ranks, (None,) * len(ranks)), split_backward=False, return_tape=False))
