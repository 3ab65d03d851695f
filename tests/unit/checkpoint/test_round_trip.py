"""Both forms against plain PyTorch's state dicts, over a fake engine."""

import itertools
import math
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_pp.checkpoint import consolidate, dcp_format, sharded_tensor
from lightning_pp.errors import CheckpointError
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.checkpoint_fakes import Model, Rank, assert_same, mesh_of, optimizer_for, plain_checkpoint, trained
from tests.utils.harness import launch

FORMS = ["full", "sharded"]


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 4), (2, 1, 3, 2)])
def test_boxes_cover_any_range_in_order(shape):
    size = math.prod(shape)
    numbers = torch.arange(size).view(shape)
    for start, stop in itertools.combinations(range(size + 1), 2):
        boxes = list(dcp_format.boxes(shape, start, stop))
        cut = [numbers[tuple(slice(c, c + s) for c, s in zip(*box, strict=True))].flatten() for box in boxes]
        assert torch.cat(cut).tolist() == list(range(start, stop))
        assert len(boxes) <= max(1, 2 * len(shape) - 1)


def ordinary(path, form, rank):
    if form == "sharded":
        consolidate(path, path := f"{path}.{rank}.file")
    return torch.load(path, weights_only=True)


def _layouts(form):
    sharded_tensor.CHUNK_BYTES = 52
    meshes = [mesh_of(2), mesh_of(4), mesh_of(1), mesh_of(2, shard_count=1)]
    for index, mesh in enumerate(meshes):
        Rank(mesh, form, flat=index % 2 == 0).save(path := f"{index}.ckpt")
        saved = ordinary(path, form, mesh.rank)
        assert_same(saved, plain_checkpoint())
        assert saved["lightning_pp"] == {"version": 1, "extra": {"scale": 8.0}}
        assert list(saved["state_dict"]) == list(Model().state_dict())
        assert saved["state_dict"]._metadata == Model().state_dict()._metadata
        assert saved["state_dict"]["0.weight"].data_ptr() == saved["state_dict"]["3.weight"].data_ptr()
        other = meshes[index - 1]
        for flat in (True, False):
            Rank(other, "full", steps=0, flat=flat).assert_resumes(path, Rank(other, form, flat=flat))


@pytest.mark.parametrize("form", FORMS)
def test_any_layout_saves_the_plain_state_and_resumes_under_another(form):
    launch(4, _layouts, form)


def _masters_and_odd_optimizers(form):
    mesh = mesh_of(2)
    Rank(mesh, form, half=True).save("half.ckpt")
    saved, expected = ordinary("half.ckpt", form, mesh.rank)["state_dict"], trained()[0]
    for name, parameter in expected.named_parameters(remove_duplicate=False):
        assert_same(saved[name], parameter.detach() if parameter.requires_grad else parameter.detach().half(), name)

    kind = torch.optim.Adafactor
    Rank(mesh, form, flat=False, kind=kind).save("factored.ckpt")
    assert_same(ordinary("factored.ckpt", form, mesh.rank), plain_checkpoint(kind=kind))
    reader = Rank(mesh, form, steps=0, kind=kind).load("factored.ckpt")
    for shard in Rank(mesh, form, flat=False, kind=kind).param_shards():
        assert_same(reader(shard), shard.state)

    rank = Rank(mesh, form)
    rank.model.register_buffer("edges", torch.eye(3).to_sparse())
    rank.save("sparse.ckpt")
    assert_same(ordinary("sparse.ckpt", form, mesh.rank)["state_dict"]["edges"].to_dense(), torch.eye(3))

    # A save between a resume and the first step has no engine yet.
    rank = Rank(mesh, form, steps=0)
    Rank(mesh, form).save("first.ckpt")
    reader = rank.load("first.ckpt")
    rank.steps = 2
    rank.save("first.ckpt", sharded=False)
    assert_same(ordinary("first.ckpt", form, mesh.rank), plain_checkpoint())
    for shard in Rank(mesh, form).param_shards():
        assert_same(reader(shard), shard.state)
    assert pickle.loads(pickle.dumps(rank.checkpoints)).state_dict_type == form


@pytest.mark.parametrize("form", FORMS)
def test_masters_factored_state_and_a_save_before_the_first_step(form):
    launch(2, _masters_and_odd_optimizers, form)


def _hooks(form):
    mesh = mesh_of(2)

    def rearrange(checkpoint):
        state = checkpoint.pop("state_dict")
        checkpoint["moved"] = [{f"model.{key}": value for key, value in state.items() if "norm" not in key}]
        checkpoint["states"] = (checkpoint.pop("optimizer_states")[0]["state"],)

    def compute(checkpoint):
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {k: v.cpu() * 2 for k, v in state.items() if isinstance(v, torch.Tensor)}

    for hook, alone in [(rearrange, False), (rearrange, True), (compute, False), (compute, True)]:
        rank = Rank(mesh, form)
        expected = plain_checkpoint()
        hook(expected)
        if form == "sharded" and hook is compute and alone:
            with pytest.raises(CheckpointError, match="on every rank"):
                rank.save("a.ckpt", hook if mesh.rank == 0 else None)
            continue
        rank.save("a.ckpt", None if alone and mesh.rank else hook)
        assert_same(ordinary("a.ckpt", form, mesh.rank), expected)

    def shadow(checkpoint, model=rank.model):
        checkpoint["callbacks"] = {"ema": [parameter.detach() * 0.5 for parameter in model.parameters()]}

    rank.save("a.ckpt", shadow)
    expected = plain_checkpoint()
    shadow(expected, trained()[0])
    assert_same(ordinary("a.ckpt", form, mesh.rank), expected)

    # A shadow that comes back from a checkpoint starts out whole on every rank, and then follows its weight.
    shadows = rank.read("a.ckpt")["callbacks"]["ema"]
    for target, model in [(shadows, rank.model), (expected["callbacks"]["ema"], trained()[0])]:
        for tensor, parameter in zip(target, model.parameters(), strict=True):
            tensor.lerp_(parameter.detach(), 0.25)
    rank.save("b.ckpt", lambda checkpoint: checkpoint.update(callbacks={"ema": shadows}))
    assert_same(ordinary("b.ckpt", form, mesh.rank), expected)

    with pytest.raises(CheckpointError, match="on every rank"):
        rank.save("a.ckpt", shadow if mesh.rank == 0 else None)

    rank.save("a.ckpt", lambda checkpoint: checkpoint.update(hyper_parameters={"backbone": rank.model[2].linear}))
    backbone = rank.read("a.ckpt", weights_only=False)["hyper_parameters"]["backbone"]
    assert_same(backbone.state_dict(), trained()[0][2].linear.state_dict())
    assert backbone.weight.requires_grad and not backbone.bias.requires_grad


@pytest.mark.parametrize("form", FORMS)
def test_hooks_may_rearrange_and_derive(form):
    launch(2, _hooks, form)


def _memory():
    mesh = mesh_of(2)
    rank = Rank(mesh, "full")
    state = rank.checkpoints.model_state(rank.model, rank, mesh)
    assert is_placeholder(state["1.cube"]) == (mesh.rank == 1)
    assert not is_placeholder(state["2.cube"])
    if mesh.rank == 0:
        state["1.cube"].zero_()
        assert all(shard.master.any() for shard in rank.param_shards())

    bucket = torch.zeros(10**6)
    rank.save("full.ckpt", lambda checkpoint: checkpoint.update(view=bucket[:3]))
    assert os.path.getsize("full.ckpt") < 10**5
    loaded = rank.read("full.ckpt")
    with open("/proc/self/maps") as maps:
        assert "full.ckpt" in maps.read() and loaded

    Rank(mesh, "sharded").save("sharded.ckpt")
    read, load = set(), dcp_format.ShardReader._load
    dcp_format.ShardReader._load = lambda self, name, chunk: (read.add(name), load(self, name, chunk))[1]
    Rank(mesh, "sharded", steps=0).load("sharded.ckpt")
    return {name.split(".")[1] for name in read}


def test_a_rank_copies_and_reads_only_what_it_needs():
    assert launch(2, _memory) == [{"0", "1", "3"}, {"0", "2", "3"}]


def _save(path, form):
    Rank(mesh_of(1), form).save(path)


def test_torch_reads_the_folder(tmp_path):
    launch(3, _save, tmp_path / "a.ckpt", "sharded")
    expected = {k: v for k, v in trained()[0].state_dict().items() if isinstance(v, torch.Tensor)}
    target = {"state_dict": {key: torch.zeros_like(value) for key, value in expected.items()}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(target, checkpoint_id=tmp_path / "a.ckpt")
    assert_same(target["state_dict"], expected)


def _stock():
    mesh = mesh_of(2)
    torch.save(plain_checkpoint(), path := f"{mesh.rank}.ckpt", _use_new_zipfile_serialization=mesh.rank % 2 == 0)
    rank = Rank(mesh, "sharded", steps=0)
    rank.assert_resumes(path, Rank(mesh, "full"))
    assert rank.checkpoints.extra(rank.read(path)) == {}
    assert all(isinstance(p, torch.nn.Parameter) for group in rank.optimizer.param_groups for p in group["params"])

    checkpoint = rank.read(path)
    for model, message in [(Model(width=6), "size mismatch"), (torch.nn.Linear(2, 2), "Unexpected key")]:
        with pytest.raises(CheckpointError, match=f"(?s)on rank 3.*{message}"):
            rank.checkpoints.load_model(checkpoint, model if mesh.rank == 3 else rank.model, mesh, True)
    model, wide = Model(), Model(width=6)
    for module, optimizer, message in [
        (model, torch.optim.AdamW(model.parameters()), "groups have sizes"),
        (model, optimizer_for(model, torch.optim.SGD), "another optimizer"),
        (wide, optimizer_for(wide), "has shape"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            rank.checkpoints.load_optimizers(checkpoint, module, [optimizer])


def test_a_stock_file_loads_and_another_models_does_not():
    launch(4, _stock)
