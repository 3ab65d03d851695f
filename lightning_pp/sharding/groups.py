"""An optimizer's parameter groups and state tables, with those of the optimizers that it wraps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.utils.torch_compat import step_hooks
from lightning_pp.utils.trees import children

_BY_POSITION = ("params", "param_names")


class StateTable(NamedTuple):
    """An optimizer's `state`, and the parameters that it is for, by `id`."""

    state: MutableMapping[Any, Any]
    tensors: dict[int, Tensor]


def listed(optimizer: Optimizer) -> dict[int, Tensor]:
    return {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and those in its attributes, the outermost first."""
    found = [optimizer]
    for outer in found:
        for name, value in vars(outer).items():
            items = [] if name == "state" else [item for _, item in children(value) or ()]
            for item in (value, *items):
                if isinstance(item, Optimizer) and all(item is not known for known in found):
                    found.append(item)
    return found


def state_tables(optimizer: Optimizer) -> list[StateTable]:
    """The innermost first, since that is the one which a wrapper's `state_dict` gives."""
    tables: dict[int, StateTable] = {}
    for each in reversed(nested(optimizer)):
        if isinstance(state := getattr(each, "state", None), MutableMapping):
            tables.setdefault(id(state), StateTable(state, {})).tensors.update(listed(each))
    return list(tables.values())


class Groups:
    """Lets an optimizer see only some of its parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = list({id(group): group for each in nested(optimizer) for group in each.param_groups}.values())
        self._places: dict[int, list[tuple[int, int]]] = {}
        for number, group in enumerate(self._groups):
            for position, tensor in enumerate(group["params"]):
                self._places.setdefault(id(tensor), []).append((number, position))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._places

    @contextmanager
    def only(self, tensors: Iterable[Tensor], *, hide_empty: bool = False) -> Iterator[None]:
        """The groups' dicts themselves stay, so that what the optimizer writes into them survives."""
        optimizer, groups, outermost = self._optimizer, self._groups, self._optimizer.param_groups
        members: dict[int, list[int]] = {} if hide_empty else {number: [] for number in range(len(groups))}
        for number, position in sorted(place for tensor in tensors for place in self._places[id(tensor)]):
            members.setdefault(number, []).append(position)
        originals = {n: {key: groups[n][key] for key in _BY_POSITION if groups[n].get(key)} for n in members}
        try:
            for number, positions in members.items():
                groups[number].update({key: [full[i] for i in positions] for key, full in originals[number].items()})
            if hide_empty:
                optimizer.param_groups = [groups[number] for number in members]
            yield
        finally:
            if hide_empty:
                optimizer.param_groups = outermost
            for number, original in originals.items():
                groups[number].update(original)


@contextmanager
def hooks_muted(optimizer: Optimizer) -> Iterator[None]:
    registries = [registry for side in step_hooks(optimizer) for registry in side]
    saved = [dict(registry) for registry in registries]
    for registry in registries:
        registry.clear()
    try:
        yield
    finally:
        for registry, hooks in zip(registries, saved, strict=True):
            registry.update(hooks)
