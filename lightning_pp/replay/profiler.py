"""What the first step of each kind finds out, by running alone with every block taped inside."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Usage, Use
from lightning_pp.replay.costs import cost_of
from lightning_pp.replay.refs import POSITION_SHIFT, TensorRef
from lightning_pp.replay.signature import Call
from lightning_pp.utils.rng import host_state
from lightning_pp.utils.torch_compat import forward_hooks_of
from lightning_pp.utils.trees import reachable

if TYPE_CHECKING:
    from lightning_pp.replay.run import MicrobatchRun

_FOREVER = 1 << 62
_MODULE_FIELDS = frozenset(vars(nn.Module()))


@dataclass
class StepProfile:
    """The default knows nothing, which is slow and right: all blocks are taped inside, and all that is alive is sent.

    Attributes:
        opaque: The blocks that need not be taped inside.
        last_read: For each slot, the last mark at which it was read.
        requested: The slots that a rank has asked for since.
        draws: The first and last mark at which Python's or NumPy's generator was used.
        conflicts: Pairs of marks that share state, so that micro-batches cannot overlap if a cut lies between them.
        linear_size, linear_share: The mean cost of a linear layer's call, and their part of the whole cost.
    """

    opaque: frozenset[int] = frozenset()
    last_read: dict[int, int] = field(default_factory=dict)
    requested: set[int] = field(default_factory=set)
    draws: tuple[int, int] = (0, 0)
    conflicts: list[tuple[int, int, str]] = field(default_factory=list)
    usage: Usage = field(default_factory=lambda: Usage((), {}, frozenset()))
    linear_size: float = 0.0
    linear_share: float = 0.0

    @cached_property
    def blocks(self) -> dict[int, int]:
        """The block at each odd mark."""
        return {use.position: use.block for use in self.usage.uses if use.block is not None}

    def wanted(self, number: int, position: int) -> bool:
        return self.last_read.get(number, _FOREVER) >= position or number in self.requested


class StepProfiler:
    """Watches one step on one rank. `batch` lists the micro-batch's tensors, which no other micro-batch shares."""

    def __init__(self, model_blocks: ModelBlocks, batch: Iterable[Tensor]) -> None:
        self.traced_blocks: set[int] = set()
        self._model_blocks = model_blocks
        self._private = {id(tensor) for tensor in batch}
        self._blocks: dict[int, int] = {}  # By the mark inside them.
        self._last_read: dict[int, int] = {}
        self._uses: list[Use] = []
        self._costs: dict[int, float] = {}
        self._products: list[float] = []
        self._written: set[int] = set()
        self._touched: dict[int, tuple[Any, list[int]]] = {}
        self._shared: dict[int, str] = {}
        self._settings: dict[tuple[int, str], tuple[str, list[int]]] = {}
        self._parked: dict[int, tuple[int, str]] = {}
        self._conflicts: list[tuple[int, int, str]] = []
        self._draws: list[int] = []
        self._generators = host_state()
        self._containers = _containers(model_blocks.model)
        self._names = {id(buffer): name for name, buffer in model_blocks.model.named_buffers()}
        self._before: tuple[Any, ...] = ()

    def read(self, call: Call, position: int) -> None:
        for ref in call.refs:
            self._last_read[ref.number] = position
            self._escape(ref.number, position)

    def _escape(self, number: int, position: int) -> None:
        origin = number >> POSITION_SHIFT
        if origin % 2 and origin != position:
            self.traced_blocks.add(self._blocks[origin])

    def query(self, run: MicrobatchRun, tensor: Any) -> None:
        """Even the shape of a block's inner tensor is unknown to ranks that skip the block."""
        if (ref := run.values.own(tensor)) is not None:
            self._escape(ref.number, run.position)

    def call(self, run: MicrobatchRun, call: Call) -> None:
        self.read(call, run.position)
        weights = self._model_blocks.weights
        if used := tuple(weight for weight in call.weights if run.block not in weights[weight].blocks):
            self._uses.append(Use(run.position, None, used))
        generators = [value for value in call.objects if isinstance(value, torch.Generator)]
        for value in [self._root(run, call.tensors[argument]) for argument in call.older] + generators:
            self._touched.setdefault(id(value), (value, []))[1].append(run.position)
        for generator in generators:
            self._shared[id(generator)] = "a `torch.Generator` is used"
            self._must_trace(run)

    def computed(
        self, run: MicrobatchRun, call: Call, made: list[Tensor], changed: list[int], written: list[int]
    ) -> None:
        """Only on the rank that made the call."""
        cost = cost_of(call.key[0], call.tensors, made) * (1 if torch.is_grad_enabled() else 1 / 3)
        self._costs[run.position] = self._costs.get(run.position, 0.0) + cost
        if call.weights and call.key[0] == "linear":
            self._products.append(cost)
        weights = self._model_blocks.weights
        for weight in written:
            if run.block not in weights[weight].blocks:
                self._written.add(weight)
                self._shared[id(weights[weight].tensor)] = f"`{weights[weight].name}` is changed in place"
                if weights[weight].is_parameter:  # Until the step's end, or other micro-batches' graphs would see it.
                    self._conflicts.append((run.position, _FOREVER, self._shared[id(weights[weight].tensor)]))
        for argument in set(changed).intersection(call.older):
            root = self._root(run, call.tensors[argument])
            if id(root) in run.relay.weight_indices:
                continue
            self._must_trace(run)
            if id(root) not in self._private:
                name = f"`{self._names[id(root)]}`" if id(root) in self._names else "a tensor older than the step"
                self._shared[id(root)] = f"{name} is changed in place"

    @staticmethod
    def _root(run: MicrobatchRun, tensor: Tensor) -> Tensor:
        ref = run.values.own(tensor)
        return tensor if ref is None or ref.root is None else ref.root

    def _must_trace(self, run: MicrobatchRun) -> None:
        if run.block is not None:
            self.traced_blocks.add(run.block)

    def attribute(self, run: MicrobatchRun, module: nn.Module, name: str, old: Any, new: Any) -> None:
        label = f"`{type(module).__name__}.{name}`"
        if isinstance(old, Tensor) and run.values.own(old) is None:
            self._touched.setdefault(id(old), (old, []))[1].append(run.position)
            self._shared[id(old)] = f"{label} is carried from one step to the next"
        if new is not None and not isinstance(new, (Tensor, bool, str)):
            self._settings.setdefault((id(module), name), (f"{label} is set more than once", []))[1].append(
                run.position
            )

    def freezing(self, run: MicrobatchRun) -> None:
        self._settings.setdefault((0, ""), ("`requires_grad` of a weight is switched", []))[1].append(run.position)

    def boundary(self, run: MicrobatchRun) -> None:
        """The current mark is about to end."""
        if (state := host_state()) != self._generators:
            self._generators = state
            self._draws.append(run.position)
            self._must_trace(run)
        for number in run.values.refs:
            if not (number >> POSITION_SHIFT) % 2:
                self._last_read.setdefault(number, -1)
        for name, container in self._containers:
            for value in reachable(container, 2):
                if isinstance(value, Tensor) and (ref := run.values.own(value)) is not None:
                    self._parked.setdefault(ref.number, (run.position, name))

    def enter(self, run: MicrobatchRun, block: int, call: Call, arguments: Any) -> None:
        self.boundary(run)
        self._blocks[run.position + 1] = block
        self._uses.append(Use(run.position + 1, block))
        if call.weights:
            self._uses.append(Use(run.position + 1, None, tuple(call.weights)))
        self.read(call, run.position + 1)
        self._before = list(reachable(arguments, 6)), self._lengths()
        if has_inner_hooks(self._model_blocks.blocks[block].module):
            self.traced_blocks.add(block)

    def leave(self, run: MicrobatchRun, block: int, sendable: bool, arguments: Any) -> None:
        if (state := host_state()) != self._generators:
            self._generators, sendable = state, False
            self._draws.append(run.position - 1)
        (before, lengths), self._before = self._before, ()
        after = list(reachable(arguments, 6))
        if len(before) != len(after) or any(a is not b for a, b in zip(before, after, strict=True)):
            # An argument that only gained inner tensors is a cache. It leaks if they are read, which is seen later.
            old = {id(value) for value in before}
            gained = [run.values.own(value) for value in after if isinstance(value, Tensor) and id(value) not in old]
            sendable &= bool(gained) and all(
                s is not None and s.number >> POSITION_SHIFT == run.position - 1 for s in gained
            )
        if not sendable or lengths != self._lengths():
            self.traced_blocks.add(block)

    def _lengths(self) -> list[list[int]]:
        return [[id(value) for value in reachable(container, 1)] for _, container in self._containers]

    def outlive(self, refs: dict[int, TensorRef]) -> None:
        self._conflicts += self._parking_conflicts()
        self._parked.clear()
        for number in refs:
            self._last_read[number] = _FOREVER
            self._escape(number, -1)

    def _parking_conflicts(self) -> list[tuple[int, int, str]]:
        return [
            (position, self._last_read.get(number, -1), f"`{name}` holds a tensor that is read later")
            for number, (position, name) in self._parked.items()
        ]

    def report(self, requested: set[int]) -> dict[str, Any]:
        """This rank's findings, as plain values."""
        conflicts = self._conflicts + self._parking_conflicts()
        marked = [(reason, self._touched[key][1]) for key, reason in self._shared.items() if key in self._touched]
        conflicts += [
            (min(positions), max(positions), reason) for reason, positions in [*marked, *self._settings.values()]
        ]
        return {
            "called": list(self._blocks.values()),
            "leaks": list(self.traced_blocks),
            "last_read": self._last_read,
            "requested": list(requested),
            "draws": self._draws,
            "conflicts": [conflict for conflict in conflicts if conflict[0] < conflict[1]],
            "uses": [tuple(use) for use in self._uses],
            "costs": self._costs,
            "written": list(self._written),
            "products": (math.fsum(self._products), len(self._products)),
        }


def combine(reports: list[dict[str, Any]], pipeline_size: int) -> StepProfile:
    """Merge the ranks' reports. The order of uses and the costs are the first pipeline's."""

    def union(key: str) -> set[Any]:
        return {item for report in reports for item in report[key]}

    last_read: dict[int, int] = {}
    costs: dict[int, float] = {}
    for rank, report in enumerate(reports):
        for number, position in report["last_read"].items():
            last_read[number] = max(position, last_read.get(number, -1))
        for position, cost in report["costs"].items() if rank < pipeline_size else ():
            costs[position] = costs.get(position, 0.0) + cost
    draws = union("draws") or {0}
    total, count = (sum(report["products"][i] for report in reports[:pipeline_size]) for i in (0, 1))
    return StepProfile(
        opaque=frozenset(union("called") - union("leaks")),
        last_read=last_read,
        requested=union("requested"),
        draws=(min(draws), max(draws)),
        conflicts=sorted(union("conflicts")),
        usage=Usage(tuple(Use(*use) for use in reports[0]["uses"]), costs, frozenset(union("written"))),
        linear_size=total / max(count, 1),
        linear_share=total / max(sum(costs.values()), 1.0),
    )


def has_inner_hooks(block: nn.Module) -> bool:
    return any(forward_hooks_of(m) for m in block.modules() if m is not block)


def _containers(model: nn.Module) -> list[tuple[str, Any]]:
    """The mutable containers that the model's modules hold as attributes."""
    return [
        (f"{type(module).__name__}.{name}", value)
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in _MODULE_FIELDS and isinstance(value, (list, dict, deque)) and len(value) < 4096
    ]
