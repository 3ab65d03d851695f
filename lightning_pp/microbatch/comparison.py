"""Comparing a trial's parts with its whole rows: call by call, and by their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.graph import Node, Role, inherited
from lightning_pp.microbatch.laboratory import Note, Samples
from lightning_pp.microbatch.operations import REARRANGING, is_linear
from lightning_pp.microbatch.tracer import Traced, Tracer
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.grad_hooks import OwnHook

Sampled = Mapping[Address, list[Samples]]

_WIDTH = 1021  # A prime, so that the sums do not line up with a weight's rows.
_ROWS = 64
_MASKING = 1e4  # Values from here on, such as those of an additive mask, say nothing about the size of the others.


class Squares(NamedTuple):
    """Squared norms, which add up over the ranks."""

    difference: float
    expected: float


class Sketch:
    """Gradients, each folded into a few sums. That keeps norms and distances to within a few percent."""

    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self._parameters = parameters  # Asked after the forward pass, since the step may unfreeze some.
        self._sums: dict[int, Tensor] = {}
        self._spare: dict[torch.dtype, list[Tensor]] = {}

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """Around a backward pass. Each gradient is added here and freed as soon as it is complete."""
        parameters = self._parameters()
        with contextlib.ExitStack() as stack:
            for parameter in parameters:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(OwnHook(self._take, id(parameter))))
            yield
        for parameter in parameters:
            self._take(id(parameter), parameter)

    def _take(self, key: int, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            flat = gradient.detach().to_dense().reshape(-1)
            flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
            rest, wide = len(flat) % _WIDTH, widened(flat.dtype)
            folded = flat[rest:].view(len(flat) // _WIDTH, _WIDTH).sum(0, dtype=wide)
            folded[:rest] += flat[:rest]
            if key not in self._sums:
                self._sums[key] = self._zeros_like(folded)
            self._sums[key] += folded

    def _zeros_like(self, folded: Tensor) -> Tensor:
        """A row of a large block. Small ones would lie scattered in the heap, which could then not shrink again."""
        if not folded.is_cpu:  # Gradients may come on different streams, which must not share a block.
            return torch.zeros_like(folded)
        spare = self._spare.setdefault(folded.dtype, [])
        if not spare:
            spare += folded.new_zeros(_ROWS, _WIDTH)
        return spare.pop()

    def distance_from(self, expected: Sketch) -> Squares:
        """Only the sums that are finite in `expected` count."""
        distance = norm = 0.0
        for index in self._sums.keys() | expected._sums.keys():
            zero = torch.zeros_like((self if index in self._sums else expected)._sums[index])
            ours, theirs = self._sums.get(index, zero).double(), expected._sums.get(index, zero).double()
            finite = theirs.isfinite()
            distance += float((ours - theirs)[finite].nan_to_num(1e100, 1e100, 1e100).square().sum())
            norm += float(theirs[finite].square().sum())
        return Squares(distance, norm)


def differing(
    tracers: Sequence[Tracer], parts: Sequence[Sampled], whole: Sampled, weights: Sequence[float], tolerance: float
) -> set[Address]:
    """Of the calls that this rank computed, those whose results in the parts are not the whole rows'."""
    found: set[Address] = set()
    scales: dict[Node, float] = {}
    for traced in tracers[0].traced:
        address = traced.address
        if any(len(each.get(address, ())) != len(traced.outputs) for each in (whole, *parts)):
            continue
        for index, node in enumerate(traced.outputs):
            sample = whole[address][index].get(node.dim)
            pieces = [part[address][index][node.dim] for part in parts if node.dim in part[address][index]]
            if sample is None or len(pieces) < len(parts) or node.role in (Role.DERIVED, Role.OPAQUE):
                continue
            if any(piece.shape[1] != sample.shape[1] for piece in pieces):
                found.add(address)
                continue
            actual, expected = torch.from_numpy(np.concatenate(pieces)), torch.from_numpy(sample)
            magnitudes = torch.cat([actual, expected]).abs()
            scales[node] = float(magnitudes.where(magnitudes < _MASKING, 0).max()) if traced.floating else 0.0
            if node.role is Role.ESTIMATE:
                actual = torch.tensor([weights], dtype=actual.dtype, device="cpu") @ actual
            # Rounding errors are as large as the terms that cancelled.
            scale = max([scales[node], *(scales.get(given, 0.0) for given in traced.inputs)])
            relative, absolute = (tolerance, tolerance * scale) if traced.floating else (0.0, 0.0)
            if not torch.allclose(actual, expected.expand_as(actual), relative, absolute, equal_nan=True):
                found.add(address)
    return found


def blame(tracers: Sequence[Tracer], differ: set[Address], half: bool) -> dict[Address, set[Note]]:
    """The calls at which a difference begins."""
    notes: dict[Address, set[Note]] = {}
    rearranged: set[Node] = set()  # Their rows are there, but not one after another.
    excused: set[Node] = set()
    made = {node for traced in tracers[0].traced for node in traced.outputs}
    blank: set[Node] = set()  # Nothing of the batch is in them.
    for traced in tracers[0].traced:
        if all(node in blank or (node not in made and node.role is Role.SHARED) for node in traced.inputs):
            blank.update(traced.outputs)
        differs, has_rows = traced.address in differ, all(node.dim is not None for node in traced.outputs)
        if not differs and traced.sampled:
            continue
        if any(node in excused for node in traced.inputs):
            excused.update(traced.outputs)
        elif differs and has_rows and all(node in blank for node in traced.outputs):
            notes[traced.address] = {Note.POSITIONAL}
        elif has_rows and (
            any(n in rearranged for n in traced.inputs) or (differs and traced.address[1] in REARRANGING)
        ):
            rearranged.update(traced.outputs)
        elif differs:
            if not (half and traced.takes_floats and not traced.floating):  # Rounding may move an argmax.
                notes[traced.address] = {Note.COUPLED}
            excused.update(traced.outputs)
    return notes


def relabel(tracers: Sequence[Tracer], notes: Mapping[Address, set[Note]], watched: set[int]) -> None:
    """Give the nodes the roles that they would have had if the `notes` had been known."""
    for tracer in tracers:
        changed: set[Node] = set()
        for traced in tracer.traced:
            found, name = notes.get(traced.address, set()), traced.address[1]
            affected = [node for node in traced.inputs if node in changed]
            if not affected and not found & {Note.COUPLED, Note.POSITIONAL}:
                continue
            if name.startswith("block "):  # Its outputs are the last of its inputs, under new labels.
                inner = traced.inputs[len(traced.inputs) - len(traced.outputs) :]
                for node, source in zip(traced.outputs, inner, strict=True):
                    if source in changed:
                        node.relabel(source.role, source.why)
                        changed.add(node)
                        watched.add(int(name.split()[1]))
                continue
            why = inherited(name, traced.inputs, partial(str, traced.place))
            if Note.COUPLED in found:
                why = why or f"{traced.place} gives another result when a row is without the others"
            positions = Note.POSITIONAL in found or all(node.role is not Role.ROWS for node in traced.inputs)
            for node in traced.outputs:
                if why is None and node.dim is None and any(given.dim is not None for given in affected):
                    why = f"{traced.place} depends on where a row stands in the batch"
                if why is not None:
                    node.relabel(Role.OPAQUE, why)
                    watched.update(node.block[:1] if node.block else ())
                    changed.add(node)
                elif positions and node.role is Role.ROWS:
                    node.relabel(Role.POSITIONS, node.why)
                    changed.add(node)


def half_rewritten(tracers: Sequence[Tracer], losses: Iterable[Node]) -> dict[Address, set[Note]]:
    """The calls that must run as they were written, in a loss that is cut although some of its terms are not exact.

    If such a term were rewritten in part, it could divide one micro-batch's sum by the whole batch's count.
    """
    makers = {node: traced for tracer in tracers for traced in tracer.traced for node in traced.outputs}

    def behind(nodes: Iterable[Node]) -> list[Traced]:
        pending, seen = list(nodes), {}
        while pending:
            if (node := pending.pop()) in makers and node not in seen:
                seen[node] = makers[node]
                pending += makers[node].inputs
        return list(seen.values())

    def rewritten(nodes: Iterable[Node]) -> set[Address]:
        return {traced.address for traced in behind(nodes) if traced.rewritten}

    exact: list[Node] = []
    inexact: list[Node] = []
    pending = list(losses)
    while pending:
        node = pending.pop()
        traced = makers.get(node)
        if traced is None or node.role in (Role.SHARED, Role.ESTIMATE):
            exact.append(node)
            continue
        varying = [given.role is not Role.SHARED for given in traced.inputs]
        factors = [given for given in traced.inputs if given.role is Role.SHARED]
        joins_terms = all(given.dim is None for given in traced.inputs) and is_linear(traced.address[1], varying, {})
        if joins_terms and not traced.rewritten and not rewritten(factors):
            pending += traced.inputs
        else:
            inexact.append(node)
    # Rows may have been mixed with a reduction on their way to an exact term.
    inexact += [n for traced in behind(exact) if traced.mixes for n in traced.inputs if n.role is not Role.ROWS]
    plain, kept = rewritten(inexact), rewritten(exact)
    return {address: {Note.PLAIN} for address in (plain | kept if plain & kept else plain)}
