"""What `optimizer.state[parameter]` is between two updates."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.divided import QUERIES, Divided, DividedTensor, Edit, call_on_wholes, scalar_edit
from lightning_pp.sharding.param_shard import ParamState
from lightning_pp.tensors.storageless import Args, Func, Kwargs, Types, call_plainly
from lightning_pp.utils.trees import map_leaves

Together = Callable[[str, Callable[[], Any]], Any]
"""Does work, which it is given with its description, once all ranks' steps have come to it."""


class StateEntry(dict[str, Any]):
    """A parameter's whole state. It is filled when it is first used, which takes all ranks, and emptied by an update.

    Attributes:
        own: What this rank keeps of it, as the optimizer sees it during an update.
        param: What `own` was cut for. None if it is the whole state of a frozen parameter, or empty.
        as_filled: Its items when it was first used.
    """

    def __init__(self, tensor: Tensor, key: tuple[int, int], fill: Callable[[StateEntry], ParamState]) -> None:
        self.tensor, self.key, self.fill = tensor, key, fill
        self.own: ParamState = {}
        self.as_filled: ParamState = {}
        self.param: BucketParam | None = None
        self._filled = False

    def replace(self, own: ParamState, param: BucketParam | None) -> None:
        self.own, self.param, self.as_filled, self._filled = own, param, {}, False
        dict.clear(self)

    def shown(self) -> ParamState | None:
        """What the user has left in it, or None if it has not been used."""
        return dict(dict.items(self)) if self._filled else None

    def open(self) -> None:
        values = {} if self._filled else self.fill(self)
        if not self._filled:  # Another rank's step may have filled it, while this one waited for all ranks.
            dict.update(self, values)
            self.as_filled, self._filled = dict(values), True

    def clear(self) -> None:
        self._filled = True
        dict.clear(self)

    def __repr__(self) -> str:
        return dict.__repr__(self) if self._filled else "<sharded optimizer state>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (list(self.items()),)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParamState:
        return copy.deepcopy(dict(self.items()), memo)


class SavedEntry(StateEntry):
    """Stands for a checkpoint's state until the first step, when each rank reads its own part unless it was used."""

    def __init__(self, tensor: Tensor, saved: ParamState) -> None:
        super().__init__(tensor, (0, 0), lambda _: map_leaves(saved, Tensor, self._read))
        self.saved, self.is_taken = saved, False

    def take(self) -> None:
        self.is_taken = True

    def _read(self, value: Tensor) -> Tensor:
        return value.to(self.tensor.device if value.ndim else "cpu", copy=True)


def _opening(name: str) -> Callable[..., Any]:
    def method(self: StateEntry, *args: Any, **kwargs: Any) -> Any:
        self.open()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__ior__", "__iter__", "__len__", "__ne__", "__or__"),
    *("__reversed__", "__ror__", "__setitem__", "copy", "get", "items", "keys", "pop", "popitem", "setdefault"),
    *("update", "values"),
):
    setattr(StateEntry, _name, _opening(_name))


@dataclass(eq=False)
class StatePart(Divided):
    """This rank's `part` of a state tensor `like` this meta one, if any. It was cut for `param`, or is whole."""

    like: Tensor
    part: Tensor | None
    tensor: Tensor
    param: BucketParam | None
    layout: object  # What has cut it. Parts of one layout fit each other on all ranks.
    join: Callable[[StatePart], Tensor]
    together: Together

    def within(self, whole: Tensor) -> Tensor:
        return whole if self.param is None else self.param.part_of(whole)

    def gather(self) -> Tensor:
        return self.join(self)

    def store(self, whole: Tensor) -> None:
        self.edit(lambda part: part.copy_(self.within(whole)))

    def edit(self, edit: Edit) -> None:
        def work() -> None:
            if self.part is not None:
                edit(self.part)

        self.together("a change to the optimizer's state", work)


class StateTensor(DividedTensor):
    """One of the tensors in a `StateEntry`."""

    source: StatePart
    _pp_same_everywhere = True

    @staticmethod
    def __new__(cls, source: StatePart, device: torch.device) -> StateTensor:
        self = cls.make(source.like.shape, source.like.dtype, device)
        self.source = source
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded optimizer state of size {tuple(self.shape)}>"

    def untyped_storage(self) -> torch.UntypedStorage:
        """That of this rank's part."""
        part = self.source.part
        return (torch.empty(0, device=self.device) if part is None else part).untyped_storage()

    @classmethod
    def __torch_function__(cls, func: Any, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in QUERIES:
            return call_plainly(func, args, kwargs)
        if not args or not isinstance(self := args[0], StateTensor):
            return call_on_wholes(func, args, kwargs)
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return self
        if (name, attribute) == ("__set__", "data"):
            return None if args[1] is self else call_on_wholes(_overwrite, args, {})
        if self.source.kept is None and (edit := scalar_edit(name, args[1:], kwargs)):
            self.source.edit(edit)
            return self
        return call_on_wholes(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        raise PipelineError(f"The optimizer's state is sharded, so `{func}` cannot take it. Give it a `.clone()`.")


def _overwrite(target: Tensor, value: Tensor) -> None:
    target.copy_(value.detach())
