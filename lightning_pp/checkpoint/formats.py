"""What a checkpoint holds, in either form. Whatever version 1 means here must stay readable for good."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import torch

from lightning_pp.checkpoint import atomic_write
from lightning_pp.checkpoint.agreement import describe
from lightning_pp.checkpoint.dcp_format import DAMAGED, Checksums, ShardReader, WrittenChunk
from lightning_pp.checkpoint.filesystem import INDEX, FsPath
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import ShardedTensorSpec
from lightning_pp.errors import CheckpointError
from lightning_pp.utils import trees
from lightning_pp.utils.trees import Path

KEY = "lightning_pp"
VERSION = 1
MARK = "lightning_pp.tensor:"
"""Followed by a name in the folder's index, this string takes a tensor's place in the trainer file."""

NOT_A_CHECKPOINT = "it is a folder that holds something other than a checkpoint. Choose another path."


def stamp(checkpoint: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    return {**checkpoint, KEY: {"version": VERSION, "extra": extra}}


def split(
    checkpoint: dict[str, Any], plan: dict[Path, ShardedTensorSpec], written: list[WrittenChunk]
) -> tuple[dict[str, Any], dict[str, ShardedTensorSpec]]:
    """Give the trainer file's contents, in which marks replace the planned tensors, and the name that each mark has."""
    named: dict[str, ShardedTensorSpec] = {}
    marks = {}
    for keys, spec in plan.items():
        name = trees.dotted(keys)
        while name in named:
            name += "_"
        named[name], marks[keys] = spec, MARK + name
    checksums: Checksums = {}
    for chunk in written:
        checksums.setdefault(chunk.file, {})[chunk.offset] = chunk.checksum
    rest = trees.replace(checkpoint, marks)
    return {**rest, KEY: {**rest[KEY], "checksums": checksums}}, named


def read_file(url: str, load: Callable[[str], object]) -> dict[str, Any]:
    try:
        checkpoint = load(url)
    except Exception as error:
        # torch's message for a refused class names the remedy itself.
        refused = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        if refused or isinstance(error, FileNotFoundError | PermissionError | MemoryError) or "mmap" in str(error):
            raise
        raise CheckpointError(f"{url} is truncated, damaged or no checkpoint ({describe(error)}).") from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"it holds a {type(checkpoint).__name__}, not a Lightning checkpoint.")
    version = checkpoint.get(KEY, {}).get("version", VERSION)
    if not isinstance(version, int) or version > VERSION:
        raise CheckpointError(
            f"its format version {version} is newer than version {VERSION}, which this release reads. "
            "Upgrade lightning-pp."
        )
    return checkpoint


def read_whole(url: str, load: Callable[[str], object]) -> dict[str, Any]:
    checkpoint = read_file(url, load)
    if "checksums" in checkpoint.get(KEY, {}):
        raise CheckpointError("it is one file of a sharded checkpoint. Give the folder's path.")
    if checkpoint and all(
        isinstance(value, torch.Tensor) for key, value in checkpoint.items() if "_extra_state" not in str(key)
    ):
        raise CheckpointError(
            "it is a bare state dict, not a Lightning checkpoint. Leave out `ckpt_path`, and load it beforehand with "
            "`model.load_state_dict(torch.load(path))`."
        )
    return checkpoint


def read_folder(folder: FsPath, load: Callable[[str], object]) -> dict[str, Any]:
    """Give the checkpoint with a `LazyTensor` for each tensor in the shards."""
    if not folder.is_sharded():
        raise CheckpointError(f"the folder has no index ({INDEX}): it is no checkpoint, or a copy missed that file.")
    reader = ShardReader(folder)
    file = folder / atomic_write.trainer_file(reader.token)
    try:
        checkpoint = read_file(file.url, load)
    except FileNotFoundError as error:
        raise CheckpointError(f"the file {file.name} is missing. {DAMAGED}") from error
    reader.open(checkpoint[KEY].pop("checksums"))

    def link(_: Path, leaf: object) -> object:
        return reader.tensor(leaf.removeprefix(MARK)) if isinstance(leaf, str) and leaf.startswith(MARK) else leaf

    return trees.map_paths(checkpoint, link)


def read_tensors(checkpoint: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Put its value in each `LazyTensor`'s place. Tied keys share one."""
    values: dict[Hashable, torch.Tensor] = {}

    def read(_: Path, leaf: object) -> object:
        if not isinstance(leaf, LazyTensor):
            return leaf
        if leaf.origin not in values:
            values[leaf.origin] = leaf.read().to(device)
        return values[leaf.origin]

    return trees.map_paths(checkpoint, read)


def consolidate(
    source: str | os.PathLike[str], destination: str | os.PathLike[str], *, weights_only: bool = True
) -> None:
    """Turn a sharded checkpoint into an ordinary Lightning file, in this process, which needs memory for all of it.

    ``weights_only=False`` unpickles arbitrary objects, such as hyperparameters: use it on trusted checkpoints only.
    """

    def load(url: str) -> object:
        fs_path = FsPath.of(url)
        with fs_path.fs.open(fs_path.path, "rb") as stream:
            return torch.load(stream, map_location="cpu", weights_only=weights_only)

    try:
        folder, target = atomic_write.current(FsPath.of(source)), FsPath.of(destination)
        if not folder.exists():
            raise CheckpointError("it does not exist.")
        if folder.is_file():
            raise CheckpointError("it is a file, not a sharded folder. A full checkpoint is ordinary already.")
        if not atomic_write.is_replaceable(target):
            raise CheckpointError(f"{target.url}: {NOT_A_CHECKPOINT}")
        checkpoint = read_tensors(read_folder(folder, load), torch.device("cpu"))
        atomic = atomic_write.AtomicWrite(target)
        try:
            atomic.begin(())
            with atomic.write_path.create() as stream:
                torch.save(checkpoint, stream)
            atomic.publish_file()
        except BaseException:
            atomic.discard()
            raise
    except Exception as error:
        raise CheckpointError(f"Cannot consolidate {os.fspath(source)}: {describe(error)}") from error
