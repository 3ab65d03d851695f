"""Module attributes that a step sets, while other micro-batches' steps are under way.

A resumed step sees the values that it set itself, such as a layer's auxiliary loss. When it is suspended, the others
see the latest value, so a counter counts every micro-batch. A switch (a bool or a string, such as `training`, or a
tensor that `functional_call` puts in a weight's place) is different: it is put back at a suspension, and only lasts if
the step ends with it set.

The same goes for the items of dicts, the attributes of other objects and the globals that the model can reach.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_pp.replay.state import identity
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import is_same, put
from lightning_pp.utils.torch_compat import own_parameters

plain_setattr = nn.Module.__setattr__


class _Write:
    """`owner` is a module or a mapping."""

    __slots__ = ("label", "name", "outside", "owner", "published", "recent", "switch", "value")

    def __init__(self, owner: Any, name: Any, label: str, outside: Any) -> None:
        self.owner, self.name, self.label, self.outside = owner, name, label, outside
        self.value: Any = None
        self.recent = self.published = self.switch = False

    def get(self) -> Any:
        owner = self.owner
        return getattr(owner, self.name, MISSING) if isinstance(owner, nn.Module) else owner.get(self.name, MISSING)

    def put(self, value: Any) -> None:
        if not isinstance(self.owner, nn.Module):
            put(self.owner, self.name, value)
        elif value is not MISSING and self.name in own_parameters(self.owner):
            own_parameters(self.owner)[self.name] = value
        elif value is not MISSING:
            plain_setattr(self.owner, self.name, value)


class Attributes:
    """The writes of one step.

    Attributes:
        interrupted: A number that the step set in two stages, and that another micro-batch changed in between.
    """

    def __init__(self) -> None:
        self.writes: dict[tuple[int, Any], _Write] = {}
        self.interrupted: str | None = None

    def note(self, owner: Any, name: Any, label: str, old: Any, new: Any, *, switch: bool = False) -> None:
        write = self.writes.get(key := (identity(owner), name))
        if write is None:
            write = self.writes[key] = _Write(owner, name, label, old)
        elif write.published and not write.recent and type(new) in (int, float):
            self.interrupted = self.interrupted if is_same(write.outside, write.value) else label
        write.value, write.recent, write.switch = new, True, switch or isinstance(new, (bool, str))

    def replaced(self) -> list[tuple[tuple[int, Any], str, Any]]:
        """The key and label of each change of this stage that others will see, and any value that the step found."""
        return [
            (key, write.label, None if write.published else write.outside)
            for key, write in self.writes.items()
            if write.recent and not write.switch and not is_same(write.outside, write.value)
        ]

    def resume(self) -> None:
        for write in self.writes.values():
            write.outside = write.get()
            write.put(write.value)

    def suspend(self, *, ended: bool) -> None:
        for write in self.writes.values():
            if (write.recent or not write.published) and (ended or not write.switch):
                write.published = True
            else:
                write.put(write.outside)
            write.recent, write.outside = False, None

    @contextlib.contextmanager
    def as_so_far(self) -> Iterator[None]:
        """For code that a suspended step has called, and that runs on another thread. What it sets is the step's."""
        self.resume()
        try:
            yield
        finally:
            for write in self.writes.values():
                if (value := write.get()) is not write.value:
                    write.value, write.recent = value, True
            self.suspend(ended=False)

    @contextlib.contextmanager
    def as_at_the_end(self) -> Iterator[None]:
        """For the backward pass, which may recompute blocks."""
        self.resume()
        try:
            yield
        finally:
            self.suspend(ended=True)
