"""Running a user's training script, or any other command, in a subprocess."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.utils.training import assert_same, reference

ROOT = Path(__file__).parents[2]


PLAN = "lightning_pp: {} pipeline rank(s) x {} replica(s)"


# A user's whole program. It imports nothing from the tests, so that it also runs outside the checkout.
SCRIPT = """
import sys
import warnings

import lightning.pytorch as pl
import torch
from torch import nn

import lightning_pp


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
        self.batches = [(torch.randn(16, 8), torch.randn(16, 8)) for _ in range(3)]

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


if __name__ == "__main__":
    # Lightning gives these two under any strategy.
    warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
    model = Model()
    trainer = pl.Trainer(
        strategy="pp_sharding", accelerator="cpu", devices=2, max_epochs=1, use_distributed_sampler=False,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(model.batches, batch_size=None))
    with trainer.strategy.full_weights():
        result = {
            "weights": model.state_dict(),
            "environment": type(trainer.strategy.cluster_environment).__name__,
            "files": [module.__file__ for name, module in sys.modules.items() if name.startswith("lightning_pp")],
        }
        torch.save(result, f"rank{trainer.global_rank}.pt")
"""


def run(*command, cwd, limit=150, **variables):
    """The output of a command that must succeed, and end with all of its children, within `limit` seconds."""
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=limit)
    except BaseException as error:
        # torchrun's workers have their own process groups, and only a signal that it can catch reaches them.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(40)
        if isinstance(error, subprocess.TimeoutExpired):
            pytest.fail(f"{command} ran for over {limit} s:\n{(error.output or b'').decode(errors='replace')}")
        raise
    assert process.returncode == 0, output
    return output


def train_script(folder, *launcher, **variables):
    """Run SCRIPT and compare each rank's weights with plain PyTorch's. Returns the output and the ranks' results."""
    script = folder / "train.py"
    script.write_text(SCRIPT)
    output = run(sys.executable, *launcher, script, cwd=folder, **variables)
    make = runpy.run_path(str(script))["Model"]
    expected = reference(make(), make().batches)
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    for result in results:
        assert_same(result["weights"], expected, make().state_dict())
    assert output.count(PLAN.format(2, 1)) == 1, output
    return output, results
