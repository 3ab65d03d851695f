"""The strategy's options, checked before any process starts.

An `Options` from `parse_options` holds one spelling of each value, and parsing its fields again changes nothing.
Every error names the key, the bad value and the remedy: TypeError for the wrong kind of thing, else ValueError.
"""

import contextlib
import difflib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from lightning_pp.pipeline.schedules import SCHEDULES

Auto = Literal["auto"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Options:
    """Normalised options. `PipelineShardingStrategy` says what each means."""

    pipeline_parallel_size: int | Auto = "auto"
    num_microbatches: int | Auto = "auto"
    microbatch_weight: Callable[[Any], Any] | None = None
    overlap_accumulation: bool | Auto = "auto"
    schedule: str = "auto"
    stages_per_rank: int | Auto = "auto"
    split_points: tuple[str, ...] | None = None
    sync_recv: bool | Auto = "auto"
    sharding_stage: int = 1
    sharding_layout: Literal["auto", "parameter", "flat"] = "auto"
    sharding_group_size: int | None = None
    all_reduce_dtype: torch.dtype | None = None
    reduce_scatter_dtype: torch.dtype | None = None
    grad_dtype: torch.dtype | None = None
    release_grads: bool = False
    offload_optimizer: bool = False
    activation_checkpointing: bool = False
    bucket_cap_mb: float | None = None
    state_dict_type: Literal["full", "sharded"] = "full"


def parse_options(**kwargs: Any) -> Options:
    """Validate and normalise options as people write them, in Python or in yaml."""
    for key, value in kwargs.items():
        if key not in _PARSERS:
            raise TypeError(
                f"Unknown option {key}={value!r}.{_nearest(key.lower(), _PARSERS)} "
                f"The options are {', '.join(_PARSERS)}."
            )
    options = Options(**{key: _PARSERS[key](key, value) for key, value in kwargs.items()})
    _check_stages_per_rank(options)
    _check_split_points(options)
    _check_sharding(options)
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
        seconds = _number("timeout", value, expected)
    if not timedelta.resolution.total_seconds() <= seconds < timedelta.max.total_seconds():
        raise ValueError(_invalid("timeout", value, expected))
    return timedelta(seconds=seconds)


_CLOCK = re.compile(r"(?:(\d+) days?, *)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}


def _invalid(key: str, value: object, expected: str, hint: str = "") -> str:
    return f"{key}={value!r} is not valid.{hint} Use {expected}."


def _nearest(word: str, names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(names), n=2)
    return f" Did you mean {_either(map(repr, matches))}?" if matches else ""


def _either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def _divisors(number: int) -> str:
    return _either(str(size) for size in range(1, number + 1) if number % size == 0)


def _word(value: object) -> str | None:
    """A string in its one spelling, or None for anything else."""
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else None


def _is_none(value: object) -> bool:
    return value is None or _word(value) in ("none", "null")


def _look_up(key: str, value: object, table: Mapping[str, _T], expected: str) -> _T:
    word = _word(value)
    if word is None:
        raise TypeError(_invalid(key, value, expected))
    if word not in table:
        raise ValueError(_invalid(key, value, expected, _nearest(word, table)))
    return table[word]


def _number(key: str, value: object, expected: str, words: Sequence[str] = ()) -> float:
    """A finite number, perhaps quoted. `words` are what a string that is no number may have been meant as."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(_invalid(key, value, expected))
    with contextlib.suppress(ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(_invalid(key, value, expected, _nearest(_word(value) or "", words)))


def _count(key: str, value: object, expected: str, words: Sequence[str] = ()) -> int:
    number = _number(key, value, expected, words)
    if number < 1 or not number.is_integer():
        raise ValueError(_invalid(key, value, expected))
    return int(number)


def _count_or_auto(key: str, value: object) -> int | Auto:
    return "auto" if _word(value) == "auto" else _count(key, value, "a whole number from 1 up, or 'auto'", ["auto"])


def _group_size(key: str, value: object) -> int | None:
    return None if _is_none(value) else _count(key, value, "a whole number from 1 up, or None for all replicas")


def _sharding_stage(key: str, value: object) -> int:
    expected = "0 (no sharding), 1 (optimizer state) or 2 (gradients as well)"
    number = _number(key, value, expected)
    if number not in (0, 1, 2):
        hint = " Weights are divided by the pipeline: raise pipeline_parallel_size for that." if number == 3 else ""
        raise ValueError(_invalid(key, value, expected, hint))
    return int(number)


def _megabytes(key: str, value: object) -> float | None:
    if _is_none(value):
        return None
    expected = "a positive number of megabytes, or None for the default"
    number = _number(key, value, expected)
    if number <= 0:
        raise ValueError(_invalid(key, value, expected))
    return number


def _flag(key: str, value: object) -> bool:
    return value if isinstance(value, bool) else _look_up(key, value, _BOOLEANS, "True or False")


def _flag_or_auto(key: str, value: object) -> object:
    if isinstance(value, bool):
        return value
    return _look_up(key, value, {**_BOOLEANS, "auto": "auto"}, "True, False or 'auto'")


def _choice(names: Sequence[str], key: str, value: object) -> str:
    return _look_up(key, value, {name: name for name in names}, _either(map(repr, names)))


def _dtype(key: str, value: object) -> torch.dtype | None:
    if _is_none(value):
        return None
    expected = "a floating dtype or its name (float32, bfloat16, float16, float64), or None"
    word = _word(str(value) if isinstance(value, torch.dtype) else value)
    if word is None:
        raise TypeError(_invalid(key, value, expected))
    name = word.removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(_invalid(key, value, expected, _nearest(name, _DTYPES)))
    return _DTYPES[name]


def _function(key: str, value: object) -> object:
    if _is_none(value):
        return None
    if not callable(value):
        raise TypeError(_invalid(key, value, "a function from a micro-batch to its weight, or None for its rows"))
    return value


def _module_names(key: str, value: object) -> tuple[str, ...] | None:
    if _is_none(value):
        return None
    expected = "a list of submodule names such as ['model.layers.8'], or None to balance automatically"
    items = value.split(",") if isinstance(value, str) else value
    # yaml reads the names of a Sequential's children as numbers.
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) or type(item) is int for item in items):
        raise TypeError(_invalid(key, value, expected))
    names = tuple(str(item).strip() for item in items)
    if "" in names:
        raise ValueError(_invalid(key, value, expected, " A name is empty."))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(_invalid(key, value, "each name once", f" {repeated[0]!r} is repeated."))
    return names


_PARSERS: dict[str, Callable[[str, object], Any]] = {
    "pipeline_parallel_size": _count_or_auto,
    "num_microbatches": _count_or_auto,
    "microbatch_weight": _function,
    "overlap_accumulation": _flag_or_auto,
    "schedule": partial(_choice, ("auto", *SCHEDULES)),
    "stages_per_rank": _count_or_auto,
    "split_points": _module_names,
    "sync_recv": _flag_or_auto,
    "sharding_stage": _sharding_stage,
    "sharding_layout": partial(_choice, ("auto", "parameter", "flat")),
    "sharding_group_size": _group_size,
    "all_reduce_dtype": _dtype,
    "reduce_scatter_dtype": _dtype,
    "grad_dtype": _dtype,
    "release_grads": _flag,
    "offload_optimizer": _flag,
    "activation_checkpointing": _flag,
    "bucket_cap_mb": _megabytes,
    "state_dict_type": partial(_choice, ("full", "sharded")),
}

_FIXED_STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "zero_bubble": 1, "zero_bubble_v": 2}


def _required_stages_per_rank(options: Options) -> tuple[int | None, str]:
    """The number of stages on each rank, if the options settle it, and the option that does."""
    if options.stages_per_rank != "auto":
        return options.stages_per_rank, f"stages_per_rank={options.stages_per_rank}"
    return _FIXED_STAGES_PER_RANK.get(options.schedule), f"schedule={options.schedule!r}"


def _check_stages_per_rank(options: Options) -> None:
    fixed = _FIXED_STAGES_PER_RANK.get(options.schedule)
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
                f"{remedy} instead, or use sharding_stage 1 or 2."
            )
