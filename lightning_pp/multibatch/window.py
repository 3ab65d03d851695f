"""Consecutive batches of one rank in the pipeline together, with the effects of running them one after another.

A step is *in turn* on a rank once all earlier ones have ended there. Only then may it use what steps change: until then
a tripwire stands in each such place. So a step that ends by adding to a list, a sum or a metric can be started early,
and one that begins by reading them cannot.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Args, Function, Kwargs, Obstacle
from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.multibatch.guarded_step import Guard, GuardedStep
from lightning_pp.multibatch.tripwire import Tripwire
from lightning_pp.replay.recorder import StepPhase
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.utils import rng
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import ATOMS, SMALL, put


class Window:
    """One run of some batches. With `volatile`, the names of what steps are known to change, it can be taken back.

    Attributes:
        problem: Why the batches may not have had their effects in order.
        irreversible: The steps have done what cannot be taken back. They have changed a tensor of which the snapshot
            has no copy, or drawn random numbers, which must come before those that a dataset draws for later batches.
        written: The names of the tensors that were changed in place.
    """

    def __init__(self, snapshot: Snapshot, volatile: set[str] | None, device: torch.device) -> None:
        self.problem: str | None = None
        self.irreversible = False
        self.written: set[str] = set()
        self.device, self.snapshot, self.volatile = device, snapshot, volatile
        self.slots = _slots(snapshot, volatile) if volatile else []

    def note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def stop(self, problem: str) -> NoReturn:
        self.note(problem)  # In case the step catches it.
        raise Obstacle(problem)

    def changed(self, changes: Iterable[Change]) -> set[str]:
        """The names of what the steps have changed."""
        names = set(self.written)
        slots = {id(value) for _, items in self.snapshot.mappings() for value in items.values()}
        for change in changes:
            container = change.location.container
            if isinstance(container, Tensor) and container.numel() > SMALL:
                self.irreversible = True
                self.note(f"the step changes {change.name} in place")
            names.add(change.location.name if id(container) in slots else change.name)
        return {name.partition(" (")[0] for name in names}

    def check(self, changed: set[str]) -> None:
        hidden = [name for _, _, name in self.slots]
        for name in sorted(changed):
            if not any(name == outer or name.startswith(f"{outer[:-1]}.") for outer in hidden):
                self.note(f"the step changes {name}")


class Turn(Guard):
    """For the step after `earlier`. What it writes to the `disposable` tensors, by `id`, need not be undone."""

    def __init__(self, window: Window, earlier: Turn | None, disposable: Container[int] = ()) -> None:
        self._window, self._earlier, self._disposable = window, earlier, disposable
        self._ended = self._in_turn = False

    @contextlib.contextmanager
    def around(self, run: MicrobatchRun, backward: bool) -> Iterator[None]:
        window, earlier = self._window, self._earlier
        self._in_turn = earlier is None or (earlier._ended and earlier._in_turn)
        draws = rng.host_state(), rng.torch_states(window.device)
        before = [container.get(key, MISSING) for container, key, _ in window.slots]
        standing = list(before)
        for index, (container, key, name) in enumerate(() if self._in_turn else window.slots):
            if not _is_unset(before[index]):  # No tripwire can answer `is None`.
                standing[index] = container[key] = self._tripwire(before[index], name)
        try:
            yield
        finally:
            for (container, key, name), old, stood in zip(window.slots, before, standing, strict=True):
                new = container.get(key, MISSING)
                if _is_unset(new) != _is_unset(old) or (new is not stood and not self._in_turn):
                    window.note(f"the step sets {name}")
                if not self._in_turn:
                    put(container, key, old)
            self._ended = run.recorder.phase is StepPhase.ENDED
            if draws != (rng.host_state(), rng.torch_states(window.device)):
                window.irreversible = True
                window.note("the step draws random numbers")

    def _tripwire(self, value: object, name: str) -> Tripwire:
        """In `outputs.append(model(x))` the method is looked up early, but called in turn."""
        trip = partial(self._window.stop, f"the step reads {name} early")

        def call(method: str, *args: Any) -> Any:
            return getattr(value, method)(*args) if self._in_turn else trip()

        return Tripwire(trip, **{name: partial(call, name) for name in ("append", "extend") if type(value) is list})

    def write(self, tensor: Tensor) -> None:
        window = self._window
        if self._in_turn and id(tensor) in self._disposable:
            return
        name = window.snapshot.tensors.get(id(tensor), (None, None))[1]
        if name is None or not self._in_turn or tensor.numel() > SMALL or isinstance(tensor, torch.nn.Parameter):
            self._object(f"the step changes {name or 'an older tensor'} in place")
        else:
            window.written.add(name)

    def collective(self, call: str) -> None:
        self._object(f"the step calls `{call}`")

    def metric(self, step: GuardedStep, method: Function, args: Args, kwargs: Kwargs) -> Any:
        if not self._in_turn:
            self._object("the step calls a metric before its last block")
        return method(*args, **kwargs)

    def read_metric(self, metric: object, name: str) -> None:
        if not self._in_turn:
            self._object(f"the step reads `{type(metric).__name__}.{name}` before its last block")

    def _object(self, problem: str) -> None:
        (self._window.note if self._window.volatile is None else self._window.stop)(problem)


def _is_unset(value: object) -> bool:
    return value is None or value is MISSING


def _slots(snapshot: Snapshot, names: set[str]) -> list[tuple[Any, Any, str]]:
    """The containers, keys and names of the places with these names, and of others that hold the same objects."""
    ends = {name.strip("`").rpartition(".")[2] for name in names} | {"cell_contents"}
    mappings = snapshot.mappings()
    named = [
        (at.container, key, name)
        for at, items in mappings
        for key in items
        if str(key) in ends and (name := Change(at, key).name) in names
    ]
    objects = {
        id(value): name for at, key, name in named if type(value := at[key]) not in ATOMS and value is not MISSING
    }
    others = [
        (at.container, key, Change(at, key).name)
        for at, items in mappings
        for key, value in items.items()
        if id(value) in objects
    ]
    return list({(id(container), key): (container, key, name) for container, key, name in named + others}.values())
