"""A FLOP counter around a call of a divided model, such as the model summary's, counts the work of all ranks."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from torch.utils.flop_counter import FlopCounterMode

from lightning_pp.distributed.p2p import Transport
from lightning_pp.utils.torch_compat import dispatch_modes


def _counts(counter: FlopCounterMode) -> Counter[tuple[str, str]]:
    return Counter({(name, str(op)): n for name, ops in counter.flop_counts.items() for op, n in ops.items()})


@contextlib.contextmanager
def summed_flops(transport: Transport, calls: int = 1) -> Iterator[None]:
    """Collective over the pipeline. Each operator runs on one rank, so the ranks' counts add up.

    If the pipeline makes several `calls` in place of each rank's one, their mean counts.
    """
    counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
    before = {counter: _counts(counter) for counter in counters if isinstance(counter, FlopCounterMode)}
    yield
    own = [list((_counts(counter) - old).items()) for counter, old in before.items()]
    for rank, theirs in enumerate(transport.all_gather(own)):
        for counter, counts in zip(before, theirs if rank != transport.rank else (), strict=False):
            operators = {str(operator): operator for operator in counter.flop_registry}
            for (name, operator), count in counts:
                counter.flop_counts[name][operators[operator]] += count
    for counter, old in before.items() if calls > 1 else ():
        for name, totals in counter.flop_counts.items():
            for operator, count in totals.items():
                totals[operator] = old[name, str(operator)] + (count - old[name, str(operator)]) // calls
