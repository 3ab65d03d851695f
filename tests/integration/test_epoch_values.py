"""With a batch for each rank, one rank alone may read what has been logged for an epoch, as under DDP."""

import lightning.pytorch as pl
import pytest
import torchmetrics
from lightning.pytorch.callbacks import TQDMProgressBar

from tests.utils.harness import launch
from tests.utils.like_ddp import Noting, like_ddp

pytestmark = pytest.mark.usefixtures("shared_workers")


class Logging(Noting):
    def __init__(self):
        super().__init__(depth=2)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean.update(loss := self.loss(batch))
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.notes.append(self.current_epoch)


class Validating(Logging):
    def validation_step(self, batch, batch_idx):
        self.log("validation", self.loss(batch), sync_dist=True)

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.notes.append(self.trainer.callback_metrics["validation"])


class UpdatingLate(Logging):
    def on_train_epoch_end(self):
        self.mean.update(100.0)
        super().on_train_epoch_end()


class Printing(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            module.notes.append(trainer.callback_metrics["loss"])


def compare(make, callbacks):
    flags = {"enable_progress_bar": TQDMProgressBar in callbacks, "num_sanity_val_steps": 0, "limit_val_batches": 2}
    return like_ddp(make, callbacks=lambda: [kind() for kind in callbacks], limit_train_batches=2, **flags)


@pytest.mark.parametrize(
    ("make", "callbacks"),
    [(Logging, [TQDMProgressBar]), (Validating, [Printing]), (UpdatingLate, [])],
    ids=["the progress bar", "hooks on rank 0", "nobody, before a late update"],
)
def test_who_reads_them_early(make, callbacks):
    assert all(launch(2, compare, make, callbacks, limit=60))
