"""The bytes between ranks hold plain values and tensors, and nothing that can run."""

import pickle

import pytest
import torch

from lightning_pp.distributed import serialization
from lightning_pp.errors import PipelineError, UnsupportedError

CALLS = []


def record():
    CALLS.append("called")


class Calling:
    def __reduce__(self):
        return record, ()


def test_plain_values_survive():
    value = {"key": (1, 2.5, None, True), 3: [b"bytes", "text", {4}, frozenset({5}), bytearray(b"6")]}
    assert serialization.loads(serialization.dumps(value)) == value


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_global_is_refused_and_never_called(protocol):
    with pytest.raises(PipelineError, match=r"record`\. Only plain values"):
        serialization.loads(pickle.dumps([1, Calling()], protocol))
    assert CALLS == []


def test_a_pickled_tensor_is_refused():
    with pytest.raises(PipelineError, match="Only plain values"):
        serialization.loads(pickle.dumps(torch.zeros(1)))


def test_a_tensor_keeps_its_values_and_its_order_in_memory():
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    layout, data = serialization.pack_tensor(tensor)
    result = serialization.unpack_tensor(layout, [data[:7], data[7:]])
    assert torch.equal(result, tensor) and result.stride() == tensor.stride()


@pytest.mark.parametrize(("shape", "strides", "count"), [((17,), (1,), 17), ((4,), (100,), 4)])
def test_a_layout_cannot_reach_beyond_its_bytes(shape, strides, count):
    with pytest.raises((RuntimeError, ValueError), match=r"out of bounds|buffer length|not resizable"):
        serialization.unpack_tensor((serialization.DTYPE_CODES[torch.float32], shape, strides, count, 0), [bytes(64)])


def test_a_sparse_tensor_is_refused_with_a_remedy():
    with pytest.raises(UnsupportedError, match="indices and values"):
        serialization.pack_tensor(torch.eye(2).to_sparse())
