"""What one stage sends to the next and to the one before, and its form as builtin values and a list of tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from lightning_pp.distributed.p2p import Message
from lightning_pp.replay.activations import ActivationGrads, StageOutput
from lightning_pp.replay.tape import Effects, Entry, ResultKind, Segment, Write

_KINDS = list(ResultKind)


class ActivationMessage(NamedTuple):
    """`segments` are those from `first_stage` on."""

    output: StageOutput
    first_stage: int
    segments: list[Segment]

    def pack(self) -> Message:
        requires_grad, aliases, tensors = self.output.requires_grad, self.output.aliases, list(self.output.tensors)
        return Message((requires_grad, aliases, self.first_stage, [_pack(s, tensors) for s in self.segments]), tensors)

    @classmethod
    def unpack(cls, message: Message) -> ActivationMessage:
        (requires_grad, aliases, first_stage, segments), tensors = message
        output = StageOutput(requires_grad, aliases, tensors[: len(requires_grad)])
        return cls(output, first_stage, [_unpack(segment, tensors) for segment in segments])


class GradientMessage(NamedTuple):
    """In training, the end of the tape returns to the earlier ranks with their gradients."""

    gradients: ActivationGrads
    first_stage: int
    segments: list[Segment]

    def pack(self) -> Message:
        tensors = list(self.gradients.values())
        return Message((list(self.gradients), self.first_stage, [_pack(s, tensors) for s in self.segments]), tensors)

    @classmethod
    def unpack(cls, message: Message) -> GradientMessage:
        (keys, first_stage, segments), tensors = message
        return cls(dict(zip(keys, tensors, strict=False)), first_stage, [_unpack(s, tensors) for s in segments])


def _pack(segment: Segment, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Each tensor is appended to `tensors`, and replaced by its index there."""

    def index(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def plain(effects: Effects) -> tuple[Any, ...]:
        return effects.changed, [(w.argument, index(w.value), w.numbers, w.is_generator) for w in effects.writes]

    rank, entries, *others, delivered = segment
    packed = [
        (key, int(kind), payload, effects and plain(effects), sets, more)
        for key, kind, payload, effects, sets, more in entries
    ]
    return rank, packed, *others, {number: index(value) for number, value in delivered.items()}


def _unpack(packed: tuple[Any, ...], tensors: list[Tensor]) -> Segment:
    def named(changed: list[int], writes: list[tuple[Any, ...]]) -> Effects:
        return Effects(changed, [Write(argument, tensors[index], *others) for argument, index, *others in writes])

    rank, plain, *others, delivered = packed
    entries = [
        Entry(key, _KINDS[kind], data, effects and named(*effects), sets, more)
        for key, kind, data, effects, sets, more in plain
    ]
    return Segment._make([rank, entries, *others, {number: tensors[index] for number, index in delivered.items()}])
