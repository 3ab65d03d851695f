"""Through the Trainer: stopping and resuming, under any layout, equals stock Lightning never stopping."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lightning_pp import PipelineShardingStrategy as Strategy
from lightning_pp.checkpoint import consolidate
from lightning_pp.errors import CheckpointError
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.checkpoint_runs import Tiny, run, trainer_for
from tests.utils.harness import launch

pytestmark = pytest.mark.usefixtures("shared_workers")

FORMS = ["full", "sharded"]
FIXTURES = Path(__file__).parent / "fixtures"


def read(path):
    if path.is_dir():
        consolidate(path, path := path.with_suffix(".file"))
    return torch.load(path, weights_only=True)


def assert_same_run(actual, expected, **tolerance):
    actual, expected = read(actual), read(expected)
    assert list(actual["state_dict"]) == list(expected["state_dict"])
    for key in {"state_dict", "current_model_state", "averaging_state"} & expected.keys():
        torch.testing.assert_close(actual[key], expected[key], **tolerance)
    (ours,), (theirs,) = actual["optimizer_states"], expected["optimizer_states"]
    torch.testing.assert_close(ours["state"], theirs["state"], **tolerance)
    assert ours["param_groups"] == theirs["param_groups"]
    assert (actual["lr_schedulers"], actual["global_step"]) == (expected["lr_schedulers"], expected["global_step"])


def _stock(epochs, path, **options):
    run("auto", epochs, path, devices=1, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    _stock(3, path := tmp_path_factory.mktemp("reference") / "unbroken.ckpt")
    return path


def _ours(epochs, path, layout, resume=None):
    model = Tiny(seed=1 if resume else 0)
    run(Strategy(**layout), epochs, path, resume=resume, model=model)
    return None if is_placeholder(model.head.weight) else model.head.weight.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_a_moved_checkpoint_resumes_under_other_layouts(tmp_path, unbroken, form):
    legs = [
        (4, {"pipeline_parallel_size": 2, "sharding_layout": "flat", "sharding_stage": 2, "schedule": "1f1b"}),
        (3, {"pipeline_parallel_size": 3, "schedule": "gpipe"}),
        (4, {"pipeline_parallel_size": 2, "sharding_layout": "parameter", "schedule": "zero_bubble"}),
    ]
    path = None
    for epochs, (world, layout) in enumerate(legs[:: 1 if form == "full" else -1], 1):
        copies = launch(world, _ours, epochs, tmp_path / "a.ckpt", {**layout, "state_dict_type": form}, path)
        copies = [copy for copy in copies if copy is not None]
        assert len(copies) > 1 and all(copy == copies[0] for copy in copies)
        path = shutil.move(tmp_path / "a.ckpt", tmp_path / f"moved{epochs}")
    assert_same_run(path, unbroken)


def _ddp(epochs, path, resume=None):
    run("ddp", epochs, path, resume=resume)


def test_to_and_from_stock_lightning(tmp_path, unbroken):
    first, second, third = (tmp_path / f"{index}.ckpt" for index in range(3))
    launch(2, _ddp, 1, first)
    launch(2, _ours, 2, second, {"pipeline_parallel_size": 2}, first)
    _stock(3, third, resume=second)
    assert_same_run(third, unbroken)

    _stock(1, first)
    launch(2, _ours, 2, tmp_path / "folder", {"pipeline_parallel_size": 1, "state_dict_type": "sharded"}, first)
    consolidate(tmp_path / "folder", second)
    launch(2, _ddp, 3, third, second)
    assert_same_run(third, unbroken)
    assert Tiny.load_from_checkpoint(second).blocks[3].marker.tolist() == [0, 0]


def _half(folder, form):
    def half(epochs, name, resume=None):
        strategy = Strategy(pipeline_parallel_size=2, state_dict_type=form)
        run(strategy, epochs, folder / name, resume=resume and folder / resume, precision="16-true")

    half(2, "unbroken")
    half(1, "first")
    half(1, "idle", "first")
    half(2, "resumed", "idle")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.torch_versions
def test_half_precision_resumes_bit_for_bit(tmp_path, form):
    launch(2, _half, tmp_path, form)
    for one, other in [("idle", "first"), ("resumed", "unbroken")]:
        assert_same_run(tmp_path / one, tmp_path / other, rtol=0, atol=0)
        assert read(tmp_path / one)["lightning_pp"] == read(tmp_path / other)["lightning_pp"]
    assert read(tmp_path / "first")["lightning_pp"] != read(tmp_path / "unbroken")["lightning_pp"]
    weight = read(tmp_path / "resumed")["state_dict"]["blocks.3.weight"]
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.half().float())


@pytest.mark.parametrize("form", FORMS)
def test_weight_averaging_resumes(tmp_path, form):
    launch(2, _averaged, tmp_path / "ours", {"pipeline_parallel_size": 2, "state_dict_type": form})
    _averaged(tmp_path / "stock", None)
    assert_same_run(tmp_path / "ours" / "last.ckpt", tmp_path / "stock" / "last.ckpt")


def _averaged(folder, layout):
    for epochs in (1, 2) if layout else (2,):
        callbacks = [EMAWeightAveraging(decay=0.6), ModelCheckpoint(folder, save_last=True)]
        strategy, devices = (Strategy(**layout), None) if layout else ("auto", 1)
        trainer_for(strategy, epochs, devices=devices, callbacks=callbacks).fit(Tiny(), ckpt_path="last")


def _model_checkpoint(folder, form, save_last, asynchronous):
    def make(epochs):
        keeper = ModelCheckpoint(folder, "{epoch}", monitor="loss", save_top_k=2, save_last=save_last)
        strategy = Strategy(pipeline_parallel_size=2, state_dict_type=form)
        plugins = [AsyncCheckpointIO()] if asynchronous else []
        return trainer_for(strategy, epochs, callbacks=[keeper], plugins=plugins, limit_val_batches=3)

    make(2).fit(Tiny())
    dist.barrier()
    trainer, model = make(3), Tiny(seed=1)
    trainer.fit(model, ckpt_path="last")
    best = trainer.checkpoint_callback.best_model_score
    torch.testing.assert_close(torch.tensor(trainer.validate(Tiny(seed=2), ckpt_path="best")[0]["loss"]), best)
    with pytest.raises(CheckpointError, match="size mismatch"):
        make(4).fit(Tiny(width=5), ckpt_path="last")


@pytest.mark.parametrize(
    ("form", "save_last", "asynchronous"), [("full", True, True), ("sharded", "link", False), ("sharded", True, True)]
)
def test_top_k_last_and_best(tmp_path, unbroken, form, save_last, asynchronous):
    launch(2, _model_checkpoint, tmp_path, form, save_last, asynchronous)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert_same_run(tmp_path / "last.ckpt", unbroken)


def _from_meta(path, resume):
    with torch.device("meta"):
        model = Tiny()
    run(Strategy(pipeline_parallel_size=2), 3, path, resume=resume, model=model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.torch_versions
def test_version_1_resumes_into_a_meta_model(tmp_path, unbroken, form):
    """The fixtures hold `Tiny` after one epoch on two sharded replicas of two stages. Never write them again."""
    launch(2, _from_meta, tmp_path / "a.ckpt", FIXTURES / f"v1-{form}.ckpt")
    assert_same_run(tmp_path / "a.ckpt", unbroken)


def _frozen(path, source):
    model = Tiny()
    model.blocks[0].weight.requires_grad_(False)
    run(Strategy(pipeline_parallel_size=1), 2, path, resume=source, model=model)


def test_the_state_of_a_parameter_that_is_frozen_at_a_resume_is_kept(tmp_path):
    launch(2, _frozen, tmp_path / "a.ckpt", FIXTURES / "v1-full.ckpt")
    before, after = (
        read(path)["optimizer_states"][0]["state"] for path in (FIXTURES / "v1-full.ckpt", tmp_path / "a.ckpt")
    )
    torch.testing.assert_close(after[1], before[1], rtol=0, atol=0)
    assert after[2]["step"] > before[2]["step"]


def test_a_full_file_opens_without_the_package(tmp_path):
    launch(2, _ours, 1, tmp_path / "a.ckpt", {"pipeline_parallel_size": 2})
    script = "import sys; sys.modules['lightning_pp'] = None; import torch; print(*torch.load('a.ckpt')['state_dict'])"
    keys = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert keys.stdout.split() == list(Tiny().state_dict())
