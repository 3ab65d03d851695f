"""`overlap_accumulation`: a window of whole batches goes through the pipeline together."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

OVERLAP = {"pipeline_parallel_size": 2, "overlap_accumulation": True}


class Coupled(Stack):
    def __init__(self):
        super().__init__()
        self.notes = []

    def training_step(self, batch, batch_idx):
        out = self(batch[0])
        loss = F.mse_loss(out - 0.5 * out.mean(0), batch[1]) * (1 + batch_idx / 10)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.notes.append(self(batch[0]))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.notes.append([batch_idx, batch, outputs["loss"], self.trainer.callback_metrics["loss"].clone()])


class Resumable:
    """A loader that knows where it is, and has no length."""

    def __init__(self, batches):
        self.batches, self.position = batches, 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Sized(Resumable):
    def __len__(self):
        return len(self.batches)


def run(options, kind, rows, **flags):
    torch.manual_seed(0)
    model, size = Coupled(), 2 if options else 1
    data = kind(regression(38, rows)[dist.get_rank() // size :: 2])
    flags.update({} if options else {"strategy": "ddp"})
    trainer = make_trainer(options, accumulate_grad_batches=8, max_epochs=2, **flags)
    trainer.fit(model, data, Sized(regression(1)))
    return weights(trainer) if options else dict(model.state_dict()), model.notes


@pytest.mark.parametrize(
    ("kind", "rows", "flags"),
    [(Sized, 1, {}), (Resumable, 3, {}), (Sized, 3, {"val_check_interval": 5, "limit_train_batches": 17})],
)
def test_maths_outputs_and_logs_are_ddps_with_nothing_split(kind, rows, flags):
    expected = launch(2, run, None, kind, rows, **flags)
    for rank, (trained, notes) in enumerate(launch(4, run, OVERLAP, kind, rows, **flags)):
        assert_same(trained, expected[0][0])
        torch.testing.assert_close(notes, expected[rank // 2][1])


def passes():
    model = Coupled()
    trainer = make_trainer({**OVERLAP, "schedule": "1f1b"}, accumulate_grad_batches=4, limit_val_batches=0)
    model.on_before_optimizer_step = lambda _: spans.extend(internals.recorded_spans(model))
    spans = []
    trainer.strategy.record_timeline("timeline", step=1)
    trainer.fit(model, Sized(regression(8, 1)))
    return " ".join(f"{span.name}{span.microbatch}" for span in spans if span.name in "FB")


def test_the_window_fills_the_pipeline():
    assert launch(2, passes) == ["F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"]


class SaveAfter(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 5:  # In mid-window, with later batches read ahead.
            trainer.save_checkpoint("middle.ckpt")


def resume():
    def train(callbacks=(), path=None):
        torch.manual_seed(0)
        model = Coupled()
        trainer = make_trainer(
            OVERLAP,
            accumulate_grad_batches=4,
            limit_val_batches=0,
            callbacks=list(callbacks),
            enable_checkpointing=True,
        )
        trainer.fit(model, Sized(regression(14, 1)), ckpt_path=path)
        return weights(trainer), [note[0] for note in model.notes]

    whole, _ = train([SaveAfter(), ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)])
    resumed, seen = train(path="step=1.ckpt")
    assert seen == list(range(4, 14))
    assert_same(resumed, whole)
    return torch.load("middle.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]


def test_resuming_in_mid_epoch_loses_no_batch():
    assert launch(2, resume) == [[{"position": 6}]] * 2
