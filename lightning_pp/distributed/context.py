"""What this process shares with its peers for as long as the default process group lives."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from lightning_pp.distributed.collectives import all_agree_patiently, all_gather_values
from lightning_pp.distributed.mesh import Mesh, own_group
from lightning_pp.distributed.p2p import Transport, connect
from lightning_pp.distributed.rank_status import RankState, RankStatus, describe_wait, status_of
from lightning_pp.distributed.watchdog import Watchdog
from lightning_pp.errors import PeerError, PipelineError, add_context
from lightning_pp.utils.torch_compat import default_store, group_counter, nccl_group_call

_ROLL_CALL = timedelta(seconds=20)  # While ranks are missing from a meeting, they are asked this often what they do.
_IDLE_ROLL_CALLS = 3  # If all ranks are waiting in so many in a row, they are waiting for each other.
_UNUSED_TAG = 0x7A11
_GROUP_NUMBERS = 1_000_000  # More groups than one cluster makes.
_MOST_LINES = 16


class DistributedContext:
    """Process groups are made once and reused by every fit, test and Trainer. Making them is collective."""

    _current: ClassVar[DistributedContext | None] = None
    _old_stores: ClassVar[list[dist.Store]] = []

    @classmethod
    def join(cls, device: torch.device, timeout: timedelta) -> DistributedContext:
        current = cls._current
        if current is None or not current.usable or (current.device, current.timeout) != (device, timeout):
            cls._current = current = cls(device, timeout)
        return current

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device, self.timeout = device, timeout
        self.world_host: Any = own_group([range(dist.get_world_size())], timeout, host=True)
        self.watchdog: Watchdog | None = None
        self._world = dist.group.WORLD
        self._first_group = group_counter()
        self._main = threading.get_ident()
        self._failed = self._closed = self._world_closed = False
        self._meshes: dict[tuple[int, int, str], Mesh] = {}
        # By their ranks. No two layouts have a pipeline in common, so all ranks find theirs here or none does.
        self._transports: dict[tuple[int, ...], Transport] = {}
        self._meetings: dict[tuple[int, ...], dist.ProcessGroup] = {}

    @property
    def usable(self) -> bool:
        return not self._failed and dist.is_initialized() and self._world is dist.group.WORLD

    def mesh(self, pipeline_size: int, shard_count: int, rank_order: str) -> Mesh:
        key = pipeline_size, shard_count, rank_order
        if key not in self._meshes:
            # Making a group waits in the store, where no failure can end it, so first see that all ranks have come.
            for rank, theirs in enumerate(keys := all_gather_values(key, self.world_host)):
                if theirs != keys[0]:
                    raise PipelineError(
                        f"Rank 0 forms pipelines of {keys[0][0]} and rank {rank} of {theirs[0]}, so their models or "
                        "their numbers of devices differ. Build the same model on every rank."
                    )
            mesh = self._meshes[key] = Mesh(
                pipeline_size, self.device, shard_count=shard_count, rank_order=rank_order, timeout=self.timeout
            )
            pipeline, world = tuple(mesh.pipeline_ranks), tuple(range(mesh.world_size))
            if pipeline not in self._transports:
                self._transports[pipeline] = connect(mesh)
                if pipeline not in self._meetings:
                    self._meetings[pipeline] = mesh.new_group(mesh.pipelines, host=True)
            if mesh.replica_count > 1 and world not in self._meetings:
                self._meetings[world] = mesh.new_group([world], host=True)
        return self._meshes[key]

    def transport(self, mesh: Mesh) -> Transport:
        return self._transports[tuple(mesh.pipeline_ranks)]

    def checked_barrier(self, mesh: Mesh, what: str, remedy: str, *, whole_world: bool = False) -> None:
        """Wait for the ranks of this pipeline to come to the same call, which users may make on one alone.

        A rank that is busy, for instance saving the model, is waited for until the time-out.
        """
        needs = f"Rank {mesh.rank} came to {what}, which needs all ranks{'' if whole_world else ' of its pipeline'}"
        started, idle = time.monotonic(), 0

        def overdue() -> None:
            nonlocal idle
            idle = 0 if self.watchdog is not None and self.watchdog.is_anyone_busy() else idle + 1
            if idle == _IDLE_ROLL_CALLS and self.watchdog is not None:
                raise RuntimeError("they are waiting somewhere else")
            if idle == _IDLE_ROLL_CALLS:  # After the Trainer has finished, there is nobody to ask.
                warnings.warn(f"{needs}, and is still waiting for them. Unless they are busy: {remedy}", stacklevel=1)

        try:
            if not self.usable:
                raise RuntimeError("the ranks are no longer connected")
            group = self._meetings[tuple(range(mesh.world_size) if whole_world else mesh.pipeline_ranks)]
            same = all_agree_patiently(what, group, _ROLL_CALL, overdue)
        except RuntimeError as error:
            raise PipelineError(
                f"{needs}, and the others did not come within {time.monotonic() - started:.0f} s. {remedy} ({error})"
            ) from None
        if not same:
            raise PipelineError(f"Rank {mesh.rank} came to {what} and another rank to something else. {remedy}")

    def watch(self, group: dist.ProcessGroup) -> None:
        """From now on, a failure on any rank of the gloo `group` ends the waits of all. Collective."""
        if self.watchdog is None and group.size() > 1:
            self._main = threading.get_ident()
            self.watchdog = Watchdog(group, self.timeout, self._status, self._close)

    def unwatch(self) -> None:
        watchdog, self.watchdog = self.watchdog, None
        if watchdog is not None:
            watchdog.stop()
        if watchdog is None or not self._closed or self._world is not dist.group.WORLD:
            return
        if not self._world_closed:
            for group in self._groups():
                dist.destroy_process_group(group)
            return
        # The next fit starts a new default group. Peers may reach the store before this rank does, so it stays up,
        # and since it still holds the old groups' addresses under their numbers, the numbers must not start again.
        self._old_stores.append(default_store())
        with contextlib.suppress(RuntimeError):
            dist.destroy_process_group()
        group_counter(self._first_group + _GROUP_NUMBERS)

    @contextlib.contextmanager
    def watched(self, mesh: Mesh) -> Iterator[None]:
        """For a pipeline's work that may also happen after the Trainer has finished."""
        if self.watchdog is not None:
            yield
            return
        self.watch(mesh.pipeline_host)
        try:
            yield
            dist.barrier(mesh.pipeline_host)
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self.unwatch()

    def raise_if_failed(self) -> None:
        """For a rank that may go a long time without waiting for another."""
        if self._closed:
            raise PeerError("The run has failed on another rank.")

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks about `error`, and put into it what they know of its cause."""
        watchdog = self.watchdog
        if self._failed or watchdog is None:
            return
        self._failed = True
        own = self._status_after(error)
        watchdog.fail(own)
        causes = [(rank, text) for rank, (state, text) in watchdog.statuses.items() if state is RankState.FAILED]
        news = "Rank {} failed first, with {}".format(*causes[0]) if causes else None
        if own.state is not RankState.FAILED:
            headline = f"Rank {watchdog.rank} {own}."
            error.args = (news or "\n".join([headline, *self._explain(watchdog), f"({error})"]),)
        elif news and causes[0][1].splitlines()[0] != own.text.splitlines()[0]:
            add_context(error, news)

    def _status(self) -> RankStatus:
        wait = self._transport_wait()
        return RankStatus(RankState.WAITING, wait) if wait else status_of(self._main)

    def _status_after(self, error: BaseException) -> RankStatus:
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        # gloo raises plain RuntimeErrors.
        from_gloo = type(error) is RuntimeError and ("gloo/transport" in text or "pair closure" in text)
        if not (from_gloo or isinstance(error, (PeerError, dist.DistBackendError, dist.DistNetworkError))):
            return RankStatus(RankState.FAILED, f"{type(error).__name__}: {text}")
        wait = self._transport_wait() or describe_wait(list(traceback.walk_tb(error.__traceback__)))
        return RankStatus(RankState.TIMED_OUT if "timed out" in text.lower() else RankState.CUT_OFF, wait)

    def _transport_wait(self) -> str | None:
        return next(filter(None, (transport.describe_wait() for transport in list(self._transports.values()))), None)

    def _explain(self, watchdog: Watchdog) -> list[str]:
        """The lines that say who held whom up, when no rank has an error of its own."""
        statuses = watchdog.statuses
        if not statuses:
            return [
                "The rendezvous store, which rank 0 or its torchrun holds, does not answer: that process has died, or "
                "the network is down. Restart from the last checkpoint."
            ]
        lines = []
        if silent := [rank for rank, status in statuses.items() if status.state is RankState.SILENT]:
            lines.append(f"No answer from {_ranks(silent)}: killed (out of memory?), frozen, or out of reach.")
        if any(status.state is RankState.TIMED_OUT for status in statuses.values()):
            busy = [rank for rank, status in statuses.items() if status.state is RankState.BUSY]
            culprit = f"The wait was for {_ranks(busy or silent)}. " if busy or silent else ""
            seconds = self.timeout.total_seconds()
            lines.append(f"{culprit}If it is only slow, raise the strategy's `timeout`, which is {seconds:g} s.")
        ordered = sorted(statuses.items(), key=lambda item: (-list(RankState).index(item[1].state), item[0]))
        table = [f"  rank {rank} {status}" for rank, status in ordered]
        return [*lines, "At that time:", *table[:_MOST_LINES], *["  ..."] * (len(table) > _MOST_LINES)]

    def _groups(self) -> list[Any]:
        return [self.world_host, *(group for mesh in list(self._meshes.values()) for group in mesh.groups)]

    def _close(self) -> None:
        """End every wait of this rank. The default group is spared if all ranks have left the Trainer by themselves."""
        statuses = self.watchdog.statuses.values() if self.watchdog is not None else ()
        self._world_closed = {status.state for status in statuses} != {RankState.FAILED}
        self._closed = True
        for transport in list(self._transports.values()):
            transport.abort()
        groups = [*self._groups(), *[self._world] * self._world_closed]
        with contextlib.suppress(RuntimeError, ValueError):
            # Aborted NCCL work leaves garbage and no error. Closing gloo first keeps that from being saved.
            on_device = [group for group in groups if dist.get_backend(group) != "gloo"]
            for group in (group for group in groups if group not in on_device):
                _close_gloo(group)
            _abort(on_device, self.device)


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def _close_gloo(group: Any) -> None:
    """gloo has no abort, but it closes all of a group's connections when a wait times out."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):  # A peer that has closed already raises without a wait.
            group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _abort(groups: list[Any], device: torch.device) -> None:
    """Abort NCCL groups in one NCCL group call: one by one, each may wait for another's stuck kernel."""
    if not groups:
        return
    with nccl_group_call(groups[0], device):
        for group in groups:
            with contextlib.suppress(RuntimeError):
                group.abort()
