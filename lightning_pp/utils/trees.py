"""Walking nested containers: dicts, lists, tuples and dataclasses, and their subclasses."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")
Kinds = type[T] | tuple[type[T], ...]
Path = tuple[Any, ...]
"""The keys on the way from a tree's root to a leaf."""


def children(value: Any, *, objects: bool = False) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, or None. With `objects`, the attributes of an object that is only data."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if objects and hasattr(value, "__dict__") and not callable(value) and not isinstance(value, (Tensor, nn.Module)):
        return list(vars(value).items())
    if hasattr(type(value), "__dataclass_fields__"):
        return [(name, getattr(value, name)) for name in value.__dataclass_fields__ if hasattr(value, name)]
    return None


def rebuild(value: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    """A container like `value`, holding `items`. It keeps other attributes, such as a state dict's `_metadata`."""
    if isinstance(value, (list, tuple)):
        contents = [item for _, item in items]
        if type(value) is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            return type(value)(*contents) if hasattr(value, "_fields") else type(value)(contents)
        # A subclass's constructor may take anything.
        sequence: Any = tuple.__new__(type(value), contents) if isinstance(value, tuple) else copy.copy(value)
        if isinstance(sequence, list):
            list.__setitem__(sequence, slice(None), contents)
        else:
            vars(sequence).update(vars(value))
        return sequence
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(items)
    twin = copy.copy(value)
    if is_own_namespace(value):
        object.__setattr__(twin, "__dict__", twin)
    if isinstance(value, Mapping) and not isinstance(value, dict):  # A shallow copy shares the inner dictionary.
        vars(twin).update({name: dict(inner) for name, inner in vars(twin).items() if isinstance(inner, dict)})
    for key, item in items:
        if isinstance(twin, MutableMapping):
            if isinstance(twin, dict) and getattr(twin, "__dict__", {}).get(key, twin) is dict.get(twin, key):
                vars(twin)[key] = item  # Its items are attributes too.
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def is_own_namespace(value: object) -> bool:
    """Whether it is a dict whose items are its attributes, by `self.__dict__ = self`. Copies and pickles lose that."""
    return isinstance(value, dict) and type(value) is not dict and getattr(value, "__dict__", None) is value


def leaves(tree: Any, kind: Kinds[T]) -> list[T]:
    """The instances of `kind`, in order."""
    if isinstance(tree, kind):
        return [tree]
    found = []
    for item in tree if type(tree) is tuple or type(tree) is list else [item for _, item in children(tree) or ()]:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)) or hasattr(item, "__dataclass_fields__"):
            found += leaves(item, kind)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return leaves(tree, Tensor)


def map_leaves(tree: Any, kind: Kinds[T], function: Callable[[T], Any]) -> Any:
    """The tree with the instances of `kind` replaced, in the order of `leaves`. Builtin containers are copied."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_leaves(item, kind, function) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(item, kind, function) for key, item in tree.items()}
    if not leaves(tree, kind):
        return tree
    return rebuild(tree, [(key, map_leaves(item, kind, function)) for key, item in children(tree) or ()])


def map_paths(tree: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Replace each node for which `function` gives another, and look into the rest. Only what changes is copied.

    This is for checkpoints, so a dataclass is a leaf, as it is to `torch.save`. Keys that are neither strings nor
    integers become strings, so that a path can be sent to another rank.
    """
    if (new := function(path, tree)) is not tree or not isinstance(tree, (dict, list, tuple)):
        return new
    items = children(tree) or []
    mapped = [map_paths(item, function, (*path, key if type(key) in (str, int) else str(key))) for key, item in items]
    if all(new is old for new, (_, old) in zip(mapped, items, strict=True)):
        return tree
    return rebuild(tree, [(key, new) for new, (key, _) in zip(mapped, items, strict=True)])


def leaves_by_path(tree: Any, kind: Kinds[T]) -> dict[Path, T]:
    found: dict[Path, T] = {}
    map_paths(tree, lambda path, node: found.setdefault(path, node) if isinstance(node, kind) else node)
    return found


def replace(tree: Any, new: Mapping[Path, Any]) -> Any:
    return map_paths(tree, lambda path, node: new.get(path, node))


def reachable(value: Any, depth: int) -> Iterator[Any]:
    """Everything that can be reached from `value` in at most `depth` steps, through objects and sets too."""
    items = enumerate(value) if isinstance(value, (set, deque)) else children(value, objects=True)
    for _, child in items or ():
        yield child
        if depth > 1:
            yield from reachable(child, depth - 1)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def to_host(tree: Any) -> Any:
    return map_leaves(tree, Tensor, lambda leaf: leaf.detach().to("cpu", copy=True))
