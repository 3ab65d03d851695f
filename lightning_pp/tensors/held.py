"""The tensors that the user's objects hold, named by paths that mean the same on all ranks."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_pp.utils.patching import fields_of

Path = tuple[str | int, ...]

_PACKAGE = __name__.partition(".")[0]
_OPAQUE = (type, types.ModuleType, Optimizer, Dataset, DataLoader)
_PLAIN = {type(None), bool, int, float, str, bytes}
_LONGEST = 100_000  # A longer container is data.


class HeldTensors:
    """Looks through containers, attributes and closures, from the `roots` on, but not into instances of `opaque`."""

    def __init__(self, roots: Callable[[], Mapping[str, object]], opaque: tuple[type, ...]) -> None:
        self._roots, self._opaque = roots, (*_OPAQUE, *opaque)

    def find(self) -> dict[Path, Tensor]:
        """Each tensor, under its shortest path."""
        found, seen = {}, set()
        queue: deque[tuple[Path, object]] = deque([((), self._roots())])
        while queue:
            path, value = queue.popleft()
            for key, item in self._children(value).items():
                if type(item) not in _PLAIN and id(item) not in seen:
                    seen.add(id(item))
                    if issubclass(type(item), Tensor):
                        found[(*path, key)] = item
                    else:
                        queue.append(((*path, key), item))
        return found

    def at(self, path: Path) -> Tensor | None:
        value: object = self._roots()
        for key in path:
            value = self._children(value).get(key)
        return value if isinstance(value, Tensor) else None

    def _children(self, value: Any) -> Mapping[Any, Any]:
        kind = type(value)
        if str(kind.__module__).partition(".")[0] == _PACKAGE and not issubclass(kind, (list, tuple, deque)):
            return {}
        if issubclass(kind, (dict, list, tuple, deque)) and len(value) > _LONGEST:
            return {}
        if issubclass(kind, dict):  # Other keys, such as a parameter or its `id`, differ between ranks.
            return {key if type(key) is str else index: item for index, (key, item) in enumerate(list(value.items()))}
        if issubclass(kind, (list, tuple, deque)):
            return dict(enumerate(value))
        if kind is types.FunctionType:
            return {index: _contents(cell) for index, cell in enumerate(value.__closure__ or ())}
        if issubclass(kind, self._opaque):
            return {}
        try:
            return dict(fields_of(value))
        except AttributeError:
            return {}


def dotted(path: Path) -> str:
    """For a message, without a module's tables of its parameters and children."""
    return ".".join(str(key) for key in path if not str(key).startswith("_"))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
