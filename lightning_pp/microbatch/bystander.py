"""Watching a whole batch's step for what would keep it from overlapping with other batches."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from lightning_pp.microbatch.calls import Args, Function, Kwargs, Obstacle, Proceed
from lightning_pp.microbatch.operations import writes_in_place
from lightning_pp.microbatch.watching import Labels, Watcher
from lightning_pp.utils.trees import tensors_in

_VIEWS = frozenset({"data", "detach", "__getitem__", "view", "T", "t", "flatten", "narrow"})


class Bystander(Watcher):
    """`names` has the tensors that outlive a step, by `id`.

    With `allowed`, the step is stopped before it writes to any others, or calls a collective that other replicas join.
    """

    def __init__(self, names: Mapping[int, tuple[Tensor, str]], allowed: Container[str] | None, replicas: int) -> None:
        super().__init__(tolerant=allowed is not None, followed=False)
        self.written: set[str] = set()
        self.collective: str | None = None
        self._names, self._allowed, self._replicas = names, allowed, replicas
        self._views: Labels[str] = Labels()

    def call(self, name: str, function: Function, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if name.startswith("distributed.") and self._replicas > 1:
            self.collective = f"the step calls `{name}`"
            if self.tolerant:
                raise Obstacle(self.collective)
        for target in filter(None, map(self._name, tensors_in(args[:1]))) if writes_in_place(name, kwargs) else ():
            self.written.add(target)
            if self._allowed is not None and target not in self._allowed:
                raise Obstacle(f"the step changes {target} in place")
        result = proceed(name, function, args, kwargs)
        if name in _VIEWS and isinstance(result, Tensor) and (base := self._name(args[0])):
            self._views.set(result, base)
        return result

    def _name(self, tensor: Tensor) -> str | None:
        return self._names[id(tensor)][1] if id(tensor) in self._names else self._views.get(tensor)

    def read_metric(self, metric: object, name: str) -> None:
        if self.tolerant:
            raise Obstacle(f"the step reads `{type(metric).__name__}.{name}`")

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        return method(*args, **kwargs)
