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
from tests.utils.sharding_rig import Rig, case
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


def _overlap():
    data = regression(12)
    for chosen in [options(1), options(2), options(2, sharding_stage=2, sharding_layout="parameter", schedule="auto")]:
        with case(chosen):
            assert overlaps(check_parity, noting, data, chosen)
    assert overlaps(check, noting, data, options(2, offload_optimizer=True, release_grads=True), "bf16-true")
    # The callbacks that a Trainer has by default do not stand in the way.
    defaults = {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True}
    assert overlaps(check_parity, noting, data, options(1), **defaults)

    def tied():
        model = gpt2()
        model.model.transformer.h[0].register_forward_hook(lambda *args: NOTES.append(count_under_way()))
        return model

    found = overlaps(check_parity, tied, text(6), options(2))
    assert found or torch.distributed.get_rank() % 2


def test_the_forward_pass_overlaps_the_gather():
    launch(4, _overlap)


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


def _steps():
    data = regression(6)
    assert overlaps(check_parity, partial(noting, Penalised), data, options(1))
    overlaps(check_parity, partial(compiled, "head"), data, options(1))  # torch finds nothing to compile in it.
    for make in (partial(noting, Viewing), partial(noting, Recurrent), scripted, partial(compiled, "layers.5")):
        with case(make):
            assert not overlaps(check_parity, make, data, options(1))


def test_steps_that_read_weights_in_other_ways():
    launch(2, _steps)


def _kept():
    ways = [
        (lambda weight: [weight], lambda kept: kept[0]),
        (lambda weight: SimpleNamespace(by_name={"w": (weight,)}), lambda kept: kept.by_name["w"][0]),
        (lambda weight: lambda: weight, lambda kept: kept()),
        (lambda weight: [nn.ParameterList([weight])], lambda kept: kept[0][0]),
    ]
    for number, (keep, take) in enumerate(ways):
        for since in (0, 3):
            with case(number, since):
                make = partial(noting, partial(Native, keep, take, since))
                assert overlaps(check_parity, make, regression(12), options(1)) == bool(since)


def test_kept_weights_are_finished_for_native_code():
    launch(2, _kept)


class Validated(Stack):
    def validation_step(self, batch, batch_idx):
        assert not UNDER_WAY


def _hooks():
    def finished(*args, **kwargs):
        assert not UNDER_WAY
        seen.append(True)

    def overriding(name):
        def hook(self, *args, **kwargs):
            result = getattr(Validated, name)(self, *args, **kwargs)
            finished()
            return result

        return noting(type("Overriding", (Validated,), {name: hook}))

    def with_step_hook():
        model = noting(Validated)
        optimizer = model.configure_optimizers()
        optimizer.register_step_post_hook(finished)
        model.configure_optimizers = lambda: optimizer
        return model

    names = ["on_train_batch_end", "on_train_batch_start", "on_validation_start", "on_train_epoch_end"]
    runs = [(partial(noting, Validated), [pl.callbacks.LambdaCallback(**{name: finished})]) for name in names]
    runs += [(partial(overriding, name), []) for name in ("optimizer_step", "on_after_batch_transfer", "on_train_end")]
    for make, callbacks in [*runs, (with_step_hook, [])]:
        seen, model = [], make()
        with case(make, callbacks), slow_gathers():
            model.val_dataloader = lambda: loader(regression(1))
            fit(model, regression(10), options(1), callbacks=callbacks, val_check_interval=2, max_epochs=2, max_steps=8)
            assert seen


def test_hooks_run_after_the_gather():
    launch(2, _hooks)


def _readers():
    def saved(value):
        torch.save(value, stream := io.BytesIO())
        return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)

    def beside_a_placeholder(model, weight):
        return torch._foreach_add([absent, weight], 0)[1]

    drop(absent := torch.ones(2), "absent")
    rig = Rig()
    for number, read in enumerate(
        [
            lambda model, weight: torch.tensor(model.extra.weight),
            lambda model, weight: dict(model.named_parameters())["extra.weight"].as_subclass(torch.Tensor),
            lambda model, weight: model.state_dict()["extra.weight"],
            lambda model, weight: copy.deepcopy(model).extra.weight,
            lambda model, weight: saved(model).extra.weight,
            lambda model, weight: copy.deepcopy(weight),
            lambda model, weight: pickle.loads(pickle.dumps(weight)),
            lambda model, weight: weight.data,
            lambda model, weight: torch.from_numpy(weight.detach().numpy()),
            lambda model, weight: torch.add(torch.zeros(()), other=weight),
            beside_a_placeholder,
            lambda model, weight: torch.compile(lambda: model.extra.weight + 0, backend="eager", fullgraph=True)(),
        ]
    ):
        with case(number), slow_gathers():
            weight = rig.named["extra.weight"]
            rig.train(1)
            assert UNDER_WAY
            assert (weight.shape, weight.grad, weight.requires_grad) == ((11, 11), None, True)
            assert type(weight) is not nn.Parameter
            found = read(rig.model, weight)
            assert type(found) in (torch.Tensor, nn.Parameter)
            torch.testing.assert_close(found, rig.twin.extra.weight)
            del found
            rig.sharded.rest()
            assert {type(parameter) for parameter in rig.named.values()} == {nn.Parameter}
            assert {type(module._parameters) for module in rig.model.modules()} == {dict}
    rig.check()


def test_every_way_to_a_weight_waits_for_it():
    launch(2, _readers)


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
