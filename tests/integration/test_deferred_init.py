"""Models that are built in `configure_model`, or on the meta device."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_pp import UnsupportedError
from tests.utils.harness import launch, launch_fresh
from tests.utils.models import Residual, Stack, Trained, gpt2, llama, regression, text
from tests.utils.precision import Plain, allocated, baseline, exact_weights, needs_glibc, seeded, train
from tests.utils.training import assert_same, fit, loader, make_trainer, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Late(Trained):
    def __init__(self, make):
        super().__init__()
        self.make, self.model = make, None

    def configure_model(self):
        if self.model is None:
            self.model = self.make()
            self.model.log = lambda *args, **kwargs: None

    def training_step(self, batch, batch_idx):
        return self.model.training_step(batch, batch_idx)


def built(make, dtype=torch.float32):
    """Plain construction, under the default dtype that Lightning sets for the precision."""
    torch.set_default_dtype(dtype)
    (model := Late(make)).configure_model()
    torch.set_default_dtype(torch.float32)
    return model


def _same_weights(make, data, options):
    trainer = train(lambda: Late(make), data, options)
    model = seeded(lambda: built(make))
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    assert_same(weights(trainer), reference(model, data, 2, trainer.strategy.data_parallel_size), initial)


@pytest.mark.parametrize(
    ("make", "data", "options"),
    [
        (gpt2, text(6), {"pipeline_parallel_size": 2, "sharding_stage": 2}),
        (llama, text(3), {"pipeline_parallel_size": 4}),
        (Stack, regression(6), {"pipeline_parallel_size": 2, "schedule": "zero_bubble_v"}),
        (Stack, regression(12), {"pipeline_parallel_size": 1}),
    ],
    ids=["gpt2", "llama", "zero_bubble_v", "no pipeline"],
)
def test_configure_model_gives_the_weights_of_plain_construction(make, data, options):
    launch(4, _same_weights, make, data, options)


def _same_half_weights():
    trainer = train(lambda: Late(Stack), regression(6), {"pipeline_parallel_size": 2}, "bf16-true")
    plain = Plain(seeded(lambda: built(Stack, torch.bfloat16)), "bf16-true")
    initial = plain.weights()
    assert_same(exact_weights(trainer), plain.fit(regression(6), 2, 2).weights(), initial)


def test_configure_model_builds_in_the_trainers_precision():
    launch(4, _same_half_weights)


DEPTH, WIDTH = 16, 512
WHOLE = DEPTH * 4 * WIDTH**2 * 4


class Watch(pl.Callback):
    """The most bytes in use, after each layer is built and up to the first step."""

    def __init__(self):
        self.start, self.samples = baseline(), []

    def note(self, *args):
        self.samples.append(allocated() - self.start)

    def layer(self, width):
        layer = Residual(width)
        self.note()
        return layer

    on_fit_start = on_train_start = note


def resident_peak(reset=False):
    with open("/proc/self/clear_refs", "w") as refs:
        refs.write("5" * reset)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


class Stop(pl.Callback):
    def on_train_start(self, trainer, model):
        self.peak = resident_peak()


def _never_whole():
    options = {"pipeline_parallel_size": 4}
    train(lambda: Late(Stack), regression(1), options)  # Loads the code.
    watch, stop = Watch(), Stop()
    start = resident_peak(reset=True)
    train(lambda: Late(lambda: Stack(DEPTH, WIDTH, watch.layer)), regression(1), options, callbacks=[watch, stop])
    assert len(watch.samples) == DEPTH + 2
    assert 0.2 * WHOLE < max(watch.samples) < 0.4 * WHOLE
    assert stop.peak - start < 0.5 * WHOLE


@needs_glibc
def test_configure_model_is_never_whole_on_a_rank():
    launch_fresh(4, _never_whole)  # Memory that earlier tests had freed would hide the growth.


def on_meta(make):
    with torch.device("meta"):
        return make()


def _from_checkpoint(make, data, form, precision):
    options = {"pipeline_parallel_size": 2, "state_dict_type": form, "num_microbatches": 2, "schedule": "1f1b"}
    unbroken = exact_weights(train(make, data, options, precision, max_epochs=2))
    first = train(make, data, options, precision)
    first.save_checkpoint(path := f"{make.__name__}-{form}.ckpt")
    trainer = make_trainer({**options, "sharding_stage": 2}, precision=precision, max_epochs=2)
    trainer.fit(on_meta(make), loader(data, dist.get_rank() // 2, 2), ckpt_path=path)
    assert_same(exact_weights(trainer), unbroken, exact_weights(first))


@pytest.mark.parametrize(
    ("make", "data", "form", "precision"),
    [
        (Stack, regression(4), "full", "32-true"),
        (Stack, regression(4), "sharded", "bf16-true"),
        (gpt2, text(4), "sharded", "32-true"),
    ],
    ids=["full", "sharded, bf16", "sharded, tied weights"],
)
def test_a_meta_model_gets_its_weights_from_a_checkpoint(make, data, form, precision):
    launch(4, _from_checkpoint, make, data, form, precision)


def _no_values(size, whole):
    model = on_meta(Stack) if whole else Stack()
    model.head = on_meta(lambda: nn.Linear(8, 2))
    fit(model, regression(2), {"pipeline_parallel_size": size})


@pytest.mark.parametrize(("size", "whole", "name"), [(2, True, "first.weight"), (1, False, "head.weight")])
def test_a_meta_model_without_a_checkpoint_is_refused(size, whole, name):
    for failure in launch(2, _no_values, size, whole, may_fail=True, limit=60):
        assert failure.kind == UnsupportedError.__name__
        assert f"`{name}`" in failure.message
        assert "ckpt_path" in failure.message
