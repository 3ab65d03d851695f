"""The ranks of a pipeline look like one DDP rank: logs, metrics, outputs, hooks and callbacks."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, fit, make_trainer, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Classifier(Stack):
    def __init__(self):
        super().__init__()
        self.f1 = tm.F1Score("multiclass", num_classes=2, average="macro")
        self.rows = tm.SumMetric()
        self.validation = tm.MetricCollection({"auroc": tm.AUROC("binary"), "accuracy": tm.Accuracy("binary")})
        self.kept, self.history = [], []

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.rows.update(torch.ones(len(x)))
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.f1(logits, y)
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("largest", logits.max(), reduce_fx="max", on_epoch=True, sync_dist=True)
        self.log_dict({"seen": float(len(x)), "hits": (logits.argmax(1) == y).sum().float()}, reduce_fx="sum")
        self.kept.append(logits.detach())
        return {"loss": loss, "logits": logits, "hits": (logits.argmax(1) == y).sum()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.history.append({"batch": batch, **{name: value.detach() for name, value in outputs.items()}})

    def on_train_epoch_end(self):
        self.history.append(dict(self.trainer.callback_metrics))  # Rank 0's progress bar has begun to sync them.
        self.history.append({"kept": self.all_gather(torch.cat(self.kept)), "rows": self.rows.compute()})
        self.kept.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        logits = self(batch[0])
        self.log("val", F.cross_entropy(logits, batch[1]), sync_dist=True)
        if dataloader_idx == 0:
            self.validation.update(logits.softmax(1)[:, 1], batch[1])
            self.log_dict(self.validation, add_dataloader_idx=False)
        return self.all_gather(logits).sum(0)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
        self.history.append({"validation": outputs})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), "interval": "step"}]


class Hooks(pl.Callback):
    def __init__(self):
        self.calls = []
        for name in [name for name in dir(pl.Callback) if name.startswith("on_")]:
            setattr(self, name, lambda *args, name=name, **kwargs: self.calls.append(name))


def run(options):
    pl.seed_everything(0, verbose=False)
    x = torch.randn(70, 8)
    data = TensorDataset(x, (x[:, 0] > 0).long())
    model, hooks = Classifier(), Hooks()
    checkpoint = ModelCheckpoint("checkpoints", monitor="val/dataloader_idx_0")
    stopping = EarlyStopping("val/dataloader_idx_1", min_delta=10, patience=2)
    trainer = make_trainer(
        options,
        **({} if options else {"strategy": "ddp"}),
        callbacks=[hooks, checkpoint, stopping, LearningRateMonitor()],
        logger=CSVLogger(".", version=0),
        enable_checkpointing=True,
        enable_progress_bar=True,
        enable_model_summary=True,
        accumulate_grad_batches=2,
        num_sanity_val_steps=1,
        log_every_n_steps=1,
        max_epochs=9,
    )
    trainer.fit(
        model, DataLoader(data, batch_size=8), [DataLoader(data, batch_size=20), DataLoader(data, batch_size=35)]
    )
    trainer.strategy.barrier()
    rows = list(csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    exact = {"hooks": hooks.calls, "best": Path(checkpoint.best_model_path).name, "stopped": stopping.stopped_epoch}
    return exact, {
        "weights": weights(trainer) if options else dict(model.state_dict()),
        "history": model.history,
        "metrics": dict(trainer.callback_metrics),
        "bar": dict(trainer.progress_bar_metrics),
        "logged": [{name: float(value) for name, value in row.items() if value} for row in rows],
    }


@pytest.fixture(scope="module")
def ddp():
    return launch(2, run, None)


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel_size": 2, "num_microbatches": 3},
        {"pipeline_parallel_size": 2, "schedule": "zero_bubble_v", "sharding_stage": 2},
        {"pipeline_parallel_size": 1, "num_microbatches": 3},
    ],
    ids=["2x2", "2x2-v", "1x2"],
)
def test_a_whole_run_equals_stock_ddp(ddp, options):
    size = options["pipeline_parallel_size"]
    for rank, (exact, close) in enumerate(launch(2 * size, run, options)):
        assert exact == ddp[rank // size][0]
        assert exact["stopped"] == 2
        torch.testing.assert_close(close, ddp[rank // size][1], rtol=1e-5, atol=1e-5)


class Pictures(Stack):
    """Rank 0's logger does tensor work that the other ranks' dummy loggers do not."""

    def __init__(self):
        super().__init__()
        self.written = []

    def write(self, value):
        if self.trainer.is_global_zero:
            self.written.append(value.detach().clone().clamp_(-9, 9).numpy().sum().item())

    def training_step(self, batch, batch_idx):
        self.write(batch[0] * 2)
        predictions = self(batch[0])
        self.write(predictions)
        return F.mse_loss(predictions, batch[1])


def rank_zero_logging():
    torch.manual_seed(0)
    model = Pictures()
    trainer = fit(model, regression(), {"pipeline_parallel_size": dist.get_world_size(), "num_microbatches": 2})
    torch.manual_seed(0)
    plain = Pictures()
    plain.trainer = trainer
    assert_same(weights(trainer), reference(plain, regression(), 2))
    assert sorted(model.written) == pytest.approx(sorted(plain.written), abs=1e-5)
    return len(model.written)


def test_tensor_work_that_only_rank_zero_does():
    assert launch(3, rank_zero_logging) == [16, 0, 0]
