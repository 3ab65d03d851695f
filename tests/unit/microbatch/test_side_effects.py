"""Finding and undoing a step's side effects."""

from collections import OrderedDict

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
