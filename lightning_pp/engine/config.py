"""The strategy's options, checked before any process starts.

An `Options` from `parse_options` holds one spelling of each value, and parsing its fields again changes nothing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Literal

from lightning_pp.distributed.mesh import PIPELINE_FIRST, RANK_ORDERS
from lightning_pp.pipeline.schedules import FIXED_STAGES_PER_RANK, SCHEDULES
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.utils import parsing
from lightning_pp.utils.parsing import Auto, option


@dataclass(frozen=True)
class Options(ShardingConfig):
    """`PipelineShardingStrategy` says what each means."""

    pipeline_parallel_size: int | Auto = option("auto", parsing.count_or_auto)
    batch_per_rank: bool = option(False, parsing.flag)
    rank_order: str = option(PIPELINE_FIRST, parsing.choice(*RANK_ORDERS))
    num_microbatches: int | Auto = option("auto", parsing.count_or_auto)
    microbatch_weight: Callable[[Any], Any] | None = option(None, parsing.function)
    overlap_accumulation: bool | Auto = option("auto", parsing.flag_or_auto)
    schedule: str = option("auto", parsing.choice("auto", *SCHEDULES))
    stages_per_rank: int | Auto = option("auto", parsing.count_or_auto)
    split_points: tuple[str, ...] | None = option(None, parsing.module_names)
    sync_recv: bool | Auto = option("auto", parsing.flag_or_auto)
    activation_checkpointing: bool = option(False, parsing.flag)
    state_dict_type: Literal["full", "sharded"] = option("full", parsing.choice("full", "sharded"))


PARSERS = {field.name: field.metadata["parser"] for field in fields(Options)}


def parse_options(**kwargs: Any) -> Options:
    for key, value in kwargs.items():
        if key not in PARSERS:
            hint = parsing.nearest(key.lower(), PARSERS)
            raise TypeError(f"Unknown option {key}={value!r}.{hint} The options are {', '.join(PARSERS)}.")
    options = Options(**{key: PARSERS[key](key, value) for key, value in kwargs.items()})
    _check_stages_per_rank(options)
    _check_split_points(options)
    _check_sharding(options)
    _check_batch_per_rank(options)
    return options


def check_devices(options: Options, world_size: int) -> None:
    """Check the sizes that are already known against the number of devices on all nodes."""
    size, source = options.pipeline_parallel_size, f"pipeline_parallel_size={options.pipeline_parallel_size!r}"
    per_rank, reason = _required_stages_per_rank(options)
    if size == "auto" and options.split_points is not None and per_rank is not None:
        size = (len(options.split_points) + 1) // per_rank
        source = f"The pipeline of {size} ranks that split_points={list(options.split_points)} and {reason} ask for"
    if size != "auto" and world_size % size:
        raise ValueError(
            f"{source} does not divide the {world_size} device(s). "
            f"Use a pipeline size of {_divisors(world_size)}, or a multiple of {size} devices."
        )
    group = options.sharding_group_size
    replicas = world_size if size == "auto" else world_size // size
    if group is not None and replicas % group:
        among = (
            f"the {world_size} device(s), nor therefore the replicas"
            if size == "auto"
            else f"the {replicas} replica(s) that {world_size} device(s) make in pipelines of {size}"
        )
        raise ValueError(
            f"sharding_group_size={group} does not divide {among}. Use {_divisors(replicas)}, or None for all replicas."
        )


def parse_timeout(value: timedelta | float | str) -> timedelta:
    """A positive duration from a timedelta, a number of seconds, or "H:MM:SS" as `str(timedelta)` writes it."""
    expected = 'a positive number of seconds, "H:MM:SS" or a datetime.timedelta'
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        seconds = parsing.finite_number("timeout", value, expected)
    if seconds < timedelta.resolution.total_seconds():
        raise ValueError(parsing.invalid("timeout", value, expected))
    if seconds > _LONGEST_TIMEOUT.total_seconds():
        raise ValueError(parsing.invalid("timeout", value, f"at most {_LONGEST_TIMEOUT.days} days"))
    return timedelta(seconds=seconds)


_LONGEST_TIMEOUT = timedelta(days=36500)  # torch counts deadlines in nanoseconds, which overflow at 292 years.
_CLOCK = re.compile(r"(?:(\d+) days?, *)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")


def _divisors(number: int) -> str:
    return parsing.either(str(size) for size in range(1, number + 1) if number % size == 0)


def _required_stages_per_rank(options: Options) -> tuple[int | None, str]:
    """The number of stages on each rank, if the options settle it, and the option that does."""
    if options.stages_per_rank != "auto":
        return options.stages_per_rank, f"stages_per_rank={options.stages_per_rank}"
    return FIXED_STAGES_PER_RANK.get(options.schedule), f"schedule={options.schedule!r}"


def _check_stages_per_rank(options: Options) -> None:
    fixed = FIXED_STAGES_PER_RANK.get(options.schedule)
    if fixed is not None and options.stages_per_rank not in ("auto", fixed):
        raise ValueError(
            f"stages_per_rank={options.stages_per_rank} contradicts schedule={options.schedule!r}, which puts "
            f"{fixed} stage(s) on each rank. Leave stages_per_rank out, or use schedule='interleaved'."
        )


def _check_split_points(options: Options) -> None:
    if options.split_points is None:
        return
    stages, size = len(options.split_points) + 1, options.pipeline_parallel_size
    per_rank, reason = _required_stages_per_rank(options)
    made = f"split_points={list(options.split_points)} makes {stages} stage(s)"
    if size != "auto" and per_rank is not None:
        if stages != size * per_rank:
            raise ValueError(
                f"{made}, but pipeline_parallel_size={size} with {reason} needs {size * per_rank}. "
                f"Give {size * per_rank - 1} name(s), or None to balance automatically."
            )
        return
    factor, reason = (per_rank, reason) if size == "auto" else (size, f"pipeline_parallel_size={size}")
    if factor is not None and stages % factor:
        raise ValueError(
            f"{made}, but {reason} needs a multiple of {factor}. "
            f"Give {factor - 1}, {2 * factor - 1}, ... names, or None to balance automatically."
        )


def _check_sharding(options: Options) -> None:
    for key, remedy in (("sharding_group_size", "Leave it out"), ("reduce_scatter_dtype", "Set all_reduce_dtype")):
        value = getattr(options, key)
        if options.sharding_stage == 0 and value is not None:
            raise ValueError(
                f"{key}={value} has no effect with sharding_stage=0, which shards nothing. "
                f"{remedy} instead, or use sharding_stage 1, 2 or 3."
            )


def _check_batch_per_rank(options: Options) -> None:
    asked = {
        "num_microbatches": options.num_microbatches not in ("auto", 1),
        "microbatch_weight": options.microbatch_weight is not None,
        "overlap_accumulation": options.overlap_accumulation is True,
    }
    for key in (key for key in asked if asked[key] and options.batch_per_rank and options.pipeline_parallel_size != 1):
        raise ValueError(
            f"{key} contradicts batch_per_rank=True, under which the ranks' whole batches fill the pipeline. Leave it "
            "out. For smaller micro-batches, lower the batch size and raise the Trainer's accumulate_grad_batches."
        )
