"""Write and read the files of a `torch.distributed.checkpoint` folder.

That package's own save and load unpickle what peers send and what the folder holds, and replace the index in two
steps, so its layout is produced here directly: each chunk is a `torch.save` blob at an offset in a rank's file, and
the index is a pickled `Metadata`. Every chunk is a box that is also one run of the flattened tensor.
"""

from __future__ import annotations

import io
import math
import pickle
import re
import weakref
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.checkpoint.filesystem import INDEX, FsPath
from lightning_pp.checkpoint.lazy_tensor import LazyTensor
from lightning_pp.checkpoint.sharded_tensor import ShardedTensorSpec
from lightning_pp.errors import CheckpointError
from lightning_pp.utils.torch_compat import dcp_storage_info

_HELD_OPEN = 256
DAMAGED = "The checkpoint is damaged or was copied in part: copy it again, or use an earlier one."


class Chunk(NamedTuple):
    """A box of a tensor, and where its bytes are."""

    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    offset: int
    length: int


class WrittenChunk(NamedTuple):
    """A `Chunk` as its writer reports it to rank 0."""

    spec_index: int
    checksum: int
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    offset: int
    length: int


class _IndexEntry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[Chunk]


Checksums = dict[str, dict[int, int]]
"""Each chunk's CRC-32, by file and offset."""


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cover elements ``start:stop`` of a flattened tensor, in order, with boxes given as (corner, sizes)."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            yield from (((index, *corner), (1, *sizes)) for corner, sizes in boxes(shape[1:], inside, end))
            start = index * row + end


def write_shard(folder: FsPath, token: str, rank: int, specs: Sequence[ShardedTensorSpec]) -> list[WrittenChunk]:
    """Write this rank's parts to one file."""
    parts = [(i, s, part) for i, s in enumerate(specs) for part in s.parts if part.rank == rank]
    if not parts:
        return []
    file, offset, written = f"__{rank}_{token}.distcp", 0, []
    with (folder / file).create() as stream:
        for index, spec, part in parts:
            flat = spec.flat(part)
            for start, stop in spec.chunks(part):
                for corner, sizes in boxes(spec.shape, start, stop):
                    box = flat[start - part.start :][: math.prod(sizes)]
                    start += len(box)
                    blob = io.BytesIO()
                    # A view would be saved with the whole bucket that it looks into.
                    torch.save(box.to("cpu", copy=True).view(sizes), blob)
                    data = blob.getbuffer()
                    stream.write(data)
                    written.append(WrittenChunk(index, zlib.crc32(data), corner, sizes, file, offset, len(data)))
                    offset += len(data)
    return written


def encode_index(
    token: str, named: dict[str, ShardedTensorSpec], specs: list[ShardedTensorSpec], written: list[WrittenChunk]
) -> bytes:
    """The index of what `write_shard` has written for `specs`. Tied weights are several names for one spec."""
    # The import takes about a second, and only sharded saves need it.
    from torch.distributed.checkpoint import metadata as dcp

    chunks: dict[ShardedTensorSpec, list[WrittenChunk]] = {spec: [] for spec in specs}
    for chunk in written:
        chunks[specs[chunk.spec_index]].append(chunk)
    entries: dict[str, Any] = {}
    storage = {}
    for name, spec in named.items():
        layout = [dcp.ChunkStorageMetadata(torch.Size(c.corner), torch.Size(c.sizes)) for c in chunks[spec]]
        entries[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(spec.dtype), torch.Size(spec.shape), layout)
        for index, c in enumerate(chunks[spec]):
            storage[dcp.MetadataIndex(name, c.corner, index)] = dcp_storage_info(c.file, c.offset, c.length)
    meta = dcp.StorageMeta(save_id=token)
    return pickle.dumps(dcp.Metadata(entries, {}, storage, meta, version="1.0.0"), protocol=4)


class _Record:
    """Takes the place of each class in the index: reading runs no code, and outlives changes to those classes."""

    state: Any

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        inert = {("torch.serialization", "_get_layout"), ("builtins", "getattr")}
        if module.startswith("torch.distributed.checkpoint.") or (module, name) in inert:
            return _Record
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class ShardReader:
    """The tensors of a folder. Construction reads the index, and `open` must be called before a tensor is read."""

    def __init__(self, folder: FsPath) -> None:
        self.folder = folder
        self._checksums: Checksums = {}
        self._streams: dict[str, IO[bytes]] = {}
        data = folder.fs.cat_file((folder / INDEX).path)
        try:
            index = _IndexUnpickler(io.BytesIO(data)).load().state
            self.token: str = index["storage_meta"].state["save_id"]
            if not re.fullmatch("[0-9a-f]+", self.token):
                raise ValueError("another program wrote it")
            where = {(k.state["fqn"], tuple(k.state["offset"])): v.state for k, v in index["storage_data"].items()}
            self._tensors: dict[str, _IndexEntry] = {}
            for name, entry in index["state_dict_metadata"].items():
                chunks = []
                for box in entry.state["chunks"]:
                    corner, sizes = tuple(box.state["offsets"]), tuple(box.state["sizes"])
                    at = where[name, corner]
                    chunks.append(Chunk(corner, sizes, at["relative_path"], at["offset"], at["length"]))
                dtype = entry.state["properties"].state[0]
                self._tensors[name] = _IndexEntry(tuple(entry.state["size"]), dtype, chunks)
        except Exception as error:
            raise CheckpointError(
                f"its index {INDEX} is damaged, or is not one that this version of lightning_pp writes ({error})."
            ) from error

    def open(self, checksums: Checksums) -> None:
        self._checksums = checksums
        chunks = [chunk for entry in self._tensors.values() for chunk in entry.chunks]
        require_files(self.folder, chunks, DAMAGED)
        files = {chunk.file for chunk in chunks}
        # An open local file stays readable when a later save replaces the checkpoint.
        if self.folder.is_local and len(files) <= _HELD_OPEN:
            for file in files:
                stream = self._streams[file] = open((self.folder / file).path, "rb")  # noqa: SIM115
                weakref.finalize(self, stream.close)

    def tensor(self, name: str) -> LazyTensor:
        if name not in self._tensors:
            raise CheckpointError(f"its index lacks `{name}`. {DAMAGED}")
        shape, dtype, chunks = self._tensors[name]
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
            raise CheckpointError(f"its index lacks a part of `{name}`. {DAMAGED}")
        return LazyTensor(shape, dtype, partial(self._read, name), tuple(chunks) or name)

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        shape, dtype, chunks = self._tensors[name]
        result = torch.empty(stop - start, dtype=dtype, device="cpu")
        for chunk in chunks:
            first = sum(index * math.prod(shape[dim + 1 :]) for dim, index in enumerate(chunk.corner))
            low, high = max(start, first), min(stop, first + math.prod(chunk.sizes))
            if low < high:
                result[low - start : high - start] = self._load(name, chunk).view(-1)[low - first : high - first]
        return result

    def _load(self, name: str, chunk: Chunk) -> Tensor:
        file = self.folder / chunk.file
        try:
            if stream := self._streams.get(chunk.file):
                stream.seek(chunk.offset)
                data = stream.read(chunk.length)
            else:
                data = file.fs.cat_file(file.path, start=chunk.offset, end=chunk.offset + chunk.length)
        except OSError as error:
            raise CheckpointError(f"`{name}` cannot be read from {file.url}: {error}") from error
        if zlib.crc32(data) != self._checksums.get(chunk.file, {}).get(chunk.offset):
            raise CheckpointError(f"`{name}` in {file.url} fails its checksum. {DAMAGED}")
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def require_files(folder: FsPath, chunks: Sequence[Chunk | WrittenChunk], remedy: str) -> None:
    sizes = folder.listing()
    for chunk in chunks:
        if chunk.file not in sizes:
            raise CheckpointError(f"the shard {chunk.file} is missing. {remedy}")
        if sizes[chunk.file] < chunk.offset + chunk.length:
            raise CheckpointError(f"the shard {chunk.file} is truncated. {remedy}")
