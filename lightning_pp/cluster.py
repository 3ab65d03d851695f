"""What this process shares with its peers for as long as the default process group lives."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from lightning_pp.errors import PipelineError, add_context
from lightning_pp.mesh import Mesh
from lightning_pp.pipeline.transport import Transport, connect
from lightning_pp.sideline import Sideline

_LONGEST_MEETING = timedelta(seconds=60)


class Cluster:
    """Process groups are made once and reused by every fit, test and Trainer. Making them is collective."""

    _current: ClassVar[Cluster | None] = None

    @classmethod
    def join(cls, device: torch.device, timeout: timedelta) -> Cluster:
        current = cls._current
        if current is None or not current.usable or (current.device, current.timeout) != (device, timeout):
            cls._current = current = cls(device, timeout)
        return current

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device, self.timeout = device, timeout
        self.world_host: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.sideline: Sideline | None = None
        self._world = dist.group.WORLD
        self._failed = self._broken = False
        self._meshes: dict[tuple[int, int], Mesh] = {}
        self._transports: dict[int, Transport] = {}
        self._meetings: dict[int, dist.ProcessGroup] = {}

    @property
    def usable(self) -> bool:
        return not self._failed and dist.is_initialized() and self._world is dist.group.WORLD

    def mesh(self, pipeline_size: int, shard_count: int) -> Mesh:
        key = pipeline_size, shard_count
        if key not in self._meshes:
            mesh = self._meshes[key] = Mesh(pipeline_size, self.device, shard_count=shard_count, timeout=self.timeout)
            if pipeline_size not in self._transports:
                self._transports[pipeline_size] = connect(mesh)
                self._meetings[pipeline_size] = mesh.new_group(mesh.pipelines, host=True)
        return self._meshes[key]

    def transport(self, mesh: Mesh) -> Transport:
        return self._transports[mesh.pipeline_size]

    def meet(self, mesh: Mesh, what: str, remedy: str) -> None:
        """Wait, briefly, for the ranks of this pipeline to come to the same call, which users may make on one alone."""
        limit = min(self.timeout, _LONGEST_MEETING)
        code = zlib.crc32(what.encode())
        codes = torch.tensor([code, -code], device="cpu")
        try:
            if not self.usable:
                raise RuntimeError("the ranks are no longer connected")
            work: Any = dist.all_reduce(codes, dist.ReduceOp.MAX, self._meetings[mesh.pipeline_size], async_op=True)
            work.wait(limit)
        except RuntimeError as error:
            raise PipelineError(
                f"Rank {mesh.rank} came to {what}, which needs all ranks of its pipeline, and the others did not come "
                f"within {limit.total_seconds():.0f} s. {remedy} ({error})"
            ) from None
        if codes.tolist() != [code, -code]:
            raise PipelineError(f"Rank {mesh.rank} came to {what} and another rank to something else. {remedy}")

    def watch(self, group: dist.ProcessGroup) -> None:
        """From now on, a failure on any rank of the gloo `group` ends the waits of all. Collective."""
        if self.sideline is None and group.size() > 1:
            self.sideline = Sideline(group, self._groups, self.timeout)
            self.sideline.describe_wait = self._describe_wait

    def unwatch(self) -> None:
        sideline, self.sideline = self.sideline, None
        if sideline is not None:
            sideline.stop()
        if self._broken and dist.is_initialized():
            self._broken = False
            with contextlib.suppress(RuntimeError):
                dist.destroy_process_group()

    @contextlib.contextmanager
    def watched(self, mesh: Mesh) -> Iterator[None]:
        """For a pipeline's work that may also happen after the Trainer has finished."""
        if self.sideline is not None:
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

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks about `error`. If one of them failed first, put its message into `error`."""
        if self._failed or self.sideline is None:
            return
        self._failed = True
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        first, statuses = self.sideline.fail(f"{type(error).__name__}: {text}")
        self._broken = self.sideline.closed_groups
        if first is not None and first[1].splitlines()[0] != f"{type(error).__name__}: {text}".splitlines()[0]:
            news = f"Rank {first[0]} failed first, with {first[1]}"
            if _is_about_connections(text):
                error.args = (news,)
                text = news
            else:
                add_context(error, news)
        if _is_about_connections(text) and statuses:
            add_context(error, "At that time:\n" + "\n".join(f"  {status}" for status in statuses))

    def _groups(self) -> list[Any]:
        return [self._world, self.world_host, *(group for mesh in self._meshes.values() for group in mesh.groups)]

    def _describe_wait(self) -> str | None:
        return next(filter(None, (transport.describe_wait() for transport in self._transports.values())), None)


def _is_about_connections(text: str) -> bool:
    return any(word in text for word in ("gloo/", "pair closure", "NCCL", "gave up", "Timed out", "timed out"))
