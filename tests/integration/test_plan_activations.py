"""`plan` with a batch: the activations, and the bytes between nodes."""

import ctypes
import gc
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp import PipelineError, plan
from lightning_pp.cli import main
from tests.integration.test_plan_command import Allocations
from tests.utils import models
from tests.utils.harness import launch
from tests.utils.projects import YAML, Rows, write
from tests.utils.training import fit

ROWS, WIDTH = 1 << 24, 64
ROW = 4 * WIDTH
"""The bytes of one row of an activation."""


class Chain(models.Trained):
    """Each block keeps its two results for the backward pass."""

    def __init__(self, depth=8):
        super().__init__()
        pairs = ([nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()] for _ in range(2 * depth))
        self.layers = nn.Sequential(*(nn.Sequential(*next(pairs), *next(pairs)) for _ in range(depth)))

    def training_step(self, batch, batch_idx):
        return self.layers(batch).mean()


def activations(model=None, rows=ROWS, **options):
    """In tensors of the whole batch's size."""
    result = plan(model or Chain(), batch=f"{rows}x{WIDTH}", **options)
    return [rank.activations / (rows * ROW) for rank in result.ranks]


@pytest.mark.torch_versions
def test_activations_by_arithmetic_and_without_allocating():
    with Allocations() as allocations:
        # The batch, 16 results, and the gradient on each side of the last one.
        assert activations(devices=1) == pytest.approx([1 + 16 + 2], abs=0.01)
    assert allocations.largest <= 1 << 20
    # The batch, the inputs of 7 blocks, the last block's 2 results again, and two gradients.
    assert activations(devices=1, activation_checkpointing=True) == pytest.approx([1 + 7 + 2 + 2], abs=0.01)
    assert activations(devices=1, precision="bf16-true") == pytest.approx([19 / 2], abs=0.01)


def test_a_schedule_holds_its_microbatches():
    gpipe, one_by_one = (activations(devices=2, num_microbatches=8, schedule=name) for name in ("gpipe", "1f1b"))
    # For each: 8 results, and on the first rank the message, on the second what it received.
    assert [a - b for a, b in zip(gpipe, one_by_one, strict=True)] == pytest.approx([6 * 9 / 8, 7 * 9 / 8], abs=0.01)


def test_release_grads_counts_where_one_pass_makes_the_gradients():
    sizes = {"devices": 1, "rows": WIDTH}  # A weight is as large as an activation.
    kept = activations(**sizes)[0]
    assert kept - activations(**sizes, release_grads=True)[0] > 14
    assert activations(**sizes, release_grads=True, accumulate_grad_batches=2)[0] == kept


def test_stage_2_has_no_buckets_before_a_backward_pass():
    def total(stage, **options):
        options = {"devices": 2, "pipeline_parallel_size": 1, "bucket_cap_mb": 2 * weight / 2**20, **options}
        return plan(Chain(), batch=f"{1 << 16}x{WIDTH}", sharding_stage=stage, **options).ranks[0].total / weight

    # Half of the 16 gradients are gone. The peak is at the last layer, before the first bucket.
    weight = ROW * WIDTH
    assert total(2) - total(1) == pytest.approx(-8, abs=0.01)
    # The second micro-batch finds the first one's buckets.
    assert total(2, num_microbatches=2) - total(1, num_microbatches=2) == pytest.approx(-8 + 3 * 2, abs=0.01)


class Transformer(models.Trained):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        layer = nn.TransformerEncoderLayer(width, 2, 8 * width, dropout=0.0, activation="gelu", batch_first=True)
        self.body = nn.TransformerEncoder(layer, 4)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.body(self.embed(batch))).flatten(0, 1), batch.flatten())


class Convolutional(models.Trained):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(16 if i else 1, 16, 1), nn.BatchNorm2d(16), nn.SiLU()) for i in range(8))
        )

    def training_step(self, batch, batch_idx):
        return self.layers(batch).mean()


def make_batch(kind, rows):
    return torch.ones(rows, 64, dtype=torch.long) if kind is Transformer else torch.rand(rows, 1, 32, 32)


def resident(key):
    return next(int(line.split()[1]) << 10 for line in Path("/proc/self/status").open() if line.startswith(key))


def measure_peak(kind, rows, options):
    ctypes.CDLL(None).mallopt(-3, 128 << 10)  # M_MMAP_THRESHOLD, so that a freed tensor is no longer resident.
    fit(kind(), [make_batch(kind, 8)], options)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    fit(kind(), [make_batch(kind, rows)] * 2, options)
    return resident("VmHWM") - before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's peak of resident memory")
@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [(Transformer, 384, {"schedule": "zero_bubble_v", "num_microbatches": 4}), (Convolutional, 128, {})],
)
def test_the_total_is_within_15_percent_of_a_measured_peak(kind, rows, options):
    options = {"pipeline_parallel_size": 2, **options}
    ranks = plan(kind(), [make_batch(kind, rows)], accelerator="cpu", devices=2, **options).ranks
    assert [rank.total for rank in ranks] == pytest.approx(launch(2, measure_peak, kind, rows, options), rel=0.15)


def test_a_gpu_keeps_no_attention_matrix_for_dropout():
    model = Transformer()
    for layer in model.body.layers:
        layer.self_attn.dropout = 0.1
    on_gpu, on_cpu = (
        plan(model, batch="1x4096:int64", devices=1, accelerator=name).ranks[0] for name in ("gpu", "cpu")
    )
    assert on_gpu.activations == plan(Transformer(), batch="1x4096:int64", devices=1).ranks[0].activations
    assert on_cpu.activations - on_gpu.activations > 4 * 2 * 4096**2 * 4


class Routing(Chain):
    """It reads values in the ways that steps do."""

    def training_step(self, batch, batch_idx):
        x, mask = batch
        x = self.layers[0](x)
        assert mask.all() and torch.isfinite(x).all()
        choices = x[:, :2].argmax(1)
        loss = sum(self.layers[1 + i](x[choices == i]).sum() for i in choices.unique().tolist())
        self.log("loss", loss.item())
        return None if loss.isnan() else {"loss": loss}


@pytest.mark.torch_versions
def test_a_step_that_reads_values():
    (rank,) = plan(Routing(3), batch=f"{1 << 16}x{WIDTH},{1 << 16}:bool", devices=1).ranks
    assert 6 < rank.activations / (ROW << 16) < 9


class Contrastive(Chain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.layers(batch) @ batch.T, torch.arange(len(batch)))


@pytest.mark.parametrize(
    ("kind", "batch", "words"),
    [(Convolutional, "64x1x256x256", "has batch norm"), (Contrastive, f"65536x{WIDTH}", "pairs rows")],
)
def test_batches_that_will_stay_whole_are_planned_whole(kind, batch, words):
    result = plan(kind(), batch=batch, devices=2)
    assert words in " ".join(str(result).split())
    assert result.ranks == plan(kind(), batch=batch, devices=2, num_microbatches=1).ranks


class TwoOptimizers(Chain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch, 0))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Muon(self.layers[:4].parameters()), torch.optim.AdamW(self.layers[4:].parameters())


def test_stage_3_divides_frozen_weights_too_and_gathers_two_blocks():
    model = Chain()
    model.layers[:4].requires_grad_(False)
    result = plan(model, devices=2, num_nodes=2, pipeline_parallel_size=1, sharding_stage=3)
    assert [size / (WIDTH * ROW) for size in result.ranks[0][:4]] == [16 / 4, 8 / 4, 8 / 4, 4 + 4]
    # Two links of the ring cross. Each carries three quarters of the gradients, and of the weights twice.
    assert result.cross_node_bytes["pipeline_first"] == 2 * 3 / 4 * (8 + 2 * 16) * WIDTH * ROW


def test_manual_optimization_with_two_optimizers():
    result = plan(TwoOptimizers(), batch=f"{ROWS}x{WIDTH}", devices=1)
    assert "Muon and AdamW" in str(result)
    assert result.ranks[0].optimizer == pytest.approx((8 + 2 * 8) * WIDTH * ROW, rel=1e-3)
    assert result.ranks[0].activations / (ROWS * ROW) == pytest.approx(19, abs=0.01)


def test_recommendations_take_the_activations_into_account():
    options = {"batch": f"{ROWS}x{WIDTH}", "devices": 2, "pipeline_parallel_size": 1}
    for tensors, expected in [(25, set()), (18, {"pipeline_parallel_size"}), (5.5, {"activation_checkpointing"})]:
        result = plan(Chain(), memory=int(tensors * ROWS * ROW), **options)
        assert result.fits and expected <= set(result.recommended) and bool(expected) == bool(result.recommended)
        followed = plan(Chain(), **{**options, **result.recommended})
        assert max(rank.total for rank in followed.ranks) <= 0.8 * tensors * ROWS * ROW
    assert plan(Chain(2), memory=ROWS * ROW // 4, **options).fits is False


@pytest.mark.parametrize(("stage", "reductions"), [(1, 1), (2, 4)])
def test_bytes_between_nodes(stage, reductions):
    options = {"pipeline_parallel_size": 2, "num_microbatches": 4, "schedule": "1f1b", "sharding_stage": stage}
    result = plan(Chain(), batch=f"1024x{WIDTH}", devices=2, num_nodes=2, **options)
    # Two replicas send each other half of every gradient and of every weight. Or, in each, the batch, one activation
    # and its gradient cross.
    expected = {"pipeline_first": (reductions + 1) * 16 * WIDTH * ROW, "replica_first": 2 * 3 * 1024 * ROW}
    assert result.cross_node_bytes == expected and "pipeline_first (as configured)" in str(result)
    assert set(plan(Chain(), devices=4, **options).cross_node_bytes.values()) == {0}


def test_sharding_groups_inside_nodes_send_only_their_shards():
    options = {"pipeline_parallel_size": 1, "sharding_stage": 2, "sharding_group_size": 4, "all_reduce_dtype": "bf16"}
    result = plan(Chain(), devices=4, num_nodes=2, accumulate_grad_batches=8, **options)
    assert set(result.cross_node_bytes.values()) == {2 * 16 * WIDTH * ROW // 2}


def test_data_and_shapes_give_the_same_plan(tmp_path, capsys):
    path = str(write(tmp_path, YAML))
    expected = plan(path)
    assert all(rank.activations for rank in expected.ranks)
    assert plan(path, Rows()) == plan(path, batch=(torch.empty(8, 8, device="meta"), torch.ones(8, 2))) == expected
    assert main(["plan", path, "--batch", "8x8, 8 X 2:torch.Float32"]) == 0
    assert capsys.readouterr().out == f"{expected}\n"


def test_a_loader_that_divides_by_the_replicas():
    class Dividing(Chain):
        def train_dataloader(self):
            strategy = self.trainer.strategy
            return [torch.ones(24, WIDTH).chunk(strategy.data_parallel_size)[strategy.data_parallel_rank]]

    assert "batches of 8 row(s)" in str(plan(Dividing(2), devices=6, pipeline_parallel_size=2))


class Missing(pl.LightningDataModule):
    def prepare_data(self):
        raise AssertionError

    def setup(self, stage):
        Path("corpus.bin").read_bytes()


def test_data_that_is_out_of_reach(tmp_path):
    text = YAML.replace("tests.utils.projects.Rows\n  init_args:\n    batch_size: 8", f"{__name__}.Missing")
    result = plan(write(tmp_path, text))
    assert not result.ranks[0].activations and all(word in str(result) for word in ("corpus.bin", "--batch"))
    with pytest.raises(PipelineError, match=r"corpus\.bin"):
        plan(Chain(), Missing(), devices=2)


@pytest.mark.parametrize("batch", ["", "8,", "8x0", "8x-1", "8:integer", "8:nn", "a=8,8", "a=8,a=8", "[8, 64]"])
def test_shapes_that_cannot_be_read(batch):
    with pytest.raises(ValueError, match="64x3x224x224,64:int64"):
        plan(Chain(), batch=batch, devices=1)


def test_a_batch_that_the_step_cannot_take():
    with pytest.raises(PipelineError, match=r"`training_step` fails.*test_plan_activations.py, line"):
        plan(Chain(), batch="8x3", devices=1)
