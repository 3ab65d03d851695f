"""Global norms, clipping, and what hooks see in `.grad`."""

import copy
import itertools

import pytest
import torch
from lightning.pytorch.utilities import grad_norm
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.testing import assert_close

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.tensors.placeholder import drop
from tests.utils.harness import launch
from tests.utils.sharding_rig import Bare, Net, Rig, case, mesh_of, sgd


def finished(rig, scale=1.0, **options):
    rig.backward(scale=scale, **options)
    rig.sharded.finish(scale, check=False)
    return rig


def _clipping():
    for stage, layout, dtype in itertools.product([1, 2], ["flat", "parameter"], [torch.float32, torch.float16]):
        with case(stage, layout, dtype):
            rig = finished(Rig(sgd, stage=stage, layout=layout, convert=dtype), 64.0)
            for order in [1, 2, 3, "inf"]:
                assert_close(
                    rig.sharded.grad_norm(order), get_total_norm([p.grad for p in rig.twin.parameters()], order)
                )
            assert_close(rig.sharded.clip_by_norm(0.1), clip_grad_norm_(rig.twin.parameters(), 0.1))
            assert_close(rig.sharded.grad_norm(), torch.tensor(0.1))
            rig.sharded.clip_by_value(0.01)
            clip_grad_value_(rig.twin.parameters(), 0.01)
            rig.step()
            rig.check()

    rig = Rig(sgd, build=Bare, convert=torch.float16, grad_dtype=torch.float16)
    finished(rig, 2.0**20, loss=lambda model, seed, replica: model(seed, 2.0**-27))
    rig.sharded.clip_by_value(2.0**-28)
    assert rig.sharded.grad_norm("inf") == 2.0**-28


def test_norms_and_clipping():
    launch(2, _clipping)


def edit(model):
    norms = grad_norm(model, 2) | grad_norm(model, "inf") | grad_norm(model, 1)
    norms["clipped"] = clip_grad_norm_(model.parameters(), 0.5)
    model.first.weight.grad *= -2
    model.first.bias.grad.data.div_(torch.tensor(4.0))
    model.gain.grad.zero_()
    model.last.bias.grad = None
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    torch._foreach_mul_(grads, 0.5)
    norms["foreach"] = torch.stack(torch._foreach_norm(grads))
    norms["spelled"] = torch.stack([torch.norm(grad.detach().float().flatten(), p=1) for grad in grads])
    clip_grad_value_(model.parameters(), 0.02)
    return norms


def _hooks():
    for options in [{}, {"stage": 2, "layout": "parameter"}, {"convert": torch.float16}, {"shard_count": 1}]:
        with case(options):
            rig = finished(Rig(sgd, **options), 8.0, loss=lambda model, seed, replica: model(seed, extra=False))
            with rig.sharded.show_gradients(rig.named, ready=True):
                assert rig.model.extra.weight.grad is None
                if rig.mesh.rank == 0:
                    assert_close(rig.sharded.grad_norm(), grad_norm(rig.twin, 2)["grad_2.0_norm_total"])
                rig.sharded.clip_by_norm(0.6)
                clip_grad_norm_(rig.twin.parameters(), 0.6)
                assert_close(edit(rig.model), edit(rig.twin))
            assert all(param.grad is None for param in rig.model.parameters())
            assert_close(rig.sharded.grad_norm(), grad_norm(rig.twin, 2)["grad_2.0_norm_total"])
            rig.step()
            rig.check()

    finished(rig)
    with rig.sharded.show_gradients(rig.named, ready=True):
        for model, _ in rig.both():
            model.first.weight.grad = model.first.weight.grad.sign()
    rig.step()
    rig.check()

    rig = finished(Rig(sgd))
    weight = rig.model.first.weight
    with rig.sharded.show_gradients(rig.named, ready=True):
        for read in [  # These need the other ranks, which a rig cannot meet.
            lambda grad: grad.sum(),
            lambda grad: grad * 2,
            lambda grad: grad[0],
            lambda grad: grad.norm(dim=0),
            lambda grad: grad.norm(3),
            lambda grad: torch.linalg.norm(grad, 2),
            lambda grad: grad.cpu().numpy(),
            lambda grad: grad.tolist(),
            lambda grad: torch.cat([grad.view(-1)]),
            lambda grad: torch.ones(11, 5).add_(grad),
            lambda grad: grad.mul_(torch.ones(11, 5)),
            lambda grad: grad.double().mul_(2),
            lambda grad: setattr(grad, "data", torch.ones(11, 5)),
        ]:
            with pytest.raises(PipelineError, match=r"first\.weight.*strategy\.grad_norm"):
                read(weight.grad)
    with pytest.raises(PipelineError, match="assigned"), rig.sharded.show_gradients(rig.named, ready=True):
        weight.grad = torch.ones(11, 5)
    rig.step()

    rig = Rig(sgd, stage=2)
    rig.backward()
    with rig.sharded.show_gradients(rig.named, ready=False):
        with pytest.raises(PipelineError, match=r"first\.weight"):
            rig.model.first.weight.grad.norm()
        with pytest.raises(PipelineError, match="on_before_optimizer_step"):
            rig.sharded.grad_norm()
        rig.model.gain.grad = rig.twin.gain.grad = None
    rig.sharded.finish(1.0, check=False)
    rig.step()
    rig.check()


def test_hooks_see_global_norms_or_an_error():
    launch(2, _hooks)


def _pipeline():
    """Every rank runs the whole model, and hands over the gradients of the parameters that its stage owns."""
    mesh = mesh_of(pipeline_size=2)
    for stage, owners in itertools.product([1, 2], [[["gain", "first"], ["last"], ["extra"]], [["first"], [], []]]):
        torch.manual_seed(0)
        model = Net()
        twin, named = copy.deepcopy(model), dict(model.named_parameters())
        chunks = [{name: p for name, p in named.items() if name.split(".")[0] in names} for names in owners]
        trained = [twin.get_parameter(name) for chunk in chunks for name in chunk]
        chunks = chunks[mesh.pipeline_rank :: 2]
        config = ShardingConfig(sharding_stage=stage)
        sharded = ShardedOptimizer(sgd(model), chunks=chunks, late=set(), masters={}, mesh=mesh, config=config)
        grads = dict(zip(named, torch.autograd.grad(model(mesh.replica), list(named.values())), strict=True))
        sharded.begin_batch()
        # Stage 1 must match in whatever order the replicas make their passes.
        for number in reversed(range(len(chunks))) if stage == 2 or mesh.replica else range(len(chunks)):
            with sharded.backward_pass([number], last=True):
                for name, param in chunks[number].items():
                    sharded.add(param, grads[name])
        sharded.end_batch()
        assert not sharded.finish(1.0, check=True)
        ((twin(0) + twin(1)) / 2).backward()
        for name, param in named.items():
            if all(name not in chunk for chunk in chunks):
                drop(param, name)
        assert_close(sharded.grad_norm(), get_total_norm([param.grad for param in trained]))
        with sharded.show_gradients(named, ready=True):
            assert_close(clip_grad_norm_(model.parameters(), 0.1), clip_grad_norm_(trained, 0.1))
        sharded.step()
        sgd(twin).step()
        for name in itertools.chain(*chunks):
            assert_close(named[name], twin.get_parameter(name))

        sharded.begin_batch()
        sharded.end_batch()
        if mesh.rank == 0:
            sharded.add(model.first.bias, torch.full((11,), torch.nan))
        assert sharded.finish(1.0, check=True)
        assert sharded.non_finite_names() == ["first.bias"]


def test_stages_of_a_pipeline_agree():
    launch(4, _pipeline)
