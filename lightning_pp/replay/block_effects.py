"""What an opaque block does besides returning its output. It is looked for in every call, and repeated on all ranks.

So a block may begin at any step to fill an argument, advance a generator or update a buffer that others share.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay import codec
from lightning_pp.replay.local_model import ARGUMENTS
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.replay.refs import ASIDE, ON_REQUEST
from lightning_pp.replay.results import versions_of
from lightning_pp.replay.signature import Call
from lightning_pp.replay.state import Change, Edit, State, follow, repeat, takes
from lightning_pp.replay.tape import BlockEffects
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.rng import host_state, set_host_state
from lightning_pp.utils.torch_compat import version_of
from lightning_pp.utils.trees import Path

_WEIGHTS = "the weights"


class BlockWatch:
    """Made on the rank that computes, before the block runs."""

    def __init__(self, step: StepRecorder, block: int, arguments: object) -> None:
        self._step, self._block, self._draws = step, block, host_state()
        self._state = State({**step.local.roots_of(block), ARGUMENTS: arguments}, step.local.scopes)
        self._shared = step.local.shared_weights(block)
        self._versions = versions_of(list(self._shared.values()))
        self._paths: list[Path] = []
        if step.accesses is not None:
            step.accesses.read_block(block, self._state)

    def _touched(self) -> Iterator[tuple[Path, Tensor, bool]]:
        """The tensors that other ranks must hear of, and whether each was changed. The others get a `.grad`."""
        local = self._step.local
        for path, _, tensor, version in self._state.tensors:
            changed = version != version_of(tensor)
            if (changed or (tensor.requires_grad and tensor.is_leaf)) and id(tensor) not in local.weight_indices:
                yield path, tensor, changed
        if self._versions != (after := versions_of(list(self._shared.values()))):
            for (index, tensor), old, new in zip(self._shared.items(), self._versions, after, strict=True):
                # Batch normalisation counts no version for its statistics, but it does for its counter.
                if old != new or not local.model_blocks.weights[index].is_parameter:
                    yield (_WEIGHTS, index), tensor, True

    def add_arguments(self, call: Call, versions: list[int]) -> None:
        """The tensors that the block touched count as arguments of its call, so that they are recorded like those."""
        for path, tensor, changed in self._touched():
            if not any(tensor is argument for argument in call.tensors):
                self._paths.append(path)
                call.describe(tensor)
                versions.append(version_of(tensor) - changed)

    def effects(self, call: Call) -> BlockEffects | None:
        """Once the block's output has been recorded."""
        changes, draws = self._state.changes(), host_state()
        if not changes and not self._paths and draws == self._draws:
            return None
        edits = []
        with _refusing(self._step, self._block):
            # A cache in an argument is rarely read, so its tensors are only sent if they are.
            for in_argument, first in ((False, ASIDE), (True, ON_REQUEST)):
                with self._step.cursor.aside(first):
                    edits += [self._encode(c, call) for c in changes if (c.path[0] == ARGUMENTS) is in_argument]
            paths = codec.encode(self._paths, _no_tensor) if self._paths else b""
        return paths, list(filter(None, edits)), None if draws == self._draws else draws

    def _encode(self, change: Change, call: Call) -> tuple[bytes, bytes | None] | None:
        step, value = self._step, change.value
        if change.overwrites and step.accesses is not None:
            step.accesses.write_place(change.container, change.path, change.key)
        try:
            where = codec.encode((change.path, int(change.edit), change.key, change.overwrites), _no_tensor)
        except codec.UNPICKLABLE:
            if change.overwrites and change.edit is not Edit.REMOVAL:
                raise
            return None  # Each rank fills such a cache for itself.
        if value is not MISSING:
            with contextlib.suppress(*codec.UNPICKLABLE):
                is_generator = isinstance(change.container, torch.Generator)
                return where, step.results.encode_value(value.numpy() if is_generator else value, call)
        return where, None


def _roots(step: StepRecorder, block: int, arguments: object) -> dict[Any, Any]:
    return {**step.local.roots_of(block), ARGUMENTS: arguments, _WEIGHTS: step.local.weight_tensors}


def add_arguments(step: StepRecorder, block: int, arguments: object, call: Call, effects: BlockEffects) -> None:
    """Those that `BlockWatch.add_arguments` added on the other rank."""
    with _refusing(step, block):
        for path in codec.decode(effects[0], _no_tensor, step.local.device) if effects[0] else ():
            if not isinstance(tensor := follow(_roots(step, block, arguments), path, step.local.scopes), Tensor):
                raise LookupError(step.local.name_state(path))
            call.describe(tensor)


def repeat_effects(step: StepRecorder, block: int, arguments: object, call: Call, effects: BlockEffects) -> None:
    local, roots, (_, edits, draws) = step.local, _roots(step, block, arguments), effects
    if draws is not None:
        set_host_state(draws)
    found: list[Any] = []
    for where, data in edits:  # An edit may move what a later one's path leads through.
        with contextlib.suppress(codec.UnknownTypeError):  # The key of a cache.
            path, *rest = codec.decode(where, _no_tensor, local.device)
            if takes(container := follow(roots, path, local.scopes), Edit(rest[0])):  # Or it is the other rank's alone.
                found.append((container, data, path, *rest))
    for container, data, path, code, key, overwrites in found:
        edit, value = Edit(code), MISSING
        if overwrites and step.accesses is not None:
            step.accesses.write_place(container, path, key)
        with contextlib.suppress(codec.UnknownTypeError):
            value = MISSING if data is None else step.results.decode_value(data, call)
        if isinstance(container, torch.Generator):
            value = torch.from_numpy(value.copy())
        elif value is MISSING and edit is not Edit.REMOVAL:
            if edit is Edit.ITEM and path[0] != ARGUMENTS and (not overwrites or container.get(key) is None):
                continue  # Each rank sets that up for itself.
            value = codec.Unavailable(local.name_state(path, key).strip("`"))
            value = value if edit is Edit.ITEM else [value]
        repeat(container, edit, key, value)


def _no_tensor(_: object) -> NoReturn:
    raise pickle.PicklingError("a tensor is used as a key")


@contextlib.contextmanager
def _refusing(step: StepRecorder, block: int) -> Iterator[None]:
    try:
        yield
    except (*codec.UNPICKLABLE, LookupError, codec.UnknownTypeError) as error:
        raise UnsupportedError(
            f"A call of {step.local.name_call((block,))} changes state that the other pipeline ranks cannot find "
            f"({error}). Keep it in an attribute of the block, or in a container with strings or numbers for keys."
        ) from error
