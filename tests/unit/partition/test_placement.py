import itertools
import random

import pytest
import torch
import transformers as hf

from lightning_pp.engine.config import parse_options
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.engine.parallel_dims import resolve_dims
from lightning_pp.partition.balance import balance
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import place
from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Pretrained, Stack, UNet, gpt2, noisy, resnet
from tests.utils.training import fit


def slowest(costs, starts):
    return max(sum(costs[a:b]) for a, b in itertools.pairwise([*starts, len(costs)]))


def best(costs, stages):
    return min(slowest(costs, (0, *cuts)) for cuts in itertools.combinations(range(1, len(costs)), stages - 1))


def test_balance_is_optimal():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([0, 1, 2, 5, 30]) for _ in range(generator.randint(1, 10))]
        stages = generator.randint(1, len(costs))
        starts = balance(costs, range(stages))
        assert len(set(starts)) == stages and slowest(costs, starts) == best(costs, stages)


def test_blocks_are_layers_and_the_modules_around_them():
    names = [name.removeprefix("model.") for name, _ in ModelBlocks(gpt2(), 2).blocks]
    assert names == [f"transformer.{n}" for n in ["wte", "wpe", "h.0", "h.1", "h.2", "h.3", "ln_f"]] + ["lm_head"]


def test_a_block_too_big_to_balance_is_opened():
    assert sum(".stages.1.layers." in name for name, _ in ModelBlocks(resnet(), 2).blocks) > 1


def test_split_points_begin_stages():
    model_blocks = ModelBlocks(Stack(), 3, ["layers.1", "layers.2.down"])
    placement = place(model_blocks, (0, 1, 2), ["layers.1", "layers.2.down"])
    assert [model_blocks.blocks[placement.chunk_of.index(stage)].name for stage in (1, 2)] == [
        "layers.1",
        "layers.2.down",
    ]


@pytest.mark.parametrize(("depth", "node", "world", "size"), [(4, 4, 4, 4), (1, 4, 4, 2), (30, 4, 8, 4), (4, 8, 8, 4)])
def test_auto_is_the_largest_divisor_of_a_node_that_the_model_has_blocks_for(depth, node, world, size):
    assert resolve_dims(parse_options(), Stack(depth), node, world).pipeline_size == size


def stages_of(model, batches):
    fit(model, batches, {"pipeline_parallel_size": torch.distributed.get_world_size(), "schedule": "1f1b"})
    partitioned = PartitionedModel.of(model)
    chunks = {
        name: partitioned.placement.chunk_of[index] for index, (name, _) in enumerate(partitioned.model_blocks.blocks)
    }
    return chunks, internals.pipeline_plan(model.trainer).route.ranks


def unet_stages():
    return stages_of(UNet(), noisy(1))


def test_stages_follow_the_order_of_use_and_not_of_registration():
    chunks, route = launch(2, unet_stages)[0]
    assert route == (0, 1) and (chunks["downs.0"], chunks["out"]) == (0, 1)


def gpt2_stages():
    """GPT-2's proportions at an eighth of its width, vocabulary and length."""
    config = hf.GPT2Config(vocab_size=50257 // 8, n_embd=96, n_head=2, n_positions=128, bos_token_id=0, eos_token_id=0)
    ids = torch.zeros(1, 128, dtype=torch.long)
    return stages_of(Pretrained(hf.GPT2LMHeadModel(config)), [{"input_ids": ids, "labels": ids}])[0]


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_tied_head_counts_by_its_operations(ranks):
    chunks = launch(ranks, gpt2_stages)[0]
    layer, head = 12 * 96**2 + 2 * 128 * 96, 96 * (50257 // 8)  # Multiplications for each token.
    costs = [head if "lm_head" in name else layer * (".h." in name) for name in chunks]
    starts = [list(chunks.values()).index(stage) for stage in range(ranks)]
    assert slowest(costs, starts) <= 1.1 * best(costs, ranks)
