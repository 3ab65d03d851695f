"""Under DDP, rank 0 alone may update an average of the weights. Here that would leave the other ranks' parts stale."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp.distributed.p2p import Transport
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.microbatch.operations import writes_in_place
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.held import HeldTensors, Path, dotted
from lightning_pp.tensors.history import Recording
from lightning_pp.tensors.placeholder import Placeholder, is_placeholder
from lightning_pp.tensors.sharded_weight import ShardedWeight, Source
from lightning_pp.utils.torch_compat import version_of
from lightning_pp.utils.trees import tensors_in


class _Seen(NamedTuple):
    copy: weakref.ref[Tensor]
    state: tuple[int, int]
    weight: int


class LoneUpdates:
    """A rank that has updated no placeholder in a hook is suspect, but the hook may concern only its own weights.

    So it is watched: if a weight of its moves, and the copy that another rank has updated does not, it has not run that
    code. For a copy's first update, its values are remembered from when it was made. If what another rank has written
    is a weight itself, the suspect's torch calls are followed in the hook's next runs.
    """

    def __init__(self, model: PartitionedModel, transport: Transport, held: HeldTensors) -> None:
        self._model, self._transport, self._held = model, transport, held
        self._weights = {weight.name: weight.tensor for weight in model.model_blocks.weights}
        self._ids = set(map(id, self._weights.values()))
        self._parameters = {id(weight.tensor) for weight in model.model_blocks.weights if weight.is_parameter}
        self._seen: dict[tuple[str, Path], _Seen] = {}
        self._cleared: set[tuple[str, int]] = set()  # Hooks, with an index into `touched`.
        self._at_first: dict[Path, _Seen] = {}  # Copies that no hook has been seen to update.
        self._placement: object = None  # That for which they were taken.
        self._copying = Counter[str]()  # How often all ranks have made or changed copies in each hook.
        self._followed: set[str] = set()
        self._writes: _Writes | None = None

    @contextlib.contextmanager
    def during(self, hook: str) -> Iterator[None]:
        if self._placement is not self._model.placement:
            self._placement, shapes = self._model.placement, {weight.shape for weight in self._weights.values()}
            held = ((path, t) for path, t in self._held.find().items() if id(t) not in self._ids and _is_plain(t))
            self._at_first = {path: _look_at(tensor) for path, tensor in held if tensor.shape in shapes}
        self._writes = _Writes() if hook in self._followed and (hook, 1) not in self._cleared else None
        with self._writes or contextlib.nullcontext():
            yield

    def touched(self, hook: str, recording: Recording) -> list[list[Placeholder]]:
        """The placeholders that a hook has made or changed and that are still there: copies, and then parameters."""
        found = [t for t in (*recording.computed.values(), *recording.written.values()) if isinstance(t, Placeholder)]
        kinds = [t for t in found if id(t) not in self._ids], [t for t in found if id(t) in self._parameters]
        return [[] if (hook, kind) in self._cleared else tensors for kind, tensors in enumerate(kinds)]

    def check(self, hook: str, touched: list[list[Placeholder]], counts: Sequence[Sequence[int]]) -> None:
        """Collective. `counts` has the lengths of each rank's `touched`."""
        if all(copies for copies, _ in counts):
            self._copying[hook] += 1
            self._at_first = {}
            self._placement = None if self._copying[hook] == 1 else self._placement
        for kind, (tensors, numbers) in enumerate(zip(touched, zip(*counts, strict=True), strict=True)):
            if any(numbers) and not all(numbers) and self._is_made_by_all(hook, tensors):
                self._cleared.add((hook, kind))

    def _is_made_by_all(self, hook: str, copies: Sequence[Placeholder]) -> bool:
        """Raises if the update is not. False if that cannot be told yet."""
        labels = {id(tensor): tensor.label for tensor in copies}
        own = [(path, labels[id(t)]) for path, t in (self._held.find() if copies else {}).items() if id(t) in labels]
        updated = [item for each in self._transport.all_gather(own) for item in each]
        moves = [] if copies else [(path, self._moves(hook, path, label)) for path, label in updated]
        followed = any(copy for _, (copy, _) in moves)
        stale = None if followed else next((path for path, (_, weight) in moves if weight), None)
        verdicts = self._transport.all_gather((followed, stale))
        for rank, (_, path) in zip(self._model.mesh.pipeline_ranks, verdicts, strict=True):
            if path is not None:
                raise UnsupportedError(
                    f"`{hook}` updates `{dotted(path)}`, but not on rank {rank}, where its values are. The weights and "
                    "their copies are divided between the ranks, so update it on every rank, not on rank 0 alone."
                )
        return any(followed for followed, _ in verdicts)

    def _moves(self, hook: str, path: Path, label: str) -> tuple[bool, bool]:
        """Whether this rank's copy, and its weight, have changed since the hook was last checked."""
        copy, weight = self._held.at(path), self._weights.get(label)
        if copy is None or weight is None or is_placeholder(copy) or is_placeholder(weight):
            return False, False
        if copy is weight:
            self._followed.add(hook)
            return (False, False) if self._writes is None else (written := self._writes.has(copy), not written)
        now = _look_at(copy)._replace(weight=fingerprint(weight))
        before, self._seen[hook, path] = self._seen.get((hook, path)), now
        if before is None:  # A copy that differs from its weight would have moved.
            first = self._at_first.get(path)
            return False, first is not None and _is_same(first, now) and now.state[1] != now.weight
        return not _is_same(before, now), before.weight != now.weight


class _Writes(TorchFunctionMode):
    """Notes the memory that calls write to, through any alias."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: set[int] = set()
        self._sources: list[Source] = []  # Of sharded weights, which have no address.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        writes = name == "__set__" or writes_in_place(name, kwargs)
        targets = tensors_in([args[:1] or list(kwargs.values()) if writes else (), kwargs.get("out")])
        result = func(*args, **kwargs)
        self._addresses.update(target.data_ptr() for target in targets if _is_plain(target))
        self._sources += [target._pp_source for target in targets if isinstance(target, ShardedWeight)]
        return result

    def has(self, tensor: Tensor) -> bool:
        if isinstance(tensor, ShardedWeight):
            return tensor._pp_source in self._sources
        end = tensor.data_ptr() + tensor.numel() * tensor.element_size()
        return any(tensor.data_ptr() <= address < end for address in self._addresses)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _look_at(copy: Tensor) -> _Seen:
    return _Seen(weakref.ref(copy), (0 if copy.is_inference() else version_of(copy), fingerprint(copy)), 0)


def _is_same(before: _Seen, now: _Seen) -> bool:
    return before.copy() is now.copy() and before.state == now.state
