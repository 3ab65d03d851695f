"""Containers come out of a walk as they went in, but for their leaves."""

import pickle
from collections import namedtuple

import pytest
import torch

from lightning_pp.utils import trees


class History(list):
    def __init__(self, name, *items):
        super().__init__(items)
        self.name = name


class Frozen(tuple):
    def __new__(cls, name, *items):
        self = super().__new__(cls, items)
        self.name = name
        return self


class Labelled(namedtuple("Labelled", "value tag")):
    name = "mine"


@pytest.mark.parametrize(
    "walk",
    [
        lambda tree: trees.map_leaves(tree, torch.Tensor, lambda _: 5),
        lambda tree: trees.replace(tree, {(0,): 5}),
    ],
    ids=["leaves", "paths"],
)
@pytest.mark.parametrize(
    "make", [lambda *items: History("mine", *items), lambda *items: Frozen("mine", *items), Labelled], ids=range(3)
)
def test_a_sequences_subclass_keeps_its_class_and_attributes(make, walk):
    tree = make(leaf := torch.ones(1), "other")
    twin = walk(tree)
    assert (type(twin), list(twin), twin.name) == (type(tree), [5, "other"], "mine")
    assert tree[0] is leaf


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@pytest.mark.parametrize("pickled", [False, True])
def test_items_that_are_attributes_too_are_replaced_as_both(pickled):
    tree = Namespace(x=torch.ones(1), n=3)
    tree = pickle.loads(pickle.dumps(tree)) if pickled else tree
    mapped = trees.map_leaves(tree, torch.Tensor, torch.neg)
    assert (mapped.x.item(), mapped["x"].item(), mapped.n, tree.x.item()) == (-1, -1, 3, 1)
