"""The fake device itself: it refuses what CUDA refuses, and a missing wait does not go unnoticed."""

import copy
import io
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.fake_cuda import nccl
from tests.fake_cuda.harness import host_syncs, launch_cuda, take_races

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("shared_workers")]


def ones(size=4):
    return torch.ones(size, device="cuda")


def devices_do_not_mix():
    assert ones().device == torch.device("cuda", dist.get_rank())
    for other in (torch.ones(4), torch.ones(4, device="cuda:7")):
        with pytest.raises(RuntimeError, match="same device"):
            ones() + other
        with pytest.raises(RuntimeError, match=r"device type cpu|bound to"):
            dist.all_reduce(other)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())


def the_device_has_its_own_generator():
    torch.manual_seed(0)
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = nn.functional.dropout(ones(64)) + torch.randn(64, device="cuda")
    assert torch.get_rng_state().equal(host)
    assert not first.equal(nn.functional.dropout(ones(64)) + torch.randn(64, device="cuda"))
    torch.cuda.set_rng_state(device)
    assert first.equal(nn.functional.dropout(ones(64)) + torch.randn(64, device="cuda"))


def tensors_can_be_copied_and_saved():
    tensor, file = torch.arange(6.0, device="cuda")[2:], io.BytesIO()
    torch.save(tensor, file)
    for twin in (copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue()))):
        assert twin.device == tensor.device and twin.equal(tensor) and twin.data_ptr() != tensor.data_ptr()


def memory_is_counted():
    before, tensor = torch.cuda.memory_allocated(), ones(1000)
    assert torch.cuda.memory_allocated() == before + 4000
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()


def syncs_are_counted():
    x = ones()
    for wait in (x.tolist, x.cpu, x.nonzero, lambda: bool(x[0]), lambda: x[x > 0], torch.cuda.synchronize):
        with host_syncs() as found:
            wait()
        assert len(found) == 1 and "test_fake_device.py" in found[0]
    with host_syncs() as found:
        (x * 2)[x.long()].to("cpu", non_blocking=True)
    assert not found


def recurrent_layers_match_the_host():
    for kind in (nn.LSTM, nn.GRU):
        host, x = kind(3, 4, 2), torch.randn(5, 2, 3)
        device = copy.deepcopy(host).cuda()
        assert len({weight.untyped_storage().data_ptr() for weight in device.parameters()}) == 1
        host(x)[0].square().sum().backward()
        device(x.cuda())[0].square().sum().backward()
        torch.testing.assert_close([p.grad.cpu() for p in device.parameters()], [p.grad for p in host.parameters()])


def sync_batch_norm_matches_the_whole_batch():
    torch.manual_seed(0)
    rows, whole, ours = torch.randn(7, 3, 2, requires_grad=True), nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
    own = slice(3) if dist.get_rank() == 0 else slice(3, None)
    part = rows.detach()[own].cuda().requires_grad_()
    whole(rows).sin().sum().backward()
    ours(part).sin().sum().backward()
    dist.all_reduce(ours.weight.grad)
    torch.testing.assert_close(
        [part.grad.cpu(), ours.weight.grad.cpu(), ours.running_var.cpu()],
        [rows.grad[own], whole.weight.grad, whole.running_var],
    )


def collectives_give_their_results():
    rank = dist.get_rank()
    for group in (None, dist.new_group(backend="gloo")):
        x, gathered, part = torch.arange(4.0, device="cuda") + rank, ones(8), ones(2)
        dist.all_gather_into_tensor(gathered, x, group=group)
        dist.reduce_scatter_tensor(part, x, group=group)
        dist.all_reduce(x, dist.ReduceOp.MAX, group=group)
        assert (gathered.tolist(), x.tolist()) == ([0, 1, 2, 3, 1, 2, 3, 4], [1, 2, 3, 4])
        assert part.tolist() == [[1, 3], [5, 7]][rank]
        dist.broadcast(part, 1, group=group)
        assert part.tolist() == [5, 7]


def operations_and_timed_waits_are_recorded():
    group = dist.new_group(timeout=timedelta(seconds=77))
    dist.all_reduce(ones(), group=group, async_op=True).wait(timedelta(seconds=60))
    assert nccl.log == [("split", dist.group.WORLD, 0, None), ("all_reduce", group, 16, None)]
    assert nccl.timed_waits == [(nccl.log[1], timedelta(seconds=60))]
    assert group in nccl.groups and group.timeout == timedelta(seconds=77)


@pytest.mark.parametrize(
    "check",
    [
        devices_do_not_mix,
        the_device_has_its_own_generator,
        tensors_can_be_copied_and_saved,
        memory_is_counted,
        syncs_are_counted,
        recurrent_layers_match_the_host,
        sync_batch_norm_matches_the_whole_batch,
        collectives_give_their_results,
        operations_and_timed_waits_are_recorded,
    ],
)
def test_the_device_behaves_as_cuda(check):
    launch_cuda(2, check)


# Each of these is right with `wait`, and returns whether it saw the right values.


def read_a_collectives_result(wait):
    work = dist.all_reduce(x := ones(), async_op=True)
    try:
        if wait:
            work.wait()
        return x.sum().item() == 8
    finally:
        work.wait()


def reuse_a_message(wait):
    x = ones()
    work = dist.irecv(x, 0) if dist.get_rank() else dist.isend(x, 1)
    try:
        if wait:
            work.wait()
        return x.add_(1).sum().item() == 8
    finally:
        work.wait()


def read_another_streams_result(wait):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = ones()
    x.record_stream(torch.cuda.current_stream())
    if wait:
        torch.cuda.current_stream().wait_stream(side)
    return x.sum().item() == 4


def free_what_another_stream_reads(wait):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if wait:
        x.record_stream(side)
    del x
    return ones().sum().item() == 4


def read_a_download(wait):
    host = ones().to("cpu", non_blocking=True)
    if wait:
        torch.cuda.current_stream().record_event().synchronize()
    return host.sum().item() == 4


def change_an_uploads_source(wait):
    host = torch.ones(4, pin_memory=True)
    x = host.to("cuda", non_blocking=True)
    if wait:
        torch.cuda.synchronize()
    host.zero_()
    return x.sum().item() == 4


def with_and_without_the_wait(program):
    assert program(wait=True) and not take_races()
    try:
        right = program(wait=False)
    except RuntimeError as error:
        right = "Race" not in str(error)
    assert take_races() or not right


@pytest.mark.parametrize(
    "program",
    [
        read_a_collectives_result,
        reuse_a_message,
        read_another_streams_result,
        free_what_another_stream_reads,
        read_a_download,
        change_an_uploads_source,
    ],
)
def test_a_missing_wait_is_noticed(program):
    launch_cuda(2, with_and_without_the_wait, program)


def both_send_first():
    rank, groups = dist.get_rank(), [dist.new_group() for _ in range(2)]
    with mock.patch.object(nccl, "patience", timedelta(seconds=1)):
        sending = dist.isend(ones(), 1 - rank, groups[rank])
    dist.recv(ones(), 1 - rank, groups[1 - rank])
    sending.wait()


def test_two_ranks_that_both_send_first_hang_only_on_the_worst_device():
    launch_cuda(2, both_send_first)
    failures = launch_cuda(2, both_send_first, worst=True, may_fail=True)
    assert all(failures) and any("Deadlock" in failure.message for failure in failures)
