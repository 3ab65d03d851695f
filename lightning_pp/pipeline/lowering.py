"""Lowering: from a rank's passes to its program, in which communication is explicit.

    F(1,0) B(1,0)   ->   RECV_F(1,0) F(1,0) SEND_F(2,0) RECV_B(1,0) B(1,0) SEND_B(0,0) REDUCE(1,0)

A message is named by the stage that it is for, so a send and its receive have the same stage and micro-batch.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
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
    UNSHARD = "UNSHARD"  # With sharded weights: from here to RESHARD, the replicas gather them together.
    RESHARD = "RESHARD"  # A backward pass does the same until its REDUCE.
    SEND_F = "SEND_F"  # Activations, and the part of the tape that the peer lacks.
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"  # Gradients, and perhaps the end of the tape.
    RECV_B = "RECV_B"
    PREFETCH_F = "PREFETCH_F"  # Posts the device transfer of a later RECV_F: see `ordering.py`.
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

PASS_OF = {ActionKind.FORWARD: F, ActionKind.BACKWARD: B, ActionKind.BACKWARD_INPUT: B, ActionKind.BACKWARD_WEIGHT: W}


def lower(
    passes: Sequence[Pass], route: Route, *, split_backward: bool, reduce_first: bool = False, return_tape: bool = True
) -> Program:
    """The program for one rank's passes.

    Args:
        split_backward: If false, backward passes are whole and weight passes are left out.
        reduce_first: REDUCE comes before SEND_B. That is slower, since it may wait for other replicas.
    """
    ranks, last = route.ranks, len(route.ranks) - 1

    def message(kind: ActionKind, stage: int, microbatch: int, peer_stage: int, tape: bool = False) -> list[Action]:
        exists = 0 <= stage <= last and 0 <= peer_stage <= last
        return [Action(kind, stage, microbatch, ranks[peer_stage], with_tape=tape)] if exists else []

    program: list[Action] = []
    for kind, stage, microbatch in passes:
        reduce, completes = [Action(ActionKind.REDUCE, stage, microbatch)], route.completes[stage]
        if kind is F:
            program += message(ActionKind.RECV_F, stage, microbatch, stage - 1)
            program.append(Action(ActionKind.FORWARD, stage, microbatch, stop_chunk=route.stops[stage]))
            program += message(ActionKind.SEND_F, stage + 1, microbatch, stage + 1)
        elif kind is B:
            program += message(ActionKind.RECV_B, stage, microbatch, stage + 1)
            work = ActionKind.BACKWARD_INPUT if split_backward else ActionKind.BACKWARD
            program.append(Action(work, stage, microbatch, completes=() if split_backward else completes))
            with_tape = return_tape and ranks[stage - 1] not in ranks[stage:]
            send = message(ActionKind.SEND_B, stage - 1, microbatch, stage - 1, with_tape)
            program += reduce + send if reduce_first else send + reduce
        elif split_backward:
            program += [Action(ActionKind.BACKWARD_WEIGHT, stage, microbatch, completes=completes), *reduce]
    return tuple(program)


def with_unsharding(program: Program) -> Program:
    """For sharded weights: surround each forward pass."""
    around = ActionKind.UNSHARD, ActionKind.FORWARD, ActionKind.RESHARD
    return tuple(
        action._replace(kind=kind)
        for action in program
        for kind in (around if action.kind is ActionKind.FORWARD else (action.kind,))
    )


def for_fewer(program: Program, microbatches: int) -> Program:
    """The program of a replica that has only the first `microbatches`. It still takes part in every collective."""
    kept = []
    for action in program:
        if action.microbatch < microbatches or action.kind in (
            ActionKind.REDUCE,
            ActionKind.UNSHARD,
            ActionKind.RESHARD,
        ):
            kept.append(action)
        elif PASS_OF.get(action.kind) in (B, W):
            kept.append(action._replace(kind=ActionKind.EMPTY_BACKWARD))
    return tuple(kept)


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
