"""Programs that search for a learning rate, under the strategy or a stock one."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner

from tests.utils.like_ddp import Noting, table
from tests.utils.training import make_trainer, weights

SEARCH = {"min_lr": 1e-4, "max_lr": 0.03}
STEPS = 14  # A suggestion leaves out eleven.


class Tunable(Noting):
    def __init__(self):
        super().__init__(depth=2)
        self.lr = 1e-3

    def on_fit_start(self):
        self.notes.append(self.head.weight.norm().item())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Watching(pl.Callback):
    """Lightning takes it away for the time of the search."""

    def on_train_batch_end(self, trainer, model, outputs, *_):
        model.notes += [outputs["loss"].item(), model.first.weight.norm().item(), model.head.weight.norm().item()]


class EachEpoch(LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, model)
            model.notes += [model.first.weight.norm().item(), model.head.weight.norm().item()]


def with_tuner(trainer, model):
    finder = Tuner(trainer).lr_find(model, table(48), num_training=STEPS, **SEARCH)
    trainer.fit(model, table(48))
    return finder.results, model.lr


def at_the_start(trainer, model, kind=LearningRateFinder):
    trainer.callbacks.append(finder := kind(num_training_steps=STEPS, **SEARCH))
    trainer.fit(model, table(48))
    return finder.optimal_lr.results, model.lr


def in_mid_run(trainer, model):
    return at_the_start(trainer, model, EachEpoch)


def run(program, strategy, **flags):
    """`strategy` is the name of a stock one, or our options. Returns all that has to be equal."""
    pl.seed_everything(0, verbose=False)
    model, stock = Tunable(), isinstance(strategy, str)
    flags = {"max_epochs": 2, "callbacks": [Watching()], **flags}
    trainer = make_trainer(strategy=strategy, **flags) if stock else make_trainer(strategy, **flags)
    returned = program(trainer, model)
    state = {name: value.cpu() for name, value in (model.state_dict() if stock else weights(trainer)).items()}
    groups = [{**group, "params": None} for group in trainer.optimizers[0].param_groups]
    return state, returned, model.notes, groups, trainer.global_step
