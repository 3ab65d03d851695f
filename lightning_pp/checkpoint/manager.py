"""The strategy's checkpoint methods: every rank calls them, and they succeed or raise on every rank."""

from __future__ import annotations

import weakref
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_pp.checkpoint import atomic_write, dcp_format, formats
from lightning_pp.checkpoint import optimizer_state as states
from lightning_pp.checkpoint.agreement import agree, describe, on_rank_zero, share, share_records
from lightning_pp.checkpoint.atomic_write import AtomicWrite
from lightning_pp.checkpoint.dcp_format import WrittenChunk
from lightning_pp.checkpoint.filesystem import FsPath
from lightning_pp.checkpoint.save_planner import SavePlanner
from lightning_pp.checkpoint.sharded_tensor import ShardedTensorSpec, gather
from lightning_pp.checkpoint.writer import CheckpointPlugin, Destination, PathLike, Request, Writer
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import CheckpointError, CheckpointNotFoundError
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.sharding.param_shard import ParamShard, ParamState, StateReader
from lightning_pp.tensors.placeholder import drop, is_placeholder
from lightning_pp.utils import trees
from lightning_pp.utils.profiling import Phase, phase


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
        self._resumed: dict[int, _Resumed] = {}  # By the optimizer's `id`.
        self._writer = Writer()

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
        resumed = self._resumed.get(id(optimizer))
        waiting = resumed.reader if resumed and resumed.optimizer() is optimizer else None
        shards = _own_shards(sharded_optimizer, mesh, optimizer)
        stepped = any(shard.has_stepped for shard in shards)
        if all(share(mesh.world_host, action, lambda: waiting is not None and not stepped)) and waiting:
            return states.pack(module, optimizer, {name: dict(state) for name, state in waiting.states.items()})
        self._resumed.pop(id(optimizer), None)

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
        writer, request = self._writer, Request(checkpoint_io, storage_options, action)

        if not self._sharded:
            whole = gather(specs, group, action)

            def write_file() -> None:
                contents = trees.replace(checkpoint, {keys: whole[spec] for keys, spec in plan.items()})
                writer.write_file(contents, path, request)

            on_rank_zero(group, action, write_file)
            return

        [to], *_ = share_records(group, action, Destination, lambda: [] if mesh.rank else [writer.begin_folder(path)])
        atomic = agree(group, action, lambda: AtomicWrite(FsPath.of(to.url), to.token, in_place=to.in_place))
        with writer.abandoning(None if mesh.rank else atomic, CheckpointError):
            write_shard = partial(dcp_format.write_shard, atomic.write_path, atomic.token, mesh.rank, specs)
            written = [chunk for chunks in share_records(group, action, WrittenChunk, write_shard) for chunk in chunks]

        def write_rest() -> None:
            with writer.abandoning(atomic, Exception):
                rest, named = formats.split(checkpoint, plan, written)
                remedy = "A sharded checkpoint needs a filesystem that all ranks share."
                dcp_format.require_files(atomic.write_path, written, remedy)
                index = dcp_format.encode_index(atomic.token, named, specs, written)
            writer.finish_folder(rest, index, atomic, request)

        on_rank_zero(group, action, write_rest)

    @phase(Phase.CHECKPOINT)
    def remove(self, path: PathLike, mesh: Mesh, checkpoint_io: CheckpointPlugin) -> None:
        action = f"remove the checkpoint {path}"

        on_rank_zero(mesh.world_host, action, lambda: self._writer.remove(path, checkpoint_io, action))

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
            try:
                return formats.read_whole(url, load_file)
            except FileNotFoundError as error:
                raise CheckpointNotFoundError(describe(error)) from error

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

    def load_optimizers(
        self, checkpoint: dict[str, Any], module: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[StateReader]:
        """Restore the groups' settings now, and give a reader for each one's state. The checks agree on all ranks."""
        self._resumed = {}
        try:
            if len(found := checkpoint["optimizer_states"]) != len(optimizers):
                raise CheckpointError(f"it has {len(found)} optimizers, and this run has {len(optimizers)}.")
            pairs = list(zip(found, optimizers, strict=True))
            readers = [states.SavedStates(states.unpack(saved, module, each), module) for saved, each in pairs]
            for (saved, optimizer), reader in zip(pairs, readers, strict=True):
                states.restore_settings(saved, optimizer)
                reader.show_in(optimizer)
                self._resumed[id(optimizer)] = _Resumed(weakref.ref(optimizer), reader)
        except Exception as error:
            raise CheckpointError(f"Cannot load the checkpoint's optimizer state: {describe(error)}") from error

        def read(key: int, reader: StateReader, shard: ParamShard) -> ParamState:
            self._resumed.pop(key, None)
            return reader(shard)

        return [partial(read, key, resumed.reader) for key, resumed in self._resumed.items()]

    @phase(Phase.CHECKPOINT)
    def teardown(self, group: ProcessGroup | None = None) -> None:
        """Wait for asynchronous saves. A failed one raises on rank 0, or on all ranks if all pass their group."""
        self._planner = None
        if group is None:
            self._writer.finish()
        else:
            agree(group, "finish saving", self._writer.finish)


def _own_shards(
    sharded_optimizer: ShardedOptimizer | None, mesh: Mesh, optimizer: Optimizer | None = None
) -> list[ParamShard]:
    # Every rank asks, since that also refreshes its buckets. Only the first sharding group's shards are saved.
    shards = sharded_optimizer.param_shards(optimizer) if sharded_optimizer is not None else []
    return shards if mesh.replicate_group.rank() == 0 else []
