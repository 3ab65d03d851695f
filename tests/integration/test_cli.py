import subprocess
import sys
import textwrap

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_pp import plan
from lightning_pp.cli import main
from tests.utils import models
from tests.utils.harness import launch
from tests.utils.projects import YAML, write
from tests.utils.training import fit

SPELLINGS = {
    "windows": YAML.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + YAML,
    "quoted numbers": YAML.replace(": 2", ': "2"').replace(": 4", ": '4'").replace(": 8", ': "8"'),
    "letter case": YAML.replace("zero_bubble", "Zero-Bubble").replace("float16", "FLOAT16").replace(": true", ": TRUE"),
    "fp16": YAML.replace("float16", "fp16"),
    "torch dtype": YAML.replace("float16", "torch.float16"),
    "yes": YAML.replace(": true", ": yes"),
}
# LightningCLI rejects these itself, or reads them in another mode.
OURS_ONLY = {
    "utf-16": YAML.encode("utf-16"),
    "keys": YAML.replace("trainer:", "Trainer:").replace("sharding_stage", "Sharding-Stage"),
    "precision": YAML.replace("bf16-true", "BFloat16_True"),
    "device list": YAML.replace("devices: 4", "devices: [0, 1, 2, 3]"),
    "dotted": YAML.replace("  devices: 4\n", "") + "trainer.devices: 4\n",
    "subcommand": "fit:\n" + textwrap.indent(YAML, "  "),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return str(plan(write(tmp_path_factory.mktemp("plain"), YAML)))


@pytest.mark.parametrize("name", [*SPELLINGS, *OURS_ONLY])
def test_spellings_give_the_same_plan(tmp_path, expected, name):
    assert "2 pipeline rank(s) x 2 replica(s), sharding stage 2" in expected and "on the host" in expected
    assert "AdamW, precision bf16-true" in expected and "Note" not in expected
    assert str(plan(write(tmp_path, {**SPELLINGS, **OURS_ONLY}[name]))) == expected


@pytest.mark.parametrize("name", SPELLINGS)
def test_lightning_cli_reads_the_spellings_alike(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")  # So that what `seed_everything` sets is taken back.
    monkeypatch.setenv("PL_SEED_WORKERS", "1")

    def options(text):
        arguments = ["--config", str(write(tmp_path, text)), "--trainer.accelerator=cpu"]
        return LightningCLI(args=arguments, run=False).trainer.strategy._options

    assert options(SPELLINGS[name]) == options(YAML)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("bf16-true", "fp16", ["trainer.precision", "16-mixed or 16-true"]),
        ("devices: 4", "devices: four", ["trainer.devices", "whole number"]),
        ("devices: 4", "device: 4", ["`device`", "`devices`"]),
        ("devices: 4", "devices: 4\n  accelerator: cpu.", ["trainer.accelerator", "'cpu'"]),
        ("devices: 4", "devices: 3", ["pipeline_parallel_size", "does not divide"]),
        ("trainer:", "trainers:", ["`trainers`", "`trainer`"]),
        ("sharding_stage", "shard_stage", ["shard_stage", "sharding_stage"]),
        ("float16", "float8", ["grad_dtype"]),
        ("ShardingStrategy", "ShardStrategy", ["trainer.strategy.class_path"]),
        ("depth: 8", "depth: deep", ["depth"]),
        ("depth: 8", "deepness: 8", ["deepness"]),
        ("projects.Regressor", "projects.Regresor", ["model.class_path", "cannot be imported"]),
        ("  class_path: tests.utils.projects.Regressor\n", "", ["--model"]),
        ("  devices", "\tdevices", ["not valid yaml", "line 13"]),
    ],
)
def test_a_mistake_gives_a_message_that_names_the_key(tmp_path, capsys, old, new, words):
    assert main(["plan", str(write(tmp_path, YAML.replace(old, new)))]) == 2
    output = capsys.readouterr()
    assert output.out == "" and all(word in output.err for word in words), output.err


def test_a_key_that_appends_to_a_list(tmp_path):
    appending = YAML.replace("  devices", "  callbacks+: [lightning.pytorch.callbacks.LearningRateMonitor]\n  devices")
    assert appending != YAML and main(["plan", str(write(tmp_path, appending))]) == 0


def test_plan_with_a_fixed_class_beside_the_yaml(tmp_path, capsys):
    write(tmp_path, "from tests.utils.projects import Regressor\nclass Mine(Regressor): ...", "beside_the_yaml.py")
    path = write(tmp_path, "model: {depth: 2}\noptimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1}}")
    arguments, search_path = ["plan", str(path), "--model", "beside_the_yaml.Mine", "--devices", "2"], list(sys.path)
    assert main([*arguments, "--memory", "1 GiB"]) == 0
    assert "Mine: 682 parameters, SGD" in capsys.readouterr().out
    assert main([*arguments, "--memory", "1kB"]) == 1
    assert sys.path == search_path


def test_check_exits_with_1_if_the_gradients_differ(tmp_path):
    code = """
        from tests.utils.projects import Regressor

        class Scaled(Regressor):
            def training_step(self, batch, batch_idx):
                return super().training_step(batch, batch_idx) * self.trainer.world_size
    """
    write(tmp_path, textwrap.dedent(code), "scaled.py")
    path = write(tmp_path, "model: {depth: 2}\ndata: {batch_size: 4}")
    classes = ["--model", "scaled.Scaled", "--data", "tests.utils.projects.Rows"]
    command = [sys.executable, "-m", "lightning_pp", "check", str(path), *classes, "--steps", "1"]
    root = __file__.rpartition("/tests/")[0]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1 and "DIFFER" in done.stdout and "1.0e+00" in done.stdout, done.stderr


def test_strict_fails_only_if_the_configured_cut_changes_the_gradients(tmp_path, capsys):
    code = """
        from tests.utils.projects import Regressor

        class Rooted(Regressor):
            def training_step(self, batch, batch_idx):
                return super().training_step(batch, batch_idx).sqrt()
    """
    write(tmp_path, textwrap.dedent(code), "rooted.py")
    common = "model: {depth: 2}\ndata: {batch_size: 4}\ntrainer:\n  devices: 1\n"
    asked = "  strategy: {class_path: lightning_pp.PipelineShardingStrategy, init_args: {num_microbatches: 4}}"
    flags = ["--model", "rooted.Rooted", "--data", "tests.utils.projects.Rows", "--steps", "1"]
    assert main(["check", str(write(tmp_path, common)), *flags, "--strict"]) == 0
    text = capsys.readouterr().out
    assert "2 pipeline rank(s)" in text and "Batches stay whole" in text and "`sqrt` at rooted.py:6" in text
    assert main(["check", str(write(tmp_path, common + asked)), *flags]) == 0
    assert main(["check", str(write(tmp_path, common + asked)), *flags, "--strict"]) == 1
    assert "CHANGES" in capsys.readouterr().out


def save_sharded(path):
    torch.manual_seed(0)
    trainer = fit(models.Stack(), models.regression(), {"pipeline_parallel_size": 2, "state_dict_type": "sharded"})
    trainer.save_checkpoint(path)
    with trainer.strategy.full_weights():
        return {name: value.clone() for name, value in trainer.lightning_module.state_dict().items()}


def test_consolidate(tmp_path, capsys):
    folder, file = str(tmp_path / "sharded.ckpt"), str(tmp_path / "full.ckpt")
    assert main(["consolidate", folder, file]) == 2
    assert "does not exist" in capsys.readouterr().err
    expected = launch(2, save_sharded, folder)[0]
    assert main(["consolidate", folder, file]) == 0
    torch.testing.assert_close(dict(torch.load(file)["state_dict"]), expected, rtol=0, atol=0)
