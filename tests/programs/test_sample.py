"""A quick sample of the generated programs. `python -m tests.programs` runs more."""

import pytest

from tests.programs.generator import Outcome, Program, generate, run
from tests.programs.traits import Spot

pytestmark = pytest.mark.usefixtures("shared_workers")


@pytest.mark.parametrize("seed", range(30))
def test_a_program_trains_as_in_plain_pytorch(seed):
    outcome = run(program := generate(seed))
    assert outcome.kind == "equal", f"{program}\n{outcome.detail}"


@pytest.mark.parametrize("stock", [True, False], ids=["ddp", "ours"])
def test_replicas_keep_their_own_buffers_while_they_accumulate(stock):
    program = Program(
        0, (1, 2), 3, (4,) * 4, "SGD", {"centre_buffer": Spot(0, 1, 0)}, {}, {"accumulate_grad_batches": 2}
    )
    assert run(program, stock) == Outcome("equal")


def test_a_wrong_result_is_noticed():
    """Batch norm on parts of a batch is not that on all of it."""
    program = Program(0, (2, 1), 4, (4,) * 2, "SGD", {"batch_norm": Spot(0, 1, 0)}, {"num_microbatches": 2}, {})
    outcome = run(program)
    assert outcome.kind == "wrong" and "is off by" in outcome.detail


@pytest.mark.parametrize("layout", [(2, 1), (1, 2)])
@pytest.mark.parametrize("trait", ["context_variable", "thread_local"])
def test_a_recomputed_block_sees_the_settings_of_its_call(trait, layout):
    traits, options = {trait: Spot(1, 3, 0)}, {"activation_checkpointing": True}
    assert run(Program(0, layout, 4, (4,) * 2, "SGD", traits, options, {})) == Outcome("equal")


@pytest.mark.parametrize("trait", ["auxiliary_argument", "repeated_block"])
def test_a_block_is_recomputed_as_it_ran_when_the_step_changes_later(trait):
    options = {"activation_checkpointing": True, "schedule": "zero_bubble", "num_microbatches": 1}
    assert run(Program(0, (2, 1), 4, (4,) * 4, "SGD", {trait: Spot(0, 3, 2)}, options, {})) == Outcome("equal")
