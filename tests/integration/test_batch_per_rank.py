"""With a batch for each rank, training comes out as under stock DDP on the same ranks."""

import contextlib
import io
import itertools
import random
from collections import deque
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
import webdataset
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_pp import PipelineShardingStrategy, UnsupportedError, check, plan
from lightning_pp.errors import PipelineError
from lightning_pp.pipeline.schedules import SCHEDULES
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils import models
from tests.utils.harness import Failure, launch
from tests.utils.like_ddp import Noting, fit, like_ddp, run, table
from tests.utils.models import regression
from tests.utils.training import assert_same, loader, make_trainer

pytestmark = pytest.mark.usefixtures("shared_workers")


def normalised(width):
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.Tanh())


class Validating(Noting):
    def validation_step(self, batch, batch_idx):
        self.notes.append(loss := self.loss(batch))
        self.log("validation", loss, sync_dist=True)


class Contrastive(Noting):
    def loss(self, batch):
        logits = F.normalize(self(batch[0])) @ batch[1].T
        return F.cross_entropy(logits, torch.arange(len(logits)))


class Masked(Noting):
    def loss(self, batch):
        mask = batch[1] > -0.8
        return (self(batch[0]) - batch[1])[mask].square().sum() / mask.sum()


class Drawing(Validating):
    """From all generators, in several stages, and again when it recomputes."""

    def __init__(self):
        super().__init__(layer=lambda width: nn.Sequential(nn.Linear(width, width), nn.Dropout(0.3), nn.Tanh()))

    def setup(self, stage):
        self.generator = torch.Generator().manual_seed(self.global_rank)
        self.numbers = np.random.default_rng(self.global_rank)

    def forward(self, x):
        x = self.first(x + 0.1 * torch.randn_like(x)) * random.uniform(0.9, 1.1)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) + 0.1 * self.numbers.random()
        noise = torch.randn(x.shape, generator=self.generator) + torch.empty(x.shape).normal_()
        return self.head(x + 0.1 * noise) * np.random.uniform(0.9, 1.1)


class Seeding(Drawing):
    def training_step(self, batch, batch_idx):
        torch.manual_seed(100 * self.global_rank + batch_idx)
        return self.loss(batch)


class Carrying(Validating):
    """State from batch to batch: set, changed in place, and changed by hooks."""

    def __init__(self):
        super().__init__()
        self.hidden, self.total, self.count, self.by_parity = None, torch.zeros(()), 0, {}

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1 + 0.1 * float(batch[0].mean())

    def loss(self, batch):
        x = self.first(batch[0])
        if self.hidden is not None:
            x = x + self.hidden[0] + self.hidden[1]
        for layer in self.layers:
            x = layer(x)
        self.hidden = 0.1 * x.detach().mean(0), 0.1 * x.detach().amax(0)
        loss = F.mse_loss(self.head(x), batch[1])
        self.total += loss.detach()
        self.count += 1 + int(loss > 1)
        self.by_parity[self.count % 2] = self.by_parity.get(self.count % 2, 0) + loss.detach()
        return loss * getattr(self, "weight", 1) / (1 + self.total / self.count)

    def on_train_epoch_end(self):
        self.notes.append((self.total.clone(), self.count, dict(self.by_parity)))
        self.total.data.zero_()
        self.hidden = None


class Queued(Validating):
    """A large buffer that steps read and write, and one that counts in validation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(40_000, 2))
        self.register_buffer("seen", torch.zeros(()))

    def loss(self, batch):
        output = self(batch[0])
        loss = F.mse_loss(output + self.queue[:8].mean(0), batch[1])
        if self.training:
            self.queue.copy_(torch.cat([output.detach(), self.queue[: -len(output)]]))
        self.seen += batch[1].sum()
        return loss

    def on_validation_epoch_end(self):
        self.notes.append(self.seen.clone())


class Codebook(nn.Linear):
    """A block that reads what it has written to its buffer."""

    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, x):
        if self.training:
            self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x - self.centre).tanh()


class Measuring(Noting):
    def __init__(self):
        super().__init__()
        self.error, self.rows = torchmetrics.MeanAbsoluteError(), torchmetrics.CatMetric()
        self.in_hook = torchmetrics.SumMetric()
        self.several = torchmetrics.MetricCollection(
            [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()]
        )

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.notes.append((self.error(output, batch[1]).detach(), self.rows(batch[1][:, 0]), self.global_rank))
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("own", output.mean())
        self.log("all", output.mean(), sync_dist=True)
        return {"loss": F.mse_loss(output, batch[1]), "output": output.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.in_hook.update(outputs["output"].sum())
        dist.all_reduce(total := batch[0].sum())
        self.notes.append((outputs, batch, total, self.all_gather(batch[1][0]), dict(self.trainer.callback_metrics)))

    def on_train_epoch_end(self):
        self.notes.append((self.rows.compute(), self.in_hook.compute(), self.trainer.estimated_stepping_batches))
        self.rows.reset()

    def validation_step(self, batch, batch_idx):
        self.several.update(self(batch[0]), batch[1])
        self.log_dict(self.several)


class CallingInHooks(Noting):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.notes.append(self(batch[0] + torch.rand(1)).detach())


class Clamping(Noting):
    """Gradient hooks see each rank's gradient before it is averaged."""

    def on_fit_start(self):
        self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))

    def loss(self, batch):
        output = self(batch[0])
        output.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return F.mse_loss(output, batch[1])


class Scheduled(Noting):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Scaled(nn.Linear):
    """A block that other ranks do not look into, and whose output depends on the rank."""

    def __init__(self, width):
        super().__init__(width, width)
        self.factors = [1.0]

    def forward(self, x):
        return super().forward(x).tanh() * self.factors[0] + 0.1 * dist.get_rank()


class Listing(Validating):
    """Lists of numbers: filled by a hook, and by the step."""

    def __init__(self):
        super().__init__(layer=Scaled)
        self.recent = deque([1.0], maxlen=3)

    def on_train_batch_start(self, batch, batch_idx):
        for layer in self.layers if batch_idx else ():
            layer.factors[0] = random.uniform(0.5, 1.5)

    def training_step(self, batch, batch_idx):
        self.recent.append((loss := self.loss(batch)).item())
        return loss / max(self.recent)


MODULES = {
    "batch norm": partial(Validating, layer=normalised),
    "contrastive": Contrastive,
    "masked": Masked,
    "drawing": Drawing,
    "seeding": Seeding,
    "carrying": Carrying,
    "queued": Queued,
    "codebook": partial(Validating, layer=Codebook),
    "measuring": Measuring,
    "calling in hooks": CallingInHooks,
    "clamping": Clamping,
    "scheduled": Scheduled,
    "listing": Listing,
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    launch(2, like_ddp, MODULES[name], own_seeds=True)


@pytest.mark.parametrize("name", ["batch norm", "queued", "codebook", "scheduled"])
def test_accumulation_with_validation_inside_a_window(name):
    launch(2, like_ddp, MODULES[name], accumulate_grad_batches=4, val_check_interval=3, gradient_clip_val=0.5)


class Everything(Carrying):
    def __init__(self):
        super().__init__()
        dropping = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))
        self.layers.extend([normalised(8), Codebook(8), dropping, normalised(8)])


class Busy(Drawing):
    def __init__(self):
        super().__init__()
        self.layers.extend([nn.Linear(8, 8), nn.Linear(8, 8)])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(schedule):
    launch(3, like_ddp, Busy, options={"schedule": schedule, "activation_checkpointing": True}, max_epochs=1)


@pytest.mark.parametrize("stage", [1, 2])
def test_replicas_of_pipelines(stage):
    options = {"pipeline_parallel_size": 2, "sharding_stage": stage}
    launch(4, like_ddp, Everything, options=options, own_seeds=True, accumulate_grad_batches=2)


def test_without_a_pipeline():
    launch(2, like_ddp, Measuring, options={"pipeline_parallel_size": 1})


def fit_text(trainer, model):
    trainer.fit(model, loader(models.text(6), dist.get_rank(), dist.get_world_size()))


def test_a_language_model_with_dropout_whose_ranks_have_different_lengths():
    launch(2, like_ddp, partial(models.gpt2, resid_pdrop=0.1, attn_pdrop=0.1), fit_text, own_seeds=True)


def close_to_ddp(precision):
    exact, _ = run(Noting, fit, None)
    (stock, _), (ours, _) = run(Noting, fit, None, precision=precision), run(Noting, fit, {}, precision=precision)
    return [max((state[name].float() - exact[name]).abs().max() for name in exact) for state in (ours, stock)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_half_precision_is_as_near_to_full_precision_as_ddps(precision):
    ours, stock = launch(2, close_to_ddp, precision)[0]
    assert 0 < ours <= 1.5 * stock


class Graph:
    def __init__(self, nodes):
        generator = torch.Generator().manual_seed(nodes)
        self.x, self.y = torch.randn(nodes, 8, generator=generator), torch.randn(nodes, 2, generator=generator)
        self.edges = torch.randint(nodes, (2, 3 * nodes), generator=generator)


class OnGraphs(Noting):
    def training_step(self, graph, batch_idx):
        x = self.first(graph.x)
        for layer in self.layers:
            x = layer(x).index_add(0, graph.edges[0], 0.1 * x[graph.edges[1]])
        return F.mse_loss(self.head(x), graph.y)


def fit_graphs(trainer, model):
    trainer.fit(model, DataLoader([Graph(nodes) for nodes in range(3, 11)], batch_size=None))


def test_batches_that_cannot_be_cut():
    launch(2, like_ddp, OnGraphs, fit_graphs)


class DividedStream(IterableDataset):
    def __init__(self, count, loaded):
        self.batches, self.loaded = regression(count, 4), loaded

    def __iter__(self):
        for index in range(dist.get_rank(), len(self.batches), dist.get_world_size()):
            self.loaded.append(index)
            yield self.batches[index]


def fit_streams(trainer, model):
    training, validation = (DataLoader(DividedStream(n, loaded := []), batch_size=None) for n in (8, 9))
    trainer.fit(model, training, validation)
    return loaded


def fit_webdataset(trainer, model):
    batches = regression(8, 4)
    for shard in range(4) if dist.get_rank() == 0 else ():
        with webdataset.TarWriter(f"shard-{shard}.tar") as writer:
            for index in (2 * shard, 2 * shard + 1):
                writer.write(
                    {"__key__": str(index), "x.npy": batches[index][0].numpy(), "y.npy": batches[index][1].numpy()}
                )
    dist.barrier()
    data = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node)
    trainer.fit(model, DataLoader(data.decode().to_tuple("x.npy", "y.npy"), batch_size=None), table(8))


def fit_with_own_sampler(trainer, model):
    data = table().dataset
    trainer.fit(model, DataLoader(data, 4, sampler=DistributedSampler(data, seed=3)), table(8))
    return trainer.strategy.distributed_sampler_kwargs


class Uneven(Noting):
    def __init__(self):
        super().__init__()
        self.rows = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.notes.append((batch_idx, dataloader_idx, self.loss(batch)))
        self.rows.update(len(batch[0]))

    def on_validation_epoch_end(self):
        self.notes.append(self.rows.compute())

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def validate_unevenly(trainer, model):
    counts = [(3, 12), (14, 1)][dist.get_rank()]
    return [trainer.validate(model, [loader(regression(n, seed=n)) for n in counts], verbose=False) for _ in range(2)]


class Writer(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        model.notes.append((prediction, batch_indices))

    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        model.notes.append((predictions, batch_indices))


def predict(trainer, model):
    return trainer.predict(model, table(41))


@pytest.mark.parametrize("program", [fit_streams, fit_webdataset, fit_with_own_sampler, validate_unevenly, predict])
def test_ways_to_load_data(program):
    launch(2, like_ddp, Uneven, program)


def writer(interval):
    return [Writer(interval)]


@pytest.mark.parametrize("interval", ["batch", "epoch"])
def test_each_rank_writes_its_own_predictions(interval):
    assert all(launch(2, like_ddp, Uneven, predict, callbacks=partial(writer, interval)))


class Talking(Noting):
    def on_train_start(self):
        self.file = open(f"kept-{self.global_rank}", "w")  # noqa: SIM115

    def training_step(self, batch, batch_idx):
        line = f"{self.global_rank} {float(batch[0].sum()):.3f}"
        print(line)
        torch.save(line, f"saved-{dist.get_rank()}")
        self.file.write(line)
        with open(f"opened-{self.global_rank}", "a") as file:
            file.write(line)
        return self.loss(batch)


def fit_and_listen(trainer, model):
    with contextlib.redirect_stdout(io.StringIO()) as heard:
        fit(trainer, model)
    model.file.close()
    dist.barrier()
    paths = [Path(f"{name}-{dist.get_rank()}") for name in ("kept", "opened")]
    texts = [path.read_text() for path in paths]
    paths[1].unlink()
    return heard.getvalue(), texts, torch.load(f"saved-{dist.get_rank()}")


def test_a_step_prints_and_writes_once():
    launch(2, like_ddp, Talking, fit_and_listen)


def resume_from_ddp():
    make = MODULES["batch norm"]

    def first_part(trainer, model):
        fit(trainer, model)
        trainer.save_checkpoint("ddp.ckpt")

    def second_part(trainer, model):
        trainer.fit(model, table(), table(8), ckpt_path="ddp.ckpt")

    run(make, first_part, None, max_steps=8)
    like_ddp(make, second_part, max_epochs=3)


def test_a_checkpoint_of_ddp_from_the_middle_of_an_epoch():
    launch(2, resume_from_ddp)


def by_alias():
    expected, _ = run(Contrastive, fit, None)
    pl.seed_everything(0, verbose=False)
    fit(trainer := make_trainer(strategy="pp_sharding_ddp", max_epochs=2), model := Contrastive())
    held = sum(not is_placeholder(parameter) for parameter in model.parameters()) / len(expected)
    with trainer.strategy.full_weights():
        assert_same(model.state_dict(), expected)
    return trainer.strategy.data_parallel_rank, trainer.strategy.data_parallel_size, 0.3 < held < 0.7


def test_the_alias_divides_the_model_and_makes_every_rank_a_replica():
    assert launch(2, by_alias) == [(0, 2, True), (1, 2, True)]


class Gathering(Noting):
    def loss(self, batch):
        return self.all_gather(self(batch[0]), sync_grads=True).square().mean()


class Averaging(Noting):
    def loss(self, batch):
        self.layers[0].up.weight.data.lerp_(self.layers[0].up.weight.data.flip(0), 0.1)
        return super().loss(batch)


class Computing(Measuring):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.log("so far", self.error.compute())
        return output


class Remembering(Noting):
    def loss(self, batch):
        loss = super().loss(batch)
        self.notes.append(loss.detach())
        return loss / torch.stack(self.notes).mean()


class Counting(Noting):
    def __init__(self):
        super().__init__()
        self.counts = [torch.zeros(())]

    def loss(self, batch):
        self.counts[0].add_(1)
        return super().loss(batch)


class Iterating(Noting):
    def on_train_start(self):
        self.extra = itertools.cycle(regression())

    def loss(self, batch):
        return super().loss(batch) + super().loss(next(self.extra))


class WatchingBackward(Noting):
    def loss(self, batch):
        output = self(batch[0])
        output.register_hook(lambda gradient: self.notes.append(gradient.norm()))
        return F.mse_loss(output, batch[1])


def synchronised():
    return nn.SyncBatchNorm.convert_sync_batchnorm(Noting(layer=normalised))


class WritingOnRankZero(Noting):
    def setup(self, stage):
        self.writer = io.BytesIO() if self.global_rank == 0 else None

    def loss(self, batch):
        if self.global_rank == 0:
            self.writer.write(b"step")
        return super().loss(batch)


SETTINGS = {"factor": 1.0}


class Configured(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.activation, self.masks = torch.tanh, [torch.ones(width)]

    def forward(self, x):
        return self.activation(super().forward(x)) * self.masks[0] * SETTINGS["factor"]


class Configuring(Noting):
    """After the first step, a hook changes what blocks use. The ranks differ if `apart` names it."""

    def __init__(self, apart=None):
        super().__init__(layer=Configured)
        self.apart, SETTINGS["factor"] = apart, 1.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        odd = {self.apart: self.global_rank}
        SETTINGS["factor"] = 0.9 + odd.get("global", 0)
        self.layers[0].activation = [torch.sin, torch.cos][odd.get("function", 0)]
        self.layers[0].masks[0] = torch.full((8,), 0.5 + odd.get("list", 0))


def test_hooks_may_change_blocks_alike_on_all_ranks():
    launch(2, like_ddp, Configuring, max_epochs=1)


class ReadingGradients(Noting):
    """Under DDP, each rank has a gradient of its own until the window's last batch."""

    def read(self):
        try:
            self.notes.append(float(self.head.weight.grad.norm()) > 0)
        except PipelineError as error:
            self.notes.append("on_before_optimizer_step" in str(error) and "refused")

    def on_before_backward(self, loss):
        if self.notes:
            self.read()

    def on_after_backward(self):
        self.read()


def read_gradients_in_a_window():
    return run(ReadingGradients, fit, {}, accumulate_grad_batches=2, max_steps=1)[1][1]


def test_the_ranks_summed_gradients_are_not_shown_as_one_ranks():
    assert launch(2, read_gradients_in_a_window) == [["refused", "refused", True]] * 2


def fit_ours(make):
    run(make, fit, {})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Gathering, "calls `distributed.all_gather`"),
        (Averaging, "changes `self.layers.0.up.weight`"),
        (Computing, "calls `MeanAbsoluteError.compute`"),
        (Remembering, "in `stack` that differs between the ranks"),
        (Counting, "changes a tensor older than itself in place"),
        (Iterating, "reads from `self.extra`"),
        (WatchingBackward, "`self.notes` is changed in the backward pass"),
        (WritingOnRankZero, "needs what only rank 0 has"),
        (partial(Configuring, "global"), "Put what differs between the ranks"),
        (partial(Configuring, "function"), "Put what differs between the ranks"),
        (partial(Configuring, "list"), "that differs between the ranks"),
        (synchronised, "SyncBatchNorm"),
    ],
)
def test_what_cannot_equal_ddp_is_refused(make, cause):
    for result in launch(2, fit_ours, make, may_fail=True):
        assert isinstance(result, Failure) and cause in result.message and '"pp_sharding"' in result.message


@pytest.mark.parametrize(
    "option", [{"num_microbatches": 4}, {"microbatch_weight": len}, {"overlap_accumulation": True}]
)
def test_options_for_other_maths_are_refused(option):
    with pytest.raises((ValueError, UnsupportedError), match="batch_per_rank"):
        PipelineShardingStrategy(batch_per_rank=True, **option)


def test_the_commands_know_the_alias(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "model: {class_path: tests.utils.models.Stack}\ntrainer: {strategy: pp_sharding_ddp, devices: 2}\n"
    )
    assert "with 2 micro-batch(es)" in str(plan(config))
    assert check(config, regression(), steps=2, time_limit=100).agrees
