"""What one rank of a large world asks of torch and of the rendezvous store. The other ranks are not there."""

import threading
import time
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_pp.distributed import context, mesh, watchdog
from lightning_pp.distributed.mailbox import Mailbox
from lightning_pp.distributed.rank_status import RankState, RankStatus
from tests.utils.harness import launch_fresh

TIMEOUT = timedelta(seconds=30)


def group_creations(world, rank, pipeline_size, shard_count):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    made, new_group = [], dist.new_group

    def counted(ranks, timeout, backend):
        made.append(ranks)
        return new_group(ranks, timeout, "fake")

    with (
        mock.patch.object(dist, "new_group", counted),
        mock.patch.object(context, "all_gather_values", lambda value, group: [value]),
        mock.patch("lightning_pp.distributed.channels._meet_locally", lambda group: {}),
    ):
        found = context.DistributedContext(torch.device("cpu"), TIMEOUT).mesh(
            pipeline_size, shard_count, "pipeline_first"
        )
    assert isinstance(found, mesh.Mesh) and found.pipeline_ranks[found.pipeline_rank] == rank
    assert all(rank in ranks for ranks in made)
    dist.destroy_process_group()
    return len(made)


def creations_by_world():
    return {world: group_creations(world, world - 3, pipeline_size, 2) for world, pipeline_size in SIZES}


SIZES = [(8, 2), (64, 8), (512, 8)]


def test_a_rank_makes_as_many_groups_in_any_world():
    assert launch_fresh(1, creations_by_world, init=False, limit=60) == [{8: 11, 64: 11, 512: 11}]


class CountingStore:
    """Passes calls on to a real store. Those named in `failing` raise, once each."""

    def __init__(self, store, counts, failing):
        self._store, self._counts, self._failing = store, counts, failing

    def __getattr__(self, name):
        def call(*args):
            self._counts[name] += 1
            if name in self._failing:
                self._failing.remove(name)
                raise dist.DistNetworkError("Connection reset by peer")
            return getattr(self._store, name)(*args)

        return call


def start_watchdog(counts, failing=()):
    """That of rank 1 of 512. Returns it, rank 0's mailbox, and an event that is set when it closes the connections."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=TIMEOUT, wait_for_workers=False)
    dist.init_process_group("fake", store=store, rank=1, world_size=512)
    prefix_store, failing, closed = dist.PrefixStore, list(failing), threading.Event()
    other = Mailbox(watchdog.default_store(), "lightning_pp/run", 0)
    dist.PrefixStore = lambda *args: CountingStore(prefix_store(*args), counts, failing)
    with mock.patch.object(watchdog, "all_gather_values", lambda value, group: ["run"]):
        dog = watchdog.Watchdog(dist.group.WORLD, TIMEOUT, lambda: RankStatus(RankState.BUSY, "here"), closed.set)
    return dog, other, closed


def wait_until(condition):
    while not condition():  # The launch has a time limit.
        time.sleep(0.01)


def idle_requests():
    counts, periods, minute = Counter(), 20, watchdog._KEEP_ALIVE
    watchdog._KEEP_ALIVE = 0.05
    dog, _, closed = start_watchdog(counts)
    wait_until(lambda: counts["set"] >= periods)
    dog.stop()
    assert not closed.is_set()
    return counts.total() / counts["set"] / minute


def test_an_idle_watchdog_makes_a_request_every_ten_seconds_at_most():
    """Its only activity is the keep-alive, whose period is shortened here."""
    (per_second,) = launch_fresh(1, idle_requests, init=False, limit=60)
    assert 0 < per_second <= 0.1


def answers_after(failing):
    counts = Counter()
    dog, other, closed = start_watchdog(counts, failing)
    requests = watchdog.Requests(other, TIMEOUT, lambda: not closed.is_set(), lambda: False)
    dog.requests.serve_with(lambda number: torch.full((2,), number))
    answers = [requests.fetch(1, 7).tolist(), requests.fetch(1, 8).tolist(), requests.is_busy(1)]
    dog.stop()
    return answers, closed.is_set()


@pytest.mark.parametrize("call", ["wait", "check", "get", "set", "delete_key"])
def test_one_error_of_the_store_ends_nothing(call):
    assert launch_fresh(1, answers_after, [call], init=False, limit=60) == [([[7, 7], [8, 8], True], False)]
