"""A failure on one rank ends `fit` on all, with its cause, while the failing process stays alive."""

import contextlib
import os
import sys
import threading
import time
from dataclasses import dataclass
from unittest.mock import patch

import lightning.pytorch as pl
import pytest
import torch.distributed as dist

from lightning_pp import PipelineShardingStrategy
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, regression
from tests.utils.training import QUIET, check_parity, loader

pytestmark = pytest.mark.timeout(150)
LIMIT = 20
MESSAGE = "the moon is in the wrong phase"
SHAPES = {"2x1": (2, 2), "1x2": (2, 1), "2x2": (4, 2)}  # World size and pipeline size.


class MoonError(Exception):
    pass


def explode():
    raise MoonError(MESSAGE)


class Trap:
    """Runs `action` when `rank` passes `place` for the `count`-th time."""

    def __init__(self, place=None, rank=0, count=1, action=explode):
        self.place, self.rank, self.count, self.action = place, rank, count, action
        self.sprung = None

    def __call__(self, place):
        if place == self.place and dist.get_rank() == self.rank:
            self.count -= 1
            if self.count == 0:
                self.sprung = time.time()
                self.action()


class Tripwire(Residual):
    trap = Trap()

    def forward(self, x):
        self.trap("forward" if self.training else "validation")
        x = super().forward(x)
        if x.requires_grad:
            x.register_hook(lambda _: self.trap("backward"))
        return x


class Trapped(Stack):
    """Split at `layers.2`, each rank has the trap in a block of its own, and passes it once per micro-batch."""

    def __init__(self, trap, size):
        super().__init__(layer=Tripwire)
        self.trap = trap
        self.layers[1 + int(os.environ["RANK"]) % size].trap = trap

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def setup(self, stage):
        self.trap("setup")

    def configure_model(self):
        self.trap("configure_model")

    def configure_optimizers(self):
        self.trap("configure_optimizers")
        return super().configure_optimizers()

    def on_train_batch_end(self, *_):
        self.trap("on_train_batch_end")

    def on_before_optimizer_step(self, optimizer):
        self.trap("on_before_optimizer_step")

    def on_train_end(self):
        self.trap("on_train_end")


class Batches(list):
    def __init__(self, trap):
        super().__init__(regression(4))
        self.trap = trap

    def __getitem__(self, share):
        return self

    def __iter__(self):
        for batch in super().__iter__():
            self.trap("loader")
            yield batch


@dataclass
class Outcome:
    kind: type
    message: str
    ended: float
    sprung: float | None
    threads: list[str]


def new_trainer(options, **flags):
    """Lightning starts the process group, so the store is a real one in rank 0's process."""
    strategy, devices = PipelineShardingStrategy(**options), int(os.environ["RANKS"])
    flags = {"max_epochs": 1, "num_sanity_val_steps": 0, **QUIET, **flags}
    return pl.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **flags)


def attempt(trap, size, options=None, validation=None, **flags):
    split = {"split_points": ["layers.2"], "schedule": "1f1b"} if size > 1 else {}
    trainer = new_trainer({"pipeline_parallel_size": size, "num_microbatches": 4, **split, **(options or {})}, **flags)
    with pytest.raises(Exception) as caught:
        trainer.fit(Trapped(trap, size), loader(Batches(trap)), loader(validation or regression(2)))
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("lightning_pp")]
    return Outcome(caught.type, str(caught.value), time.time(), trap.sprung, threads)


def on_rank(body, *args, **kwargs):
    os.environ["RANKS"] = os.environ["WORLD_SIZE"]  # Lightning's teardown removes WORLD_SIZE.
    return body(*args, **kwargs)


def run(shape, trap, *args, body=attempt, **kwargs):
    world, size = SHAPES[shape]
    return launch(world, on_rank, body, trap, size, *args, init=False, limit=60, **kwargs)


def check_reported(outcomes, culprit, context=""):
    assert outcomes[culprit].kind is MoonError
    for rank, outcome in enumerate(outcomes):
        assert MESSAGE in outcome.message and context in outcome.message
        assert rank == culprit or outcome.message.startswith(f"Rank {culprit} failed first, with MoonError")
        assert outcome.ended - outcomes[culprit].sprung < LIMIT
        assert outcome.threads == []


@pytest.mark.parametrize(
    ("shape", "place", "rank", "count"),
    [
        ("2x1", "forward", 0, 7),
        ("2x1", "forward", 1, 1),  # In the micro-batch that learns.
        ("2x1", "backward", 0, 1),
        ("2x1", "backward", 1, 8),
        ("1x2", "forward", 1, 6),
        ("1x2", "backward", 0, 8),
        ("2x2", "forward", 3, 6),
        ("2x2", "backward", 2, 8),
    ],
)
def test_an_error_in_a_pass_names_its_stage_and_microbatch(shape, place, rank, count):
    context = f"[rank {rank}, {place} pass of stage {rank % SHAPES[shape][1]}, micro-batch {(count - 1) % 4}]"
    check_reported(run(shape, Trap(place, rank, count)), rank, context)


@pytest.mark.parametrize(
    ("shape", "place", "rank", "count"),
    [
        ("2x1", "setup", 1, 1),
        ("2x1", "configure_model", 0, 1),
        ("2x1", "loader", 1, 3),
        ("2x1", "validation", 1, 2),
        ("2x1", "on_train_end", 1, 1),
        ("1x2", "configure_optimizers", 1, 1),
        ("1x2", "on_before_optimizer_step", 0, 2),
        ("1x2", "loader", 0, 3),
        ("2x2", "on_train_batch_end", 1, 2),
        ("2x2", "validation", 2, 1),
    ],
)
def test_an_error_in_a_hook_or_the_loader_reaches_every_rank(shape, place, rank, count):
    check_reported(run(shape, Trap(place, rank, count)), rank)


@pytest.mark.parametrize(("shape", "count"), [("1x2", 6), ("2x2", 1), ("2x2", 6)])
def test_an_error_ends_the_votes_of_stage_2(shape, count):
    check_reported(run(shape, Trap("backward", 1, count), {"sharding_stage": 2, "bucket_cap_mb": 2**-12}), 1)


def attempt_update(trap, size, overlap):
    """The trap is in the update of a bucket, when the gathers of earlier buckets are under way."""
    module = sys.modules["torch.optim.sgd"]
    sgd = module.sgd
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(module, "sgd", lambda *a, **k: trap("update") or sgd(*a, **k)))
        if overlap:
            stack.enter_context(patch.object(Trapped, "on_train_batch_end", Stack.on_train_batch_end))
        return attempt(trap, size, {"bucket_cap_mb": 2**-12})


@pytest.mark.parametrize(("shape", "overlap"), [("1x2", False), ("1x2", True), ("2x2", True)])
def test_an_error_in_the_update_ends_the_gather(shape, overlap):
    check_reported(run(shape, Trap("update", 1, 3), overlap, body=attempt_update), 1)


class SlowValidation(pl.Callback):
    def on_validation_batch_end(self, *_):
        time.sleep(0.1)


def test_a_replica_that_waits_for_nobody_stops_too():
    outcomes = run("1x2", Trap("validation", 0), validation=regression(400), callbacks=[SlowValidation()])
    check_reported(outcomes, 0)


def miss_key():
    raise KeyError("no such column")


def test_an_error_whose_text_is_not_its_argument_keeps_its_arguments():
    first, second = run("2x1", Trap("forward", 1, 6, miss_key))
    assert (second.kind, second.message) == (KeyError, "'no such column'")
    assert "KeyError: 'no such column'\n[rank 1, forward pass of stage 1, micro-batch 1]" in first.message


class SaveOnException(pl.Callback):
    def on_exception(self, trainer, module, exception):
        trainer.save_checkpoint("rescue.ckpt")


@pytest.mark.parametrize("shape", ["2x1", "1x2"])
def test_saving_in_on_exception_neither_hangs_nor_hides_the_error(shape):
    check_reported(run(shape, Trap("forward", 1, 6), callbacks=[SaveOnException()]), 1)


def fail_then_fit(trap, size, options):
    outcome = attempt(trap, size, options)
    trainer = new_trainer({"pipeline_parallel_size": size})
    trainer.fit(Stack(), loader(regression(1)))
    check_parity(Stack, regression(4), {"pipeline_parallel_size": size})
    return outcome


def test_after_the_same_error_on_all_ranks_they_can_fit_again():
    for outcome in run("2x1", Trap(), {"split_points": ["layers.9"]}, body=fail_then_fit):
        assert "layers.9" in outcome.message and "failed first" not in outcome.message
        assert outcome.threads == []


def test_after_an_error_on_one_rank_they_can_fit_again():
    check_reported(run("2x2", Trap("backward", 1, 6), {}, body=fail_then_fit), 1)


def stall():
    """Stay away until the others have given up, which is when this rank's own watchdog ends."""
    while any(thread.name == "lightning_pp-watchdog" for thread in threading.enumerate()):
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("shape", "place", "parts", "wait"),
    [
        (
            "2x1",
            "forward",
            4,
            "rank 0 timed out waiting for rank 1 to send the activations of micro-batch 1 for stage 2",
        ),
        ("1x2", "backward", 1, "rank 0 timed out waiting for other ranks in the gradient reduction"),
        ("1x2", "backward", 4, "rank 0 timed out waiting for other ranks in the vote on whether a batch's result"),
    ],
    ids=["pipeline", "reduction", "vote"],
)
@pytest.mark.slow
def test_a_stalled_rank_ends_in_a_timeout_that_says_who_waited_for_whom(shape, place, parts, wait):
    outcomes = run(shape, Trap(place, 1, parts + 2, stall), {"timeout": 5, "num_microbatches": parts})
    for outcome in outcomes:
        assert wait in outcome.message
        assert "The wait was for rank 1. If it is only slow, raise the strategy's `timeout`" in outcome.message
        assert "rank 1 was busy in `stall`" in outcome.message
        assert outcome.ended - outcomes[1].sprung < 5 + LIMIT
        assert outcome.threads == []
