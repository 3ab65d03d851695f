"""Which checks a machine allows, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

_SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


class Layout(NamedTuple):
    """Checks in a row that have the same layout run on the same processes.

    Attributes:
        shared: The ranks are all on one GPU. NCCL refuses that, so they talk over gloo.
        one_queue: The GPU's streams share one hardware queue, so a kernel that waits for a peer holds up all others.
    """

    ranks: int
    shared: bool = False
    one_queue: bool = False

    def __str__(self) -> str:
        return f"{self.ranks}, {'gloo' if self.shared else 'NCCL'}"


class Check(NamedTuple):
    """`job` names a function in `jobs`. Without a `layout`, the machine cannot run it."""

    name: str
    layout: Layout | None
    job: str
    arguments: dict[str, Any]


def checks_for(gpus: int) -> list[Check]:
    """Those that may hang come last, since a hang uses up time."""
    native = Layout(gpus)
    several = native if gpus > 1 else Layout(2, shared=True)
    return [*_correctness(several), *_costs(native), *_hangs(gpus)]


def _correctness(layout: Layout) -> Iterator[Check]:
    def parity(name: str, size: int, options: dict[str, Any] | None = None, **arguments: Any) -> Check:
        options = {"pipeline_parallel_size": size, **(options or {})}
        return Check(f"parity: {name}", layout, "parity", {"options": options, **arguments})

    ranks = layout.ranks
    mixed = 2 if ranks % 2 == 0 else ranks  # With four ranks or more, both pipelines and replicas.
    for schedule in _SCHEDULES:
        yield parity(schedule, ranks, {"schedule": schedule})
    for stage in (0, 1, 2, 3):
        yield parity(f"sharding stage {stage}", 1, {"sharding_stage": stage})
    yield parity("whole-tensor shards", 1, {"sharding_layout": "parameter"})
    yield parity("offload and recomputation", mixed, {"offload_optimizer": True, "activation_checkpointing": True})
    for precision in ("bf16-mixed", "16-mixed"):
        yield parity(precision, mixed, {"sharding_stage": 2}, precision=precision)
    for kind in ("full", "sharded"):
        yield parity(f"resuming a {kind} checkpoint", mixed, {"state_dict_type": kind}, resume=True)
    for slow in ("compute", "communication"):
        yield parity(f"pipeline with a slow {slow} stream", ranks, slow=slow)
        yield parity(f"replicas with a slow {slow} stream", 1, {"sharding_stage": 2}, slow=slow)


def _costs(layout: Layout) -> Iterator[Check]:
    replicas = {"pipeline_parallel_size": 1, "sharding_stage": 2}
    if layout.ranks == 1:
        yield Check("parity: one rank", layout, "parity", {"options": replicas})
    yield Check("host syncs: bf16-true", layout, "host_syncs", {})
    yield Check("memory: offload", layout, "memory", {"options": {**replicas, "offload_optimizer": True}})
    several = layout if layout.ranks > 1 else None
    yield Check("memory: sharding stage 2", several, "memory", {"options": replicas})
    yield Check("memory: pipeline", several, "memory", {"options": {"pipeline_parallel_size": layout.ranks}})
    yield Check("speed: DDP", layout, "speed", {"strategy": "ddp"})
    yield Check("speed: FSDP2", layout, "speed", {"strategy": "fsdp2"})
    yield Check("speed: pp_sharding", layout, "speed", {"strategy": {}})
    yield Check("speed: pp_sharding, no pipeline", several, "speed", {"strategy": {"pipeline_parallel_size": 1}})


def _hangs(gpus: int) -> Iterator[Check]:
    layout = Layout(min(gpus, 4), one_queue=True) if gpus > 1 else None
    ranks = layout.ranks if layout else 1
    for schedule in _SCHEDULES:
        for sync_recv in (True, False):
            options = {"pipeline_parallel_size": ranks, "schedule": schedule, "sync_recv": sync_recv}
            yield Check(f"hang: {schedule}, sync_recv={sync_recv}", layout, "hang", {"options": options})
    options = {"pipeline_parallel_size": 2 if ranks == 4 else 1, "sharding_stage": 2}
    yield Check("hang: reductions", layout, "hang", {"options": options})
    yield Check("hang: an error on one rank", layout or Layout(2, shared=True), "error_on_one_rank", {})
