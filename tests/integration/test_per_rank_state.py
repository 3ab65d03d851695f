"""With a batch for each rank, what only a block's own rank holds still comes out as under DDP, or is refused."""

import contextlib
from functools import partial

import pytest
import torch
import torchmetrics
from torch import nn

from tests.utils.harness import Failure, launch
from tests.utils.like_ddp import Noting, fit, like_ddp, run

pytestmark = pytest.mark.usefixtures("shared_workers")


class Shifted(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("shift", torch.zeros(width))
        self.masks, self.history, self.table = [torch.ones(width)], [1.0] * 254, dict.fromkeys(range(254), 1.0)

    def forward(self, x):
        self.shift.data.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x - self.shift).tanh() * self.masks[0] * self.history[-1] * max(self.table.values())


def assign(layer, value):
    layer.shift.data = value.clone()


WRITES = {
    "copy": lambda layer, value, rank: layer.shift.copy_(value),
    "part of its data": lambda layer, value, rank: layer.shift.data[:3].copy_(value[:3]),
    "new data": lambda layer, value, rank: assign(layer, value),
    "new buffer": lambda layer, value, rank: setattr(layer, "shift", value.clone()),
    "draw": lambda layer, value, rank: layer.shift.normal_(),
    "rank 0 alone": lambda layer, value, rank: rank or layer.shift.copy_(value),
    "rank 1 alone": lambda layer, value, rank: rank and layer.shift.copy_(value),
    "scale": lambda layer, value, rank: layer.shift.mul_(0.5),
    "add": lambda layer, value, rank: layer.shift.add_(value),
    "draw alike": lambda layer, value, rank: layer.shift.copy_(torch.rand_like(layer.shift)),
    "list of tensors": lambda layer, value, rank: layer.masks[0].add_(0.1 * value),
    "list of equal tensors": lambda layer, value, rank: layer.masks[0].mul_(0.9),
    "list": lambda layer, value, rank: layer.history.append(1 + 0.1 * float(value[0])),
    "dict": lambda layer, value, rank: layer.table.update({len(layer.table): 1 + float(value.abs()[0])}),
}


class Writing(Noting):
    """After each batch but the first, and so after the last one too, a hook makes the next of the `writes`."""

    def __init__(self, *writes):
        super().__init__(layer=Shifted)
        self.writes = writes

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for layer in self.layers if self.global_step or batch_idx else ():
            WRITES[self.writes[batch_idx % len(self.writes)]](layer, batch[0][0], self.global_rank)


@pytest.mark.parametrize(
    ("writes", "window"),
    [
        (["copy", "part of its data", "new data", "draw", "rank 0 alone", "add"], 1),
        (["scale", "scale", "copy", "part of its data", "scale", "rank 0 alone"], 3),
        (["new buffer", "list of equal tensors"], 1),
        (["list"], 1),
    ],
    ids=str,
)
def test_a_hook_writes_into_blocks(writes, window):
    launch(2, like_ddp, partial(Writing, *writes), own_seeds=True, max_epochs=1, accumulate_grad_batches=window)


class Recalibrating(Writing):
    """Buffers change in its hooks by other means too."""

    def on_train_start(self):
        self.write(torch.rand(8))

    def write(self, value):
        for layer in self.layers:
            layer.shift.add_(value)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        strategy, state = self.trainer.strategy, {"layers.3.shift": torch.ones(8), "layers.0.shift": torch.ones(8)}
        if batch_idx == 0:
            self(batch[0])
        elif batch_idx == 1:
            self.write(torch.ones(8))
            self(batch[0])
            self.write(batch[0][1])
        elif batch_idx == 2:
            with getattr(strategy, "full_weights", contextlib.nullcontext)():
                self.load_state_dict(state, strict=False)
        elif batch_idx == 3:
            strategy.load_model_state_dict({"state_dict": state}, strict=False)
        elif batch_idx == 4:
            self.layers[3].shift.copy_(self.layers[3].bias.detach() * 2)
            torch.rand(1)


def test_a_hook_calls_the_model_or_loads_buffers():
    launch(2, like_ddp, Recalibrating, own_seeds=True, max_epochs=1)


class Averaging(Noting):
    def __init__(self):
        super().__init__()
        self.losses = [1.0] * 254

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := self.loss(batch)).item())
        return loss / sum(self.losses[-3:])


def test_a_list_may_grow_long():
    launch(2, like_ddp, Averaging, max_epochs=1)


class ReadingState(Noting):
    def __init__(self, call):
        super().__init__()
        self.error, self.call = torchmetrics.MeanAbsoluteError(), call

    def loss(self, batch):
        getattr(self.error, self.call)(output := self(batch[0]), batch[1])
        return (output - batch[1]).square().sum() / (1 + self.error.total)


def fit_ours(make, window):
    run(make, fit, {}, own_seeds=True, accumulate_grad_batches=window)


@pytest.mark.parametrize(
    ("make", "window", "cause"),
    [
        (partial(Writing, "add"), 3, "shift` differently on each"),
        (partial(Writing, "rank 1 alone"), 1, "not on rank 0"),
        (partial(Writing, "draw alike"), 1, "the ranks draw different ones"),
        (partial(Writing, "list of tensors"), 1, "that differs between the ranks"),
        (partial(Writing, "dict"), 1, "do not have this one's `self.layers."),
        (partial(ReadingState, "update"), 1, "reads `MeanAbsoluteError.total`"),
        (partial(ReadingState, "__call__"), 1, "reads `MeanAbsoluteError.total`"),
    ],
)
def test_what_cannot_equal_ddp_is_refused(make, window, cause):
    for result in launch(2, fit_ours, make, window, may_fail=True):
        assert isinstance(result, Failure) and cause in result.message and '"pp_sharding"' in result.message


class Repeating(Noting):
    """The pipelines' ranks run their layers a different number of times, which changes from batch to batch."""

    def loss(self, batch):
        x = self.first(batch[0])
        for _ in range(1 + (self.global_rank + self.global_step) % 3):
            for layer in self.layers:
                x = layer(x)
        return (self.head(x) - batch[1]).square().mean()


def test_sharded_gradients_with_another_route_for_each_rank():
    launch(4, like_ddp, Repeating, options={"pipeline_parallel_size": 2, "sharding_stage": 2}, max_epochs=1)
