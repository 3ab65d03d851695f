"""With an explicit cut, micro-batches use the step's Python state in the order of gradient accumulation."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.utils.harness import launch
from tests.utils.like_stock import SHARDED, Noting, like_stock
from tests.utils.models import Stack, regression
from tests.utils.training import check_parity, fit, loader, make_trainer, parity

pytestmark = pytest.mark.usefixtures("shared_workers")
PIPELINE = {"pipeline_parallel_size": 2}


class Advancing(Stack):
    """Its iterator gives tensors, which the ranks do not compare."""

    def __init__(self, start=0):
        super().__init__()
        self.start, self.shifts = start, itertools.cycle(list(torch.randn(7, 1)))

    def training_step(self, batch, batch_idx):
        output = self(batch[0] + next(self.shifts))
        return F.mse_loss(output + (next(self.shifts) if batch_idx >= self.start else 0), batch[1])


class AdvancingALoader(Advancing):
    def __init__(self):
        super().__init__()
        self.shifts = iter(loader(list(torch.randn(40, 1))))


class Counting(Stack):
    """The number only chooses a tensor."""

    def __init__(self):
        super().__init__()
        self.state, self.shifts = {"count": 0}, list(torch.randn(7, 1))

    def training_step(self, batch, batch_idx):
        count = self.state["count"]
        loss = F.mse_loss(self(batch[0] + self.shifts[count % 7]), batch[1])
        self.state["count"] = count + 1
        return loss


@pytest.mark.parametrize("make", [Advancing, AdvancingALoader, Counting])
def test_state_that_two_stages_use(make):
    launch(2, parity, make, regression(), PIPELINE)


def begin_late():
    fit(Advancing(start=2), regression(), {**PIPELINE, "num_microbatches": 4})


def test_an_iterator_that_a_second_stage_begins_to_advance_is_refused():
    for failure in launch(2, begin_late, may_fail=True):
        assert "changes `Advancing.shifts`" in failure.message


class Resetting(Stack):
    """Batch normalisation counts no version when it updates its statistics."""

    def __init__(self):
        super().__init__(layer=lambda width: nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)))
        self.notes = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for _, norm in self.layers if batch_idx == 1 else ():
            norm.running_mean, norm.running_var = torch.zeros(8), norm.running_var * 2


def test_a_hook_replaces_a_blocks_buffers():
    launch(2, like_stock, Resetting, {**PIPELINE, "num_microbatches": 1})


class RollingBack(Noting):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.trainer.strategy.load_model_state_dict({"state_dict": {"head.bias": torch.ones(2)}}, strict=False)


def test_weights_that_a_hook_loads_through_the_strategy_leave_the_optimizer_its_state():
    launch(2, like_stock, RollingBack, {**PIPELINE, "num_microbatches": 1}, SHARDED)


class Retaining(Noting):
    """One hook is registered in the tensor's own stage, and one in the last."""

    def training_step(self, batch, batch_idx):
        self.kept = x = self.first(batch[0])
        x.retain_grad()
        x.register_hook(lambda gradient: gradient * 3)
        for layer in self.layers:
            x = layer(x)
        loss = F.mse_loss(self.head(x), batch[1])
        self.kept.register_hook(lambda gradient: gradient * -0.5)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(self.kept.grad)


def test_a_retained_gradient_is_what_later_hooks_make_of_it():
    launch(2, like_stock, Retaining, {**PIPELINE, "num_microbatches": 1})


class Profiling(Stack):
    def training_step(self, batch, batch_idx):
        if self._trainer is None:
            return super().training_step(batch, batch_idx)
        with self.trainer.profiler.profile("mine"):
            return super().training_step(batch, batch_idx)


def profile_the_step():
    cut = check_parity(Profiling, regression(), PIPELINE, profiler="simple")
    (per_rank := make_trainer(strategy="pp_sharding_ddp", profiler="simple")).fit(Profiling(), loader(regression()))
    return [len(trainer.profiler.recorded_durations["mine"]) >= 4 for trainer in (cut, per_rank)]


def test_steps_that_overlap_may_use_the_trainers_profiler():
    assert launch(2, profile_the_step) == [[True, True]] * 2


class Namespace(dict):
    def __init__(self, *args, **items):
        super().__init__(*args, **items)
        self.__dict__ = self

    def __deepcopy__(self, memo):
        return Namespace({name: value.clone() for name, value in self.items()})


class UsingBothWays(Stack):
    def training_step(self, batch, batch_idx):
        batch["x"] = 2 * batch.x
        return F.mse_loss(self(batch.x), batch["y"])


def cut_namespace(batch, count):
    return [Namespace(x=x, y=y) for x, y in zip(batch["x"].chunk(count), batch["y"].chunk(count), strict=True)]


def train_on_namespaces():
    check_parity(UsingBothWays, [Namespace(x=x, y=y) for x, y in regression()], PIPELINE, cut=cut_namespace)


def test_a_dict_whose_items_are_its_attributes():
    launch(2, train_on_namespaces)
