"""The ways in which a user starts training: torchrun, SLURM, one device, LightningCLI, and the GPT example."""

import contextlib
import io
import os
import re
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_pp import PipelineShardingStrategy
from tests.utils.harness import free_port, launch
from tests.utils.models import Stack, regression
from tests.utils.scripts import PLAN, ROOT, run, train_script
from tests.utils.training import QUIET, assert_same, loader, reference, weights

EXAMPLE = ROOT / "examples" / "gpt"


@pytest.mark.slow
def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    _, results = train_script(tmp_path, *torchrun, f"--master-port={free_port()}", PYTHONPATH=ROOT)
    assert [result["environment"] for result in results] == ["TorchElasticEnvironment"] * 2


def seeded(make=Stack):
    torch.manual_seed(0)
    return make()


def fit_by_alias(replica=0, replicas=1, **flags):
    trainer = pl.Trainer(
        strategy="pp_sharding", accelerator="cpu", max_epochs=1, use_distributed_sampler=False, **QUIET, **flags
    )
    trainer.fit(seeded(), loader(regression(), replica, replicas))
    assert_same(weights(trainer), reference(seeded(), regression(), replicas=replicas), seeded().state_dict())
    return trainer.strategy


def forget_the_harness():
    """Remove what would tell Lightning that the processes exist, and return this one's rank."""
    rank = int(os.environ["RANK"])
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    return rank


def slurm_task():
    rank = forget_the_harness()
    job = {"JOB_ID": 1, "JOB_NAME": "train", "NODELIST": "127.0.0.1", "NNODES": 2, "NTASKS": 4, "NTASKS_PER_NODE": 2}
    task = {"PROCID": rank, "NODEID": rank // 2, "LOCALID": rank % 2}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in {**job, **task}.items()})
    strategy = fit_by_alias(rank // 2, 2, devices=2, num_nodes=2)
    assert isinstance(strategy.cluster_environment, SLURMEnvironment)
    return strategy.data_parallel_rank, strategy.pipeline_rank


def test_slurm_keeps_each_pipeline_inside_a_node():
    assert launch(4, slurm_task, init=False, limit=60) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def one_device():
    forget_the_harness()
    strategy = fit_by_alias(devices=1)
    return strategy.world_size, strategy.data_parallel_size


def test_one_device():
    assert launch(1, one_device, init=False, limit=60) == [(1, 1)]


def positive_targets(batch):
    return 1 + (batch[1] > 0).sum()


class Configured(Stack):
    """Brings its own data, and leaves the optimizer to the command line."""

    configure_optimizers = pl.LightningModule.configure_optimizers

    def __init__(self, depth: int = 4):
        super().__init__(depth)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.mse_loss(self(batch[0]), batch[1]), batch_size=len(batch[0]))

    def train_dataloader(self):
        return loader(regression())

    def test_dataloader(self):
        return loader(regression(seed=2))


OPTIMIZER = ["--optimizer=SGD", "--optimizer.lr=0.05", "--optimizer.momentum=0.9", "--optimizer.weight_decay=0.01"]


CONFIG = """
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 1
  logger: false
  enable_progress_bar: false
  use_distributed_sampler: false
  strategy:
    class_path: lightning_pp.PipelineShardingStrategy
    init_args:
      pipeline_parallel_size: 2
      num_microbatches: 4
      microbatch_weight: tests.integration.test_launchers.positive_targets
      split_points: [layers.1]
      all_reduce_dtype: FP32
      grad_dtype: torch.float32
      timeout: 90
"""


def command_line(*args, **options):
    sys.argv = ["train.py", *args]
    return LightningCLI(Configured, save_config_callback=None, **options)


def printed_config(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as stop:
        command_line(*args, "--print_config", run=False)
    assert stop.value.code == 0
    return output.getvalue()


def round_trip(changes):
    Path("first.yaml").write_text(CONFIG)
    first = ["--config=first.yaml", *(f"--trainer.strategy.{name}={value}" for name, value in changes.items())]
    Path("printed.yaml").write_text(printed := printed_config(*first))
    assert printed_config("--config=printed.yaml") == printed
    assert yaml.safe_load(printed)["trainer"]["strategy"]["class_path"] == "lightning_pp.PipelineShardingStrategy"
    before, after = (command_line(*args, run=False).trainer.strategy for args in (first, ["--config=printed.yaml"]))
    assert isinstance(after, PipelineShardingStrategy)
    assert (before._options, before._timeout) == (after._options, after._timeout)
    return {**vars(after._options), "timeout": after._timeout}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {},
            {
                "microbatch_weight": positive_targets,
                "split_points": ("layers.1",),
                "all_reduce_dtype": torch.float32,
                "grad_dtype": torch.float32,
                "reduce_scatter_dtype": None,
                "timeout": timedelta(seconds=90),
            },
        ),
        (
            {"all_reduce_dtype": "bf16", "split_points": "layers.2", "timeout": "0:02:30", "sync_recv": "false"},
            {
                "all_reduce_dtype": torch.bfloat16,
                "split_points": ("layers.2",),
                "timeout": timedelta(seconds=150),
                "sync_recv": False,
            },
        ),
    ],
    ids=["yaml", "flags"],
)
def test_print_config_round_trip(changes, expected):
    (options,) = launch(1, round_trip, changes, init=False, limit=60)
    assert {name: options[name] for name in expected} == expected


def fit_then_test():
    Path(config := f"config{os.environ['RANK']}.yaml").write_text(CONFIG)
    trainer = command_line("fit", f"--config={config}", *OPTIMIZER).trainer
    trained, path = weights(trainer), trainer.checkpoint_callback.best_model_path
    tested = command_line("test", f"--config={config}", f"--ckpt_path={path}").trainer
    return trained, float(tested.callback_metrics["test_loss"])


def test_cli_fits_with_its_own_optimizer_then_tests_the_checkpoint():
    model = seeded()
    expected = reference(model, regression(), microbatches=4, weight=positive_targets)
    loss = torch.stack([F.mse_loss(model(x), y) for x, y in regression(seed=2)]).mean().item()
    for trained, test_loss in launch(2, fit_then_test, init=False, limit=60):
        assert_same(trained, expected, seeded().state_dict())
        assert test_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_gpt_example_learns_and_writes_a_sample(tmp_path):
    flags = ["--trainer.max_epochs=2", "--trainer.limit_train_batches=3", "--trainer.limit_val_batches=1"]
    flags += ["--model.width=32", "--prompt=Once upon"]
    output = run(sys.executable, EXAMPLE / "train.py", *flags, cwd=tmp_path, PYTHONPATH=ROOT, PYTHONUTF8=1)
    assert output.count(PLAN.format(2, 2)) == 1, output
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]
    assert len(losses) == 2 and losses[0] > losses[1], output
    (checkpoint,) = tmp_path.glob("runs/gpt/*/checkpoints/*.ckpt")
    saved = torch.load(checkpoint, weights_only=True)["state_dict"]
    assert torch.equal(saved["head.weight"], saved["tokens.weight"])
    assert len(output.partition("Once upon")[2]) > 100, output


@pytest.fixture(scope="module")
def data():
    return runpy.run_path(str(EXAMPLE / "data.py"))


TEXT = "Déjà vu, naïve café.\nA second line.\n" * 30


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (TEXT.encode(), None),
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), None),
        (("\ufeff" + TEXT).encode("utf-16-be"), None),
        (TEXT.replace("\n", "\r").encode("utf-32"), None),
        (TEXT.replace("é", "e\u0301").encode(), None),
        (TEXT.encode("latin-1"), "latin-1"),
    ],
    ids=["utf-8", "bom", "utf-16-crlf", "utf-16-be", "utf-32-cr", "decomposed", "latin-1"],
)
def test_gpt_example_reads_text_however_it_was_saved(data, tmp_path, saved, encoding):
    (path := tmp_path / "text.txt").write_bytes(saved)
    assert data["read_text"](str(path), encoding) == TEXT


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (None, "Cannot read"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"x" * 649, "too short: it has 649 bytes.*needs 650"),
        (b"ok\n" + TEXT.encode("latin-1"), "line 2 has byte 0xe9.*--data.encoding"),
        (("plain " * 200).encode("utf-16-le"), "NUL.*--data.encoding"),
    ],
    ids=["missing", "empty", "short", "latin-1", "utf-16-unmarked"],
)
def test_gpt_example_explains_an_unusable_file(data, tmp_path, saved, message):
    path = tmp_path / "text.txt"
    if saved is not None:
        path.write_bytes(saved)
    with pytest.raises(data["TextError"], match=message):
        data["Text"](str(path))
