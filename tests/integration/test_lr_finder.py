"""The Tuner's `lr_find` and `LearningRateFinder` find what they do under stock Lightning, and leave no trace."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner

from tests.utils.harness import launch
from tests.utils.like_ddp import assert_close, table
from tests.utils.lr_search import Tunable, at_the_start, in_mid_run, run, with_tuner
from tests.utils.training import make_trainer

pytestmark = pytest.mark.usefixtures("shared_workers")

PROGRAMS = [at_the_start, in_mid_run]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_pipeline_is_like_one_device(program):
    (expected,) = launch(1, run, program, "auto", use_distributed_sampler=False)
    assert_close(launch(2, run, program, {}, use_distributed_sampler=False), [expected] * 2)
    assert program is in_mid_run or expected[1][1] != Tunable().lr  # One epoch is too short for a suggestion.


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (with_tuner, {"batch_per_rank": True}),
        (in_mid_run, {"batch_per_rank": True}),
        (in_mid_run, {"pipeline_parallel_size": 1, "sharding_stage": 3, "state_dict_type": "sharded"}),
    ],
)
def test_all_ranks_are_like_ddp(program, options):
    flags = {"accumulate_grad_batches": 2}
    assert_close(launch(2, run, program, options, **flags), launch(2, run, program, "ddp", **flags))


def without_effect(tuned, trainer, model):
    if tuned == "tuner":
        Tuner(trainer).lr_find(model, table(), update_attr=False, num_training=8, max_lr=0.1)
    elif tuned:
        trainer.callbacks.append(LearningRateFinder(update_attr=False, num_training_steps=8, max_lr=0.1))
    trainer.fit(model, table(12))
    trainer.save_checkpoint("masters.ckpt")
    saved = torch.load("masters.ckpt")
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


@pytest.mark.parametrize(
    ("tuned", "options"), [("tuner", {"pipeline_parallel_size": 1, "sharding_stage": 3}), ("callback", {})]
)
def test_master_weights_are_put_back(tuned, options):
    def result(tuned):
        found = launch(2, run, partial(without_effect, tuned), options, precision="bf16-true", max_epochs=1)
        return found[0][1]

    torch.testing.assert_close(result(tuned), result(None), rtol=0, atol=0)


class Failing(Tunable):
    def on_train_batch_end(self, *_):
        if self.global_step == 2 and dist.get_rank() == 1:
            raise ValueError("bad luck")


def failing():
    Tuner(make_trainer()).lr_find(Failing(), table())


def test_an_error_in_the_search_ends_all_ranks():
    assert all("bad luck" in failure.message for failure in launch(2, failing, may_fail=True, limit=60))
