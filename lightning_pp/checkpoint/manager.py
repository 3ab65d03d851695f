"""The strategy's checkpoint methods: every rank calls them, and they succeed or raise on every rank."""

from __future__ import annotations

import logging
import os
import weakref
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_pp.checkpoint import atomic_write, dcp_format, formats
from lightning_pp.checkpoint import optimizer_state as states
from lightning_pp.checkpoint.agreement import agree, describe, on_rank_zero, share, share_records
from lightning_pp.checkpoint.atomic_write import AtomicWrite
from lightning_pp.checkpoint.dcp_format import WrittenChunk
from lightning_pp.checkpoint.filesystem import FsPath
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.save_planner import SavePlanner, is_absent
from lightning_pp.checkpoint.sharded_tensor import ShardedTensorSpec, gather
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import CheckpointError
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import ParamShard, ParamState, StateReader
from lightning_pp.tensors.placeholder import drop, is_placeholder
from lightning_pp.utils import trees
from lightning_pp.utils.profiling import Phase, phase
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


class _Destination(NamedTuple):
    """Rank 0's `AtomicWrite` of a folder, for the other ranks to write into."""

    url: str
    token: str
    in_place: bool


class _Resumed(NamedTuple):
    """Optimizer state that was loaded from a checkpoint, but that no sharded optimizer has read yet."""

    optimizer: weakref.ref[Optimizer]
    reader: states.SavedStates


class CheckpointManager:
    """Saves in the form ``state_dict_type``, and loads either form. Only rank 0 writes through the CheckpointIO."""

    def __init__(self, state_dict_type: str) -> None:
        self._sharded = state_dict_type == "sharded"
        self.state_dict_type = state_dict_type
        self._planner: SavePlanner | None = None
        self._resumed: _Resumed | None = None
        self._running: dict[str, str] = {}  # The path of each unfinished save, by its token.
        self._background: list[Future[None]] = []
        self._failures: list[CheckpointError] = []

    def __reduce__(self) -> tuple[type[CheckpointManager], tuple[str]]:
        return type(self), (self.state_dict_type,)

    @phase(Phase.CHECKPOINT)
    def model_state(self, module: nn.Module, sharded_optimizer: ShardedOptimizer | None, mesh: Mesh) -> dict[str, Any]:
        """Give the state dict: whole on rank 0 in the full form, and otherwise with placeholders."""
        self._planner = SavePlanner(mesh)
        action = "collect the model's state"
        state, plan = self._planner.model_state(module, _own_shards(sharded_optimizer, mesh), action)
        if self._sharded:
            return state
        whole = gather(plan.values(), mesh.world_host, action)
        # Tied keys share memory, as in a plain state dict.
        return trees.replace(state, {keys: whole[spec].detach() for keys, spec in plan.items() if whole})

    @phase(Phase.CHECKPOINT)
    def optimizer_state(
        self, module: nn.Module, optimizer: Optimizer, sharded_optimizer: ShardedOptimizer | None, mesh: Mesh
    ) -> dict[str, Any]:
        """Give the stock state dict: whole on rank 0 in the full form, and otherwise with placeholders."""
        planner = self._planner = self._planner or SavePlanner(mesh)
        action = "collect the optimizer's state"
        # Between a resume and the first step, the state is still only in the checkpoint.
        waiting = self._resumed.reader if self._resumed and self._resumed.optimizer() is optimizer else None
        shards = _own_shards(sharded_optimizer, mesh)
        stepped = any(shard.has_stepped for shard in shards)
        if all(share(mesh.world_host, action, lambda: waiting is not None and not stepped)) and waiting:
            return states.pack(module, optimizer, {name: dict(state) for name, state in waiting.states.items()})
        self._resumed = None

        located = states.locate_states(module, shards, mesh.world_host, action)
        specs = trees.leaves(located, ShardedTensorSpec)
        values = {} if self._sharded else gather(specs, mesh.world_host, action)
        for spec in specs:
            if spec in values:
                planner.remember(spec, None)
            else:
                values[spec] = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
                drop(values[spec], spec.name)
                planner.remember(spec, values[spec])
        located = trees.map_leaves(located, ShardedTensorSpec, values.__getitem__)
        return agree(mesh.world_host, action, lambda: states.pack(module, optimizer, located))

    @phase(Phase.CHECKPOINT)
    def save(
        self,
        checkpoint: dict[str, Any],
        path: PathLike,
        mesh: Mesh,
        checkpoint_io: CheckpointPlugin,
        storage_options: object,
        extra: dict[str, Any],
    ) -> None:
        group = mesh.world_host
        planner, self._planner = self._planner or SavePlanner(mesh), None
        action = f"save the checkpoint {path}"
        checkpoint = formats.stamp(planner.complete_modules(checkpoint, action), extra)
        plan = planner.locate(checkpoint, action, everything=self._sharded)
        specs = list(dict.fromkeys(plan.values()))
        write = partial(self._write, checkpoint_io, storage_options, action)

        if not self._sharded:
            whole = gather(specs, group, action)

            def write_file() -> None:
                self._raise_failure()
                contents = trees.replace(checkpoint, {keys: whole[spec] for keys, spec in plan.items()})
                atomic = self._begin_file(path, checkpoint_io)
                url = path if not atomic or atomic.in_place else atomic.write_path.url
                write(contents, atomic, url, AtomicWrite.publish_file)

            on_rank_zero(group, action, write_file)
            return

        [to], *_ = share_records(group, action, _Destination, lambda: [] if mesh.rank else [self._begin_folder(path)])
        atomic = agree(group, action, lambda: AtomicWrite(FsPath.of(to.url), to.token, in_place=to.in_place))
        with self._abandoning(None if mesh.rank else atomic, CheckpointError):
            write_shard = partial(dcp_format.write_shard, atomic.write_path, atomic.token, mesh.rank, specs)
            written = [chunk for chunks in share_records(group, action, WrittenChunk, write_shard) for chunk in chunks]

        def write_rest() -> None:
            with self._abandoning(atomic, Exception):
                rest, named = formats.split(checkpoint, plan, written)
                remedy = "A sharded checkpoint needs a filesystem that all ranks share."
                dcp_format.require_files(atomic.write_path, written, remedy)
                index = dcp_format.encode_index(atomic.token, named, specs, written)
            file = atomic.write_path / atomic_write.trainer_file(atomic.token)
            write(rest, atomic, file.url, lambda atomic: atomic.publish_folder(index, self._running))

        on_rank_zero(group, action, write_rest)

    @phase(Phase.CHECKPOINT)
    def remove(self, path: PathLike, mesh: Mesh, checkpoint_io: CheckpointPlugin) -> None:
        action = f"remove the checkpoint {path}"

        def remove() -> None:
            # The checkpoint that supersedes this one may be the one that failed.
            if self._failures:
                return
            fs_path = FsPath.if_known(path)
            if fs_path and fs_path.is_folder() and fs_path.is_sharded():
                atomic_write.remove_folder(fs_path, checkpoint_io.plugin.remove_checkpoint)
            else:
                checkpoint_io.plugin.remove_checkpoint(path)

        def start() -> None:
            self._raise_failure()
            if all(future.done() for future in self._background):
                remove()
            else:
                self._later(checkpoint_io, action, remove)

        on_rank_zero(mesh.world_host, action, start)

    @phase(Phase.CHECKPOINT)
    def load(
        self, path: PathLike, group: ProcessGroup, checkpoint_io: CheckpointPlugin, weights_only: bool | None
    ) -> dict[str, Any]:
        self.teardown(group)
        stock = checkpoint_io.is_stock("load_checkpoint")

        def load_file(url: PathLike) -> object:
            fs_path = FsPath.if_known(url)
            if stock and fs_path and fs_path.is_local and zipfile.is_zipfile(fs_path.path):
                return torch.load(fs_path.path, map_location="cpu", weights_only=weights_only, mmap=True)
            return checkpoint_io.plugin.load_checkpoint(url, weights_only=weights_only)

        def read() -> dict[str, Any]:
            url: Any = path
            if given := FsPath.if_known(path):
                given.fs.invalidate_cache()
                fs_path = atomic_write.current(given)
                if fs_path.is_sharded() or (stock and fs_path.exists() and not fs_path.is_file() and fs_path.listing()):
                    return formats.read_folder(fs_path, load_file)
                url = path if fs_path is given else fs_path.url
            return formats.read_whole(url, load_file)

        action = f"load the checkpoint {path}"
        checkpoint = agree(group, action, read)
        steps = share(group, action, lambda: str(checkpoint.get("global_step")))
        if len(set(steps)) > 1:
            raise CheckpointError(f"Cannot {action}: the ranks read steps {steps}. Give all ranks the same checkpoint.")
        return checkpoint

    def extra(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return checkpoint.get(formats.KEY, {}).get("extra", {})

    @phase(Phase.CHECKPOINT)
    def load_model(self, checkpoint: dict[str, Any], module: nn.Module, mesh: Mesh, strict: bool) -> None:
        def load() -> None:
            module.load_state_dict(checkpoint["state_dict"], strict=strict)
            for name, parameter in module.named_parameters():
                if not is_placeholder(parameter) and parameter.is_meta:
                    raise CheckpointError(f"`{name}` is on the meta device, so nothing was loaded into it.")

        agree(mesh.world_host, "load the checkpoint's weights into this model", load)

    def load_optimizer(self, checkpoint: dict[str, Any], module: nn.Module, optimizer: Optimizer) -> StateReader:
        """Restore the groups' settings now, and give a reader for the state. The checks agree on all ranks."""
        try:
            if len(checkpoint["optimizer_states"]) != 1:
                raise CheckpointError(f"it has {len(checkpoint['optimizer_states'])} optimizers, and this run has one.")
            saved = checkpoint["optimizer_states"][0]
            reader = states.SavedStates(states.unpack(saved, module, optimizer), module)
            states.restore_settings(saved, optimizer)
        except Exception as error:
            raise CheckpointError(f"Cannot load the checkpoint's optimizer state: {describe(error)}") from error
        self._resumed = _Resumed(weakref.ref(optimizer), reader)

        def read(shard: ParamShard) -> ParamState:
            self._resumed = None
            return reader(shard)

        return read

    @phase(Phase.CHECKPOINT)
    def teardown(self, group: ProcessGroup | None = None) -> None:
        """Wait for asynchronous saves. A failed one raises on rank 0, or on all ranks if all pass their group."""
        self._planner = None

        def wait() -> None:
            self._wait()
            self._raise_failure()

        if group is None:
            wait()
        else:
            agree(group, "finish saving", wait)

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

    def _begin_folder(self, path: PathLike) -> _Destination:
        self._raise_failure()
        fs_path = FsPath.of(path)
        if not atomic_write.is_replaceable(fs_path):
            raise CheckpointError(formats.NOT_A_CHECKPOINT)
        # Renaming copies on a remote filesystem, so shards go straight to where they stay.
        in_place = not fs_path.is_local and not self._settled(fs_path).is_file()
        atomic = self._begin(AtomicWrite(fs_path, in_place=in_place))
        atomic.write_path.fs.makedirs(atomic.write_path.path, exist_ok=True)
        return _Destination(fs_path.url, atomic.token, in_place)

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

    @contextmanager
    def _abandoning(self, atomic: AtomicWrite | None, on: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except on:
            if atomic:
                atomic.discard()
                self._running.pop(atomic.token, None)
            raise

    def _write(
        self,
        checkpoint_io: CheckpointPlugin,
        storage_options: object,
        action: str,
        contents: dict[str, Any],
        atomic: AtomicWrite | None,
        url: PathLike,
        publish: Callable[[AtomicWrite], None],
    ) -> None:
        error = None
        try:
            checkpoint_io.plugin.save_checkpoint(
                trees.map_paths(contents, _compact), url, storage_options=storage_options
            )
        except Exception as raised:
            error = raised

        def finish() -> None:
            with self._abandoning(atomic, BaseException):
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


def _own_shards(sharded_optimizer: ShardedOptimizer | None, mesh: Mesh) -> list[ParamShard]:
    # Every rank asks, since that also refreshes its buckets. Only the first sharding group's shards are saved.
    shards = sharded_optimizer.param_shards() if sharded_optimizer is not None else []
    return shards if mesh.replicate_group.rank() == 0 else []


def _compact(_: Path, leaf: Any) -> object:
    """Keep a view of a flat bucket from taking the whole bucket into the file."""
    if isinstance(leaf, LazyTensor):
        return leaf.read()
    if type(leaf) not in (Tensor, nn.Parameter) or leaf.layout != torch.strided or is_absent(leaf):
        return leaf
    return leaf.detach().clone() if leaf.untyped_storage().nbytes() > leaf.nbytes else leaf
