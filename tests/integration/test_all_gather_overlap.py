"""The next step begins while weights are being gathered, and nothing ever sees an unfinished one."""

import copy
import io
import pickle
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp.sharding.collectives import Collectives
from lightning_pp.tensors.placeholder import drop
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, gpt2, regression, text
from tests.utils.precision import TINY_BUCKETS, check
from tests.utils.sharding_rig import Rig
from tests.utils.training import check_parity, fit, loader

pytestmark = pytest.mark.usefixtures("shared_workers")

UNDER_WAY, NOTES, KEPT = [], [], WeakKeyDictionary()
count_under_way = UNDER_WAY.__len__  # A step that named the list would make it a part of its state.


class Slow:
    """A gather that delivers only when it is waited for. Until then, the other ranks' shards are NaN."""

    def __init__(self, works, bucket, full):
        for work in works:
            work.wait()
        self.full, self.values = full, full.clone()
        full[: bucket.start] = full[bucket.stop :] = torch.nan
        self.bounds = bucket.start, bucket.stop
        UNDER_WAY.append(self)

    def wait(self, timeout=None):
        if self in UNDER_WAY:
            UNDER_WAY.remove(self)
            start, stop = self.bounds
            with torch._C.DisableTorchFunction():
                self.full[:start], self.full[stop:] = self.values[:start], self.values[stop:]


@contextmanager
def slow_gathers():
    gather = Collectives.gather
    with patch.object(Collectives, "gather", lambda *args: [Slow(gather(*args), *args[1:])]):
        yield


def options(size, **more):
    return {"pipeline_parallel_size": size, "bucket_cap_mb": TINY_BUCKETS, "schedule": "1f1b", **more}


class Noting(Residual):
    def forward(self, x):
        output = super().forward(x)
        NOTES.append(count_under_way())
        return output


def overlaps(run, *args, **kwargs):
    """Whether a block has run to its end while a gather was under way."""
    NOTES.clear()
    with slow_gathers():
        run(*args, **kwargs)
    assert not UNDER_WAY
    return any(NOTES)


def noting(kind=Stack):
    return kind(depth=8, layer=Noting)


def _overlap(run, *args, **flags):
    assert overlaps(run, noting, regression(12), *args, **flags)


@pytest.mark.parametrize(
    "chosen",
    [options(1), options(2), options(2, sharding_stage=2, sharding_layout="parameter", schedule="auto")],
    ids=["no pipeline", "pipeline", "stage 2"],
)
def test_the_forward_pass_overlaps_the_gather(chosen):
    launch(4, _overlap, check_parity, chosen)


def test_it_overlaps_with_an_offloaded_optimizer():
    launch(4, _overlap, check, options(2, offload_optimizer=True, release_grads=True), "bf16-true")


def test_it_overlaps_with_the_trainers_default_callbacks():
    defaults = {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True}
    launch(4, _overlap, check_parity, options(1), **defaults)


def tied():
    model = gpt2()
    model.model.transformer.h[0].register_forward_hook(lambda *args: NOTES.append(count_under_way()))
    return model


def test_it_overlaps_with_tied_weights():
    assert all(launch(4, overlaps, check_parity, tied, text(6), options(2))[::2])  # The ranks of the first block.


class Penalised(Stack):
    """Reads weights ahead of their layers, through references from outside the model."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        KEPT[self] = [layer.down.weight for layer in self.layers]

    def training_step(self, batch, batch_idx):
        NOTES.append(count_under_way())
        penalty = KEPT[self][3].square().sum() + torch.stack(KEPT[self]).mean()
        return super().training_step(batch, batch_idx) + penalty


class Native(Stack):
    """From the batch `since` on, keeps a weight and reads it as a native extension would, unseen by Python."""

    def __init__(self, keep, take, since, **sizes):
        super().__init__(**sizes)
        self.keep, self.take, self.since = keep, take, since

    def training_step(self, batch, batch_idx):
        if batch_idx < self.since:
            return super().training_step(batch, batch_idx)
        if not hasattr(self.head, "kept"):
            self.head.kept = self.keep(self.layers[6].down.weight)
        weight = self.take(self.head.kept)
        with torch._C.DisableTorchFunction():
            factor = 1 + weight.detach().abs().mean()
        return factor * super().training_step(batch, batch_idx)


class Recurrent(Stack):
    """torch's own recurrent layers keep a list of their weights."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.recurrent = nn.GRU(2, 2)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.recurrent(self(batch[0]))[0], batch[1])


class Viewing(Stack):
    """Reads weights through views, which no guard could see."""

    views = ()

    def on_before_optimizer_step(self, optimizer):
        self.views = self.views or [parameter.detach().numpy() for parameter in self.parameters()]

    def training_step(self, batch, batch_idx):
        assert all(view.sum() == view.sum() for view in self.views)
        return super().training_step(batch, batch_idx)


def compiled(name):
    model = noting()
    model.layers[5] = Residual()
    model.get_submodule(name).compile(backend="eager")
    return model


def scripted():
    model = noting()
    model.head = torch.jit.script(model.head)
    return model


STEPS = {
    "outside reference": (partial(noting, Penalised), True),
    "compiled head": (partial(compiled, "head"), None),  # Either is right: torch finds nothing to compile in it.
    "NumPy views": (partial(noting, Viewing), False),
    "recurrent layer": (partial(noting, Recurrent), False),
    "scripted head": (scripted, False),
    "compiled block": (partial(compiled, "layers.5"), False),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_read_weights_in_other_ways(name):
    make, expected = STEPS[name]
    found = launch(2, overlaps, check_parity, make, regression(6), options(1))
    assert expected is None or found == [expected] * 2


KEEPERS = {
    "list": (lambda weight: [weight], lambda kept: kept[0]),
    "nested": (lambda weight: SimpleNamespace(by_name={"w": (weight,)}), lambda kept: kept.by_name["w"][0]),
    "closure": (lambda weight: lambda: weight, lambda kept: kept()),
    "ParameterList": (lambda weight: [nn.ParameterList([weight])], lambda kept: kept[0][0]),
}


def _kept(name, since):
    make = partial(noting, partial(Native, *KEEPERS[name], since))
    assert overlaps(check_parity, make, regression(12), options(1)) == bool(since)


@pytest.mark.parametrize("since", [0, 3])
@pytest.mark.parametrize("name", KEEPERS)
def test_kept_weights_are_finished_for_native_code(name, since):
    launch(2, _kept, name, since)


class Validated(Stack):
    def validation_step(self, batch, batch_idx):
        assert not UNDER_WAY


def _hook(owner, name):
    seen = []

    def finished(*args, **kwargs):
        assert not UNDER_WAY
        seen.append(True)

    def overridden(self, *args, **kwargs):
        result = getattr(Validated, name)(self, *args, **kwargs)
        finished()
        return result

    model = noting(type("Overriding", (Validated,), {name: overridden}) if owner == "module" else Validated)
    callbacks = [pl.callbacks.LambdaCallback(**{name: finished})] if owner == "callback" else []
    if owner == "optimizer":
        optimizer = model.configure_optimizers()
        getattr(optimizer, name)(finished)
        model.configure_optimizers = lambda: optimizer
    model.val_dataloader = lambda: loader(regression(1))
    with slow_gathers():
        fit(model, regression(10), options(1), callbacks=callbacks, val_check_interval=2, max_epochs=2, max_steps=8)
    assert seen


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("callback", "on_train_batch_end"),
        ("callback", "on_train_batch_start"),
        ("callback", "on_validation_start"),
        ("callback", "on_train_epoch_end"),
        ("module", "optimizer_step"),
        ("module", "on_after_batch_transfer"),
        ("module", "on_train_end"),
        ("optimizer", "register_step_post_hook"),
    ],
)
def test_hooks_run_after_the_gather(owner, name):
    launch(2, _hook, owner, name)


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def beside_a_placeholder(model, weight):
    drop(absent := torch.ones(2), "absent")
    return torch._foreach_add([absent, weight], 0)[1]


READERS = {
    "attribute": lambda model, weight: torch.tensor(model.extra.weight),
    "named_parameters": lambda model, weight: dict(model.named_parameters())["extra.weight"].as_subclass(torch.Tensor),
    "state_dict": lambda model, weight: model.state_dict()["extra.weight"],
    "copied model": lambda model, weight: copy.deepcopy(model).extra.weight,
    "saved model": lambda model, weight: saved(model).extra.weight,
    "copied weight": lambda model, weight: copy.deepcopy(weight),
    "pickled weight": lambda model, weight: pickle.loads(pickle.dumps(weight)),
    "data": lambda model, weight: weight.data,
    "NumPy": lambda model, weight: torch.from_numpy(weight.detach().numpy()),
    "keyword argument": lambda model, weight: torch.add(torch.zeros(()), other=weight),
    "beside a placeholder": beside_a_placeholder,
    "compiled": lambda model, weight: torch.compile(lambda: model.extra.weight + 0, backend="eager", fullgraph=True)(),
}


def _read(name):
    rig = Rig()
    # A read must not end the overlap of later steps, except that of compiled code, which keeps the weight.
    for _ in range(1 if name == "compiled" else 2):
        with slow_gathers():
            weight = rig.named["extra.weight"]
            rig.train(1)
            assert UNDER_WAY
            assert (weight.shape, weight.grad, weight.requires_grad) == ((11, 11), None, True)
            assert type(weight) is not nn.Parameter
            found = READERS[name](rig.model, weight)
            assert type(found) in (torch.Tensor, nn.Parameter)
            torch.testing.assert_close(found, rig.twin.extra.weight)
            del found
            rig.sharded.rest()
            assert {type(parameter) for parameter in rig.named.values()} == {nn.Parameter}
            assert {type(module._parameters) for module in rig.model.modules()} == {dict}
    rig.check()


@pytest.mark.parametrize("name", READERS)
def test_every_way_to_a_weight_waits_for_it(name):
    launch(2, _read, name)


class Failing(Stack):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            assert UNDER_WAY
            raise KeyError("in the step")
        return super().training_step(batch, batch_idx)


def _failure():
    with slow_gathers(), pytest.raises(KeyError, match="in the step"):
        fit(model := Failing(), regression(8), options(1))
    assert not UNDER_WAY
    return [parameter.tolist() for parameter in model.parameters() if type(parameter) is nn.Parameter]


def test_an_exception_leaves_finished_weights():
    first, second = launch(2, _failure, limit=60)
    assert first == second
    assert len(first) == len(list(Stack().parameters()))
