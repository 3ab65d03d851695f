"""`weight.data` and `weight.detach()` in a manual step under a pipeline.

Such a view is a tensor of the step, so it becomes a copy when its stage ends, as in the middle of
`average.data.lerp_(weight.data, 0.1)`. So each use takes the view anew, and a write goes to the weight itself.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch.operations import writes_in_place
from lightning_pp.replay.calls import Args, Function, Kwargs, call_operation
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.replay.refs import NOWHERE, is_here
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils.torch_compat import set_version, version_of
from lightning_pp.utils.trees import map_leaves, tensors_in


@contextlib.contextmanager
def following_weight_views(session: ReplaySession) -> Iterator[None]:
    """Around the steps of one batch."""
    session.call_operations_with(_WeightViews().call)
    try:
        yield
    finally:
        session.call_operations_with(call_operation)


class _View(NamedTuple):
    """The call of `function` by that `name` has made it."""

    ref: weakref.ref[Tensor]
    weight: Tensor
    name: str
    function: Function


class _WeightViews:
    def __init__(self) -> None:
        self._views: dict[int, _View] = {}

    def call(self, step: StepRecorder, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """In the place of `call_operation`."""
        if step.cursor.block is not None or not args:
            return call_operation(step, name, function, args, kwargs)
        if name in ("data", "detach") and id(args[0]) in step.local.weight_indices:
            return self._take(step, args[0], name, function)
        if not self._views:
            return call_operation(step, name, function, args, kwargs)
        targets = tensors_in(args[:1]) if _changes_metadata(name) or writes_in_place(name, kwargs) else []
        if _changes_metadata(name):
            for tensor in targets:
                self._views.pop(id(tensor), None)
        elif targets and all(map(self._find, targets)):
            return self._write(step, name, function, args, kwargs)

        def anew(tensor: Tensor) -> Tensor:
            return tensor if (view := self._find(tensor)) is None else self._take(step, *view[1:])

        if any(map(self._find, tensors_in((args, kwargs)))):
            args, kwargs = map_leaves((args, kwargs), Tensor, anew)
        if name == "data=":  # The weight's views keep its old values.
            self._views = {key: view for key, view in self._views.items() if view.weight is not args[0]}
        return call_operation(step, name, function, args, kwargs)

    def _find(self, tensor: Tensor) -> _View | None:
        view = self._views.get(id(tensor))
        return view if view is not None and view.ref() is tensor else None

    def _take(self, step: StepRecorder, weight: Tensor, name: str, function: Function) -> Tensor:
        view = call_operation(step, name, function, (weight,), {})
        if step.activations.own(view) is not None:
            self._views[id(view)] = _View(weakref.ref(view), weight, name, function)
        return view

    def _write(self, step: StepRecorder, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        def weight_of(tensor: Tensor) -> Tensor:
            return tensor if (view := self._find(tensor)) is None else view.weight

        targets = tensors_in(args[:1])
        views = [self._views[id(target)] for target in targets]
        # Autograd does not hear of a write through `.data`. A meeting cannot come before the call returns.
        versions = [(view.weight, version_of(view.weight)) for view in views if view.name == "data"]
        with torch.no_grad():
            result = call_operation(step, name, function, *map_leaves((args, kwargs), Tensor, weight_of))
        for weight, version in versions:
            if is_here(weight):
                set_version(weight, version)
        for ref in filter(None, map(step.activations.own, targets)):  # A use that does not come here is an error.
            step.activations.spoiled.add(ref.number)
            ref.move_to(NOWHERE)
        return None if result is None else args[0]


@functools.cache
def _changes_metadata(name: str) -> bool:
    """Of the view, and so not of the weight."""
    if name in ("data=", "requires_grad=", "requires_grad_", "share_memory_"):
        return True
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads()
    )
