"""What the first step of each kind finds out, by running alone with every block traced."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp.partition.placement import Usage, Use
from lightning_pp.replay import codec, iterators
from lightning_pp.replay.activations import ActivationStore
from lightning_pp.replay.block_parts import has_inner_hooks
from lightning_pp.replay.costs import LINEAR_CALLS, cost_of
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.refs import ON_REQUEST, POSITION_SHIFT, Cursor
from lightning_pp.replay.signature import Call
from lightning_pp.replay.state import Edit, HeldIterator, State, differences, identity, note_place, part_of, parts_of
from lightning_pp.replay.tracking import ARGUMENTS
from lightning_pp.utils.python_state import is_same
from lightning_pp.utils.rng import host_state
from lightning_pp.utils.trees import reachable

_FOREVER = 1 << 62
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class Conflict(NamedTuple):
    """Two positions that share state. Micro-batches cannot overlap if a stage ends between them."""

    first: int
    last: int
    reason: str


@dataclass(frozen=True)
class StepProfile:
    """The default knows nothing, which is slow and right: all blocks are traced, and all that is alive is sent.

    Attributes:
        opaque: The blocks that need not be traced.
        last_read: For each tensor's number, the last position at which it was read.
        requested: The numbers that a rank has asked for since.
        draws: The first and last position at which Python's or NumPy's generator was used.
        linear_size, linear_share: The mean cost of a linear layer's call, and their part of the whole cost.
        linear_weights: The weights that went into such calls. Convolutions and embeddings count as linear layers.
    """

    opaque: frozenset[int] = frozenset()
    last_read: dict[int, int] = field(default_factory=dict)
    requested: set[int] = field(default_factory=set)
    draws: tuple[int, int] = (0, 0)
    conflicts: list[Conflict] = field(default_factory=list)
    usage: Usage = field(default_factory=lambda: Usage((), {}, frozenset()))
    linear_size: float = 0.0
    linear_share: float = 0.0
    linear_weights: frozenset[int] = frozenset()

    @cached_property
    def blocks(self) -> dict[int, int]:
        """The block at each odd position."""
        return {use.position: use.block for use in self.usage.uses if use.block is not None}

    def wanted(self, number: int, position: int) -> bool:
        return (
            not number & ON_REQUEST and self.last_read.get(number, _FOREVER) >= position
        ) or number in self.requested

    def request(self, numbers: Iterable[int]) -> None:
        self.requested.update(numbers)


class Findings(NamedTuple):
    """What one rank saw. `linear_costs` are those of the linear layers' calls."""

    called: list[int]
    traced: list[int]
    last_read: dict[int, int]
    requested: list[int]
    draws: list[int]
    conflicts: list[tuple[int, int, str]]
    uses: list[tuple[int, int | None, tuple[int, ...]]]
    costs: dict[int, float]
    written: list[int]
    linear_costs: list[float]
    linear_weights: list[int]


class StepProfiler:
    """Watches one step on one rank. `batch` lists the micro-batch's tensors, which no other micro-batch shares."""

    def __init__(
        self, local: LocalModel, activations: ActivationStore, cursor: Cursor, batch: Iterable[Tensor]
    ) -> None:
        self._local, self._activations, self._cursor = local, activations, cursor
        self._model_blocks = model_blocks = local.model_blocks
        self._traced: set[int] = set()
        self._private = {id(tensor) for tensor in batch}
        self._blocks: dict[int, int] = {}  # By the position inside them.
        self._last_read: dict[int, int] = {}
        self._uses: list[Use] = []
        self._costs: dict[int, float] = {}
        self._products: list[float] = []
        self._multiplied: set[int] = set()
        self._written: set[int] = set()
        self._touched: dict[Hashable, tuple[Any, list[int]]] = {}
        self._shared: dict[Hashable, str] = {}
        self._settings: dict[Hashable, tuple[str, list[int]]] = {}
        self._parked: dict[int, tuple[int, str]] = {}
        self._conflicts: list[Conflict] = []
        self._draws: list[int] = []
        self._generators = host_state()
        self._containers = _containers(model_blocks.model)
        self._first_reads: dict[Hashable, int] = {}  # Of attributes that the step had not set by then.
        self._updaters: dict[int, int] = {}  # By `id`, the weights that one of their own blocks changes.
        lasting = local.lasting_state()
        self._lasting, self._iterators = lasting.places, lasting.iterators()
        self._mappings = [note_place(*place) for place in lasting.settings]
        self._reads_early = local.may_carry_numbers and torch.is_grad_enabled()
        self._before: tuple[Any, ...] = ()

    def run_stage(self, resume: Callable[[], None]) -> None:
        """Run a stretch of the step."""
        with iterators.watching(self._iterators, self._advance):
            resume()

    def _advance(self, held: HeldIterator) -> None:
        reason = f"the step advances {self._local.name_state(held.path, held.key)} more than once"
        self._settings.setdefault(held.identity, (reason, []))[1].append(self._cursor.position)

    def read(self, call: Call, position: int) -> None:
        for ref in call.refs:
            self._last_read[ref.number] = max(position, self._last_read.get(ref.number, -1))
            self._escape(ref.number, position)

    def _escape(self, number: int, position: int) -> None:
        origin = number >> POSITION_SHIFT
        if origin % 2 and origin != position:
            self._traced.add(self._blocks[origin])

    def query(self, tensor: Any) -> None:
        """Even the shape of a block's inner tensor is unknown to ranks that skip the block."""
        if (ref := self._activations.own(tensor)) is not None:
            self._escape(ref.number, self._cursor.position)

    def call(self, call: Call) -> None:
        self.read(call, self._cursor.position)
        weights = self._model_blocks.weights
        if used := tuple(weight for weight in call.weights if self._cursor.block not in weights[weight].blocks):
            self._uses.append(Use(self._cursor.position, None, used))
        generators = [value for value in call.objects if isinstance(value, torch.Generator)]
        for value in [self._root(call.tensors[argument]) for argument in call.older] + generators:
            self._touched.setdefault(id(value), (value, []))[1].append(self._cursor.position)
        for generator in generators:
            self._shared[id(generator)] = "a `torch.Generator` is used"
            self.must_trace()

    def computed(self, call: Call, made: list[Tensor], changed: list[int], written: list[int]) -> None:
        """Only on the rank that made the call."""
        cost = cost_of(str(call.name), call.tensors, made) * (1 if torch.is_grad_enabled() else 1 / 3)
        self._costs[self._cursor.position] = self._costs.get(self._cursor.position, 0.0) + cost
        if call.weights and call.name in LINEAR_CALLS:
            self._products.append(cost)
            self._multiplied.update(call.weights)
        weights = self._model_blocks.weights
        for weight in written:
            self._shared[id(weights[weight].tensor)] = f"`{weights[weight].name}` is changed in place"
            if (block := self._cursor.block) is not None and block in weights[weight].blocks:
                self._updaters[id(weights[weight].tensor)] = block
            else:
                self._written.add(weight)
                if weights[weight].is_parameter:  # Until the step's end, or other micro-batches' graphs would see it.
                    self._conflicts.append(
                        Conflict(self._cursor.position, _FOREVER, self._shared[id(weights[weight].tensor)])
                    )
        for argument in set(changed).intersection(call.older):
            root = self._root(call.tensors[argument])
            if id(root) in self._local.weight_indices:
                continue
            self.must_trace()
            if id(root) not in self._private:
                self._shared[id(root)] = f"{self._local.name_tensor(root)} is changed in place"

    def _root(self, tensor: Tensor) -> Tensor:
        ref = self._activations.own(tensor)
        return tensor if ref is None or ref.root is None else ref.root

    def must_trace(self) -> None:
        if self._cursor.block is not None:
            self._traced.add(self._cursor.block)

    def read_attribute(self, module: nn.Module, name: str) -> None:
        self._first_reads.setdefault((id(module), name), self._cursor.position)

    def attribute(self, key: Hashable, label: str, old: Any, new: Any, position: int) -> None:
        first_read = self._first_reads.setdefault(key, _FOREVER)
        if not isinstance(new, (bool, str)) and not is_same(old, new):
            self._conflicts.append(Conflict(first_read, position, f"{label} is carried from one step to the next"))
        if isinstance(old, Tensor) and self._activations.own(old) is None:
            self._touched.setdefault(id(old), (old, []))[1].append(position)
            self._shared[id(old)] = f"{label} is carried from one step to the next"
        if new is not None and not isinstance(new, (Tensor, bool, str)):
            self._settings.setdefault(key, (f"{label} is set more than once", []))[1].append(position)

    def freezing(self) -> None:
        self._settings.setdefault((0, ""), ("`requires_grad` of a weight is switched", []))[1].append(
            self._cursor.position
        )

    def boundary(self) -> None:
        """The current position is about to end."""
        if (state := host_state()) != self._generators:
            self._generators = state
            self._draws.append(self._cursor.position)
            self.must_trace()
        self._note_items(self._cursor.position)
        for number in self._activations.refs:
            if not (number >> POSITION_SHIFT) % 2:
                self._last_read.setdefault(number, -1)
        for name, container in self._containers:
            for value in reachable(container, 2):
                if isinstance(value, Tensor) and (ref := self._activations.own(value)) is not None:
                    self._parked.setdefault(ref.number, (self._cursor.position, name))

    def _note_items(self, position: int) -> None:
        """The numbers and tensors that were set in the model's dicts, objects and globals count as attributes."""
        for index, place in enumerate(self._mappings):
            for change in list(differences(*place)):
                self._mappings[index] = note_place(*place[:2])
                label = self._local.name_state(change.path, change.key)
                if change.edit is Edit.NATIVE:
                    self._settings.setdefault(id(change.container), (f"the step draws from {label}", []))[1].append(
                        position
                    )
                elif isinstance(change.value, (Tensor, int, float)):
                    if self._reads_early and type(change.value) in (int, float):  # Reading an item cannot be seen.
                        self._conflicts.append(
                            Conflict(0, position, f"{label} may be carried from one step to the next")
                        )
                    self.attribute((identity(change.container), change.key), label, change.old, change.value, position)

    def _note_state(self, state: State, position: int) -> None:
        """What a block overwrites, it shares with all the blocks that can reach it."""
        for _, container, _ in state.places:
            for key in parts_of(container) if identity(container) in self._lasting else ():
                self._touched.setdefault(key, (container, []))[1].append(position)
        for path, iterator in state.iterators:
            self._traced.add(self._blocks[position])
            if path[0] != ARGUMENTS:
                self._touched.setdefault(id(iterator), (iterator, []))[1].append(position)
                self._shared[id(iterator)] = f"blocks share the iterator {self._local.name_state(path)}"
        for change in state.changes():
            with contextlib.suppress(*codec.UNPICKLABLE):  # The ranks that skip the block later will know its classes.
                codec.encode((change.key, change.value), id)
            if change.overwrites and change.old is not None:
                name = self._local.name_state(change.path, change.key)
                self._shared[part_of(change.container, change.key)] = f"a block changes {name}"

    def enter(self, block: int, call: Call, arguments: Any) -> None:
        self.boundary()
        self._blocks[self._cursor.position + 1] = block
        self._uses.append(Use(self._cursor.position + 1, block))
        if call.weights:
            self._uses.append(Use(self._cursor.position + 1, None, tuple(call.weights)))
        self.read(call, self._cursor.position + 1)
        state = State({**self._local.roots_of(block), ARGUMENTS: arguments}, self._local.scopes)
        self._before = list(reachable(arguments, 6)), self._lengths(), state
        if has_inner_hooks(self._model_blocks.blocks[block].module):
            self._traced.add(block)

    def leave(self, block: int, sendable: bool, arguments: Any) -> None:
        if (state := host_state()) != self._generators:
            self._generators, sendable = state, False
            self._draws.append(self._cursor.position - 1)
        (before, lengths, reached), self._before = self._before, ()
        self._note_state(reached, self._cursor.position - 1)
        self._note_items(self._cursor.position - 1)
        after = list(reachable(arguments, 6))
        if len(before) != len(after) or any(a is not b for a, b in zip(before, after, strict=True)):
            # An argument that only gained inner tensors is a cache. Whether anybody reads them is seen later.
            old = {id(value) for value in before}
            gained = [
                self._activations.own(value) for value in after if isinstance(value, Tensor) and id(value) not in old
            ]
            sendable &= bool(gained) and all(
                s is not None and s.number >> POSITION_SHIFT == self._cursor.position - 1 for s in gained
            )
        if not sendable or lengths != self._lengths():
            self._traced.add(block)

    def _lengths(self) -> list[list[int]]:
        return [[id(value) for value in reachable(container, 1)] for _, container in self._containers]

    def outlive(self, numbers: list[int]) -> None:
        self._conflicts += self._parking_conflicts()
        self._parked.clear()
        self._mappings = []
        for number in numbers:
            self._last_read[number] = _FOREVER
            self._escape(number, -1)

    def _parking_conflicts(self) -> list[Conflict]:
        return [
            Conflict(position, self._last_read.get(number, -1), f"`{name}` holds a tensor that is read later")
            for number, (position, name) in self._parked.items()
        ]

    def findings(self, requested: set[int]) -> Findings:
        for key, block in self._updaters.items():  # Some of these changes count no version, so only a trace sees them.
            if any(self._blocks.get(position) != block for position in self._touched.get(key, (None, ()))[1]):
                self._traced.add(block)
        self._conflicts += [Conflict(0, _FOREVER, reason) for reason in self._local.serial_reasons]
        conflicts = self._conflicts + self._parking_conflicts()
        shared = [(reason, self._touched[key][1]) for key, reason in self._shared.items() if key in self._touched]
        conflicts += [Conflict(min(where), max(where), reason) for reason, where in [*shared, *self._settings.values()]]
        return Findings(
            called=list(self._blocks.values()),
            traced=list(self._traced),
            last_read=self._last_read,
            requested=list(requested),
            draws=self._draws,
            conflicts=[(first, last, reason) for first, last, reason in conflicts if first < last],
            uses=[(use.position, use.block, use.weights) for use in self._uses],
            costs=self._costs,
            written=list(self._written),
            linear_costs=self._products,
            linear_weights=list(self._multiplied),
        )


def combine(ranks: list[Findings], pipeline_size: int) -> StepProfile:
    """Merge the ranks' findings. The order of uses and the costs are the first pipeline's."""
    last_read: dict[int, int] = {}
    costs: dict[int, float] = {}
    for number, position in (item for found in ranks for item in found.last_read.items()):
        last_read[number] = max(position, last_read.get(number, -1))
    for position, cost in (item for found in ranks[:pipeline_size] for item in found.costs.items()):
        costs[position] = costs.get(position, 0.0) + cost
    draws = [position for found in ranks for position in found.draws] or [0]
    linear = [cost for found in ranks[:pipeline_size] for cost in found.linear_costs]
    written = frozenset(weight for found in ranks for weight in found.written)
    return StepProfile(
        opaque=frozenset(block for found in ranks for block in found.called).difference(*(f.traced for f in ranks)),
        last_read=last_read,
        requested={number for found in ranks for number in found.requested},
        draws=(min(draws), max(draws)),
        conflicts=sorted({Conflict(*conflict) for found in ranks for conflict in found.conflicts}),
        usage=Usage(tuple(Use(*use) for use in ranks[0].uses), costs, written),
        linear_size=math.fsum(linear) / max(len(linear), 1),
        linear_share=math.fsum(linear) / max(sum(costs.values()), 1.0),
        linear_weights=frozenset(weight for found in ranks for weight in found.linear_weights),
    )


def _containers(model: nn.Module) -> list[tuple[str, Any]]:
    """The mutable containers that the model's modules hold as attributes."""
    return [
        (f"{type(module).__name__}.{name}", value)
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in _MODULE_FIELDS and isinstance(value, (list, dict, deque)) and len(value) < 4096
    ]
