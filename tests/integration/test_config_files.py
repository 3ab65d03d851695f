"""The commands merge and interpolate yaml files as LightningCLI does."""

import sys

import pytest
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_pp import plan
from lightning_pp.cli import main
from lightning_pp.commands.project import open_project
from tests.utils.models import Trained
from tests.utils.projects import write


class Layers(Trained):
    def __init__(self, widths: list[int], scale: float = 1.0, head: nn.Module | None = None):
        super().__init__()
        self.layers, self.seen = nn.Sequential(*(nn.Linear(w, w) for w in widths)), (widths, scale, repr(head))


class Other(Trained):
    def __init__(self, widths: list[int], name: str = ""):
        super().__init__()
        self.layers, self.seen = nn.Linear(1, 1), (widths, name)


BASE = f"""\
model:
  class_path: {__name__}.Layers
  init_args: {{widths: [4, 5], scale: 2e-1}}
optimizer: {{class_path: torch.optim.SGD, init_args: {{lr: 0.1, momentum: 0.5}}}}
trainer:
  accelerator: cpu
  devices: 2
  strategy:
    class_path: lightning_pp.PipelineShardingStrategy
    init_args: {{sharding_stage: 2, split_points: [layers.1]}}
"""
CASES = {
    "override": [BASE, "model: {init_args: {scale: 3}}\noptimizer: {init_args: {lr: 1}}\ntrainer: {devices: 4}"],
    "bare arguments": [BASE, "model: {scale: 3}"],
    "dotted": [BASE, "model.init_args.scale: 3\ntrainer.strategy.init_args.release_grads: true"],
    "required later": [BASE.replace("widths: [4, 5], ", ""), "model: {init_args: {widths: [7]}}"],
    "append": [BASE, "model: {init_args: {widths+: [6]}}", "model.init_args.widths+: 7"],
    "append to an option": [BASE, "trainer: {strategy: {init_args: {split_points+: [layers.2, layers.3, layers.4]}}}"],
    "another class": [BASE, f"model: {{class_path: {__name__}.Other}}\noptimizer: torch.optim.Adam"],
    "alias": [BASE, "trainer: {strategy: pp_sharding_ddp}"],
    "notebook": [BASE, "trainer: {strategy: pp_sharding_notebook}"],
    "start method": [BASE, "trainer.strategy.init_args.start_method: spawn"],
    "after an alias": ["trainer: {strategy: pp_sharding_ddp}", BASE],
    "a file beside": [BASE, "model: {init_args: {head: head.yaml}}"],
    "omegaconf": [BASE.replace("[4, 5], scale: 2e-1", "[4, '${trainer.devices}'], scale: '${.widths[0]}'")],
    "omegaconf, environment": [BASE.replace("devices: 2", "devices: ${oc.env:SOME_DEVICES}")],
    "omegaconf, changed later": [BASE.replace("2e-1", "'${trainer.devices}'"), "trainer: {devices: 4}"],
    "omegaconf+": [BASE, "model: {init_args: {scale: '${trainer.devices}'}}", "trainer: {devices: 4}"],
}


def read(paths):
    with open_project(paths, model_class=None, data_class=None, trainer={}, options={}) as project:
        return project, project.model()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_files_are_read_as_by_lightning_cli(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("SOME_DEVICES", "6")
    write(tmp_path, "class_path: torch.nn.Linear\ninit_args: {in_features: 2, out_features: 3}", "head.yaml")
    paths = [write(tmp_path, text, f"{index}.yaml") for index, text in enumerate(CASES[name])]
    mode = {"parser_mode": name.partition(",")[0] if name.startswith("omegaconf") else "yaml"}
    arguments = [f"--config={path}" for path in paths]
    theirs = LightningCLI(args=arguments, run=False, parser_kwargs=mode, seed_everything_default=False)
    project, model = read(paths)
    assert (type(model), model.seen) == (type(theirs.model), theirs.model.seen)
    assert repr(model.configure_optimizers()) == repr(theirs.model.configure_optimizers())
    assert (project.options, project.devices) == (theirs.trainer.strategy._options, theirs.trainer.num_devices)
    assert bool(project.notes) == name.endswith("changed later")


def test_the_start_method_is_checked(tmp_path):
    path = write(tmp_path, BASE)
    assert plan(path, start_method="fork").ranks == plan(path).ranks
    with pytest.raises(ValueError, match="start_method"):
        read([path, write(tmp_path, "trainer.strategy.init_args.start_method: forks", "more.yaml")])


def test_only_what_is_used_is_interpolated(tmp_path):
    text = BASE.replace("2e-1", "'${size}'") + "  default_root_dir: runs/${now:%H}\nsize: 3"
    assert read(write(tmp_path, text))[1].seen[1] == 3


def test_the_command_takes_files_in_both_forms(tmp_path, capsys):
    texts = [BASE, "trainer: {devices: 4}", "trainer: {devices: 8}"]
    first, second, third = (str(write(tmp_path, text, f"run {index}.yaml")) for index, text in enumerate(texts))
    for arguments in ([first, second, third], ["--config", first, "-c", second, f"--config={third}"]):
        assert main(["plan", *arguments]) == 0
        assert "8 device(s)" in capsys.readouterr().out
    assert main(["plan"]) == 2 and "--config" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "missing", "words"),
    [("${data.size}", False, "`model.init_args.scale` in .*data.size"), ("${trainer.devices}", True, "pip install")],
)
def test_what_cannot_be_interpolated(tmp_path, monkeypatch, value, missing, words):
    if missing:
        monkeypatch.setitem(sys.modules, "omegaconf", None)
    with pytest.raises(ValueError, match=words):
        read(write(tmp_path, BASE.replace("2e-1", repr(value))))
