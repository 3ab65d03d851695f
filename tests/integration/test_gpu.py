"""Training on CUDA. Every case also runs on the CPU, which proves the test's own code where there is no GPU."""

import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision

from lightning_pp import PipelineShardingStrategy
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, gpt2, regression, text
from tests.utils.training import QUIET, assert_same, loader, reference, weights

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


def on(gpus):
    """Runs a test on the CPU, and on CUDA if there are `gpus` devices."""
    enough = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
    return pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, enough])])


def new_trainer(kind, options, *, shared=False, precision="32-true", **flags):
    """Lightning starts the process group, as it does for a user: NCCL, or gloo if the ranks have one `shared` GPU."""
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    devices = [torch.device("cpu") if kind == "cpu" else torch.device(kind, 0 if shared else i) for i in range(world)]
    backend = "gloo" if shared else None
    strategy = PipelineShardingStrategy(**options, parallel_devices=devices, process_group_backend=backend, timeout=120)
    if (kind, precision) == ("cpu", "16-mixed"):  # Lightning would turn the name into bf16-mixed.
        flags["plugins"] = [MixedPrecision(precision, kind)]
    else:
        flags["precision"] = precision
    flags = {**QUIET, "max_epochs": 1, "use_distributed_sampler": False, **flags}
    return pl.Trainer(strategy=strategy, accelerator=kind, devices="auto" if kind == "cuda" else world, **flags)


class Validated(Stack):
    def __init__(self):
        super().__init__(depth=8)

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.training_step(batch, batch_idx), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def build(make):
    pl.seed_everything(0, verbose=False)
    return make()


def to(device, batches):
    return torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), batches)


class Skips(pl.Callback):
    """Notes the batches whose update an overflow has skipped, which halves the loss scale."""

    def __init__(self):
        self.indices = set()

    def on_before_optimizer_step(self, trainer, *_):
        self.scale = trainer.strategy.loss_scale

    def on_train_batch_end(self, trainer, module, output, batch, index):
        if trainer.strategy.loss_scale < self.scale:
            self.indices.add(index)


def train(kind, make, batches, options, **flags):
    """The weights after `fit`, and those of plain PyTorch in float32 on the same device."""
    skips, model = Skips(), build(make)
    trainer = new_trainer(kind, {"num_microbatches": 4, **options}, callbacks=[skips], **flags)
    size = options["pipeline_parallel_size"]
    replica, replicas = int(os.environ["RANK"]) // size, trainer.world_size // size
    data = loader(batches, replica, replicas)
    trainer.fit(model, data, data if make is Validated else None)
    device = trainer.strategy.root_device
    assert device.type == kind
    assert dist.get_backend() == ("nccl" if kind == "cuda" and not flags.get("shared") else "gloo")
    applied = [batch for index, batch in enumerate(batches) if index // replicas not in skips.indices]
    expected = reference(build(make).to(device), to(device, applied), 4, replicas)
    return to("cpu", weights(trainer)), to("cpu", dict(expected)), trainer


def check_exact(kind, make, batches, options, **flags):
    actual, expected, _ = train(kind, make, batches, options, **flags)
    assert_same(actual, expected, build(make).state_dict())


def check_half(kind, precision, options, **flags):
    """The update, not only the weights, is float32's to within half precision's rounding."""
    actual, expected, trainer = train(kind, Validated, regression(8), options, precision=precision, **flags)
    initial = build(Validated).state_dict()
    ours, theirs = (torch.cat([(w[n].float() - initial[n]).flatten() for n in initial]) for w in (actual, expected))
    assert trainer.strategy.loss_scale > 1
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def run(world, body, *args, **kwargs):
    return launch(world, body, *args, init=False, limit=280, **kwargs)


@on(1)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("precision", ["16-true", "16-mixed"])
def test_one_rank_in_half_precision(kind, precision, offload):
    run(1, check_half, kind, precision, {"pipeline_parallel_size": 1, "offload_optimizer": offload})


@on(1)
@pytest.mark.parametrize("option", ["offload_optimizer", "release_grads"])
def test_one_rank_with_offload_or_released_gradients(kind, option):
    run(1, check_exact, kind, Validated, regression(4), {"pipeline_parallel_size": 1, option: True})


@on(1)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_a_pipeline_whose_ranks_share_a_device(kind, schedule):
    run(2, check_exact, kind, gpt2, text(3), {"pipeline_parallel_size": 2, "schedule": schedule}, shared=True)


@on(1)
@pytest.mark.parametrize("stage", [1, 2])
def test_replicas_that_share_a_device(kind, stage):
    options = {"pipeline_parallel_size": 1, "sharding_stage": stage}
    run(2, check_exact, kind, Validated, regression(4), options, shared=True)


@on(2)
@pytest.mark.parametrize("sync_recv", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule(kind, schedule, sync_recv):
    options = {"pipeline_parallel_size": 2, "schedule": schedule, "sync_recv": sync_recv}
    run(2, check_exact, kind, Validated, regression(rows=[8, 16, 5]), options)


@on(2)
@pytest.mark.parametrize(
    ("stage", "layout"), [(0, "auto"), (1, "flat"), (1, "parameter"), (2, "flat"), (2, "parameter")]
)
def test_every_sharding_stage_and_layout(kind, stage, layout):
    options = {"pipeline_parallel_size": 1, "sharding_stage": stage, "sharding_layout": layout, "bucket_cap_mb": 0.002}
    run(2, check_exact, kind, Validated, regression(4), options)


@on(2)
def test_a_pipeline_in_half_precision(kind):
    run(2, check_half, kind, "16-true", {"pipeline_parallel_size": 2})


@on(4)
@pytest.mark.parametrize(
    "options", [{"pipeline_parallel_size": 4}, {"pipeline_parallel_size": 2, "sharding_stage": 2}], ids=["4x1", "2x2"]
)
def test_four_ranks_with_tied_weights(kind, options):
    run(4, check_exact, kind, gpt2, text(4), options)


def _several_trainers(kind):
    for schedule in ("1f1b", "zero_bubble_v"):
        check_exact(kind, Validated, regression(2), {"pipeline_parallel_size": 2, "schedule": schedule})


@on(2)
def test_a_second_trainer_uses_the_first_ones_process_group(kind):
    run(2, _several_trainers, kind)


class Breaking(Residual):
    calls = 0

    def forward(self, x):
        Breaking.calls += 1
        if Breaking.calls > 10 and dist.get_rank() == 1:
            raise ValueError("this block is broken")
        return super().forward(x)


def break_down(kind, size):
    with pytest.raises((ValueError, RuntimeError), match="this block is broken"):
        new_trainer(kind, {"pipeline_parallel_size": size}).fit(Stack(layer=Breaking), loader(regression(8)))


@on(2)
@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
def test_an_error_on_one_rank_reaches_the_other(kind, size):
    launch(2, break_down, kind, size, init=False, limit=100)  # Sooner than the strategy's timeout.
