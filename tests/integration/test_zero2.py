"""Stage 2 holds no stage's full gradients and trains the right weights, however unlike the replicas' batches are."""

import array
import random
from functools import cache, partial
from unittest.mock import patch

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp.sharding.collectives import Collectives
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.precision import allocated, baseline, exact_weights, matches_plain, needs_glibc, seeded, train
from tests.utils.training import fit, parity

pytestmark = pytest.mark.usefixtures("shared_workers")

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


class Gauge(pl.Callback):
    """The most that the C library has allocated during training, beyond the weights, as a share of the weights."""

    current = None

    def on_train_start(self, trainer, model):
        # Another thread samples too. In an array, that does not look like a block's change to its state.
        self.model, self.readings = model, array.array("d")
        self.parameters = list(model.parameters())
        self.start = baseline() - self.weights()
        Gauge.current = self

    def on_train_end(self, trainer, model):
        Gauge.current = None

    def weights(self):
        return sum(4 * parameter.numel() for parameter in self.parameters if not is_placeholder(parameter))

    @staticmethod
    def sample(*args):
        if (self := Gauge.current) is not None:
            self.readings.append((allocated() - self.start) / self.weights() - 1)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        y = self.linear(x)
        y.register_hook(Gauge.sample)
        return x + 0.1 * y.tanh()


class Deep(Stack):
    """`way(layers, x)` gives the layers that a micro-batch goes through. The optimizer has no state."""

    def __init__(self, way=lambda layers, x: layers, depth=8, width=8):
        super().__init__(depth, width, Layer)
        self.way = way

    def forward(self, x):
        layers, x = self.way(list(self.layers), x), self.first(x)
        for layer in layers:
            x = layer(x)
        return self.head(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Queued(Deep):
    """The first stage reads what the last wrote for the micro-batch before, so they run one at a time."""

    def __init__(self, *args, **sizes):
        super().__init__(*args, **sizes)
        self.register_buffer("queue", torch.zeros(2))

    def training_step(self, batch, batch_idx):
        output = self(batch[0] + F.pad(self.queue, (6, 0)))
        self.queue.copy_(output.detach().mean(0) / 10)
        return F.mse_loss(output, batch[1])


class Thawing(Deep):
    def on_fit_start(self):
        self.layers.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.layers.requires_grad_(True)
        return super().training_step(batch, batch_idx)


def twice(layers, x):
    return layers * 2


def backwards(layers, x):
    return layers[::-1]


def as_marked(layers, x):
    return layers * int(x[0, 0].item())


def at_random(layers, x):
    draw = random.Random(x[0, 0].item())
    return draw.choices(layers, k=draw.randint(1, 2 * len(layers)))


def marked(*batches):
    """For `as_marked`: each batch has a row for each of its digits, which goes through the layers that many times."""
    data = regression(rows=list(map(len, batches)))
    for (x, _), digits in zip(data, batches, strict=True):
        x[:, 0] = torch.tensor(list(map(int, digits)))
    return data


class Hooking(pl.Callback):
    """From the second batch on, the first replica alone has to learn its step again, and cannot split its passes."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx == 0 and trainer.strategy.data_parallel_rank == 0:
            for layer in model.layers:
                layer.linear.register_forward_hook(lambda *args: None)


class Watching(pl.Callback):
    def on_train_start(self, trainer, model):
        for parameter in model.parameters() if trainer.is_global_zero else ():
            parameter.register_hook(lambda gradient: None)


def options(size, schedule, **more):
    return {"pipeline_parallel_size": size, "sharding_stage": 2, "schedule": schedule, **more}


@cache
def _warm_up():
    fit(Deep(), regression(2), options(2, "zero_bubble"))  # For what is imported on first use.


def _peak(make, data, chosen, *callbacks):
    terms, width = Collectives.terms, 320

    def sampled(*args, **kwargs):
        Gauge.sample()
        return terms(*args, **kwargs)

    _warm_up()
    chosen = {"num_microbatches": 3, "bucket_cap_mb": 4 * width**2 / 2**20, **chosen}
    with patch.object(Collectives, "terms", sampled):
        model = make(depth=32 * chosen["pipeline_parallel_size"], width=width)
        fit(model, data, chosen, callbacks=[gauge := Gauge(), *callbacks])
    assert len(gauge.readings) > 64
    return max(gauge.readings)


EVEN = regression(2, rows=3)
PEAKS = {
    "many micro-batches": (Deep, regression(2, rows=8), options(2, "1f1b", num_microbatches=8)),
    **{schedule: (Deep, EVEN, options(2, schedule)) for schedule in ("gpipe", "interleaved", "zero_bubble")},
    "weights move": (partial(Deep, backwards), EVEN, options(2, "1f1b")),
    "out of order": (partial(Deep, backwards), EVEN * 2, options(1, "1f1b", sharding_group_size=2)),
    "uneven": (Deep, regression(rows=[3, 1]), options(2, "zero_bubble_v")),
    "uneven, no pipeline": (Deep, regression(rows=[3, 1, 2, 1]), options(1, "1f1b", sharding_group_size=2)),
    "unfrozen in the step": (Thawing, EVEN * 2, options(1, "1f1b", sharding_group_size=2)),
    "two passes": (partial(Deep, twice), EVEN, options(2, "1f1b")),
    "beyond the route": (partial(Deep, as_marked), marked("12", "11"), options(2, "1f1b")),
    "one at a time": (Queued, regression(rows=[2, 1]), options(2, "1f1b")),
    "learned again": (Deep, regression(4, rows=1), options(2, "1f1b"), Hooking()),
}


@needs_glibc
def test_the_gauge_sees_the_full_gradients_of_stage_1():
    assert min(launch(4, _peak, Deep, EVEN, options(2, "1f1b", sharding_stage=1))) > 1


@pytest.mark.slow
@needs_glibc
@pytest.mark.parametrize("name", PEAKS)
def test_no_rank_ever_holds_its_full_gradients(name):
    # With 2 replicas, half is the rank's shard. The rest is a few buckets, and the step's own small change.
    assert max(launch(4, _peak, *PEAKS[name])) < 0.9


# Every layer is a bucket of its own.
SMALL = {"bucket_cap_mb": 256 / 2**20}


# The replicas' batches make 4 and 1, 3 and 4, 1 and 2, and 4 and 4 micro-batches.
UNEVEN = regression(rows=[7, 1, 3, 8, 1, 2, 5, 4])


@pytest.mark.parametrize(
    ("size", "schedule", "accumulate"),
    [(1, "1f1b", 1), (1, "1f1b", 3), *zip([2] * 5, SCHEDULES, [1, 3, 1, 3, 1], strict=True)],
)
def test_different_numbers_of_microbatches(size, schedule, accumulate):
    launch(4, parity, Stack, UNEVEN * (2 // size), options(size, schedule, **SMALL), accumulate=accumulate)


def test_different_numbers_of_microbatches_with_overlapped_accumulation():
    launch(4, parity, Stack, UNEVEN, options(2, "auto", overlap_accumulation=True, **SMALL), accumulate=3)


ROUTES = {
    # One replica overruns its route twice, so both extend it; then the other goes further still.
    "extended twice": (
        partial(Deep, as_marked),
        marked("111", "11", "121", "1", "22", "101", "1", "1323", "210", "31"),
    ),
    "longer from the first step": (partial(Deep, as_marked), marked("1", "3", "12", "2")),
    "one at a time": (partial(Queued, as_marked), marked("12", "3", "1", "213")),
    **{
        way.__name__: (partial(Deep, way), regression(rows=[4, 2, 1, 3, 4, 4])) for way in (twice, backwards, at_random)
    },
    "forward hooks on one replica": (Deep, regression(6, rows=4), Hooking()),
    "gradient hooks on one rank": (Deep, regression(6, rows=4), Watching()),
}


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble_v"])
def test_different_routes(schedule, name):
    make, data, *callbacks = ROUTES[name]
    launch(4, parity, make, data, options(2, schedule, **SMALL), callbacks=callbacks)


@pytest.mark.parametrize(
    ("make", "data", "accumulate"),
    [
        pytest.param(partial(Deep, at_random, depth=24), regression(rows=[4, 2, 1, 3] * 3), 2, id="at_random"),
        pytest.param(Thawing, regression(8), 1, id="unfrozen in the step"),
    ],
)
@pytest.mark.parametrize(("group", "layout"), [(4, "flat"), (2, "flat"), (2, "parameter")])
def test_different_graphs_without_a_pipeline(group, layout, make, data, accumulate):
    chosen = options(1, "auto", sharding_group_size=group, sharding_layout=layout, **SMALL)
    launch(4, parity, make, data, chosen, accumulate=accumulate)


class Steep(Deep):
    """Scaled, each replica's gradient of the last bias is finite in fp16, and so is their mean, but not their sum."""

    def training_step(self, batch, batch_idx):
        return 0.375 * self(batch[0]).float().mean() + 0.5625 * self.head.bias.float().sum()


def _first_sum():
    chosen = options(2, "1f1b", num_microbatches=1, all_reduce_dtype="fp16", grad_dtype="fp16", **SMALL)
    trainer = train(partial(Steep, backwards), regression(2, rows=2), chosen, "16-true")
    initial = seeded(Steep).head.bias
    torch.testing.assert_close(exact_weights(trainer)["head.bias"], initial - 0.01 * 0.75, rtol=0, atol=1e-7)


def test_the_first_microbatch_is_divided_once_in_fp16():
    launch(4, _first_sum)


def test_the_master_weights_move_along_with_the_sums():
    launch(4, matches_plain, partial(Deep, backwards), regression(4), options(2, "interleaved", **SMALL), "bf16-true")
