import dataclasses
from datetime import timedelta

import pytest
import torch

from lightning_pp.engine.config import Options, check_devices, parse_options, parse_timeout

NAN, INF = float("nan"), float("inf")


def test_defaults():
    assert dataclasses.asdict(parse_options()) == {
        **dict.fromkeys(["pipeline_parallel_size", "num_microbatches", "schedule", "stages_per_rank"], "auto"),
        **dict.fromkeys(["sync_recv", "sharding_layout", "overlap_accumulation"], "auto"),
        **dict.fromkeys(["microbatch_weight", "split_points", "sharding_group_size", "bucket_cap_mb"]),
        **dict.fromkeys(["all_reduce_dtype", "reduce_scatter_dtype", "grad_dtype"]),
        **dict.fromkeys(["release_grads", "offload_optimizer", "batch_per_rank"], False),
        "activation_checkpointing": False,
        "sharding_stage": 1,
        "rank_order": "pipeline_first",
        "state_dict_type": "full",
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().schedule = "gpipe"


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("pipeline_parallel_size", " 2 ", 2),
        ("pipeline_parallel_size", "Auto", "auto"),
        ("num_microbatches", 8.0, 8),
        ("microbatch_weight", len, len),
        ("schedule", "1F1B", "1f1b"),
        ("schedule", " Zero-Bubble ", "zero_bubble"),
        ("schedule", "zero bubble V", "zero_bubble_v"),
        ("split_points", "Model.layers.3", ("Model.layers.3",)),
        ("split_points", "a, b", ("a", "b")),
        ("split_points", [" a", 2], ("a", "2")),
        ("sync_recv", "False", False),
        ("sync_recv", "AUTO", "auto"),
        ("release_grads", "yes", True),
        ("sharding_stage", "0", 0),
        ("sharding_layout", "Flat", "flat"),
        ("sharding_group_size", "None", None),
        ("all_reduce_dtype", "torch.Float32", torch.float32),
        ("all_reduce_dtype", "half", torch.float16),
        ("reduce_scatter_dtype", "BF16", torch.bfloat16),
        ("grad_dtype", torch.float64, torch.float64),
        ("bucket_cap_mb", "1e-3", 0.001),
        ("state_dict_type", "Sharded", "sharded"),
    ],
)
def test_spellings(key, typed, meant):
    options = parse_options(**{key: typed})
    assert getattr(options, key) == meant
    assert type(getattr(options, key)) is type(meant)
    assert parse_options(**vars(options)) == options


@pytest.mark.parametrize(
    ("key", "error", "values"),
    [
        ("pipeline_parallel_size", ValueError, [0, -1, 2.5, "2.5", NAN, INF, "nan", "two", ""]),
        ("num_microbatches", TypeError, [True, None, [2]]),
        ("sharding_group_size", ValueError, [0, "auto"]),
        ("sharding_stage", ValueError, [-1, 4, 1.5]),
        ("sharding_stage", TypeError, [True, False, None]),
        ("bucket_cap_mb", ValueError, [0, -1, NAN, INF, "25MB"]),
        ("release_grads", TypeError, [1, None]),
        ("release_grads", ValueError, ["auto"]),
        ("schedule", TypeError, [None, 1]),
        ("grad_dtype", ValueError, [torch.int32, "int8", torch.complex64, torch.float8_e5m2]),
        ("grad_dtype", TypeError, [16, float]),
        ("microbatch_weight", TypeError, ["tokens", 1]),
        ("split_points", ValueError, [["a", " a"], "", ["a", ""]]),
        ("split_points", TypeError, [2, {"a"}, [None], [True], [1.1]]),
    ],
)
def test_an_error_names_the_key_the_value_and_the_remedy(key, error, values):
    for value in values:
        with pytest.raises(error, match=" Use ") as caught:
            parse_options(**{key: value})
        assert f"{key}={value!r}" in str(caught.value)


@pytest.mark.parametrize(
    ("kwargs", "error", "nearest"),
    [
        ({"num_micro_batches": 4}, TypeError, "num_microbatches"),
        ({"schedule": "interleave"}, ValueError, "interleaved"),
        ({"grad_dtype": "bfloat"}, ValueError, "bfloat16"),
        ({"num_microbatches": "atuo"}, ValueError, "auto"),
    ],
)
def test_a_misspelling_gets_the_nearest_name(kwargs, error, nearest):
    with pytest.raises(error, match=f"Did you mean [^?]*'{nearest}'"):
        parse_options(**kwargs)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"schedule": "1f1b", "stages_per_rank": 2}, "use schedule='interleaved'"),
        ({"schedule": "zero_bubble_v", "stages_per_rank": 1}, "puts 2 stage"),
        ({"schedule": "zero_bubble_v", "stages_per_rank": 3}, "puts 2 stage"),
        ({"sharding_stage": 0, "sharding_group_size": 2}, "sharding_group_size=2 has no effect"),
        ({"sharding_stage": 0, "reduce_scatter_dtype": "fp32"}, "Set all_reduce_dtype"),
        ({"split_points": "a,b", "pipeline_parallel_size": 2}, "3 stage.*multiple of 2"),
        ({"split_points": "a,b", "stages_per_rank": 2}, "stages_per_rank=2 needs a multiple of 2"),
        ({"split_points": "a,b", "schedule": "zero_bubble_v"}, "multiple of 2"),
        ({"split_points": "a,b,c", "pipeline_parallel_size": 2, "schedule": "gpipe"}, "Give 1 name"),
        ({"split_points": "a", "pipeline_parallel_size": 2, "stages_per_rank": 2}, "Give 3 name"),
    ],
)
def test_contradictions(kwargs, message):
    with pytest.raises(ValueError, match=message):
        parse_options(**kwargs)


@pytest.mark.parametrize("schedule", ["auto", "interleaved", "zero_bubble_v"])
@pytest.mark.parametrize("size", ["auto", 2])
@pytest.mark.parametrize("per_rank", ["auto", 2])
def test_consistent_options_pass(schedule, size, per_rank):
    options = parse_options(
        schedule=schedule, pipeline_parallel_size=size, stages_per_rank=per_rank, split_points=["a", "b", "c"]
    )
    check_devices(dataclasses.replace(options, sharding_group_size=3), 12)


@pytest.mark.parametrize(
    ("kwargs", "world_size", "message"),
    [
        ({"pipeline_parallel_size": 4}, 6, "pipeline_parallel_size=4 .* 1, 2, 3 or 6"),
        ({"pipeline_parallel_size": 2}, 1, "size of 1, or a multiple of 2 devices"),
        ({"pipeline_parallel_size": 2, "sharding_group_size": 8}, 8, "4 replica.*Use 1, 2 or 4"),
        ({"sharding_group_size": 3}, 4, "sharding_group_size=3"),
        ({"split_points": "a,b", "schedule": "1f1b"}, 4, "3 ranks that split_points"),
    ],
)
def test_sizes_that_do_not_fit_the_devices(kwargs, world_size, message):
    with pytest.raises(ValueError, match=message):
        check_devices(parse_options(**kwargs), world_size)


def test_timeout():
    for value in (timedelta(seconds=90), 90, 90.0, " 90 ", "0:01:30"):
        assert parse_timeout(value) == timedelta(seconds=90)
    long = timedelta(days=2, hours=3, seconds=0.5)
    assert parse_timeout(str(long)) == long
    for value in (0, -1, NAN, INF, "soon", "1:30", "0:61:00", "0:00:00", timedelta(0)):
        with pytest.raises(ValueError, match=r"timeout=.*H:MM:SS"):
            parse_timeout(value)
    for value in (1e10, 1e30, timedelta.max):
        with pytest.raises(ValueError, match=r"timeout=.*at most 36500 days"):
            parse_timeout(value)
    for value in (True, None):
        with pytest.raises(TypeError, match="timeout="):
            parse_timeout(value)
