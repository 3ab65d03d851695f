"""What an opaque block does besides returning its output. It is looked for in every call, and repeated on all ranks.

So a block may begin at any step to fill an argument, advance a generator or update a buffer that others share.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay import codec
from lightning_pp.replay.recorder import StepRecorder
from lightning_pp.replay.refs import ASIDE, ON_REQUEST
from lightning_pp.replay.results import versions_of
from lightning_pp.replay.signature import Call
from lightning_pp.replay.state import Change, Edit, follow, identity, repeat, takes
from lightning_pp.replay.tape import BlockEffects, Encoded
from lightning_pp.replay.tracking import ARGUMENTS
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.rng import host_state, set_host_state
from lightning_pp.utils.torch_compat import version_of
from lightning_pp.utils.trees import Path

_WEIGHTS = "the weights"
_EDITS = _ITEM, _REMOVAL, _, _, _NATIVE = list(Edit)
_NOT_FOUND = (*codec.UNPICKLABLE, LookupError, codec.UnknownTypeError)
_requires_grad, _is_leaf = attrgetter("requires_grad"), attrgetter("is_leaf")


class BlockWatch:
    """Made on the rank that computes, before the block runs. It is given the `arguments` if they may have state."""

    def __init__(
        self, step: StepRecorder, block: int, arguments: tuple[tuple[Any, ...], dict[str, Any]] | None
    ) -> None:
        self._step, self._block, self._draws = step, block, host_state()
        self._states = [own := step.local.tracked_state(block)]
        self._held = own.tensors()
        if arguments is not None and (given := step.arguments.track(*arguments)) is not None:
            self._states.append(given)
            self._held += given.tensors()
        self._shared = step.local.shared_weights(block)
        self._watched = [*self._held, *self._shared.values()] if self._shared else self._held
        self._versions = versions_of(self._watched) if self._watched else []
        self._paths: list[Path] = []
        if step.accesses is not None:
            step.accesses.read_block(block, self._states, self._held)

    def _touched(self) -> Iterator[tuple[Path, Tensor, bool]]:
        """The tensors that other ranks must hear of, and whether each was changed. The others get a `.grad`."""
        local, count, before, after = self._step.local, len(self._held), self._versions, versions_of(self._watched)
        if before[:count] != after[:count] or any(map(_is_leaf, filter(_requires_grad, self._held))):
            changed = {id(tensor): old != new for tensor, old, new in zip(self._held, before, after, strict=False)}
            for path, tensor in (held for state in self._states for held in state.paths()):
                if id(tensor) not in changed or id(tensor) in local.weight_indices:
                    continue
                if changed[id(tensor)] or (tensor.requires_grad and tensor.is_leaf and not tensor.is_inference()):
                    yield path, tensor, changed[id(tensor)]
        if before[count:] != after[count:]:
            for (index, tensor), old, new in zip(self._shared.items(), before[count:], after[count:], strict=True):
                # Batch normalisation counts no version for its statistics, but it does for its counter.
                if old != new or not local.model_blocks.weights[index].is_parameter:
                    yield (_WEIGHTS, index), tensor, True

    def add_arguments(self, call: Call, versions: list[int]) -> None:
        """The tensors that the block touched count as arguments of its call, so that they are recorded like those."""
        for path, tensor, changed in self._touched() if self._watched else ():
            if not any(tensor is argument for argument in call.tensors):
                self._paths.append(path)
                call.describe(tensor)
                versions.append(version_of(tensor) - changed)

    def effects(self, call: Call, made: list[Tensor]) -> BlockEffects | None:
        """Once the block's output has been recorded. The tensors that it has left behind are added to `made`."""
        step, (own, *others), draws = self._step, self._states, host_state()
        changes = own.changes()
        step.local.keep_tracking(self._block, own)
        for state in others:  # Something may be reached in both ways.
            known = set(map(_subject, changes))
            changes += [change for change in state.changes() if not known or _subject(change) not in known]
        if not changes and not self._paths and draws == self._draws:
            return None
        edits, cursor = [], step.cursor
        number = cursor.next_number
        try:
            with step.results.collecting(made):
                # A cache in an argument is rarely read, so its tensors are only sent if they are.
                for in_argument, first in ((False, ASIDE), (True, ON_REQUEST)):
                    cursor.step_aside(first)
                    edits += [self._encode(c, call) for c in changes if (c.path[0] == ARGUMENTS) is in_argument]
            paths = codec.encode(self._paths, _no_tensor) if self._paths else b""
        except _NOT_FOUND as error:
            raise _refusal(step, self._block, error) from error
        finally:
            cursor.continue_from(number)
        return paths, list(filter(None, edits)), None if draws == self._draws else draws

    def _encode(self, change: Change, call: Call) -> tuple[Encoded, Encoded | None] | None:
        step, (path, container, edit, key, value, _), overwrites = self._step, change, change.overwrites
        if overwrites and step.accesses is not None:
            step.accesses.write_place(container, path, key)
        where: Encoded = path, int(edit), key, overwrites
        try:
            if not codec.PLAIN.issuperset(map(type, (key, *path))):
                where = codec.encode(where, _no_tensor)
        except codec.UNPICKLABLE:
            if overwrites and edit is not _REMOVAL:
                raise
            return None  # Each rank fills such a cache for itself.
        if edit is _NATIVE and isinstance(container, torch.Generator):
            value = value.numpy()
        try:
            return where, None if value is MISSING else step.results.encode_value(value, call)
        except codec.UNPICKLABLE:
            return where, None


def _subject(change: Change) -> tuple[int, Edit, Any]:
    return identity(change.container), change.edit, change.key


def _roots(step: StepRecorder, block: int, arguments: object) -> dict[Any, Any]:
    return {**step.local.roots_of(block), ARGUMENTS: arguments, _WEIGHTS: step.local.weight_tensors}


def add_arguments(step: StepRecorder, block: int, arguments: object, call: Call, effects: BlockEffects) -> None:
    """Those that `BlockWatch.add_arguments` added on the other rank."""
    try:
        for path in codec.decode(effects[0], _no_tensor, step.local.device) if effects[0] else ():
            if not isinstance(tensor := follow(_roots(step, block, arguments), path, step.local.scopes), Tensor):
                raise LookupError(step.local.name_state(path))
            call.describe(tensor)
    except _NOT_FOUND as error:
        raise _refusal(step, block, error) from error


def repeat_effects(step: StepRecorder, block: int, arguments: object, call: Call, effects: BlockEffects) -> None:
    local, roots, (_, edits, draws) = step.local, _roots(step, block, arguments), effects
    if draws is not None:
        set_host_state(draws)
    found: list[Any] = []
    last_path: Any = None
    container = None
    for where, data in edits:  # An edit may move what a later one's path leads through.
        try:
            path, code, key, overwrites = (
                where if isinstance(where, tuple) else codec.decode(where, _no_tensor, local.device)
            )
        except codec.UnknownTypeError:  # The key of a cache.
            continue
        if path is not last_path:
            last_path, container = path, follow(roots, path, local.scopes)
        if takes(container, _EDITS[code]):  # Or it is the other rank's alone.
            found.append((container, data, path, _EDITS[code], key, overwrites))
    for container, data, path, edit, key, overwrites in found:
        if overwrites and step.accesses is not None:
            step.accesses.write_place(container, path, key)
        try:
            value = MISSING if data is None else step.results.decode_value(data, call)
        except codec.UnknownTypeError:
            value = MISSING
        if edit is _NATIVE and isinstance(container, torch.Generator):
            value = torch.from_numpy(value.copy())
        elif value is MISSING and edit is not _REMOVAL:
            if edit is _ITEM and path[0] != ARGUMENTS and (not overwrites or container.get(key) is None):
                continue  # Each rank sets that up for itself.
            value = codec.Unavailable(local.name_state(path, key).strip("`"))
            value = value if edit is _ITEM else [value]
        repeat(container, edit, key, value)


def _no_tensor(_: object) -> NoReturn:
    raise pickle.PicklingError("a tensor is used as a key")


def _refusal(step: StepRecorder, block: int, error: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"A call of {step.local.name_call((block,))} changes state that the other pipeline ranks cannot find "
        f"({error}). Keep it in an attribute of the block, or in a container with strings or numbers for keys."
    )
