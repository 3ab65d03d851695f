import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from lightning_pp.microbatch.cutter import Cutter, UncuttableError, weigh
from lightning_pp.microbatch.merging import merge

Pair = namedtuple("Pair", "x names")


def test_cuts_as_tensor_split_does_and_merges_back():
    generator = random.Random(0)
    for _ in range(100):
        rows, count = generator.randint(1, 12), generator.randint(1, 9)
        x, names = torch.randn(rows, 3), [str(row) for row in range(rows)]
        batch = {"pair": Pair(x, names), "array": x.numpy(), "views": [x, x], "label": "same"}
        parts, sizes = Cutter().cut(batch, count)
        expected = x.tensor_split(min(rows, count))
        assert sizes == [len(part) for part in expected]
        assert all(torch.equal(part["views"][1], own) for part, own in zip(parts, expected, strict=True))
        whole = merge(parts, weigh(parts, sizes, None), sizes)
        assert torch.equal(whole["pair"].x, x) and np.array_equal(whole["array"], x.numpy())
        assert whole["pair"].names == names and whole["label"] == "same"


def test_two_columns_with_two_rows_are_not_taken_for_rows():
    batch = default_collate([(torch.ones(3) * row, ["a" * row, "b" * row]) for row in (1, 2)])
    (first, second), _ = Cutter().cut(batch, 2)
    assert first[0].tolist() == [[1, 1, 1]] and second[1] == [("aa",), ("bb",)]


def test_a_list_of_tensors_with_one_for_each_row_is_cut_as_a_list():
    boxes = [torch.zeros(count, 4) for count in (1, 5, 2)]
    (first, second), _ = Cutter().cut({"images": torch.zeros(3, 8), "boxes": boxes}, 2)
    assert [len(b) for b in first["boxes"]] == [1, 5] and second["boxes"][0] is boxes[2]


def test_the_batches_of_several_loaders_are_cut_together():
    cutter = Cutter()
    for rows in (6, 2):  # With two rows, only the earlier batch tells that the lists are not per row.
        (first, _), sizes = cutter.cut({name: [torch.zeros(rows, 3), torch.zeros(rows)] for name in "ab"}, 2)
        assert sizes == [rows // 2] * 2 and [tensor.shape for tensor in first["b"]] == [(rows // 2, 3), (rows // 2,)]


@pytest.mark.parametrize(
    "batch",
    [
        {"nodes": torch.zeros(6, 3), "edges": torch.zeros(2, 9)},
        ([torch.zeros(3, 4, 4), torch.zeros(3, 5, 5)], [{"boxes": torch.zeros(1, 4)}, {"boxes": torch.zeros(2, 4)}]),
        {"images": [torch.zeros(3, 4, 4), torch.zeros(3, 5, 5)], "names": ["a", "b"]},
        {"images": [torch.zeros(3, 4, 4), torch.zeros(3, 4, 4)], "names": ["a", "b"]},
        "text",
    ],
)
def test_a_batch_without_clear_rows_is_not_cut(batch):
    with pytest.raises(UncuttableError, match="num_microbatches=1"):
        Cutter().cut(batch, 2)


def test_floats_are_averaged_by_weight_and_counts_are_added():
    outputs = [
        {"loss": torch.tensor(1.0), "hits": torch.tensor(2), "rows": 3, "epoch": 7, "rate": 0.5},
        {"loss": torch.tensor(5.0), "hits": torch.tensor(1), "rows": 1, "epoch": 7, "rate": 1.0},
        {"loss": torch.tensor(float("nan")), "hits": torch.tensor(0), "rows": 1, "epoch": 7, "rate": 9.0},
    ]
    assert merge(outputs, [0.75, 0.25, 0.0], [3, 1, 1]) == {"loss": 2, "hits": 3, "rows": 5, "epoch": 7, "rate": 0.625}


def test_a_negative_weight_is_an_error():
    with pytest.raises(ValueError, match="microbatch_weight"):
        weigh([1, -1], [1, 1], lambda part: part)
