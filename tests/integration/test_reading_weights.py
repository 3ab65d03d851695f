"""Hooks that read weights, and averages of them, which live on other ranks."""

import copy
import time
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_pp import PipelineError, UnsupportedError
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.stock import assert_like_stock, rows
from tests.utils.training import fit

pytestmark = pytest.mark.usefixtures("shared_workers")


def stacked_norms(model):
    return torch.stack([parameter.detach().norm() for parameter in model.parameters()]).norm()


def summed_items(model):
    return sum(parameter.data.norm(2).item() ** 2 for parameter in model.parameters()) ** 0.5


def summed_in_place(model):
    total = torch.zeros(())
    for parameter in model.parameters():
        total += parameter.detach().square().sum()
    return total.sqrt()


def filled_by_index(model):
    peaks = torch.zeros(len(list(model.parameters())))
    for index, parameter in enumerate(model.parameters()):
        peaks[index] = parameter.detach().abs().max()
    return peaks.mean()


def as_one_vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).double().std().float()


def by_torchs_total_norm(model):
    return nn.utils.get_total_norm(list(model.parameters()), foreach=True)


def through_numpy(model):
    return float(sum(value.numpy().sum() for value in model.state_dict().values()))


def selected_by_value(model):
    return model.head.weight[model.head.weight > 0].sum() + model.first.weight[model.first.weight > 0].sum()


def formatted(model):
    return float(f"{model.head.weight.norm():.3f}") + float(f"{model.first.weight.norm()}")


def gathered(model):
    return model.all_gather(model.head.weight.detach().norm() + model.first.weight.detach().norm()).sum()


def after_a_write(model):
    time.sleep(0.05 * dist.get_rank())
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    return stacked_norms(model)


STATISTICS = [
    *(stacked_norms, summed_items, summed_in_place, filled_by_index, as_one_vector, by_torchs_total_norm),
    *(through_numpy, selected_by_value, formatted, gathered),
]


class Logging(Stack):
    def __init__(self, hook, statistics):
        super().__init__()
        setattr(self, hook, lambda *_: self.log_dict({each.__name__: each(self) for each in statistics}))

    def on_train_end(self):
        self.notes.append(dict(self.trainer.callback_metrics))


@pytest.mark.parametrize(
    ("hook", "statistics"),
    [
        ("on_train_batch_end", STATISTICS),
        ("on_before_optimizer_step", [stacked_norms, summed_items]),
        ("on_before_backward", [stacked_norms]),
        ("on_train_epoch_end", [after_a_write]),
    ],
)
def test_statistics_of_the_weights_are_logged(hook, statistics):
    (logged,) = assert_like_stock(partial(Logging, hook, statistics), rows, max_epochs=1)
    assert len(logged) == len(statistics)


class Keeping(Stack):
    """Reads in one hook what it has computed in another, and changes the weights in a third."""

    def on_train_start(self):
        self.initial, self.norms = [parameter.detach().clone() for parameter in self.parameters()], []

    def on_train_batch_start(self, *_):
        self.head.weight.data.clamp_(-0.3, 0.3)

    def on_train_batch_end(self, *_):
        self.norms.append(stacked_norms(self))

    def optimizer_step(self, *args, **kwargs):
        self.norms.append(stacked_norms(self))
        super().optimizer_step(*args, **kwargs)
        self.norms.append(torch.tensor(summed_items(self)))

    def on_train_end(self):
        moved = sum((now.detach() - old).norm() for now, old in zip(self.parameters(), self.initial, strict=True))
        self.notes += [torch.stack(self.norms), torch.tensor(moved.item())]


class Copying(Stack):
    def on_train_batch_end(self, *_):
        self.layers[3].up.weight.data.lerp_(self.layers[0].up.weight.data, 0.5)
        self.first.bias.data.add_(self.layers[3].down.bias.data, alpha=0.1)


def test_a_weight_is_computed_from_another_ranks():
    assert_like_stock(Copying, rows, max_epochs=1)


class Ending(Stack):
    def on_fit_end(self):
        self.notes += [stacked_norms(self), torch.tensor(summed_items(self)), self(torch.ones(1, 8)).detach()]


def test_the_hook_after_the_strategys_teardown_reads_too():
    assert len(assert_like_stock(Ending, rows, max_epochs=1)) == 3


def disconnect_at_the_end():
    model = Stack()
    model.on_fit_end = dist.destroy_process_group
    return fit(model, regression(1), {"pipeline_parallel_size": 2}).state.finished


def test_it_may_also_destroy_the_process_group():
    assert launch(2, disconnect_at_the_end, limit=30) == [True, True]


def test_what_a_hook_keeps_is_read_in_a_later_one():
    assert_like_stock(Keeping, rows, max_epochs=1)


class Average(pl.Callback):
    def on_fit_start(self, trainer, module):
        self.network = copy.deepcopy(nn.Sequential(module.first, *module.layers, module.head)).requires_grad_(False)
        self.shadow = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for average, (name, parameter) in zip(self.network.parameters(), module.named_parameters(), strict=True):
            average.lerp_(parameter, 0.3)
            self.shadow[name] = 0.5 * self.shadow[name] + 0.5 * parameter
        module.notes.append(torch.tensor(sum(value.sum() for value in self.shadow.values()).item()))

    def on_train_epoch_end(self, trainer, module):
        x = torch.linspace(-1, 1, 16).view(2, 8)
        module.notes.append(torch.tensor(self.network(x).tolist()))
        with getattr(trainer.strategy, "full_weights", torch.no_grad)():
            module.notes += [self.network(x), {name: value.clone() for name, value in self.shadow.items()}]
        if trainer.is_global_zero:
            torch.save(self.network.state_dict(), "average.pt")
        trainer.save_checkpoint("all.ckpt")
        module.notes += [dict(torch.load("average.pt")), torch.load("all.ckpt")["callbacks"]["Average"]]

    def state_dict(self):
        return dict(self.network.state_dict())


def average():
    return [Average()]


def test_a_callbacks_average_is_evaluated_and_saved():
    assert_like_stock(Stack, rows, callbacks=average, max_epochs=2)


def read_on_one_rank(reader):
    model, seen = Stack(), []
    model.on_train_epoch_end = lambda: seen.append(stacked_norms(model).item()) if dist.get_rank() == reader else None
    with fit(model, regression(), {"pipeline_parallel_size": 2}).strategy.full_weights():
        assert seen == pytest.approx([stacked_norms(model).item()] * (dist.get_rank() == reader))


@pytest.mark.parametrize(("ranks", "reader"), [(2, 0), (4, 3)])
def test_one_rank_alone_reads(ranks, reader):
    launch(ranks, read_on_one_rank, reader)


def read_and_then_write():
    model = Stack()
    model.on_train_batch_end = lambda *_: [
        p.data.div_(p.norm().item()) for p in (model.first.weight, model.head.weight)
    ]
    # A rank that is still reading hears of the other's refusal.
    with pytest.raises(PipelineError, match=r"`on_train_batch_end` reads `self\.\w+\.weight`.*full_weights"):
        fit(model, regression(), {"pipeline_parallel_size": 2})


def test_a_write_after_a_read_is_refused():
    launch(2, read_and_then_write)


def update_an_average(names, ranks, in_place, steps=range(4)):
    def update(outputs, batch, batch_idx):
        for name in names if dist.get_rank() in ranks and batch_idx in steps else ():
            weight = model.get_parameter(name).data
            shadow[name] = shadow[name].lerp_(weight, 0.5) if in_place else shadow[name].lerp(weight, 0.5)

    model, shadow = Stack(), {}
    model.on_train_start = lambda: shadow.update({name: model.get_parameter(name).data.clone() for name in names})
    model.on_train_batch_end = update
    try:
        fit(model, regression(), {"pipeline_parallel_size": 2})
    except UnsupportedError as error:
        return str(error)


@pytest.mark.parametrize(("in_place", "steps"), [(True, range(4)), (False, range(4)), (True, [2]), (False, [0])])
def test_an_average_that_rank_zero_alone_updates_is_refused(in_place, steps):
    for message in launch(2, update_an_average, ["first.weight", "head.weight"], [0], in_place, steps):
        assert "head.weight`, but not on rank 1" in message


def clamp_the_head(ranks):
    """To no effect, so only the call itself shows who has made it."""
    model = Stack()
    model.on_train_batch_end = lambda *_: dist.get_rank() in ranks and model.head.weight.data[1].clamp_(-9, 9)
    try:
        fit(model, regression(), {"pipeline_parallel_size": 2})
    except UnsupportedError as error:
        return str(error)


def test_a_weight_that_rank_zero_alone_keeps_changing_is_refused():
    assert launch(2, clamp_the_head, [0, 1]) == [None, None]
    for message in launch(2, clamp_the_head, [0]):
        assert "head.weight`, but not on rank 1" in message


def test_an_average_of_one_ranks_weights_is_not_taken_for_that():
    assert launch(2, update_an_average, ["head.weight"], [0, 1], True) == [None, None]
