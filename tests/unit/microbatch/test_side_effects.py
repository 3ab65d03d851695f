"""Finding and undoing a step's side effects."""

import random
from collections import OrderedDict, deque

import pytest
from torch import nn

from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.utils.source import is_users_file


@pytest.mark.parametrize("base", [dict, OrderedDict])
def test_a_mapping_that_computes_its_items_is_left_as_it_is(base):
    class Factories(base):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    model = nn.Linear(1, 1)
    model.activations = Factories(relu=nn.ReLU)
    snapshot = Snapshot([("self", model)])
    assert snapshot.changes() == []
    model.activations["gelu"] = nn.GELU
    snapshot.restore()
    assert list(model.activations.items()) == [("relu", nn.ReLU)]


@pytest.mark.parametrize(
    ("file", "users"),
    [
        ("/home/a/project/model.py", True),
        ("/home/a/.local/lib/python3.11/site-packages/transformers/activations.py", False),
        ("/usr/lib/python3/dist-packages/yaml/loader.py", False),
        (pytest.__file__, False),
    ],
)
def test_installed_packages_are_not_the_users_code_wherever_they_are(file, users):
    assert is_users_file(file) == users


def test_changes_can_be_set_aside_and_made_again():
    model = nn.Linear(1, 1)
    model.count, model.kept, model.recent, model.draws = 1, [0], deque([1, 2], maxlen=2), random.Random(0)

    def state():
        return model.count, getattr(model, "new", None), list(model.kept), list(model.recent), model.draws.getstate()

    before, snapshot = state(), Snapshot([("self", model)])
    model.count, model.new = 2, "value"
    model.kept.append(model.draws.random())
    model.recent.append(3)
    after, aside = state(), snapshot.set_aside()
    assert state() == before
    for _, redo in aside:
        redo()
    assert state() == after != before


@pytest.mark.parametrize("table", [[0.0] * 5000, dict.fromkeys(range(5000), 0.0)], ids=["list", "dict"])
def test_an_item_of_a_long_table_is_put_back(table):
    module = nn.Module()
    module.table = table
    snapshot = Snapshot([("self", module)])
    table[7] = 1.0
    assert len(snapshot.changes()) == 1
    snapshot.restore()
    assert table[7] == 0.0
