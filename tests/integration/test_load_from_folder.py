"""`load_from_checkpoint` takes a sharded checkpoint as it takes a file."""

import shutil

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch import nn

from lightning_pp import CheckpointError, consolidate
from lightning_pp.checkpoint.dcp_format import ShardReader
from lightning_pp.strategy.folder_loading import load_file_or_folder
from tests.utils.cuda_training import Tied, tokens
from tests.utils.harness import launch
from tests.utils.training import fit, weights


class Remembering(Tied):
    def __init__(self, depth=4, prior=None):
        super().__init__(depth)
        self.save_hyperparameters()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.layers[-1][0].weight.detach() * 2

    def on_load_checkpoint(self, checkpoint):
        self.average = checkpoint["average"]


def save(path):
    options = {"pipeline_parallel_size": 2, "state_dict_type": "sharded"}
    trainer = fit(Remembering(3, torch.arange(3.0)), tokens(2), options)
    trainer.save_checkpoint(path)
    return weights(trainer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded") / "last.ckpt"
    return folder, launch(2, save, folder)[0]


def test_weights_and_hyperparameters_are_read_but_no_optimizer_state(saved, monkeypatch):
    (folder, expected), read, plain = saved, [], ShardReader._read
    monkeypatch.setattr(ShardReader, "_read", lambda self, name, *span: read.append(name) or plain(self, name, *span))
    model = Remembering.load_from_checkpoint(folder)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.hparams.depth == 3 and model.hparams.prior.tolist() == [0, 1, 2]
    assert type(model.average) is torch.Tensor and torch.equal(model.average, expected["layers.2.0.weight"] * 2)
    assert read and not [name for name in read if name.startswith("optimizer")]


@pytest.mark.parametrize(
    "place", ["meta", {"cpu": "meta"}, lambda storage, _: storage], ids=["name", "dict", "function"]
)
def test_map_location_does_what_it_does_for_a_file(saved, place, tmp_path):
    consolidate(saved[0], file := tmp_path / "whole.ckpt")
    ours, stock = (load_file_or_folder(torch.load, path, place)["state_dict"] for path in (str(saved[0]), file))
    assert ours["embed.weight"].device == stock["embed.weight"].device


@pytest.mark.parametrize("package", [pl, pytorch_lightning], ids=lambda package: package.__name__)
def test_a_part_of_the_weights(saved, package):
    class Embedding(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(11, 8)

    with pytest.warns(UserWarning, match="Found keys that are not in the model"):
        model = Embedding.load_from_checkpoint(saved[0], strict=False)
    assert torch.equal(model.embed.weight, saved[1]["embed.weight"])


@pytest.mark.parametrize(("lost", "message"), [(".metadata", "has no index"), ("__1_*", "shard .* is missing")])
def test_a_damaged_folder(saved, lost, message, tmp_path):
    next(shutil.copytree(saved[0], tmp_path / "copy").glob(lost)).unlink()
    with pytest.raises(CheckpointError, match=message):
        Remembering.load_from_checkpoint(tmp_path / "copy")


@pytest.mark.parametrize(("name", "error"), [(".", IsADirectoryError), ("missing.ckpt", FileNotFoundError)])
def test_other_paths_fail_as_they_did(name, error, tmp_path):
    with pytest.raises(error):
        Remembering.load_from_checkpoint(tmp_path / name)
