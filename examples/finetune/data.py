"""Questions about Python's standard library, answered by its own docstrings."""

import importlib
import inspect
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoTokenizer

MODULES = ("argparse", "calendar", "collections", "heapq", "inspect", "math", "os", "random", "shutil", "statistics")
LONGEST = 48  # Tokens.
IGNORED = -100

Example = dict[str, list[int]]


def questions_and_answers() -> Iterator[tuple[str, str]]:
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            if not name.startswith("_") and (text := inspect.getdoc(function)):
                yield f"Question: What does {module}.{name} do?\nAnswer:", " " + " ".join(text.split("\n\n")[0].split())


class Answers(torch.utils.data.Dataset):
    """Only the answer's tokens are targets."""

    def __init__(self, name: str) -> None:
        tokenizer = AutoTokenizer.from_pretrained(name)
        self.padding = tokenizer.eos_token_id
        self.examples: list[Example] = []
        for question, answer in questions_and_answers():
            prompt, targets = tokenizer(question).input_ids, [*tokenizer(answer).input_ids, tokenizer.eos_token_id]
            labels = [IGNORED] * len(prompt) + targets
            self.examples.append({"input_ids": (prompt + targets)[:LONGEST], "labels": labels[:LONGEST]})

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Pad to the batch's longest example."""

        def padded(rows: list[list[int]], value: int) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

        return {
            "input_ids": padded([example["input_ids"] for example in examples], self.padding),
            "attention_mask": padded([[1] * len(example["input_ids"]) for example in examples], 0),
            "labels": padded([example["labels"] for example in examples], IGNORED),
        }
