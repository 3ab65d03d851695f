"""Module attributes that a step sets, while other micro-batches' steps are under way.

A resumed step sees the values that it set itself, such as a layer's auxiliary loss. When it is suspended, the others
see the latest value, so a counter counts every micro-batch. A switch (a bool or a string, such as `training`) is
different: it is put back at a suspension, and only lasts if the step ends with it set.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.utils.patching import MISSING

plain_setattr = nn.Module.__setattr__


class _Write:
    __slots__ = ("module", "name", "outside", "published", "recent", "value")

    def __init__(self, module: nn.Module, name: str, outside: Any) -> None:
        self.module, self.name, self.outside = module, name, outside
        self.value: Any = None
        self.recent = self.published = False

    def put(self, value: Any) -> None:
        if value is not MISSING:
            plain_setattr(self.module, self.name, value)


class Attributes:
    """The writes of one step."""

    def __init__(self) -> None:
        self.writes: dict[tuple[int, str], _Write] = {}

    def note(self, module: nn.Module, name: str, old: Any, new: Any) -> None:
        write = self.writes.get((id(module), name))
        if write is None:
            write = self.writes[id(module), name] = _Write(module, name, old)
        elif write.published and not write.recent and type(new) in (int, float) and write.outside is not write.value:
            raise UnsupportedError(
                f"The step sets `{type(module).__name__}.{name}` in two stages, and another micro-batch changed it in "
                "between. Set it once in a step, keep it in a local variable, or use `num_microbatches=1`."
            )
        write.value, write.recent = new, True

    def resume(self) -> None:
        for write in self.writes.values():
            write.outside = getattr(write.module, write.name, MISSING)
            write.put(write.value)

    def suspend(self, *, ended: bool) -> None:
        for write in self.writes.values():
            if (write.recent or not write.published) and (ended or not isinstance(write.value, (bool, str))):
                write.published = True
            else:
                write.put(write.outside)
            write.recent, write.outside = False, None

    @contextlib.contextmanager
    def as_at_the_end(self) -> Iterator[None]:
        """For the backward pass, which may recompute blocks."""
        self.resume()
        try:
            yield
        finally:
            self.suspend(ended=True)
