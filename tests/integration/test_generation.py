"""Generation and sampling loops, in a validation step and in hooks."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.utilities.model_summary import summarize

from tests.utils.models import Pretrained, Stack, gpt2, llama, t5, text
from tests.utils.stock import assert_like_stock, rows
from tests.utils.training import loader

pytestmark = pytest.mark.usefixtures("shared_workers")


class Generating(Pretrained):
    def __init__(self, make):
        super().__init__(make().model)

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        prompt = {name: batch[name][:, :3] for name in ["input_ids", "attention_mask"]}
        self.notes.append(
            self.model.generate(**prompt, max_new_tokens=3 + batch_idx, num_beams=1 + batch_idx, pad_token_id=0)
        )

    def on_train_end(self):
        self.model.eval()
        self.notes.append(self.model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, pad_token_id=0))


def tokens():
    return loader(text(2, masked=False)), loader(text(2, rows=2, masked=False))


@pytest.mark.parametrize("make", [gpt2, llama, t5])
def test_generate_in_validation_and_in_a_hook_gives_the_references_tokens(make):
    assert len(assert_like_stock(partial(Generating, make), tokens, max_epochs=1)) == 5


class Sampling(Stack):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(3, 8)

    def on_train_epoch_end(self):
        x = torch.ones(2, 8)
        with torch.no_grad():
            for _ in range(3):
                x = x - self(x).repeat(1, 4)
        self.notes += [x, self.layers[3](x).detach(), summarize(self).out_sizes[0], summarize(self).total_parameters]


def summary():
    return [ModelSummary(max_depth=-1)]


def test_a_sampling_loop_in_a_hook_and_the_model_summary():
    assert_like_stock(Sampling, rows, callbacks=summary, enable_model_summary=True)
