"""A step's side effects: finding them, and taking them back."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_pp.microbatch.journal import SavedTensor
from lightning_pp.replay.refs import is_here
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.utils.contents import LONG, Contents
from lightning_pp.utils.grad_hooks import NewHooks
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import (
    ATOMS,
    FOLLOWED,
    FOREIGN,
    SMALL,
    Fields,
    accessors,
    equal_states,
    is_same,
    is_users_function,
    names_in,
    put,
    refill,
)
from lightning_pp.utils.torch_compat import BUFFERS, PARAMETERS, own_buffers, own_modules, own_parameters, version_of

_LONGEST = 1 << 17  # Items of a container in which replacing one is still noticed.
_SOME_TENSOR = Tensor()
_DEPTH = 5  # Steps from a module into what it holds.
_TORCH_FIELDS = frozenset(vars(nn.Module())) - {"training", BUFFERS}


class Interception(functools.partial[Any]):
    """Stands in for a method, which is its last argument, for the length of a step. It is no part of the state."""

    @property
    def __wrapped__(self) -> Any:  # For `inspect.signature`.
        return self.args[-1]


class Location(NamedTuple):
    """A container, and what to call it. It is `owned` if it is not reached through a global or a closure."""

    container: Any
    name: str
    owned: bool
    depth: int
    silent: bool = False  # Restored, but never reported.


class Change(NamedTuple):
    """A value was set under `key`, or a list has `grown` by the items in `new`. Without either, it is unknown how."""

    location: Location
    key: Any = MISSING
    old: Any = MISSING
    new: Any = MISSING
    grown: bool = False

    @property
    def name(self) -> str:
        if self.key is MISSING or self.key == "cell_contents":
            return self.location.name
        return _child(self.location.name, self.key)

    @property
    def of_tensor(self) -> bool:
        return isinstance(self.location.container, Tensor)

    @property
    def grows_global(self) -> bool:
        return self.grown and not self.location.owned

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.location.container), self.key


class Snapshot:
    """The state that can be reached from some objects, and from the globals and closures of the user's own code.

    Attributes:
        tensors: The tensors in it, by `id`, with their names.
        metrics: The metrics in it. Unless they are among the roots, their states are not.
        iterator: The name of an iterator in it, whose state cannot be saved.
    """

    def __init__(
        self, roots: Iterable[tuple[str, Any]], opaque: tuple[type, ...] = (), *, thorough: bool = False
    ) -> None:
        """Objects of the `opaque` classes are entered only as roots. `thorough` also saves the modules' hooks."""
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        self.metrics: list[nn.Module] = []
        self.iterator: str | None = None
        self._opaque, self._thorough = opaque, thorough
        self._seen: dict[int, Any] = {}
        self._copies: dict[int, tuple[Location, Any]] = {}
        self._states: list[tuple[Location, Callable[[], Any], Callable[[Any], Any]]] = []
        self._saved: list[Any] = []
        self._values: list[SavedTensor] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._inside_metric = False
        self._of_modules: list[dict[str, Any]] = []  # Their attributes and buffers, which are most of the containers.
        self._contents: Contents | None = None
        self._untouched: set[int] = set()  # The `id`s of those that are known to be as their copies are.
        self._leads_to: defaultdict[int, set[int]] = defaultdict(set)  # By `id`, and from 0 to the roots.
        self._holder = 0  # The `id` of what is being entered.
        roots = list(roots)
        self._seen.update({id(root): root for _, root in roots})
        for name, root in roots:
            self._inside_metric = _is_metric(root)
            with self._inside(root):
                self._enter(root, name, True, _DEPTH if isinstance(root, nn.Module) else 2)
        self._save_values()

    def of(self, module: nn.Module) -> Snapshot:
        """A new one, of a part of the model."""
        return Snapshot([("", module)], self._opaque)

    def refresh(self) -> list[Change]:
        """Take the snapshot again, at little more than the cost of a comparison. Returns what was set meanwhile.

        So that it can be freed, an `old` tensor is given as an empty one, and any other object as `MISSING`.
        """
        changes: list[Change] = []
        if self._copy_changed(changes):
            self._values, self._gradients = [], []
            self._forget_unreachable()
            if self._copy_changed(changes):  # What was freed has left a weak container. That is not the step's doing.
                self._forget_unreachable()
        self._save_values()
        return changes

    def _copy_changed(self, changes: list[Change]) -> bool:
        """Adds to `changes`. Returns whether something that is followed has been dropped."""
        has_lost = False
        for location, copy in self._changed(watch=True):
            found = _differences(location, copy)
            changes += map(_without_old, found)
            self._hold(location)
            has_lost |= self._link_again(location.container, copy, found)
            for change in (change for change in found if change.key is not MISSING):
                self._visit(change.new, change.name, location.owned, location.depth - 1)
        return has_lost

    def _changed(self, *, watch: bool = False) -> list[tuple[Location, Any]]:
        """The containers that differ from their copies. With `watch`, later calls pass over untouched modules."""
        if self._contents is not None:
            self._untouched.difference_update(id(self._of_modules[index]) for index in self._contents.changed())
        doubted = itertools.compress(
            self._copies.values(), map(operator.not_, map(self._untouched.__contains__, self._copies))
        )
        changed = [(at, copy) for at, copy in doubted if not _unchanged(at.container, copy)]
        if watch:  # The caller copies those again.
            self._contents = self._contents or Contents(list(self._of_modules))
            self._untouched = set(map(id, self._contents.containers))
        return changed

    def changes(self) -> list[Change]:
        found = []
        for location, copy in self._changed():
            if not location.silent:
                found += _differences(location, copy)
        for (location, get, _), saved in zip(self._states, self._saved, strict=True):
            if not equal_states(get(), saved):
                found.append(Change(location))
        for tensor, _, version, name in self._values:
            if is_here(tensor) and version_of(tensor) != version:
                found.append(Change(Location(tensor, name, True, 0)))
        for tensor, name in self._hooks.among(self.tensors.values()):
            found.append(Change(Location(tensor, f"the gradient hooks of {name}", True, 0)))
        return found

    def restore(self) -> str | None:
        """Returns the name of a changed tensor that was too large to be saved."""
        for location, copy in self._copies.values():
            container = location.container
            if _unchanged(container, copy):
                continue
            if isinstance(copy, dict):
                for change in _differences(location, copy):
                    put(container, change.key, change.old)
            else:
                refill(container, copy)
        for (_, get, set_state), saved in zip(self._states, self._saved, strict=True):
            if not equal_states(get(), saved):
                set_state(saved)
        for leaf, gradient in self._gradients:
            leaf.grad = None if gradient is None else gradient.clone()
        self._hooks.remove(self.tensors.values())
        lost = None
        for index, old in enumerate(self._values):
            if is_here(old.tensor):
                if not old.restore() and version_of(old.tensor) != old.version:
                    lost = old.name
                self._values[index] = old._replace(version=version_of(old.tensor))
        return lost

    def set_aside(self) -> list[tuple[Change, Callable[[], object]]]:
        """Take back all changes but those inside tensors. Returns each with a function that makes it again."""
        found: list[tuple[Change, Callable[[], object]]] = []
        for change in (change for change in self.changes() if not change.of_tensor):
            container = change.location.container
            if change.key is not MISSING:
                found.append((change, functools.partial(put, container, change.key, change.new)))
                put(container, change.key, change.old)
            elif id(container) in self._copies:
                found.append((change, functools.partial(refill, container, list(container))))
                refill(container, self._copies[id(container)][1])
        for (location, get, set_state), saved in zip(self._states, self._saved, strict=True):
            if not equal_states(state := get(), saved):
                found.append((Change(location), functools.partial(set_state, state)))
                set_state(saved)
        return found

    def mappings(self) -> list[tuple[Location, dict[Any, Any]]]:
        """The dicts and the objects' attributes, each with its items. Those are a new dict after each change."""
        return [(at, copy) for at, copy in self._copies.values() if isinstance(copy, dict) and not at.silent]

    def sequences(self) -> list[tuple[Location, list[Any]]]:
        """The same for the lists, deques and sets."""
        return [(at, copy) for at, copy in self._copies.values() if isinstance(copy, list) and not at.silent]

    def _save_values(self) -> None:
        self._saved = [get() for _, get, _ in self._states]
        self._values, self._gradients, self._hooks = [], [], NewHooks()
        for tensor, name in self.tensors.values():
            if not isinstance(tensor, nn.Parameter) and is_here(tensor) and not tensor.is_inference():
                small = self._inside_metric or (tensor.numel() <= SMALL and 0 not in tensor.stride())
                value = tensor.detach().clone() if small else None
                self._values.append(SavedTensor(tensor, value, version_of(tensor), name))
                if tensor.requires_grad and tensor.is_leaf:
                    self._gradients.append((tensor, None if tensor.grad is None else tensor.grad.clone()))

    def _link_again(self, container: Any, copy: Any, changes: list[Change]) -> bool:
        """Go on from a container that has changed. Returns whether it has lost something that is followed."""
        self._holder = id(container)
        links, now = self._leads_to[self._holder], self._copies[self._holder][1]
        if isinstance(copy, dict):
            lost = links.intersection(id(change.old) for change in changes)
            lost = lost and lost.difference(map(id, now.values()))
        else:
            items = set(map(id, now[:FOLLOWED]))
            lost = links - items
            links |= self._seen.keys() & items
        links -= lost
        return bool(lost)

    def _forget_unreachable(self) -> None:
        """What the user has dropped must not be kept alive here, nor what only that leads to."""
        reached, new = {0}, {0}
        while new := set().union(*map(self._leads_to.get, new, itertools.repeat(()))) - reached:
            reached |= new
        tables: tuple[dict[int, Any], ...] = self.tensors, self._copies, self._seen, self._leads_to
        for table in tables:
            for key in table.keys() - reached:
                del table[key]
        self._states = [state for state in self._states if id(state[0].container) in reached]
        self.metrics = [metric for metric in self.metrics if id(metric) in reached]
        if not reached.issuperset(map(id, self._of_modules)):
            self._of_modules = [fields for fields in self._of_modules if id(fields) in reached]
            self._contents, self._untouched = None, set()

    @contextlib.contextmanager
    def _inside(self, holder: Any) -> Iterator[None]:
        """What is visited meanwhile is reached through `holder`, and that through what is being entered."""
        self._leads_to[outer := self._holder].add(id(holder))
        self._holder = id(holder)
        yield
        self._holder = outer

    def _hold(self, location: Location) -> None:
        container = location.container
        # A subclass may compute its items in `__getitem__`, so they are taken as they are stored.
        items = dict(zip(container.keys(), container.values(), strict=True)) if hasattr(container, "keys") else None
        self._copies[id(container)] = location, list(container) if items is None else items

    def _visit(self, value: Any, name: str, owned: bool, depth: int) -> None:
        if type(value) in ATOMS or value is MISSING:
            return
        self._leads_to[self._holder].add(id(value))
        if id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), (value, name))
        elif _is_metric(value) and not self._inside_metric:
            self._seen[id(value)] = value
            self.metrics += (metrics := [module for module in value.modules() if _is_metric(module)])
            self._leads_to[id(value)].update(map(id, metrics))
        elif isinstance(value, Interception):
            return
        elif isinstance(value, Wrapper):
            self._visit(value.inner, name, owned, depth)
        elif isinstance(value, nn.Module) or (depth > 0 and not isinstance(value, self._opaque)):
            with self._inside(value):
                self._enter(value, name, owned, depth)

    def _enter(self, value: Any, name: str, owned: bool, depth: int) -> None:
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._enter_module(value, name, owned)
        elif isinstance(value, Fields) or (
            isinstance(value, dict) and not type(value).__module__.startswith(FOREIGN[0])
        ):
            self._enter_mapping(Location(value, name, owned, depth))
        elif isinstance(value, (list, tuple, deque, set)):
            if not isinstance(value, tuple):
                self._hold(Location(value, name, owned, depth))
            for item in itertools.islice(value, FOLLOWED):
                if not isinstance(item, Tensor) or isinstance(value, tuple):
                    self._visit(item, name, owned, depth - 1)
        elif access := accessors(value):
            self._states.append((Location(value, name, owned, 0), *access))
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, depth)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, name, owned, depth)
            self._visit(value.__self__, name, owned, depth)
        elif isinstance(value, functools.partial):
            self._visit(value.func, name, owned, depth)
            self._visit(value.args, name, owned, depth)
        elif isinstance(value, type):
            self._enter_class(value)
        elif isinstance(value, Iterator):
            harmless = isinstance(value, io.IOBase) and (value.closed or value in (sys.stdout, sys.stderr) or not owned)
            self.iterator = self.iterator if harmless else name
        elif not isinstance(value, types.ModuleType) and not str(type(value).__module__).startswith(FOREIGN):
            self._visit(type(value), name, False, 1)
            if type(fields := getattr(value, "__dict__", None)) is dict:
                self._enter_mapping(Location(fields, name, owned, depth))

    def _enter_mapping(self, location: Location, skipped: frozenset[str] = frozenset()) -> None:
        self._hold(location)
        with self._inside(location.container):
            for key, item in itertools.islice(self._copies[id(location.container)][1].items(), FOLLOWED):
                if type(item) not in ATOMS and key not in skipped:
                    self._visit(item, _child(location.name, key), location.owned, location.depth - 1)

    def _enter_module(self, module: nn.Module, name: str, owned: bool) -> None:
        fields = vars(module)
        self._visit(type(module), name, False, 1)
        self._enter_mapping(Location(fields, name, owned, _DEPTH), _TORCH_FIELDS | {BUFFERS})
        for table in filter(None, (own_parameters(module), own_buffers(module))):
            self._leads_to[id(module)].add(id(table))
            for key, tensor in table.items():
                if tensor is not None:
                    self.tensors[id(tensor)] = tensor, f"{_child(name, key)} ({type(module).__name__})"
                    self._leads_to[id(table)].add(id(tensor))
        self._of_modules.append(fields)
        if own_buffers(module):
            self._of_modules.append(own_buffers(module))
            self._hold(Location(own_buffers(module), name, owned, 1))
        for key in _TORCH_FIELDS:
            if key.endswith("hooks"):
                for hook in fields.get(key, {}).values():
                    self._visit(hook, name, owned, _DEPTH)
            if self._thorough and key != PARAMETERS and isinstance(fields.get(key), (dict, set)):
                self._hold(Location(fields[key], name, owned, 0, silent=True))
                self._leads_to[id(module)].add(id(fields[key]))
        for key, child in own_modules(module).items():
            self._visit(child, _child(name, key), owned, _DEPTH)

    def _enter_class(self, cls: type) -> None:
        members = {name: member for name, member in vars(cls).items() if not name.startswith("__") or callable(member)}
        functions = [getattr(member, "fget", getattr(member, "__func__", member)) for member in members.values()]
        functions = [function for function in functions if is_users_function(function)]
        if functions:
            data = [name for name, member in members.items() if not hasattr(member, "__get__")]
            self._enter_mapping(Location(Fields(cls, data), f"`{cls.__name__}`", False, 3))
        for item in (*functions, *cls.__bases__):
            self._visit(item, "", False, _DEPTH)

    def _enter_function(self, function: types.FunctionType, depth: int) -> None:
        self._visit(getattr(function, "__wrapped__", None), "", False, depth)
        if not is_users_function(function):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._leads_to[id(function)].add(id(cell))
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                location = Location(Fields(cell, ["cell_contents"]), f"`{name}`", False, depth)
                self._hold(location)
                with self._inside(cell), self._inside(location.container):
                    self._visit(location.container.get("cell_contents"), location.name, False, depth - 1)
        scope = function.__globals__
        if id(scope) not in self._copies:
            self._hold(Location(scope, "", False, 0))
        with self._inside(scope):
            for name in names_in(function.__code__) & scope.keys():
                self._visit(scope[name], f"`{name}`", False, depth - 1)


def _without_old(change: Change) -> Change:
    if type(change.old) in ATOMS:
        return change
    return change._replace(old=_SOME_TENSOR if isinstance(change.old, Tensor) else MISSING)


def _is_metric(value: Any) -> bool:
    """One with parameters is a part of the model like any other."""
    # Metric is an ABC, so `isinstance` would note each new type in the caches of its hundreds of subclasses.
    return not {Metric, MetricCollection}.isdisjoint(type(value).__mro__) and next(value.parameters(), None) is None


def _child(name: str, key: object) -> str:
    return f"`{name.strip('`')}.{key}`" if name else f"`{key}`"


def _unchanged(container: Any, copy: Any) -> bool:
    if len(container) != len(copy):
        return False
    if len(copy) > _LONGEST:
        return type(copy) is dict or isinstance(container, set) or container[-1] is copy[-1]
    if len(copy) > LONG and type(container) is list and type(copy[0]) in ATOMS:
        with contextlib.suppress(Exception):  # `==` is many times faster, but an array among the items has no answer.
            return bool(container == copy)
    return all(map(operator.is_, *((container.values(), copy.values()) if type(copy) is dict else (container, copy))))


def _differences(location: Location, copy: Any) -> list[Change]:
    container = location.container
    if not isinstance(copy, dict):
        items = list(container)
        if isinstance(container, set):
            return [] if container == set(copy) else [Change(location)]
        grown = len(items) > len(copy) and all(map(operator.is_, items, copy))
        return [Change(location, new=items[len(copy) :], grown=True) if grown else Change(location)]
    found = []
    for key in {**copy, **dict.fromkeys(container.keys())}:
        old, new = copy.get(key, MISSING), container.get(key, MISSING)
        ours = isinstance(old, (Wrapper, Interception)) or isinstance(new, (Wrapper, Interception))
        ours = ours or key in _TORCH_FIELDS
        if (
            not is_same(old, new)
            and not ours
            and not (isinstance(key, str) and key.startswith(("__", "_lightning_pp")))
        ):
            found.append(Change(location, key, old, new))
    return found
