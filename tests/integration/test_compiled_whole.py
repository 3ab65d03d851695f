"""A model that is compiled whole has its blocks compiled instead, and trains as it does under stock Lightning."""

import copy
import logging
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp import PipelineError
from lightning_pp.strategy import compiling
from tests.utils.harness import launch
from tests.utils.like_ddp import assert_close, table
from tests.utils.models import Residual, Trained
from tests.utils.training import assert_same, make_trainer, weights

pytestmark = [pytest.mark.usefixtures("shared_workers"), pytest.mark.torch_versions]

CALLS = logging.getLogger(__name__)  # A step's snapshot does not follow a logger, so it takes nothing back.


def counting(graph, inputs):
    """A backend that notes the size of each graph that runs, and whether its shapes are symbolic."""
    layers = sum(node.target is F.linear for node in graph.graph.nodes)
    dynamic = any(isinstance(value, torch.SymInt) for value in inputs)

    def run(*args):
        CALLS.seen.add((layers, dynamic))
        return graph(*args)

    return run


SETTINGS = {"backend": counting, "dynamic": True, "fullgraph": True}


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(8, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Decorated(Network):
    @torch.compile(**SETTINGS)
    def forward(self, x):
        return Network.forward(self, x)


class Regression(Trained):
    def __init__(self, kind=Network):
        super().__init__()
        self.network = kind(Residual() for _ in range(3))

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class CompiledLate(Regression):
    def configure_model(self):
        if isinstance(self.network, Network):
            self.network = torch.compile(self.network, **SETTINGS)


def edited(edit):
    edit(model := Regression())
    return model


FORMS = {
    "the LightningModule": lambda: torch.compile(Regression(), **SETTINGS),
    "in configure_model": CompiledLate,
    "in place": partial(edited, lambda model: model.network.compile(**SETTINGS)),
    "its forward": partial(
        edited, lambda m: setattr(m.network, "forward", torch.compile(m.network.forward, **SETTINGS))
    ),
    "a decorator": partial(Regression, Decorated),
}


def run(form, strategy, options=None):
    pl.seed_everything(0, verbose=False)
    CALLS.seen, model = set(), FORMS[form]() if form else Regression()
    flags = {"strategy": strategy} if options is None else {}
    trainer = make_trainer(options, use_distributed_sampler=strategy.endswith("ddp"), **flags)
    trainer.fit(model, table(80 if strategy.endswith("ddp") else 40, 20))
    in_training, CALLS.seen = CALLS.seen, set()
    predictions = trainer.predict(model, table(24))
    state = weights(trainer) if form else model.state_dict()
    return (
        {name.replace("._orig_mod", ""): value for name, value in state.items()},
        predictions,
        in_training,
        CALLS.seen,
    )


@pytest.mark.parametrize(
    ("form", "strategy", "options"),
    [
        *((form, "pp_sharding", None) for form in FORMS),
        ("the LightningModule", "pp_sharding_ddp", None),
        ("in place", "ddp", {"pipeline_parallel_size": 1, "sharding_stage": 3, "activation_checkpointing": True}),
    ],
)
def test_the_blocks_are_compiled_with_the_same_settings(form, strategy, options):
    expected = launch(2, run, None, "ddp") if strategy.endswith("ddp") else launch(1, run, None, "auto") * 2
    for actual, stock in zip(launch(2, run, form, strategy, options), expected, strict=True):
        assert_same(actual[0], stock[0])
        assert_close(actual[1], stock[1])
        assert actual[2] == actual[3] == {(2, True)}


def used_afterwards():
    CALLS.seen, told, rows = set(), [], torch.ones(2, 8)
    compiled, trainer = torch.compile(model := Regression(), backend=counting), make_trainer()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(compiling, "rank_zero_info", told.append)
        trainer.fit(compiled, table(8))
    assert len(told) == 1 and "`Regression` is compiled whole" in told[0] and "3 block(s)" in told[0]
    with trainer.strategy.full_weights():
        twin, expected = copy.deepcopy(model.network), model(rows)
        nn.init.zeros_(twin.layers[0].down.weight)
        assert not torch.equal(twin(rows), expected)
        torch.testing.assert_close(compiled(rows), expected)
    torch.testing.assert_close(model(rows), expected)
    torch.testing.assert_close(compiled(rows), expected)


def test_the_user_is_told_and_can_call_and_copy_the_model():
    launch(2, used_afterwards)


def many_shapes():
    model, CALLS.seen = Regression(), set()
    model.network.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, n), nn.Linear(n, 8)) for n in range(2, 8))
    with torch._dynamo.config.patch(recompile_limit=2):
        make_trainer().fit(torch.compile(model, backend=counting, fullgraph=True, dynamic=False), table(16))
    return CALLS.seen


def test_blocks_of_many_shapes_do_not_use_up_the_limit_of_recompilations():
    assert launch(2, many_shapes) == [{(2, False)}] * 2


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}], ids=str)
def test_cuda_graphs_are_refused(settings):
    compiler = compiling.compiler_of(torch.compile(F.relu, **settings))
    with pytest.raises(PipelineError, match="max-autotune-no-cudagraphs"):
        compiling._check_settings("`model`", compiler, torch.device("cuda"))
