"""A path on any fsspec filesystem, and the few operations that checkpoints need on it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

INDEX = ".metadata"
"""The file whose presence makes a folder a checkpoint."""


@dataclass(frozen=True)
class FsPath:
    """``path`` is what the filesystem object takes, and ``url`` is what anything else takes."""

    fs: AbstractFileSystem
    path: str
    url: str

    @classmethod
    def of(cls, url: str | os.PathLike[str]) -> FsPath:
        url = os.fspath(url).rstrip("/")
        fs, path = url_to_fs(url)
        return cls(fs, path, path if isinstance(fs, LocalFileSystem) else url)

    @classmethod
    def if_known(cls, url: str | os.PathLike[str]) -> FsPath | None:
        """None for a download link, and for a scheme that only a custom CheckpointIO understands."""
        with suppress(ValueError, ImportError):
            return None if os.fspath(url).startswith(("http://", "https://")) else cls.of(url)
        return None

    def __truediv__(self, name: str) -> FsPath:
        return FsPath(self.fs, f"{self.path}/{name}", f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> FsPath:
        return FsPath(self.fs, self.path.rpartition("/")[0] or "/", self.url.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def beside(self, purpose: str) -> FsPath:
        """A hidden sibling. It lacks this name, because Lightning finds `last` and `hpc` checkpoints by name."""
        return self.parent / f".{purpose}-{zlib.crc32(self.name.encode()):08x}"

    def exists(self) -> bool:
        return os.path.lexists(self.path) if self.is_local else self.fs.exists(self.path)

    def is_file(self) -> bool:
        return self.fs.isfile(self.path)

    def is_folder(self) -> bool:
        """Links do not count: saving over a link replaces the link, and spares what it points to."""
        return self.fs.isdir(self.path) and not (self.is_local and os.path.islink(self.path))

    def is_sharded(self) -> bool:
        return (self / INDEX).is_file()

    def listing(self) -> dict[str, int]:
        """Give the size of each entry by name, past any cache: other ranks write here too."""
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            entries = self.fs.ls(self.path, detail=True)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}
        return {}

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        self.fs.makedirs(self.parent.path, exist_ok=True)
        with self.fs.open(self.path, "wb") as stream:
            yield stream
        self.sync()

    def sync(self) -> None:
        """Put a local file on disk. Some filesystems report a full disk only now."""
        if self.is_local and os.path.isfile(self.path):
            with open(self.path, "r+b") as stream:
                os.fsync(stream.fileno())

    def move(self, target: FsPath) -> None:
        """Rename. A file replaces another in one step, locally and on object stores."""
        if self.is_local:
            os.replace(self.path, target.path)
        else:
            self.fs.mv(self.path, target.path, recursive=not self.is_file())

    def delete(self) -> None:
        # The index goes first, so that what an interruption leaves is not taken for a checkpoint.
        if self.is_folder() and self.is_sharded():
            self.fs.rm((self / INDEX).path)
        if self.exists():
            self.fs.rm(self.path, recursive=True)
