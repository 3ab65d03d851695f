"""`Contents` sees every change, by a dict's version and without it."""

from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import pytest

from lightning_pp.utils import contents
from lightning_pp.utils.contents import LONG, Contents
from lightning_pp.utils.python_state import Fields

pytestmark = pytest.mark.torch_versions  # Those runs have other releases of Python too.
COUNTER = None


@pytest.fixture(autouse=True, params=sorted({False, contents.HAS_VERSIONS}))
def has_versions(request, monkeypatch):
    monkeypatch.setattr(contents, "HAS_VERSIONS", request.param)


@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda **items: defaultdict(list, items)])
@pytest.mark.parametrize(
    "change",
    [
        lambda items: items.update(a=1.0),  # Equal, but another object.
        lambda items: items.update(b=[]),
        lambda items: items.setdefault("c"),
        lambda items: items.update(c=items.pop("b")),
        lambda items: items.popitem(),
        lambda items: items.clear(),
    ],
)
def test_a_mapping_that_has_changed_is_named_once(kind, change):
    containers = [[1], {"a": 1}, kind(a=1, b=[]), {2}]
    watched = Contents(containers)
    assert watched.changed() == []
    change(containers[2])
    assert watched.changed() == [2]
    assert watched.changed() == []


def test_an_item_that_moves_to_the_next_collection_changes_both():
    first, second = [1, 2], deque([3])
    watched = Contents([first, second, set()])
    second.appendleft(first.pop())
    assert watched.changed() == [0, 1]


def test_a_long_container_that_grows_has_changed():
    containers = [list(range(LONG + 1)), dict.fromkeys(range(LONG + 1))]
    watched = Contents(containers)
    containers[0].append(0)
    containers[1][-1] = None
    assert watched.changed() == [0, 1]


def test_stores_are_seen_after_python_has_specialised_them():
    class Holder:
        def __init__(self):
            self.value = None

    def store(target, value):
        global COUNTER
        target.value = COUNTER = value

    for holder in (Holder(), SimpleNamespace(value=None)):
        watched = Contents([vars(holder), globals(), Fields(holder, ["value", "missing"])])
        for _ in range(300):
            store(holder, object())
            assert watched.changed() == [0, 1, 2]


def test_a_cell_that_is_emptied_has_changed():
    value = object()
    (cell,) = (lambda: value).__closure__
    watched = Contents([Fields(cell, ["cell_contents"])])
    del cell.cell_contents
    assert watched.changed() == [0]
