"""Finding calls on a tape, and sending it."""

import pytest
import torch

from lightning_pp.distributed import serialization
from lightning_pp.distributed.p2p import Message
from lightning_pp.replay.activations import StageOutput
from lightning_pp.replay.messages import ActivationMessage, GradientMessage
from lightning_pp.replay.tape import ABANDONED, PENDING, Effects, Entry, ResultKind, Segment, Tape, Write


def entry(name, effects=None):
    return Entry((name, ()), ResultKind.VALUE, name, effects)


def segment(*entries, pending=("next",), rank=0, delivered=None):
    return Segment(rank, list(entries), pending, 7, {3: True}, [4], False, delivered or {})


def tape_of(*entries, **fields):
    tape = Tape()
    tape.extend(segment(*entries, **fields), replay=True)
    return tape


def test_calls_are_matched_in_order_and_once():
    tape = tape_of(entry("add"), entry("mul"), entry("add"))
    assert [tape.match((name, ()), ()).payload for name in ("add", "mul", "add")] == ["add", "mul", "add"]
    assert tape.match(("add", ()), ()) is None
    assert tape.match(("next",), ()) is PENDING


def test_a_call_that_only_this_rank_makes_leaves_the_tape_where_it_is():
    tape = tape_of(entry("add"))
    assert tape.match(("item", ()), ()) is None
    assert tape.expected() == ("add", ())


@pytest.mark.parametrize(
    ("other", "passed_over"),
    [
        pytest.param(entry("mean"), True, id="a plain call"),
        pytest.param(entry("mul_", Effects([9], [])), True, id="a change to a tensor that this rank lacks"),
        pytest.param(entry("mul_", Effects([5], [])), False, id="a change to a known tensor"),
        pytest.param(entry("add_", Effects([], [Write(0, torch.ones(1))])), False, id="a change to an older tensor"),
        pytest.param(entry(2), False, id="a block"),
    ],
)
@pytest.mark.parametrize("key", [("add", ()), ("next",)], ids=["an entry", "the pending call"])
def test_a_call_that_only_the_recording_rank_made_is_passed_over_if_it_is_harmless(other, passed_over, key):
    assert (tape_of(other, entry("add")).match(key, {5}) is not None) == passed_over


def test_a_rank_does_not_replay_its_own_segment():
    tape = tape_of(entry("add"))
    tape.extend(segment(entry("mul"), rank=1), replay=False)
    assert tape.has(("add", ())) and not tape.has(("mul", ()))


def test_the_tape_knows_where_and_how_the_step_ended():
    assert tape_of(entry("add")).last_rank is None
    ended, failed = (
        tape_of(last, pending=None, rank=1) for last in (entry("add"), Entry((ABANDONED,), ResultKind.VALUE))
    )
    assert (ended.last_rank, ended.abandoned, failed.abandoned) == (1, False, True)


WRITES = [Write(1, torch.arange(3.0), (8, 9)), Write(0, torch.arange(2), is_generator=True)]
SEGMENTS = [
    segment(entry("add"), Entry((0, ()), ResultKind.PICKLED, b"bytes", Effects([5], WRITES), True)),
    segment(Entry((1, ()), ResultKind.TRACED), pending=None, delivered={6: torch.tensor(2.5)}),
]


@pytest.mark.parametrize(
    "message",
    [
        ActivationMessage(StageOutput({1: True, 2: False}, [[1, 2]], [torch.ones(2), torch.zeros(1)]), 1, SEGMENTS),
        GradientMessage({(0, 1): torch.full((2,), 3.0)}, 2, SEGMENTS),
        GradientMessage({}, 2, []),
    ],
    ids=["activations", "gradients", "nothing"],
)
def test_a_message_travels_as_builtins_and_tensors(message):
    values, tensors = message.pack()
    arrived = type(message).unpack(
        Message(serialization.loads(serialization.dumps(values)), [t.clone() for t in tensors])
    )
    assert repr(arrived) == repr(message)
