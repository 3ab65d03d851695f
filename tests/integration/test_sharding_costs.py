"""What a fit sends and holds under each sharding option."""

import logging
import warnings
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.precision import allocated, baseline, needs_glibc, train
from tests.utils.sharding_rig import traffic

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_workers")]

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Square(Stack):
    """No bucket needs padding."""

    def __init__(self, depth=4, width=16):
        super().__init__(depth, width, layer=lambda width: nn.Sequential(nn.Linear(width, width), nn.Tanh()))
        self.head = nn.Linear(width, 2, bias=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def held(model):
    return sum(parameter.numel() for parameter in model.parameters() if not is_placeholder(parameter))


def sent(calls, group):
    chosen = [(dtype, size) for _, to, dtype, size in calls if to is group]
    return {dtype for dtype, _ in chosen}, sum(size for _, size in chosen)


class AfterFirstStep(pl.Callback):
    """Under stage 2, a pipeline's first micro-batch is reduced twice: before its weights move, and after."""

    def __init__(self, calls):
        self.calls = calls

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx == trainer.accumulate_grad_batches:
            self.calls.clear()


def _wire(stage, size, more, precision, inside, across):
    # After the first step, 5 batches of 3 micro-batches make 2 steps, the second from a short window.
    steps, passes = 2, 15
    options = {"pipeline_parallel_size": size, "sharding_stage": stage, "sharding_group_size": 2, **more}
    with traffic() as calls:
        data = regression(8 * 4 // size, rows=3)
        flags = {"accumulate_grad_batches": 3, "callbacks": [AfterFirstStep(calls)]}
        trainer = train(Square, data, {**options, "num_microbatches": 3}, precision, **flags)
    mesh, half = trainer.strategy._mesh, held(trainer.lightning_module) // 2
    assert sent(calls, mesh.shard_group) == ({inside}, (steps if stage == 1 else passes) * half * inside.itemsize)
    assert sent(calls, mesh.replicate_group) == (({across}, steps * half * across.itemsize) if across else (set(), 0))


REDUCTIONS = {
    "pipeline": (2, {}, "32-true", FP32, None),
    "bf16 reduction": (2, {"schedule": "zero_bubble_v", "all_reduce_dtype": "bf16"}, "32-true", BF16, None),
    "fp16 weights": (1, {}, "16-true", FP32, FP32),
    "bf16 gradients": (1, {"grad_dtype": "bf16"}, "bf16-true", BF16, BF16),
    "fp16 across groups": (1, {"all_reduce_dtype": "fp16", "reduce_scatter_dtype": "fp32"}, "16-mixed", FP32, FP16),
}


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_dtype_and_bytes_of_the_reductions(name, stage):
    launch(4, _wire, stage, *REDUCTIONS[name])


class Gauge(pl.Callback):
    """The bytes in use between steps, and at most in the backward passes after a fit's first."""

    def __init__(self):
        self.start, self.between, self.during = baseline(), 0, []

    def on_train_batch_end(self, trainer, model, *args):
        self.between = allocated() - self.start


def _formula(size, stage, precision, grad_dtype, release, expected):
    # The kernels for half precision are compiled for each shape, and kept.
    for batch in regression(rows=[1, 2]):  # A micro-batch, and the whole rows of the trial.
        Square(1, 640).bfloat16().training_step([part.bfloat16() for part in batch], 0).backward()
    options = {"pipeline_parallel_size": size, "sharding_stage": stage, "grad_dtype": grad_dtype}
    options.update(release_grads=release, bucket_cap_mb=1)
    data = regression(8 // size, rows=2)
    train(Square, data, options, precision)  # Process groups and caches are no cost of a parameter.
    gauge = Gauge()
    model = train(lambda: Square(8, 640), data, options, precision, callbacks=[gauge]).lightning_module
    assert held(model) < 1.1 * 8 * 640**2 / size
    found = gauge.between / held(model)
    assert 0.98 * expected < found < 1.1 * expected, found


@needs_glibc
@pytest.mark.parametrize(
    ("size", "stage", "precision", "grad_dtype", "release", "expected"),
    [
        (1, 0, "32-true", None, False, 16),
        (1, 1, "32-true", None, False, 8 + 8 / 4),
        (1, 2, "bf16-true", None, False, 2 + 16 / 4),
        (1, 1, "bf16-true", "bf16", False, 4 + 12 / 4),
        (2, 2, "32-true", None, False, 4 + 12 / 2),
        (2, 1, "bf16-true", None, False, 6 + 12 / 2),
        (2, 2, "bf16-true", "bf16", False, 2 + 14 / 2),
        (2, 1, "32-true", None, True, 4 + 8 / 2),
        (2, 2, "bf16-true", None, True, 2 + 12 / 2),
    ],
)
def test_bytes_held_between_steps_follow_the_formula(size, stage, precision, grad_dtype, release, expected):
    launch(4, _formula, size, stage, precision, grad_dtype, release, expected)


class Collector(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


class Scheduled(Stack):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _warnings(size, stage, precision):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logging.getLogger().addHandler(collector := Collector())
        options = {"pipeline_parallel_size": size, "sharding_stage": stage, "num_microbatches": 4}
        train(Scheduled, regression(12), options, precision, accumulate_grad_batches=2, gradient_clip_val=1.0)
        # Lightning's own use of a deprecated class of torch's is not ours to silence.
        messages = [str(found.message) for found in caught if "LeafSpec" not in str(found.message)]
        counts = Counter(messages + collector.messages)
        assert [message for message, count in counts.items() if count > 1] == []
        assert not any("lr_scheduler.step()" in message for message in counts)


@pytest.mark.parametrize(("size", "stage", "precision"), [(1, 2, "16-true"), (2, 1, "16-mixed"), (1, 1, "32-true")])
def test_a_healthy_run_repeats_no_warning(size, stage, precision):
    launch(2, _warnings, size, stage, precision)
