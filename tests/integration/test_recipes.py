"""The code in docs/recipes.md, under stock Lightning and under each alias.

Each section has a function in `RECIPES`. It gets the names that the section defines and a maker of Trainers, and
returns what has to come out the same.
"""

import re
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_pp import PipelineShardingStrategy
from lightning_pp.strategy.strategy import session_of
from lightning_pp.tensors.sharded_weight import is_sharded
from tests.utils.harness import launch
from tests.utils.like_ddp import assert_close, table
from tests.utils.models import Stack, gpt2, llama, regression
from tests.utils.training import from_rank_zero, make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
PREAMBLE, *_PARTS = re.split(r"^## (.*)$", PAGE.read_text(), flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))


def names_of(title):
    """Run a section's code, with the page's own line numbers."""
    page, names = PAGE.read_text(), {"__name__": "recipes"}
    for code in re.findall(r"^```python\n(.*?)^```", PREAMBLE + SECTIONS[title], flags=re.MULTILINE | re.DOTALL):
        exec(compile("\n" * page[: page.index(code)].count("\n") + code, str(PAGE), "exec"), names)
    return SimpleNamespace(**names)


def trained(trainer):
    ours = isinstance(trainer.strategy, PipelineShardingStrategy)
    return weights(trainer) if ours else dict(trainer.lightning_module.state_dict())


def shared_folder():
    return Path(from_rank_zero(partial(tempfile.mkdtemp, dir=".")))


def dpo(recipe, make_trainer):
    generator, pairs = torch.Generator().manual_seed(1), []
    for index in range(12):
        mask = (torch.arange(6) < torch.tensor([[6 - index % 3], [5]])).long()
        ids = torch.randint(2, 32, (2, 6), generator=generator)
        pairs.append({"input_ids": ids, "attention_mask": mask, "completion_mask": mask * (torch.arange(6) > 1)})
    model, trainer = recipe.Dpo(gpt2(n_layer=2).model, lr=1e-3).double(), make_trainer(precision="64-true")
    trainer.fit(model, DataLoader(pairs, batch_size=3))
    if getattr(trainer.strategy, "data_parallel_size", None) == 1:
        assert session_of(trainer.strategy).fitting.cutting.whole is None
    state = trained(trainer)
    assert (state["policy.lm_head.weight"] - state["reference.lm_head.weight"]).abs().max() > 1e-3
    return state, dict(trainer.callback_metrics)


def muon(recipe, make_trainer):
    tokens = torch.randint(2, 32, (12, 6), generator=torch.Generator().manual_seed(1))
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in tokens]
    model, trainer = recipe.MuonWithAdamW(gpt2(n_layer=2).model, lr=0.01).double(), make_trainer(precision="64-true")
    trainer.fit(model, DataLoader(rows, batch_size=3))
    if isinstance(trainer.strategy, PipelineShardingStrategy):
        assert (whole := session_of(trainer.strategy).fitting.whole) is None, whole
    return trained(trainer), dict(trainer.callback_metrics)


def lora(recipe, make_trainer):
    folder, base = shared_folder(), llama(num_hidden_layers=2).model
    from_rank_zero(lambda: base.save_pretrained(folder))
    in_place_of_ddp = make_trainer.keywords["strategy"] == "pp_sharding_ddp"
    trainer = make_trainer(**{"strategy": recipe.strategy} if in_place_of_ddp else {})
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 5))]
    trainer.fit(model := recipe.Lora(folder, folder / "adapters.pt", lr=0.01), DataLoader(rows, batch_size=2))
    assert all(is_sharded(parameter) == in_place_of_ddp for parameter in model.parameters())
    adapters = from_rank_zero(partial(torch.load, model.path))
    assert all(value.abs().max() > 1e-3 for value in adapters.values())
    return adapters, trained(trainer)


def ema(recipe, make_trainer):
    path = shared_folder() / "average.pt"
    callbacks = [recipe.Ema(path, decay=0.5), recipe.averaging]
    trainer = make_trainer(callbacks=callbacks, accumulate_grad_batches=2)
    trainer.fit(Stack(depth=2), table(48))
    return from_rank_zero(partial(torch.load, path)), trained(trainer)


class Predicting(Stack):
    def predict_step(self, batch, batch_idx):
        return self(batch)


def predictions(recipe, make_trainer):
    folder, rows, model = shared_folder(), regression(1, 11)[0][0], Predicting(depth=2)
    expected = model(rows).detach()
    trainer = make_trainer(callbacks=[recipe.Writer(folder)])
    trainer.predict(model, DataLoader(rows, batch_size=2), return_predictions=False)
    trainer.strategy.barrier()
    assert sum(len(torch.load(path)) for path in folder.iterdir()) == len(rows)
    torch.testing.assert_close(found := recipe.read_predictions(folder), expected)
    return found


RECIPES = {
    "DPO": dpo,
    "Muon": muon,
    "LoRA on a large base": lora,
    "An exponential moving average": ema,
    "Writing predictions": predictions,
}


def run(title, strategy):
    """The data's order is the loader's on one replica, and the distributed sampler's on several."""
    pl.seed_everything(0, verbose=False)
    one_replica = strategy == "pp_sharding" or dist.get_world_size() == 1
    trainers = partial(make_trainer, strategy=strategy, use_distributed_sampler=not one_replica)
    return RECIPES[title](names_of(title), trainers)


def test_every_section_is_run():
    assert list(SECTIONS) == list(RECIPES)


@pytest.mark.parametrize("title", RECIPES)
def test_a_pipeline_is_like_one_device(title):
    (expected,) = launch(1, run, title, "ddp")  # It sets the seed again before `configure_model`.
    assert_close(launch(2, run, title, "pp_sharding"), [expected] * 2)


@pytest.mark.parametrize("title", RECIPES)
def test_a_batch_for_each_rank_is_like_ddp(title):
    assert_close(launch(2, run, title, "pp_sharding_ddp"), launch(2, run, title, "ddp"))
