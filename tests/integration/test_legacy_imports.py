"""Projects that import `pytorch_lightning` in place of `lightning.pytorch`."""

from pathlib import Path

import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn

from tests.utils.harness import launch
from tests.utils.models import Residual
from tests.utils.stock import run, with_validation
from tests.utils.training import assert_same


class Legacy(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Residual(), Residual(), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.notes.append(self.net(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def legacy(ours):
    flags = {"enable_checkpointing": True, "gradient_clip_val": 0.5, "package": pytorch_lightning}
    result = run(Legacy, with_validation, ours, **flags)
    saved = Legacy.load_from_checkpoint(next(Path("checkpoints").iterdir()))
    assert_same(dict(saved.state_dict()), result[0])
    return result


def test_projects_that_import_pytorch_lightning():
    torch.testing.assert_close(launch(2, legacy, True), launch(1, legacy, False) * 2)
