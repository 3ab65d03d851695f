"""Following a micro-batch's step, and labelling each tensor with what it is to the whole batch's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_pp.microbatch import operations
from lightning_pp.microbatch.calls import Address, Args, Function, Kwargs, Proceed, TorchCall, next_address, numbers_in
from lightning_pp.microbatch.graph import Fact, Kept, Node, Role, Totals, constant, form_of, inherited
from lightning_pp.microbatch.journal import Journal
from lightning_pp.microbatch.laboratory import NUDGE, Laboratory
from lightning_pp.microbatch.rewriting import Outcome, Rewriter, keep
from lightning_pp.microbatch.survey import ALWAYS, Facts, fact_key
from lightning_pp.microbatch.watching import Labels, Watcher
from lightning_pp.utils.source import is_users_file
from lightning_pp.utils.torch_compat import DisableTorchFunction, version_of
from lightning_pp.utils.trees import tensors_in

_PLAIN = (Role.SHARED, Role.ROWS, Role.POSITIONS)


@dataclass
class BatchTrace:
    """What the tracers of one batch have in common.

    Attributes:
        watched: The blocks whose inside is followed. The others are known to treat rows separately.
        loose: The batch has Python values for each row, so shapes and indices may follow from a part's own.
        journal: What was changed in place by calls that the trial did not see.
    """

    facts: Facts
    watched: set[int]
    totals: Totals
    lenient: bool
    loose: bool
    labels: Labels[Node] = field(default_factory=Labels)
    journal: Journal = field(default_factory=Journal)
    metric_results: list[Any] = field(default_factory=list)


class Traced(NamedTuple):
    """In a trial: a call, with the nodes of its tensors."""

    address: Address
    place: str
    inputs: list[Node]
    outputs: list[Node]
    floating: bool
    takes_floats: bool
    sampled: bool
    rewritten: bool
    mixes: bool  # It mixes rows, and its result counts as rows only because the user has asked for the cut.


class Read(NamedTuple):
    value: float
    node: Node
    place: str
    address: Address


class Tracer(Watcher):
    """Follows micro-batch `index`. If that is not `followed`, this only notices its failure and its metric calls.

    Attributes:
        novelty: The first call about which the trial says nothing.
        reads: The numbers that the step took from tensors, with their nodes.
        straight: So far no call has been rewritten or has read a value.
        suspect: The first place at which rows went to Python, where nothing can be followed.
        blind_branch: The first place at which the user's code tested a value that the whole batch may answer otherwise.
    """

    def __init__(
        self,
        shared: BatchTrace,
        index: int,
        laboratory: Laboratory | None,
        *,
        tolerant: bool,
        followed: bool,
        guarded: bool = False,
    ) -> None:
        super().__init__(tolerant=tolerant, laboratory=laboratory, followed=followed)
        self.may_run_again = guarded
        self.shared, self.rows = shared, shared.totals.sizes[index]
        self.novelty: str | None = None
        self.suspect: str | None = None
        self.blind_branch: str | None = None
        self.straight = True
        self.reads: list[Read] = []
        self.traced: list[Traced] = []
        self.rewriter = Rewriter(shared.totals, index)
        self._inside: tuple[int, int] | None = None
        self._unknowns: Labels[bool] | None = None
        self._first, self._blocks = index == 0, 0
        self._eventful = False  # The block that is running does more than treat rows separately.

    def adopt(self, leaf: Tensor, whole: Tensor | None) -> None:
        """Label a tensor of the micro-batch. Without `whole`, it is one row's own."""
        why = "the batch has a list with a tensor for each row"
        node = Node(self, Role.OPAQUE, why=why) if whole is None else Node(self, Role.ROWS, 0, recipe=whole)
        self.shared.labels.set(leaf, node)

    def note_novelty(self, novelty: str) -> str:
        self.novelty = self.novelty or novelty
        return self.novelty

    def label(self, tensor: Tensor) -> Node | None:
        return self.shared.labels.get(tensor)

    def opens(self, block: int) -> bool:
        return self.laboratory is not None or block in self.shared.watched

    def left_behind(self, tensors: list[Tensor]) -> None:
        """Nothing is known about them. That matters once the step computes with one, as it did not in the trial."""
        self._unknowns = self._unknowns or Labels()
        for tensor in tensors:
            self._unknowns.set(tensor, True)

    def _input(self, tensor: Tensor) -> Node:
        node = self.shared.labels.get(tensor)
        if node is None:
            return Node(self, Role.SHARED, None, 0, None if isinstance(tensor, nn.Parameter) else constant(tensor))
        if node.owner is not self and node.role is not Role.SHARED:
            return Node(self, Role.OPAQUE, node.dim, why="the step carries a tensor from one batch to the next")
        if node.block is not None and node.block != self._inside:
            self.shared.watched.add(node.block[0])
        return node

    def _fact(self, address: Address, options: tuple[object, ...], dims: list[int | None]) -> Fact | None:
        each = self.shared.facts.get(fact_key(address, options, tuple(dims)))
        return None if each is None else each.get(ALWAYS) or each.get(address[2])

    def _unknown(self, call: TorchCall, inputs: list[Node]) -> Outcome:
        if (why := inherited(call.name, inputs, call.place)) is not None:
            return Outcome(Role.OPAQUE, why=why)
        if not call.in_place and all(node.role is Role.SHARED for node in inputs):
            return Outcome(Role.SHARED)
        return Outcome(Role.OPAQUE, why=self.note_novelty(f"{call.place()} is reached on some batches only"))

    def _operate(self, call: TorchCall, function: Function, proceed: Proceed) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        if self._unknowns and any(
            self._unknowns.get(t) and n.role is Role.SHARED for t, n in zip(call.tensors, inputs, strict=True)
        ):
            self.note_novelty(f"{call.place()} uses a tensor that a block leaves behind on some batches only")
        fact = self._fact(call.address, call.options, [node.dim for node in inputs])
        if (form := operations.form_only(call.name)) is not None and form < len(inputs):
            inputs[form] = Node(self, Role.SHARED, None, 0, form_of(call.tensors[form]))
        if call.in_place or "out" in call.kwargs:
            self._note_write(tensors_in([call.args[:1], call.kwargs.get("out")]))
        constants: list[Any] = []
        given = function
        if fact is not None:
            function, fact = self.rewriter.with_whole_numbers(call, fact, function, constants)
        if fact is None:
            outcome = self._unknown(call, inputs)
            for tensor in tensors_in(call.args[:1]) if call.in_place else ():
                (self.shared.journal.save_binding if call.name == "data=" else self.shared.journal.save)(tensor)
        else:
            outcome = self.rewriter.classify(call, fact, inputs, function, proceed, self._inside is not None)
        rewritten = outcome.function is not None or function is not given
        function, self._eventful = outcome.function or function, self._eventful or rewritten
        if self.laboratory is not None and fact is not None:
            function = self.laboratory.observed(call, function, self.rows, fact.dims)
        result = proceed(call.full_name, function, call.args, call.kwargs)
        if not (outputs := call.outputs(result)):
            return result
        if self.shared.loose and fact is not None and any(dim is not None for dim in fact.dims):
            constants += [tensor.numel() // self.rows for tensor in outputs]
            constants += numbers_in(call.args[1:]) if call.name == "getitem" else []
        nodes = self._label(call, fact, inputs, outputs, outcome, constants, rewritten)
        if outcome.combine is not None:
            nodes[0].keep(Kept(keep(result, proceed), outcome.combine))
        return result

    def _note_write(self, targets: list[Tensor]) -> None:
        """A recipe does not know of a write through a view. Activations are no views of what has one."""
        for tensor, node in zip(targets, map(self._input, targets), strict=True):
            if node.recipe is not None or not tensor.is_floating_point():
                self.shared.totals.doubt()
                self._eventful |= node.block != self._inside and self.label(tensor) is not None

    def _label(
        self,
        call: TorchCall,
        fact: Fact | None,
        inputs: list[Node],
        outputs: list[Tensor],
        outcome: Outcome,
        constants: list[Any],
        rewritten: bool = False,
    ) -> list[Node]:
        signatures = [node.signature for node in inputs]
        if call.name == "compare":  # Its sides may be swapped on some ranks.
            signatures.sort()
        signature = hash((call.address[:2], *constants, *signatures))
        operands = outcome.recipe.operands if outcome.recipe is not None else ()
        depth = 1 + max([operand.depth for operand in operands if type(operand) is Node], default=0)
        suspect = self.suspect
        if self.shared.lenient:
            suspect = next((node.suspect for node in inputs if node.suspect), suspect)
        self._eventful |= outcome.role not in _PLAIN
        self.straight &= not rewritten and outcome.role is not Role.DERIVED and outcome.role is not Role.OPAQUE
        nodes = []
        for index, tensor in enumerate(outputs):
            dim = fact.dims[index] if fact is not None and index < len(fact.dims) else None
            role = Role.SHARED if dim is None and outcome.role in _PLAIN else outcome.role
            recipe = outcome.recipe._replace(output=index) if outcome.recipe is not None and index else outcome.recipe
            doubt = suspect
            if self.shared.lenient and role is Role.OPAQUE and dim is not None:
                role, doubt = Role.ROWS, suspect or outcome.why
            nodes.append(Node(self, role, dim, signature + index, recipe, outcome.why, doubt, self._inside, depth))
            # A cast that had nothing to do returns its argument, and a weight must not become this micro-batch's own.
            if not any(tensor is given for given in call.tensors) or getattr(self.label(tensor), "owner", 0) is self:
                self.shared.labels.set(tensor, nodes[-1])
        if self.laboratory is not None:
            takes_floats, floating = any(t.is_floating_point() for t in call.tensors), fact is None or fact.floating
            sampled = not call.name.startswith("block ") and not call.name.endswith(".apply")
            mixes = outcome.role is Role.OPAQUE and any(node.role is Role.ROWS for node in nodes)
            place = sys.intern(call.place())
            self.traced.append(
                Traced(call.address, place, inputs, nodes, floating, takes_floats, sampled, rewritten, mixes)
            )
        return nodes

    def _read(self, call: TorchCall, read: Callable[[], Any]) -> Any:
        inputs, result = [self._input(tensor) for tensor in call.tensors], read()
        self.straight, self._eventful = False, True  # Whatever it reads may one day change its path.
        if all(node.role is Role.SHARED for node in inputs):
            return result
        if len(inputs) == 1 and inputs[0].role in (Role.ESTIMATE, Role.DERIVED) and isinstance(result, (int, float)):
            if self.laboratory is not None and call.address in self.laboratory.nudged and self._first:
                result += NUDGE if inputs[0].role is Role.DERIVED else NUDGE * self.rewriter.scale
            self.reads.append(Read(result, inputs[0], call.place(), call.address))
            return result
        opaque = next((node.why for node in inputs if node.role is Role.OPAQUE), None)
        self.suspect = self.suspect or opaque or f"{call.place()} hands values of the rows to Python"
        # Even if the loss is made already, the other branch may add to it. Packages test what they are given to report.
        if type(result) is bool and call.code is not None and is_users_file(call.code.co_filename):
            self.blind_branch = self.blind_branch or call.place()
        return result

    def _enclosed(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        fact = self._fact(call.address, call.options, [node.dim for node in inputs])
        if fact is None:
            outcome = self._unknown(call, inputs)
        else:
            outcome = self.rewriter.classify(call, fact, inputs, proceed, None, self._inside is not None)
        if any(node.recipe is not None for node in inputs):  # What it writes to is not seen.
            self.shared.totals.doubt()
        result = self.unseen(proceed)
        self._label(call, fact, inputs, call.outputs(result), outcome, [])
        return result

    def _hidden_from_recipes(self, proceed: Callable[[], Any], tensors: list[Tensor], nodes: list[Node]) -> Any:
        """`unseen`, for a block that in the trial left those of its `tensors` alone that have a recipe."""
        kept = [
            tensor
            for tensor, node in zip(tensors, nodes, strict=True)
            if node.recipe is not None and node.dim is not None
        ]
        if not kept:
            return self.unseen(proceed)
        before, result = _versions(kept), self.unseen(proceed)
        if _versions(kept) != before:
            self.note_novelty("a block changes a tensor of the batch in place on some batches only")
        return result

    def block(self, index: int, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        """The fast path, for a block that is not watched. Most calls of a step come here, on every rank."""
        if self.hidden or self.opens(index):
            return super().block(index, args, kwargs, proceed)
        dims, options, signature, why = [], [], [index], None
        given: list[Tensor] = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) is bool or kind is str:
                options.append(value)
            elif kind is float:
                signature.append(value)
            elif kind is Tensor:
                given.append(value)
            elif value is not None:
                given += tensors_in(value)
        for node in (nodes := list(map(self._input, given))):
            dims.append(node.dim)
            signature.append(node.signature)
            if node.role not in _PLAIN:
                why = why or node.why or f"block {index} takes a statistic of the batch"
        fact = self._fact(next_address(self._counts, 0, f"block {index}"), tuple(options), dims)
        outputs = tensors_in(result := self._hidden_from_recipes(proceed, given, nodes))
        if fact is None or len(fact.dims) != len(outputs):
            why = self.note_novelty("a block is called in a way that only some batches take")
        number = hash(tuple(signature))
        for at, tensor in enumerate(outputs):
            dim = fact.dims[at] if fact is not None and at < len(fact.dims) else None
            opaque = why is not None and not (self.shared.lenient and dim is not None)
            role = Role.OPAQUE if opaque else Role.SHARED if dim is None else Role.ROWS
            self.shared.labels.set(tensor, Node(self, role, dim, number + at, None, why, self.suspect or why))
        return result

    def _block(self, call: TorchCall, index: int, proceed: Callable[[], Any]) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        fact = self._fact(call.address, call.options, [node.dim for node in inputs])
        self._blocks += 1
        self._inside, self._eventful = (index, self._blocks), False
        try:
            outputs = call.outputs(result := proceed())
            inputs += [self._input(tensor) for tensor in outputs]
        finally:
            self._inside = None
        if self._eventful or fact is None or fact.obstacle or any(node.role not in _PLAIN for node in inputs):
            self.shared.watched.add(index)
        if index not in self.shared.watched:  # Only in a trial: label the outputs as the fast path will.
            nodes = self._label(call, fact, inputs, outputs, Outcome(Role.ROWS), [])
            for node, inner in zip(nodes, inputs[len(inputs) - len(outputs) :], strict=True):
                node.sign_as(inner)  # So that it agrees with a later micro-batch, for which the block may be watched.
        return result

    def copy(self, tensor: Tensor) -> Tensor:
        copy = super().copy(tensor)
        if self.label(tensor) is not None:
            self.shared.labels.set(copy, self._input(tensor))
        return copy

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        """The call is made again with the whole batch's arguments, so the result here is provisional."""
        if self.hidden:
            if self.shared.facts:
                self.note_novelty("a metric is called on some batches only")
            return method(*args, **kwargs)
        number, self.straight, self._eventful = len(self.metric_calls), False, True
        result, why = super()._metric(method, args, kwargs), "the value of a metric is no sum or mean over rows"
        for index, tensor in enumerate(tensors_in(result)):
            whole = Kept(None, lambda _, at=index: tensors_in(self.shared.metric_results[number])[at])  # type: ignore[misc]
            self.shared.labels.set(tensor, Node(self, Role.DERIVED, None, hash((number, index)), whole, why))
        return result


def _versions(tensors: list[Tensor]) -> list[int]:
    with DisableTorchFunction():
        return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]
