"""Find and replace the leaves of nested dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
Keys = tuple[str | int, ...]
"""The way from a tree's root to a leaf, in types that can be sent to another rank."""


def map_leaves(tree: Any, function: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Give the tree with each leaf replaced. Only containers that change are copied, and they keep their type."""
    if not isinstance(tree, dict | list | tuple):
        return function(keys, tree)
    changes = {}
    for key, old in tree.items() if isinstance(tree, dict) else enumerate(tree):
        new = map_leaves(old, function, (*keys, key if type(key) in (str, int) else str(key)))
        if new is not old:
            changes[key] = new
    if not changes:
        return tree
    if isinstance(tree, tuple):
        items = [changes.get(index, item) for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    # A copy keeps the `_metadata` attribute of a state dict, from which modules read their versions.
    tree = copy.copy(tree)
    for key, new in changes.items():
        tree[key] = new
    return tree


def leaves(tree: Any, kind: type[T]) -> dict[Keys, T]:
    found = {}

    def note(keys: Keys, leaf: Any) -> Any:
        if isinstance(leaf, kind):
            found[keys] = leaf
        return leaf

    map_leaves(tree, note)
    return found


def replace(tree: Any, new: dict[Keys, Any]) -> Any:
    return map_leaves(tree, lambda keys, leaf: new.get(keys, leaf))


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def to_host(tree: Any) -> Any:
    return map_leaves(tree, lambda _, leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf)
