"""Training on CUDA comes out as in plain PyTorch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.fake_cuda.harness import launch_cuda
from tests.utils import internals
from tests.utils.cuda_training import (
    SCHEDULES,
    Tied,
    build,
    check_cuda_parity,
    cuda_parity,
    cuda_trainer,
    describe,
    fit_on_cuda,
    plain_weights,
    to,
    tokens,
)
from tests.utils.models import MODELS, Residual, Stack, regression
from tests.utils.precision import matches_plain, pairwise
from tests.utils.training import assert_same, loader, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]


@pytest.mark.parametrize("sync_recv", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule(schedule, sync_recv):
    options = {"pipeline_parallel_size": 2, "schedule": schedule, "sync_recv": sync_recv}
    launch_cuda(2, cuda_parity, Stack, regression(rows=[8, 16, 5]), options)


@pytest.mark.parametrize(
    ("stage", "layout"), [(0, "auto"), (0, "flat"), (1, "flat"), (1, "parameter"), (2, "flat"), (2, "parameter")]
)
def test_every_sharding_stage_and_layout(stage, layout):
    options = {"pipeline_parallel_size": 1, "sharding_stage": stage, "sharding_layout": layout, "bucket_cap_mb": 0.002}
    launch_cuda(2, cuda_parity, Stack, regression(6), options)


@pytest.mark.parametrize("stage", [1, 2])
def test_sharding_inside_groups(stage):
    options = {"pipeline_parallel_size": 1, "sharding_stage": stage, "sharding_group_size": 2, "bucket_cap_mb": 0.002}
    launch_cuda(4, cuda_parity, Stack, regression(12), options)


@pytest.mark.parametrize("offload", [False, True], ids=["", "offload"])
@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed"])
def test_one_rank(precision, offload):
    options = {"pipeline_parallel_size": 1, "offload_optimizer": offload}
    launch_cuda(1, matches_plain, Stack, regression(6), options, precision, accelerator="cuda")


COVER = pairwise(
    precision=["16-true", "bf16-true", "bf16-mixed", "16-mixed"],
    sharding_stage=[0, 1, 2],
    pipeline_parallel_size=[1, 2],
    sharding_layout=["flat", "parameter"],
    release_grads=[False, True],
    offload_optimizer=[False, True],
    activation_checkpointing=[False, True],
)


@pytest.mark.parametrize("setting", COVER, ids=describe)
def test_pairwise_cover_of_half_precisions_and_options(setting):
    options = dict(setting)
    precision, ranks = options.pop("precision"), 2 * options["pipeline_parallel_size"]
    arguments = partial(Stack, 2), regression(10), options, precision
    for plain in launch_cuda(ranks, matches_plain, *arguments, accumulate=2, accelerator="cuda"):
        assert plain.updates >= 2


def test_gradient_clipping():
    clip = partial(nn.utils.clip_grad_norm_, max_norm=0.1)
    options, flags = {"pipeline_parallel_size": 2}, {"gradient_clip_val": 0.1, "accelerator": "cuda"}
    for plain in launch_cuda(4, matches_plain, Stack, regression(6), options, "bf16-mixed", clip=clip, **flags):
        assert min(plain.norms) > 0.1


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet"])
def test_unchanged_models(name):
    make, data = MODELS[name]
    launch_cuda(2, cuda_parity, make, data(3), {"pipeline_parallel_size": 2})


def test_two_pipelines_with_tied_weights():
    launch_cuda(4, cuda_parity, Tied, tokens(6), {"pipeline_parallel_size": 2, "sharding_stage": 2})


class Padded(Stack):
    """Its micro-batches have unequal numbers of targets."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1].argmax(1).where(batch[0][:, 0] > -0.5, -100))


class Contrastive(Stack):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]) @ batch[1].T, torch.arange(len(batch[0]), device=self.device))


def stays_whole(make, accumulate):
    trainer = check_cuda_parity(make, regression(4), {"pipeline_parallel_size": 2}, accumulate_grad_batches=accumulate)
    return internals.why_batches_stay_whole(trainer) is not None


@pytest.mark.parametrize(("make", "whole", "accumulate"), [(Padded, False, 1), (Contrastive, True, 2)])
def test_batches_are_cut_only_where_that_is_exact(make, whole, accumulate):
    assert launch_cuda(2, stays_whole, make, accumulate) == [whole, whole]


class Normalized(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)


def sync_batch_norm(size, stage):
    make, batches, replicas = partial(Stack, 2, layer=Normalized), regression(6), dist.get_world_size() // size
    options = {"pipeline_parallel_size": size, "sharding_stage": stage}
    trainer = fit_on_cuda(build(make), batches, options, sync_batchnorm=True)
    steps = [batches[start : start + replicas] for start in range(0, len(batches), replicas)]
    joined = [tuple(map(torch.cat, zip(*step, strict=True))) for step in steps]
    assert_same(to("cpu", weights(trainer)), plain_weights(make, joined), build(make).state_dict())


@pytest.mark.parametrize(("size", "stage"), [(1, 2), (2, 1)])
def test_sync_batch_norm_equals_batch_norm_on_the_rows_of_all_replicas(size, stage):
    launch_cuda(2 * size, sync_batch_norm, size, stage)


class Evaluated(Stack):
    def __init__(self):
        super().__init__(depth=2)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def evaluate():
    batches, plain = regression(4), Evaluated()
    trainer = check_cuda_parity(Evaluated, batches, {"pipeline_parallel_size": 2})
    plain.load_state_dict(weights(trainer))
    model, own = trainer.lightning_module, loader(batches, dist.get_rank() // 2, 2)
    loss = torch.stack([plain.training_step(batch, 0) for batch in batches]).mean().item()
    assert trainer.callback_metrics["loss"].item() == pytest.approx(loss, rel=1e-5)
    assert trainer.test(model, own, verbose=False)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(to("cpu", trainer.predict(model, own)), [plain(inputs) for inputs, _ in own])


def test_validation_test_and_prediction():
    launch_cuda(4, evaluate)


class Resumed(Stack):
    def __init__(self):
        super().__init__(depth=2)

    def train_dataloader(self):
        strategy = self.trainer.strategy
        return loader(regression(4), strategy.data_parallel_rank, strategy.data_parallel_size)


def resume(options, precision):
    def run(epochs, path=None):
        trainer = cuda_trainer(options, precision=precision, max_epochs=epochs)
        trainer.fit(Resumed() if path else build(Resumed), ckpt_path=path)
        return trainer

    run(1).save_checkpoint("first.ckpt")
    actual, expected = weights(run(2, "first.ckpt")), weights(run(2))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if precision == "32-true":
        expected = plain_weights(Resumed, regression(4) * 2, 1, 2 // options["pipeline_parallel_size"])
        assert_same(to("cpu", actual), expected, build(Resumed).state_dict())


@pytest.mark.parametrize(
    ("precision", "kind", "size", "offload"),
    [
        ("32-true", "full", 2, False),
        ("32-true", "sharded", 1, True),
        ("bf16-true", "full", 1, True),
        ("16-true", "sharded", 2, False),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(precision, kind, size, offload):
    options = {"pipeline_parallel_size": size, "state_dict_type": kind, "offload_optimizer": offload}
    launch_cuda(2, resume, {**options, "num_microbatches": 1}, precision)
