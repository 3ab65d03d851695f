"""Rank 0's writes through the CheckpointIO: atomic, and in order if the plugin is asynchronous."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lightning_pp.checkpoint import atomic_write, formats
from lightning_pp.checkpoint.agreement import describe
from lightning_pp.checkpoint.atomic_write import AtomicWrite
from lightning_pp.checkpoint.filesystem import FsPath
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.save_planner import is_absent
from lightning_pp.errors import CheckpointError
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path

PathLike = str | os.PathLike[str]


class CheckpointPlugin(Protocol):
    """The Trainer's CheckpointIO, as `plugin`, and what the strategy knows about it."""

    plugin: Any

    @property
    def executor(self) -> Executor | None:
        """The one thread on which an asynchronous plugin writes."""

    def take_error(self) -> BaseException | None:
        """What a write on that thread has raised. Left in place, it would fail every later save too."""

    def is_stock(self, method: str) -> bool:
        """Whether the method is Lightning's own, so that a path is only a path."""


class Destination(NamedTuple):
    """Rank 0's `AtomicWrite` of a folder, for the other ranks to write into."""

    url: str
    token: str
    in_place: bool


class Request(NamedTuple):
    """One call of `save_checkpoint`. `action` describes it in messages."""

    checkpoint_io: CheckpointPlugin
    storage_options: object
    action: str


class Writer:
    """A write that fails in the background is raised by the next call."""

    def __init__(self) -> None:
        self._running: dict[str, str] = {}  # The path of each unfinished save, by its token.
        self._background: list[Future[None]] = []
        self._failures: list[CheckpointError] = []

    def write_file(self, contents: dict[str, Any], path: PathLike, request: Request) -> None:
        self._raise_failure()
        atomic = self._begin_file(path, request.checkpoint_io)
        url = path if not atomic or atomic.in_place else atomic.write_path.url
        self._write(contents, url, atomic, AtomicWrite.publish_file, request)

    def begin_folder(self, path: PathLike) -> Destination:
        self._raise_failure()
        fs_path = FsPath.of(path)
        if not atomic_write.is_replaceable(fs_path):
            raise CheckpointError(formats.NOT_A_CHECKPOINT)
        # Renaming copies on a remote filesystem, so shards go straight to where they stay.
        in_place = not fs_path.is_local and not self._settled(fs_path).is_file()
        atomic = self._begin(AtomicWrite(fs_path, in_place=in_place))
        atomic.write_path.fs.makedirs(atomic.write_path.path, exist_ok=True)
        return Destination(fs_path.url, atomic.token, in_place)

    def finish_folder(self, contents: dict[str, Any], index: bytes, atomic: AtomicWrite, request: Request) -> None:
        """Once the shards are written. `contents` are the rest of the checkpoint."""
        file = atomic.write_path / atomic_write.trainer_file(atomic.token)
        self._write(contents, file.url, atomic, lambda atomic: atomic.publish_folder(index, self._running), request)

    @contextmanager
    def abandoning(self, atomic: AtomicWrite | None, on: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except on:
            if atomic:
                atomic.discard()
                self._running.pop(atomic.token, None)
            raise

    def remove(self, path: PathLike, checkpoint_io: CheckpointPlugin, action: str) -> None:
        def remove() -> None:
            # The checkpoint that supersedes this one may be the one that failed.
            if self._failures:
                return
            fs_path = FsPath.if_known(path)
            if fs_path and fs_path.is_folder() and fs_path.is_sharded():
                atomic_write.remove_folder(fs_path, checkpoint_io.plugin.remove_checkpoint)
            else:
                checkpoint_io.plugin.remove_checkpoint(path)

        self._raise_failure()
        if all(future.done() for future in self._background):
            remove()
        else:
            self._later(checkpoint_io, action, remove)

    def finish(self) -> None:
        self._wait()
        self._raise_failure()

    def _begin_file(self, path: PathLike, checkpoint_io: CheckpointPlugin) -> AtomicWrite | None:
        """Write beside the path and rename, unless a custom CheckpointIO may give the path another meaning."""
        fs_path, stock = FsPath.if_known(path), checkpoint_io.is_stock("save_checkpoint")
        if fs_path is None:
            return None
        if not atomic_write.is_replaceable(fs_path):
            if stock:
                raise CheckpointError(formats.NOT_A_CHECKPOINT)
            return None
        staged = (stock and fs_path.is_local) or self._settled(fs_path).exists()
        return self._begin(AtomicWrite(fs_path, in_place=not staged))

    def _settled(self, fs_path: FsPath) -> FsPath:
        """Let an earlier save to the same path finish, for a decision that depends on what is there."""
        if fs_path.path in list(self._running.values()):
            self._wait()
        return fs_path

    def _wait(self) -> None:
        while self._background:
            self._background.pop(0).result()

    def _begin(self, atomic: AtomicWrite) -> AtomicWrite:
        atomic.begin(self._running)
        self._running[atomic.token] = atomic.target.path
        return atomic

    def _write(
        self,
        contents: dict[str, Any],
        url: PathLike,
        atomic: AtomicWrite | None,
        publish: Callable[[AtomicWrite], None],
        request: Request,
    ) -> None:
        checkpoint_io, storage_options, action = request
        error = None
        try:
            checkpoint_io.plugin.save_checkpoint(
                trees.map_paths(contents, _compact), url, storage_options=storage_options
            )
        except Exception as raised:
            error = raised

        def finish() -> None:
            with self.abandoning(atomic, BaseException):
                if failure := checkpoint_io.take_error() or error:
                    raise failure
                if atomic:
                    publish(atomic)
                    self._running.pop(atomic.token, None)

        if checkpoint_io.executor:
            self._later(checkpoint_io, action, finish)
            if error:
                self._background.pop().result()
                self._raise_failure()
        else:
            finish()

    def _later(self, checkpoint_io: CheckpointPlugin, action: str, work: Callable[[], None]) -> None:
        """Run `work` on the plugin's one thread, behind the writes that it has queued."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                message = f"Could not {action} in the background: {describe(error)}"
                # After the run's last save, no later call may come to raise it.
                logging.getLogger(__name__).error(message)
                self._failures.append(CheckpointError(message))

        self._background = [future for future in self._background if not future.done()]
        assert checkpoint_io.executor is not None
        self._background.append(checkpoint_io.executor.submit(run))

    def _raise_failure(self) -> None:
        if self._failures:
            # Queued removals must still see the failure.
            self._wait()
            failure, self._failures = self._failures[0], []
            raise failure


def _compact(_: Path, leaf: Any) -> object:
    """Keep a view of a flat bucket from taking the whole bucket into the file."""
    if isinstance(leaf, LazyTensor):
        return leaf.read()
    if type(leaf) not in (Tensor, nn.Parameter) or leaf.layout != torch.strided or is_absent(leaf):
        return leaf
    return leaf.detach().clone() if leaf.untyped_storage().nbytes() > leaf.nbytes else leaf
