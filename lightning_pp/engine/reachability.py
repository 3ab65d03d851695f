"""Which of some edges a backward pass would come to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from torch.autograd.graph import GradientEdge, Node

_Label = TypeVar("_Label")


class Reach(Generic[_Label]):
    """Walks each node once, however often it is asked. A set of targets is a mask of bits."""

    def __init__(self, targets: Sequence[tuple[_Label, GradientEdge]]) -> None:
        self._labels = [label for label, _ in targets]
        self._at: dict[tuple[Node, int], int] = defaultdict(int)
        self._beyond: dict[Node, int] = {}
        for index, (_, edge) in enumerate(targets):
            self._at[edge.node, edge.output_nr] |= 1 << index

    def of(self, edges: Iterable[GradientEdge]) -> list[_Label]:
        """The labels of the targets that are among `edges` or behind them."""
        starts = [(edge.node, edge.output_nr) for edge in edges]
        pending = [node for node, _ in starts]
        while pending:  # A graph may be deeper than Python's stack.
            if (node := pending.pop()) in self._beyond:
                continue
            following = [(each, number) for each, number in node.next_functions if each is not None]
            if unknown := [each for each, _ in following if each not in self._beyond]:
                pending += [node, *unknown]
            else:
                self._beyond[node] = self._mask(following)
        mask = self._mask(starts)
        return [label for index, label in enumerate(self._labels) if mask >> index & 1]

    def _mask(self, edges: Iterable[tuple[Node, int]]) -> int:
        mask = 0
        for edge in edges:
            mask |= self._at.get(edge, 0) | self._beyond[edge[0]]
        return mask
