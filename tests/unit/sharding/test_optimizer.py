"""Trained weights equal plain PyTorch's."""

import itertools
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from lightning_pp.errors import PipelineError, UnsupportedError
from tests.utils.harness import launch
from tests.utils.sharding_rig import Bare, Net, Rig, adam, case, held_bytes, sgd

STAGES_AND_LAYOUTS = list(itertools.product([1, 2], ["flat", "parameter"]))


def pairwise(**options):
    def pairs(row):
        return set(itertools.combinations(row.items(), 2))

    rows = [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]
    missing = set().union(*map(pairs, rows))
    while missing:
        best = max(rows, key=lambda row: len(pairs(row) & missing))
        missing -= pairs(best)
        yield best


def mixed(model):
    model.first.half()
    model.extra.half()


def _cover():
    for row in pairwise(
        stage=[1, 2],
        layout=["flat", "parameter"],
        convert=[torch.float32, torch.float16, torch.bfloat16, mixed],
        release_grads=[False, True],
        offload=[False, True],
        shard_count=[1, 2, 4],
    ):
        with case(row):
            Rig(**row).train(scale=128.0 if row["convert"] in (torch.float16, mixed) else 1.0).check()


def test_pairwise_cover_of_the_options():
    launch(4, _cover)


class Lars(optim.Optimizer):
    """Needs whole tensors, counts steps in its group, keeps the gradient, and rebinds `.data`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "calls": 0})

    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] += 1
            assert len(group["param_names"]) == len(group["params"])
            for name, param in zip(group["param_names"], group["params"], strict=True):
                if param.grad is not None:
                    update = param.grad + 0.5 * self.state[param].get("previous", 0)
                    trust = 1 if name.endswith("bias") else param.norm() / update.norm()
                    param.data = param.data - group["lr"] / group["calls"] * trust * update
                    self.state[param]["previous"] = param.grad


def _grouped(model):
    rest = [param for param in model.parameters() if param is not model.gain]
    return optim.AdamW([{"params": [model.gain], "lr": 0.1}, {"params": []}, {"params": rest}], lr=0.01, fused=True)


def _optimizers():
    simple = [optim.Adafactor, optim.NAdam, optim.ASGD, partial(optim.Adagrad, initial_accumulator_value=0.3)]
    makers = [lambda model, kind=kind: kind(model.parameters()) for kind in simple]
    makers += [sgd, _grouped, lambda model: Lars(model.named_parameters())]
    for (number, make), stage in itertools.product(enumerate(makers), [1, 2]):
        with case(number, stage):
            Rig(make, stage=stage).train().check()
    Rig(_grouped, convert=torch.bfloat16, offload=True).train().check()
    with mock.patch("lightning_pp.sharding.collectives._EXCHANGE_BYTES", 64):
        for layout in ["flat", "parameter"]:
            Rig(layout=layout, bucket_cap_mb=1).train(2).check()
    # One matrix, so two of the ranks have nothing to update.
    Rig(lambda model: optim.Muon([model.extra.weight])).train().check()

    rig = Rig(lambda model: optim.Adam(model.parameters(), lr=0.01), build=lambda: Net().double())
    assert rig.train().check().sharded.param_shards()[0].master.dtype == torch.float64


def test_optimizers():
    launch(3, _optimizers)


class Reused(Net):
    def forward(self, seed):
        x = self.first(torch.randn(4, 5, generator=torch.Generator().manual_seed(seed)))
        for _ in range(2):
            x = checkpoint(self.extra, x, use_reentrant=True).tanh()
        return (self.last(x) * self.gain).square().mean()


class Awkward(nn.Module):
    """A channels-last weight, a sparse gradient, and a matrix large enough for its first gradient to be copied."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 300, sparse=True)
        self.wide = nn.Linear(300, 243)
        self.conv = nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last)

    def forward(self, seed):
        return self.conv(self.wide(self.table(torch.tensor([seed % 9, 2]))).view(2, 3, 9, 9)).square().mean()


def _irregular_gradients(stage, layout):
    rig = Rig(stage=stage, layout=layout)
    rig.train(2, loss=lambda model, seed, replica: model(seed, extra=replica == 1 and seed % 2 == 1)).check()
    rig.train(2, loss=lambda model, seed, replica: model(seed, extra=False)).check()
    rig.train(1).check()
    for shard in rig.sharded.param_shards():
        assert shard.state["step"] == (3 if shard.name.startswith("extra") else 5)

    Rig(build=Reused, stage=stage, layout=layout).train().check()
    Rig(stage=stage, layout=layout, arms=stage == 1 and rig.mesh.replica == 0).train().check()

    kept, released = (
        Rig(sgd, build=Awkward, stage=stage, layout=layout, release_grads=release).train().check()
        for release in (False, True)
    )
    assert kept.model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert all(map(torch.equal, kept.model.parameters(), released.model.parameters()))


@pytest.mark.parametrize(("stage", "layout"), STAGES_AND_LAYOUTS)
def test_unused_reused_sparse_and_strided_parameters(stage, layout):
    launch(2, _irregular_gradients, stage, layout)


def _by_hand():
    for (stage, layout), dtype in itertools.product(STAGES_AND_LAYOUTS, [torch.float32, torch.bfloat16]):
        with case(stage, layout, dtype):
            rig = Rig(sgd, stage=stage, layout=layout, convert=dtype, late=["first.weight"])
            for _ in range(2):
                rig.backward()
                a, b = torch.full((11, 2), 0.25, dtype=dtype), torch.full((2, 11), 0.5, dtype=dtype)
                if rig.mesh.replica == 1:
                    rig.sharded.add(rig.model.first.weight, torch.ones(11, 5))
                    rig.sharded.add(rig.model.last.bias, torch.ones(3))
                    rig.sharded.add(nn.Parameter(torch.ones(3)), torch.ones(3))
                    rig.sharded.add_product(rig.model.extra.weight, a, b)
                    rig.sharded.add_product(rig.model.extra.weight, a, b)
                rig.twin.first.weight.grad += 0.5
                rig.twin.last.bias.grad += 0.5
                rig.twin.extra.weight.grad += 0.25
                rig.sharded.finish(1.0, check=False)
                rig.step()
            rig.check()


def test_gradients_added_by_hand():
    launch(2, _by_hand)


def _frozen_first(model):
    model.first.requires_grad_(False)
    return optim.Adagrad([*model.first.parameters(), *model.last.parameters()], initial_accumulator_value=0.25)


def _thaw_in_step(model, seed, replica):
    model.first.requires_grad_(True)
    return model(seed)


def _changes(stage, layout):
    rig = Rig(_frozen_first, stage=stage, layout=layout).train(2).check()
    assert all(shard.name.startswith("last") for shard in rig.sharded.param_shards())
    rig.train(2, loss=_thaw_in_step).check()

    rig = Rig(lambda model: adam(model.last), stage=stage, layout=layout).train(2)
    for model, optimizer in rig.both():
        optimizer.add_param_group({"params": model.extra.parameters(), "lr": 0.02})
        model.last.weight.requires_grad_(False)
    rig.train(2).check()
    for model, _ in rig.both():
        model.last.weight.requires_grad_(True)
    rig.train(2).check()

    # A group that is added between two batches of one step.
    rig.backward()
    earlier = [param.grad for param in rig.twin.parameters()]
    for model, optimizer in rig.both():
        optimizer.add_param_group({"params": model.first.parameters()})
    rig.backward()
    for (name, param), grad in zip(rig.twin.named_parameters(), earlier, strict=True):
        if not name.startswith("first"):
            param.grad += grad
    rig.sharded.finish(1.0, check=False)
    rig.step()
    rig.check()


@pytest.mark.parametrize(("stage", "layout"), STAGES_AND_LAYOUTS)
def test_added_groups_and_freezing(stage, layout):
    launch(2, _changes, stage, layout)


def _edits():
    for dtype, offload, layout in itertools.product(
        [torch.float32, torch.float16], [False, True], ["flat", "parameter"]
    ):
        with case(dtype, offload, layout):
            rig = Rig(convert=dtype, offload=offload, layout=layout).train(1)
            for model, _ in rig.both():
                model.first.weight.data[::2] = 0.25
                model.last.weight.data = torch.full_like(model.last.weight, 0.125)
            rig.train(2).check()
            for model, _ in rig.both():
                model.extra.bias.data.fill_(0.5)
            rig.check()

            # Averaged weights are swapped in for a checkpoint, and the trained ones swapped back.
            weight = rig.model.extra.weight
            trained, expected = weight.data, weight.detach().clone()
            weight.data = torch.zeros_like(weight)
            assert not any(shard.master.any() for shard in rig.sharded.param_shards() if shard.name == "extra.weight")
            weight.data = trained
            rig.twin.extra.weight.data.copy_(expected)
            rig.train(1).check()

    rig.model.gain.data = torch.ones(2, dtype=dtype)
    with pytest.raises(PipelineError, match=r"`gain` changed"):
        rig.sharded.param_shards()


def test_edited_weights_are_the_ones_trained():
    launch(2, _edits)


def _half_precision():
    for stage, grad_dtype in itertools.product([1, 2], [None, torch.float16]):
        with case(stage, grad_dtype):
            options = {"build": Bare, "convert": torch.float16, "stage": stage, "grad_dtype": grad_dtype}
            rig = Rig(lambda model: optim.SGD(model.parameters(), lr=2.0**13), **options)
            # Unscaled, the gradient is below fp16's range; and each update is an eighth of the weight's resolution.
            rig.train(8, scale=2.0**20, loss=lambda model, seed, replica: model(seed, 2.0**-27)).check()
            assert (rig.model.weights[0] == 1 - 2.0**-11).all()

            scheduler = optim.lr_scheduler.StepLR(rig.optimizer, 10)
            del rig.optimizer._opt_called
            rig.backward(loss=lambda model, seed, replica: model(seed, 1e6 if replica == 1 else 1.0))
            assert rig.sharded.finish(1.0, check=True)
            rig.sharded.zero()
            assert rig.sharded.non_finite_names() == ["weights.0"]
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                scheduler.step()
            rig.check().train(1, scale=2.0**20, loss=lambda model, seed, replica: model(seed, 2.0**-27)).check()

            # The sum of the replicas' gradients overflows fp16; their mean does not.
            rig.backward(loss=lambda model, seed, replica: model(seed, 49152.0))
            assert not rig.sharded.finish(1.0, check=True)
            assert rig.sharded.grad_norm("inf") == 49152


def test_small_updates_and_overflow_in_fp16():
    launch(2, _half_precision)


def _used_before(model):
    optimizer = adam(model)
    model(0).backward()
    optimizer.step()
    return optimizer


def _life_cycle():
    for layout in ["flat", "parameter"]:
        rig = Rig(_used_before, layout=layout).train(2).check()
        seen = []
        rig.optimizer.register_step_pre_hook(lambda *_, seen=seen: seen.append("before"))
        rig.optimizer.register_step_post_hook(lambda *_, seen=seen, rig=rig: seen.append(rig.model.gain.item()))
        rig.train(1)
        assert seen == ["before", rig.model.gain.item()]
        assert list(map(id, rig.optimizer.param_groups[0]["params"])) == list(map(id, rig.model.parameters()))
        with pytest.raises(PipelineError, match="save_checkpoint"):
            rig.optimizer.state_dict()

        resumed = Rig(layout=layout, stage=2)
        for model, _ in resumed.both():
            model.load_state_dict(rig.twin.state_dict())
        resumed.twin_optimizer.load_state_dict(rig.twin_optimizer.state_dict())

        def read(shard, twin=resumed.twin, state=resumed.twin_optimizer.state):
            whole = state[twin.get_parameter(shard.name)]
            cut = (lambda value: value) if shard.whole else lambda value: value.flatten()[shard.start : shard.stop]
            return {key: value if key == "step" else cut(value) for key, value in whole.items()}

        with torch.inference_mode():
            resumed.sharded.load_state(read)
        resumed.train(2).check()

        rig.sharded.begin_batch()
        rig.sharded.close()
        rig.check()
        assert all(param.untyped_storage().nbytes() == param.nbytes for param in rig.model.parameters())
        assert not rig.optimizer.state_dict()["state"]
        assert not any(held_bytes(rig.sharded).values())
        rig.model(0).backward()
        assert all(param.grad is not None for param in rig.model.parameters())

    def alias(model):
        model.extra.bias.data = model.first.bias.data

    with pytest.raises(UnsupportedError, match="shares its memory"):
        Rig(convert=alias)


def test_state_hooks_and_closing():
    launch(2, _life_cycle)


def _alone():
    for stage, dtype, release in itertools.product([0, 2], [torch.float32, torch.bfloat16], [False, True]):
        with case(stage, dtype, release):
            rig = Rig(stage=stage, convert=dtype, release_grads=release).train(1)
            rig.train(2, loss=lambda model, seed, replica: model(seed, extra=False)).check()


def test_a_single_replica():
    launch(1, _alone)
