"""Record and replay between two ranks in this process, against plain PyTorch."""

import copy
import ctypes

import pytest
import torch
from torch import nn

from lightning_pp import PipelineError, UnsupportedError
from lightning_pp.engine.self_test import run_two_ranks
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.replay.refs import RefTable
from lightning_pp.replay.signature import Call
from lightning_pp.replay.tape import RETURN, ResultKind, Tape
from lightning_pp.tensors.placeholder import is_placeholder

pytestmark = pytest.mark.torch_versions

OPAQUE = StepProfile(frozenset(range(4)))


@pytest.fixture
def whole_tapes(monkeypatch):
    monkeypatch.setattr(Tape, "shorten", lambda _: None)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.register_buffer("total", torch.zeros(()))

    def early(self, x):
        return self.layers[1](self.layers[0](x))

    def late(self, x):
        return self.layers[3](self.layers[2](x))

    @property
    def rank(self):
        return int(is_placeholder(self.layers[0].weight))


def chain(model, x):
    return model.late(model.early(x)).sum()


def skip_connection(model, x):
    hidden = model.early(x)
    skip = hidden.sin()
    return (model.late(hidden) * skip).sum()


def branch_on_a_value(model, x):
    hidden = model.early(x)
    return model.late(hidden if hidden.sum() > 0 else -hidden)[:, : 1 + int(hidden.argmax()) % 3].sum()


def in_place_after_the_boundary(model, x):
    hidden = model.early(x) * 2
    out = model.late(hidden.clone())
    return hidden.add_(out).square().sum()


def change_a_buffer(model, x):
    out = model.late(model.early(x))
    model.total += out.detach().sum()
    return out.sum()


def keep_an_attribute(model, x):
    model.extra = model.early(x).square().mean()
    return model.late(x).sum() + model.extra


def only_rank_zero_looks(model, x):
    hidden = model.early(x)
    if model.rank == 0:
        hidden.abs().max().item()
    return {"loss": model.late(hidden).sum(), "hidden": hidden.detach()}


def compare_addresses(model, x):
    hidden = model.early(x)
    assert hidden.data_ptr() == hidden[0].data_ptr() == hidden[1].data_ptr() - 12
    return model.late(hidden).sum() + hidden.data_ptr() % 4


def train(step, profile=OPAQUE):
    torch.manual_seed(0)
    plain, batches = Model(), list(torch.randn(3, 2, 3))
    models = [copy.deepcopy(plain) for _ in range(2)]
    return plain, batches, models, run_two_ranks(models, step, batches, profile)


@pytest.mark.parametrize("profile", [OPAQUE, StepProfile()], ids=["opaque", "traced"])
@pytest.mark.parametrize(
    "step",
    [
        chain,
        skip_connection,
        branch_on_a_value,
        in_place_after_the_boundary,
        change_a_buffer,
        keep_an_attribute,
        only_rank_zero_looks,
        compare_addresses,
    ],
)
def test_both_ranks_get_the_outputs_and_gradients_of_plain_pytorch(step, profile):
    plain, batches, models, ranks = train(step, profile)
    outputs = [step(plain, batch) for batch in batches]
    sum(output["loss"] if isinstance(output, dict) else output for output in outputs).backward()
    for model, runs in zip(models, ranks, strict=True):
        torch.testing.assert_close([run.output for run in runs], outputs)
        torch.testing.assert_close(model.total, plain.total)
    owned = [p for model in models for p in model.parameters() if not is_placeholder(p)]
    torch.testing.assert_close([p.grad for p in owned], [p.grad for p in plain.parameters()])


def entries(run):
    return [[(entry.key[0], entry.kind) for entry in segment.entries] for segment in run.tape.segments]


def test_an_opaque_block_is_one_entry_and_both_ranks_have_the_same_tape(whole_tapes):
    tensor = ResultKind.TENSOR
    expected = [[(0, tensor), (1, tensor)], [(2, tensor), (3, tensor), ("sum", tensor), (RETURN, ResultKind.VALUE)]]
    assert [entries(runs[0]) for runs in train(chain)[-1]] == [expected, expected]


def test_a_finished_micro_batch_keeps_no_tape():
    assert {len(segment) for runs in train(chain)[-1] for run in runs for segment in entries(run)} == {1}


def test_a_traced_block_has_an_entry_for_each_call_inside(whole_tapes):
    first = entries(train(chain, StepProfile(frozenset({1, 2, 3})))[-1][1][0])[0]
    assert first == [(0, ResultKind.TRACED), ("linear", ResultKind.TENSOR), (1, ResultKind.TENSOR)]


def test_a_tensor_that_was_not_sent_is_fetched_and_from_then_on_sent(whole_tapes):
    numbers = train(skip_connection)[-1][0][0].tape.segments[0].entries[-1].payload[:1]
    profile = StepProfile(OPAQUE.opaque, last_read=dict.fromkeys(numbers, -1))
    plain, batches, _, (runs, _) = train(skip_connection, profile)
    torch.testing.assert_close([run.output for run in runs], [skip_connection(plain, batch) for batch in batches])
    assert [list(run.tape.segments[0].withheld) for run in (runs[0], runs[-1])] == [list(numbers), []]


def by_rank(model, x):
    return model.late(model.early(x * (1 + model.rank))).sum()


def differentiate(model, x):
    return torch.autograd.grad(chain(model, x.requires_grad_()), x)[0].sum()


def raw_kernel(model, x):
    ctypes.memset((mask := torch.ones(3)).data_ptr(), 0, 4)
    return chain(model, x * mask)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("to", lambda index: ((torch.ones(1), index), {})),
        ("cuda", lambda index: ((torch.ones(1), index), {})),
        ("zeros", lambda index: ((2,), {"device": index})),
    ],
)
def test_a_key_does_not_depend_on_the_index_of_a_device(name, arguments):
    calls = [Call(RefTable(), {}, 0, 0) for _ in range(2)]
    for index, call in enumerate(calls):
        call.sign(name, *arguments(index), None)
    assert calls[0].key == calls[1].key


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (by_rank, PipelineError, "ran different code"),
        (differentiate, UnsupportedError, "pipeline_parallel_size=1"),
        (raw_kernel, UnsupportedError, "raw pointers"),
    ],
)
def test_what_cannot_be_replayed_is_an_error(step, error, message):
    with pytest.raises(error, match=message):
        train(step)
