"""Messages of any size and content arrive whole, over gloo alone and with a device channel."""

import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pp.distributed import channels, serialization
from lightning_pp.distributed import p2p as module
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PeerError
from tests.utils.harness import launch

pytestmark = pytest.mark.timeout(90)
CPU = torch.device("cpu")


def key(number):
    return "activations", 1, number


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def growing_and_shrinking(transport, peer):
    """Both ranks send at once, with sizes on both sides of each buffer's, and beyond the largest that is kept."""
    sizes = [0, 1, 65_000, 65_400, 65_536, 65_537, 3, 300_000, 300_000, 7, 1 << 21, 5, 1 << 21, 1 << 19, 0, 200_000]
    with mock.patch.object(channels, "_LARGEST", 1 << 20):
        for burst in (1, 5):
            for start in range(0, len(sizes), burst):
                numbers = range(start, min(start + burst, len(sizes)))
                for number in numbers:
                    transport.send(peer, key(number), number, [noise(sizes[number], number + transport.rank)])
                for number in numbers:
                    values, (tensor,) = transport.receive(peer, key(number))
                    assert values == number and torch.equal(tensor, noise(sizes[number], number + peer))
                transport.settle()


def values_beyond_the_frame(transport, peer):
    text = noise(200_000).numpy().tobytes()
    transport.send(peer, key(0), text, [torch.arange(3)])
    values, (tensor,) = transport.receive(peer, key(0))
    assert values == text and tensor.tolist() == [0, 1, 2]


def every_dtype(transport, peer):
    # Quantized and sub-byte dtypes have no plain tensors to send.
    dtypes = [dtype for dtype in serialization.DTYPES if not str(dtype).startswith(("torch.q", "torch.bits"))]
    dtypes = [d for d in dtypes if not any(str(d).endswith(f"int{bits}") for bits in range(1, 8)) or d.itemsize > 1]
    assert {torch.bool, torch.bfloat16, torch.complex128, torch.float8_e4m3fn, torch.uint16} <= set(dtypes)
    sent = [(noise(3 * dtype.itemsize) % (2 if dtype is torch.bool else 64)).view(dtype) for dtype in dtypes]
    transport.send(peer, key(0), None, sent)
    for ours, theirs in zip(sent, transport.receive(peer, key(0))[1], strict=True):
        assert theirs.dtype == ours.dtype and torch.equal(theirs.view(torch.uint8), ours.view(torch.uint8))


def odd_layouts(transport, peer):
    base = torch.arange(120.0).view(2, 3, 4, 5)
    dense = [base.to(memory_format=torch.channels_last), base.permute(3, 1, 0, 2), base[1], torch.tensor(7)]
    complex_ = torch.complex(base, -base)
    others = [base[:, 1, ::2], base[0, 0, 0].expand(3, 5), base.flatten().unfold(0, 4, 1), complex_.conj()]
    empty = [torch.empty(0), torch.empty(3, 0, 2, dtype=torch.int64), base[:, :0].transpose(0, 3)]
    for number, sent in enumerate([[], empty, dense + empty + others]):
        transport.send(peer, key(number), None, sent)
        received = transport.receive(peer, key(number))[1]
        torch.testing.assert_close(received, sent, rtol=0, atol=0)
    assert [tensor.stride() for tensor in received[: len(dense)]] == [tensor.stride() for tensor in dense]
    assert len({tensor.untyped_storage().data_ptr() for tensor in received if tensor.numel()}) == len(dense + others)


def keys_out_of_order(transport, peer):
    for value, number in enumerate([0, 1, 2, 1, 3, 4, 5]):
        transport.send(peer, key(number), value, [torch.full((value + 1,), value)])
    for number, value in [(5, 6), (1, 1), (0, 0), (4, 5), (1, 3), (3, 4), (2, 2)]:  # Equal keys keep their order.
        values, (tensor,) = transport.receive(peer, key(number))
        assert values == value and tensor.tolist() == [value] * (value + 1)


def snapshots(transport, peer):
    """A sender may change its tensor at once, and a received tensor outlives the buffers that are reused."""
    tensor, received = torch.zeros(100), []
    for number in range(10):
        for target in (peer, transport.rank):
            transport.send(target, key(number), None, [tensor])
        tensor += 1
        received += [transport.receive(source, key(number))[1][0] for source in (peer, transport.rank)]
    assert [tensor.unique().tolist() for tensor in received] == [[number // 2] for number in range(20)]


class PairedSends:
    """Stands for the device's group. gloo matches by tag, and NCCL by order."""

    def __init__(self, group):
        self.group, self.sent, self.received = group, itertools.count(), itertools.count()

    def send(self, tensors, peer, tag):
        return self.group.send(tensors, peer, next(self.sent))

    def recv(self, tensors, peer, tag):
        tensors[0].view(torch.uint8).fill_(0xFF)
        return self.group.recv(tensors, peer, next(self.received))


def exchange(case, direct, shared):
    if not shared:
        channels._meet_locally = lambda group: {}
    mesh = Mesh(2, CPU)
    with mock.patch.object(module, "is_direct", lambda device: direct):
        mesh.pipeline = PairedSends(mesh.new_group([[0, 1]]))
        transport = module.connect(mesh)
    assert transport.direct == direct
    assert isinstance(transport._connections[1 - mesh.rank].channel, channels.SharedMemoryChannel) == shared
    for ahead in (False, True, False):
        transport.receive_ahead(ahead)
        case(transport, 1 - mesh.rank)
    dist.barrier()


def far_behind(transport, peer):
    for number in range(1000):
        transport.send(peer, key(number), number)
    assert [transport.receive(peer, key(number))[0] for number in range(1000)] == list(range(1000))


def test_both_sides_may_send_more_than_a_socket_holds():
    launch(2, exchange, far_behind, False, True, limit=60)


@pytest.mark.parametrize(
    ("direct", "shared"), [(False, False), (False, True), (True, True)], ids=["gloo", "shared memory", "device channel"]
)
@pytest.mark.parametrize(
    "case", [growing_and_shrinking, values_beyond_the_frame, every_dtype, odd_layouts, keys_out_of_order, snapshots]
)
def test_messages_arrive(case, direct, shared):
    launch(2, exchange, case, direct, shared, limit=60)


def wait_in_vain():
    transport = module.connect(Mesh(2, CPU, timeout=timedelta(seconds=3)))
    if transport.rank == 0:
        with pytest.raises(PeerError, match="waiting for rank 1 to send the activations of micro-batch 4 for stage 1"):
            transport.receive(1, key(4))
    dist.barrier()


def test_a_timeout_names_the_message():
    launch(2, wait_in_vain, limit=60)
