"""How a placeholder was computed, so that its value can be had after all.

    placeholder --view of--> placeholder --> Memory --> Node(operator, arguments) --> earlier nodes, constants, sources

A *source* is a node without an operator: a tensor whose values another rank has. Nodes are made only inside
`recording`, and for weights that were given to `keep_writes`. Views and writes are counted always.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pp.tensors.storageless import Args, Func, Kwargs, StoragelessTensor
from lightning_pp.tensors.swap import unobserved
from lightning_pp.utils.torch_compat import OpOverload, base_of
from lightning_pp.utils.trees import leaves, map_leaves, tensors_in

_SMALL = 4096  # A real tensor of more elements is not copied when a placeholder is written into it.
_OVERWRITES = ("copy_", "fill_", "zero_")
_WHOLE_VIEWS = ("detach", "alias")


@dataclass(eq=False)
class Memory:
    """What a placeholder shares with its views. `version` counts writes, and `lasting` outlives a `recording`."""

    version: int = 0
    node: Node | None = None
    lasting: bool = False


class Node:
    """Result number `index` of a call. It was the value of `tensor` while that one's `memory` had this `version`.

    `label` is the name of the one weight from which it comes, or None if there are several.
    """

    _serials = itertools.count()

    def __init__(self, tensor: Tensor, func: Func | None, args: Args, kwargs: Kwargs, index: int = 0) -> None:
        self.func, self.args, self.kwargs, self.index = func, args, kwargs, index
        self.tensor, self.memory, self.serial = weakref.ref(tensor), memory_of(tensor), next(self._serials)
        self.version = self.memory.version
        labels = {node.label for node in self.inputs()} if func else {getattr(tensor, "label", None)}
        self.label: str | None = labels.pop() if len(labels) == 1 else None

    def inputs(self) -> list[Node]:
        return leaves((self.args, self.kwargs), Node)

    def current_tensor(self) -> Tensor | None:
        """The placeholder that has this value now."""
        return self.tensor() if self.memory.version == self.version else None


class Reader(Protocol):
    def read(self, tensor: Tensor) -> Tensor | None:
        """A placeholder's value, if it can be had."""

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether a real tensor has memory in common with one of the model's weights."""


class _View(NamedTuple):
    func: Func
    args: Args  # Those after the base.
    kwargs: Kwargs
    position: int


class _Target:
    """In the arguments of a write, the tensor that is written."""


@dataclass
class Recording:
    """`computed` has the placeholders that were given a node, and `written` those that were changed, by `id`."""

    reader: Reader
    drew: bool = False
    computed: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)
    written: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)


_memories = WeakIdKeyDictionary()
_views = WeakIdKeyDictionary()  # A view's base, and its `_View`.
_recordings: list[Recording] = []


@contextlib.contextmanager
def recording(reader: Reader) -> Iterator[Recording]:
    _recordings.append(current := Recording(reader))
    try:
        yield current
    finally:
        _recordings.remove(current)
        for memory in map(memory_of, list(current.computed.values())):
            memory.node = memory.node if memory.lasting else None


def read(tensor: Tensor) -> Tensor | None:
    return _recordings[-1].reader.read(tensor) if _recordings else None


def must_stay_real(tensor: Tensor) -> bool:
    """Whether to fetch a placeholder's value when it is written into `tensor`."""
    return bool(_recordings) and not isinstance(tensor, StoragelessTensor) and _recordings[-1].reader.is_weight(tensor)


def keep_writes(weight: Tensor, keep: bool) -> None:
    """Forget what was written into a placeholder. With `keep`, make nodes for what is written from now on."""
    memory = memory_of(weight)
    memory.node, memory.lasting = None, keep


class Writes:
    """What is written into some placeholders, from now until `end`.

    Attributes:
        found: For each that was written, the function from its old value to its new one. None if that takes more.
        lost: Those that could not be followed.
        drew: Whether the `recording` has seen a placeholder with random values.
    """

    def __init__(self, placeholders: Mapping[str, Tensor]) -> None:
        self.found: dict[str, Callable[[Tensor], Tensor] | None] = {}
        self.lost, self.drew = [name for name, tensor in placeholders.items() if memory_of(tensor).lasting], False
        self._sources = {n: (t, Node(t, None, (), {})) for n, t in placeholders.items() if n not in self.lost}
        for _, source in self._sources.values():
            source.memory.node = source

    def end(self) -> None:
        self.drew = bool(_recordings) and _recordings[-1].drew
        for name, (tensor, source) in self._sources.items():
            goal, source.memory.node = source.memory.node, None
            if _memories.get(tensor) is not source.memory:
                self.lost.append(name)
            elif source.memory.version != source.version:
                nodes = [] if goal is None else needed(goal, lambda _: False)
                complete = nodes and all(node.func is not None or node is source for node in nodes)
                self.found[name] = partial(_last_of, nodes, source) if complete else None


def _last_of(nodes: list[Node], source: Node, value: Tensor) -> Tensor:
    compute(nodes, values := {source: value})
    return values[nodes[-1]]


def forget(tensor: Tensor) -> None:
    """For a tensor that becomes a placeholder, or ceases to be one."""
    _memories.pop(tensor, None)
    _views.pop(tensor, None)


def memory_of(tensor: Tensor) -> Memory:
    return _memories.setdefault(_path_to(tensor)[0], Memory())


def node_of(tensor: Tensor) -> Node | Tensor:
    """A tensor's present value: a node for a placeholder, and a copy of any other."""
    if not isinstance(tensor, StoragelessTensor):
        return tensor.detach().clone()
    if tensor in _views:
        base, view = _views[tensor]
        return Node(tensor, view.func, (node_of(base), *view.args), view.kwargs, view.position)
    return memory_of(tensor).node or Node(tensor, None, (), {})


def note(func: OpOverload, args: Args, kwargs: Kwargs, result: Any, written: Sequence[Tensor]) -> None:
    """An operator was called on placeholders. A real tensor in `written` is about to become one."""
    if func.is_view and not written:
        for position, view in enumerate(tensors_in(result)):
            _views[view] = args[0], _View(func, args[1:], kwargs, position)
        return
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, StoragelessTensor)]
    lasting = any(memory_of(tensor).lasting for tensor in inputs)
    repeatable = torch.Tag.nondeterministic_seeded not in func.tags
    if _recordings and not repeatable:
        _recordings[-1].drew = True
    for target in written:
        alone = repeatable and len(written) == 1 and torch.Tag.inplace_view not in func.tags
        _note_write(target, partial(_write_node, func, args, kwargs) if alone else None, lasting)
    if not written and repeatable and (lasting or _recordings):
        args, kwargs = map_leaves((args, kwargs), Tensor, node_of)
        for index, tensor in enumerate(tensors_in(result)):
            _keep(tensor, Node(tensor, func, args, kwargs, index), lasting)


def note_assignment(target: Tensor, value: Tensor) -> None:
    """`target.data = value`."""
    _views.pop(target, None)
    lasting = memory_of(target).lasting
    _note_write(target, lambda *_: (Tensor.clone, (node_of(value),)), lasting)


def needed(goal: Node, is_known: Callable[[Node], bool]) -> list[Node]:
    """`goal` and the nodes that lead to it from known ones, the earliest first."""
    found, stack = {goal}, [goal]
    while stack:
        node = stack.pop()
        stack += (new := set(() if is_known(node) else node.inputs()) - found)
        found |= new
    return sorted(found, key=lambda node: node.serial)


def compute(nodes: Iterable[Node], values: dict[Node, Tensor]) -> None:
    """Add the values of `nodes`, which are in order, to those that are known."""
    with unobserved():
        for node in (node for node in nodes if node not in values):
            assert node.func is not None
            args, kwargs = map_leaves((node.args, node.kwargs), Node, values.__getitem__)
            values[node] = tensors_in(node.func(*args, **kwargs))[node.index]


def _keep(tensor: Tensor, node: Node, lasting: bool) -> None:
    node.memory.node, node.memory.lasting = node, lasting
    if _recordings:
        _recordings[-1].computed[id(tensor)] = tensor


def _path_to(tensor: Tensor) -> tuple[Tensor, list[_View]]:
    """The tensor that is no view, and the views that lead from it to `tensor`."""
    views: list[_View] = []
    while tensor in _views:
        tensor, view = _views[tensor]
        views.insert(0, view)
    return tensor, views


def _note_write(target: Tensor, describe: Callable[..., tuple[Func, Args]] | None, lasting: bool) -> None:
    if is_real := not isinstance(target, StoragelessTensor):
        forget(target)
        if (base := base_of(target)) is not None and base.is_contiguous() and base.dtype == target.dtype:
            layout = target.shape, target.stride(), target.storage_offset() - base.storage_offset()
            _views[target] = base, _View(Tensor.as_strided, layout, {}, 0)
    root, views = _path_to(target)
    memory = memory_of(root)
    wanted = memory.lasting or memory.node or (is_real and (lasting or _recordings) and root.numel() <= _SMALL)
    call = describe(target, root, views) if describe and wanted else None
    memory.version, memory.node = memory.version + 1, None
    if _recordings:
        _recordings[-1].written[id(root)] = root
    if call is not None:
        _keep(root, Node(root, *call, {}), memory.lasting or lasting)


def _write_node(
    func: OpOverload, args: Args, kwargs: Kwargs, target: Tensor, root: Tensor, views: list[_View]
) -> tuple[Func, Args]:
    whole = all(getattr(view.func, "__name__", "").partition(".")[0] in _WHOLE_VIEWS for view in views)
    if whole and func.overloadpacket.__name__ in _OVERWRITES and isinstance(root, StoragelessTensor):
        # A whole state dict may be loaded like this, so it waits on the host.
        real = len(args) > 1 and isinstance(args[1], Tensor) and not isinstance(args[1], StoragelessTensor)
        rest = (args[1].detach().to("cpu", copy=True),) if real else map_leaves(tuple(args[1:]), Tensor, node_of)
        return partial(_overwritten, func, root.shape, root.dtype, root.device), rest
    call = map_leaves((args, kwargs), Tensor, lambda tensor: _Target if tensor is target else node_of(tensor))
    return partial(_written, func, views), (node_of(root), *call)


def _overwritten(func: Func, shape: torch.Size, dtype: torch.dtype, device: torch.device, *args: Any) -> Tensor:
    return func(torch.empty(shape, dtype=dtype, device=device), *args)


def _written(func: Func, views: list[_View], before: Tensor, args: Args, kwargs: Kwargs) -> Tensor:
    target = after = before.clone()
    for view in views:
        target = tensors_in(view.func(target, *view.args, **view.kwargs))[view.position]
    args, kwargs = map_leaves((args, kwargs), type, lambda kind: target if kind is _Target else kind)
    func(*args, **kwargs)
    return after
