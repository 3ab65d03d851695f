"""A rank builds only the types that it has itself encoded."""

import collections
import dataclasses
import enum
import pickle

import numpy as np
import pytest
import torch

from lightning_pp.errors import PipelineError
from lightning_pp.replay import codec

CPU = torch.device("cpu")
CALLS = []
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Sample:
    name: str
    colour: Colour


def record():
    CALLS.append("called")


class Calling:
    def __reduce__(self):
        return record, ()


def round_trip(value, kept=()):
    tensors = []
    data = codec.encode(value, lambda tensor: tensors.append(tensor) or len(tensors) - 1, kept)
    return codec.decode(data, tensors.__getitem__, CPU, kept)


@pytest.fixture
def from_a_peer(monkeypatch):
    """Encodes as another process would: without making the types known here."""

    def encode(value):
        with monkeypatch.context() as patch:
            patch.setattr(codec, "_known", {})
            return codec.encode(value, id)

    return encode


def test_containers_and_own_classes_survive():
    value = [Pair(1, Sample("a", Colour.RED)), collections.defaultdict(list, a=[1]), torch.float16, CPU]
    result = round_trip(value)
    assert result == value and list(map(type, result)) == list(map(type, value))


def test_tensors_and_kept_objects_travel_by_reference():
    tensor, module = torch.zeros(1), torch.nn.ReLU()
    result = round_trip({"tensor": tensor, "module": module}, kept=[module])
    assert result["tensor"] is tensor and result["module"] is module


def test_what_torch_returns_is_known_without_being_met(from_a_peer):
    value = [torch.Size([2]), np.int64(3), 1j, slice(1, 2), torch.return_types.max((1, 2)), np.arange(3.0)]
    *plain, array = codec.decode(from_a_peer(value), id, CPU)
    assert plain == value[:-1] and array.tolist() == [0, 1, 2]


def test_an_unknown_global_is_refused_and_never_called(from_a_peer):
    with pytest.raises(codec.UnknownTypeError, match="record`, a type that this rank has not met"):
        codec.decode(from_a_peer(Calling()), id, CPU)
    assert CALLS == []


def test_an_ordinary_pickle_is_refused_and_never_called():
    with pytest.raises(PipelineError, match="Only plain values"):
        codec.decode(pickle.dumps(Calling()), id, CPU)
    assert CALLS == []


@pytest.mark.parametrize("value", [lambda: 0, torch.nn.ReLU(), Sample("a", Colour.RED).__eq__, getattr, "".join])
def test_what_would_need_a_lookup_by_name_is_not_sent(value):
    with pytest.raises(pickle.PicklingError, match="cannot be sent"):
        codec.encode(value, id)


def test_an_object_that_could_not_be_sent_says_so_when_used():
    with pytest.raises(PipelineError, match=r"`layers\.0` was made on another pipeline rank"):
        len(codec.Unavailable("layers.0"))
