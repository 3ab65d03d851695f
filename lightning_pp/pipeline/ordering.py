"""One order for all communication between devices, so that nothing can deadlock on NCCL.

A NCCL kernel occupies its device until its peers have started theirs, and CUDA does not promise that another stream
runs meanwhile: there may be one hardware queue, and loading a kernel or `torch.cuda.synchronize()` waits for all
streams. So programs must finish even if every operation blocks its rank. They do if all ranks follow one order, since
the earliest operation that has not finished is then the next one of all who take part in it.

    transfers     go in the order of the simulated times at which they are sent. A receive is posted (PREFETCH) before
                  any later send of its rank, even if its value is needed only afterwards.
    reductions    start between the same two transfers on all replicas. So REDUCE comes before SEND_B, and replicas
                  reduce during a program only if they run the same one.
    all-gathers   of sharded weights lie inside one pass, so between the same two transfers too. Within the pass, the
                  replicas agree on each collective before they issue it: see `sharding/unsharding.py`.

All else (the batch, the ring, tied weights, moving weights, the update's all-gathers) runs before or after a program,
in the same sequence on every rank, and has one message on its way at a time or is a collective.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping

from lightning_pp.pipeline.lowering import PASS_OF, Action, ActionKind, Program
from lightning_pp.pipeline.schedules import B, F, Pass, Schedule
from lightning_pp.pipeline.simulator import TimedAction, simulate_schedule

_POST_OF = {ActionKind.RECV_F: ActionKind.PREFETCH_F, ActionKind.RECV_B: ActionKind.PREFETCH_B}
_SENDS = (ActionKind.SEND_F, ActionKind.SEND_B)


@functools.lru_cache(maxsize=16)
def pass_times(schedule: Schedule, ranks: tuple[int, ...]) -> Mapping[Pass, TimedAction]:
    """When each pass runs if all take equally long. Every rank works out the same."""
    rows = zip(schedule, simulate_schedule(schedule, ranks).spans, strict=True)
    return {item: span for order, spans in rows for item, span in zip(order, spans, strict=True)}


def order_transfers(program: Program, rank: int, times: Mapping[Pass, TimedAction], *, prefetch: bool) -> Program:
    """Post the receives of a rank's program in the global order.

    Args:
        prefetch: Post a receive before the first pass that starts after its send, so that the transfer runs behind
            computation. Otherwise it is posted as late as the order allows.
    """

    def place(message: Action) -> tuple[float, int]:
        forward = message.kind in (ActionKind.SEND_F, ActionKind.RECV_F)
        source = Pass(F if forward else B, message.stage + (-1 if forward else 1), message.microbatch)
        return times[source].end, rank if message.kind in _SENDS else message.peer

    unposted = deque(sorted((a for a in program if a.kind in _POST_OF and a.peer != rank), key=place))
    ordered: list[Action] = []

    def post_before(limit: tuple[float, float]) -> None:
        while unposted and place(unposted[0]) < limit:
            receive = unposted.popleft()
            ordered.append(receive._replace(kind=_POST_OF[receive.kind]))

    for action in program:
        if action.peer not in (-1, rank):
            post_before(place(action))
            if unposted and unposted[0] == action:  # It posts itself.
                unposted.popleft()
        elif prefetch and action.kind in PASS_OF:
            post_before((times[Pass(PASS_OF[action.kind], action.stage, action.microbatch)].start, float("inf")))
        ordered.append(action)
    return tuple(ordered)
