"""torch's and Lightning's profilers see the whole step and change nothing, and the debug log tells the decisions."""

import logging
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import ProfilerActivity, profile, schedule

from lightning_pp.engine import self_test
from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import check_parity

pytestmark = pytest.mark.torch_versions
OPTIONS = {"pipeline_parallel_size": 2, "num_microbatches": "auto", "schedule": "1f1b"}


def train(batches, options=(), **flags):
    """With default cutting, so the reference is plain PyTorch on whole batches."""
    return check_parity(Stack, regression(batches), {**OPTIONS, **dict(options)}, cut=lambda batch, _: [batch], **flags)


def profile_one_step(size):
    """The profiler starts and stops while the steps' threads are alive."""
    with profile(
        activities=[ProfilerActivity.CPU], schedule=schedule(wait=1, warmup=1, active=1, repeat=1)
    ) as profiler:
        callback = LambdaCallback(on_train_batch_end=lambda *_: profiler.step())
        train(5, {"pipeline_parallel_size": size, "num_microbatches": 4}, callbacks=[callback])
    return Counter(event.name for event in profiler.events())


def linear_layers():
    return sum(isinstance(module, torch.nn.Linear) for module in Stack().modules())


@pytest.mark.parametrize("size", [1, 2])
def test_torchs_profiler_sees_every_operation_of_the_forward_pass_once(size):
    ranks = launch(size, profile_one_step, size)
    assert sum(counts["aten::linear"] for counts in ranks) == 4 * linear_layers()
    for counts in ranks:
        assert [counts[f"lightning_pp::{name}"] for name in ("forward", "backward", "optimizer_step")] == [4, 4, 1]
        assert counts["lightning_pp::reduce_gradients"]
    assert ranks[0]["lightning_pp::send_f"] == ranks[-1]["lightning_pp::recv_f"] == 4 * (size - 1)


def profile_with_lightning():
    found = []
    profiler = PyTorchProfiler(
        "profile", f"rank{dist.get_rank()}", on_trace_ready=lambda done: found.extend(e.name for e in done.events())
    )
    trainer = train(6, profiler=profiler)
    return (
        Counter(found),
        internals.why_batches_stay_whole(trainer),
        len(internals.pipeline_plan(trainer).profile.opaque),
    )


def test_lightnings_profiler_sees_the_forward_pass_as_it_runs_unprofiled():
    for counts, whole, opaque in launch(2, profile_with_lightning):
        assert counts["aten::linear"] == counts["aten::addmm"] > 0
        assert any(name.startswith("[pl][module]") and name.endswith(".up") for name in counts)
        assert (whole, opaque) == (None, len(Stack().layers) + 2)


def profile_shapes(size):
    with profile(record_shapes=True) as profiler:
        assert self_test_passes_on_an_untested_torch()
        train(2, {"pipeline_parallel_size": size})
    return any(event.input_shapes for event in profiler.events() if event.name == "aten::linear")


def self_test_passes_on_an_untested_torch():
    with mock.patch.object(torch, "__version__", "9.9.0"):
        self_test.self_test.cache_clear()
        self_test.check_torch()
    return self_test.self_test.cache_info().currsize == 1


def test_recording_shapes_is_refused_with_a_pipeline_and_works_without():
    for failure in launch(2, profile_shapes, 2, may_fail=True):
        assert "`record_shapes=True`" in str(failure)
    assert launch(1, profile_shapes, 1) == [True]


def debug_log():
    lines = []
    logger, handler = logging.getLogger("lightning_pp"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    train(2, {"schedule": "auto"})
    return "\n".join(lines)


def test_the_debug_log_tells_the_decisions():
    for rank, text in enumerate(launch(2, debug_log)):
        for words in [
            f"[rank {rank}] ",
            "pipeline_size=2",
            "Schedule zero_bubble",
            "simulated time",
            "Opaque blocks",
            "Placement",
            "trial",
        ]:
            assert words in text
