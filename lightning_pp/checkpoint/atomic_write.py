"""Put a new checkpoint at a path in one step, so that a kill or a full disk leaves the old one whole.

It is written beside its path, on the same filesystem, and renamed. A folder cannot be renamed over another, so
every save gives its files new names: they join the old ones, and replacing the index switches over.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress

from lightning_pp.checkpoint.filesystem import INDEX, FsPath
from lightning_pp.errors import CheckpointError

_OUR_FILE = re.compile(r"(?:__\d+|trainer|index)_(\w+)\.(?:distcp|pt|tmp).*")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class AtomicWrite:
    """One save. The file, or the folder's files, are to be written at ``write_path``."""

    def __init__(self, target: FsPath, token: str | None = None, *, in_place: bool = False) -> None:
        self.target, self.token, self.in_place = target, token or uuid.uuid4().hex[:12], in_place
        self._prefix = f"{target.beside('saving').name}-"
        self._staging = target.parent / (self._prefix + self.token)
        self.write_path = target if in_place else self._staging / target.name

    def begin(self, running: Collection[str]) -> None:
        """Clear away what killed saves to this path left. ``running`` has the tokens of saves still under way."""
        parent, prefix = self.target.parent, self._prefix
        for name in parent.listing():
            if name.startswith(prefix) and name.removeprefix(prefix) not in running:
                (parent / name).delete()
        parent.fs.makedirs(self.write_path.parent.path, exist_ok=True)

    def publish_file(self) -> None:
        if not self.in_place:
            # Lightning's own writer swallows a PermissionError.
            if not self.write_path.exists():
                raise CheckpointError(f"nothing was written at {self.write_path.url}. Check the folder's permissions.")
            # A CheckpointIO may write further files beside the one that it was asked for.
            for name in self._staging.listing().keys() - {self.target.name}:
                (self._staging / name).move(self.target.parent / name)
            self.write_path.sync()
            self._replace_target(by_folder=self.write_path.is_folder())
        self._tidy()

    def publish_folder(self, index: bytes, running: Collection[str]) -> None:
        names = [name for name in self.write_path.listing() if name.startswith(trainer_file(self.token))]
        if not names:
            raise CheckpointError("the CheckpointIO wrote no file into the folder. Use state_dict_type='full'.")
        for name in names:
            (self.write_path / name).sync()
        pending = self.write_path / f"index_{self.token}.tmp"
        with pending.create() as stream:
            stream.write(index)
        if self.in_place or self.target.is_folder():
            if not self.in_place:
                for name in self.write_path.listing().keys() - {pending.name}:
                    (self.write_path / name).move(self.target / name)
            pending.move(self.target / INDEX)
            with suppress(OSError):
                for name in self.target.listing():
                    if (match := _OUR_FILE.fullmatch(name)) and match[1] != self.token and match[1] not in running:
                        (self.target / name).delete()
        else:
            pending.move(self.write_path / INDEX)
            self._replace_target(by_folder=True)
        self._tidy()

    def discard(self) -> None:
        with suppress(OSError):
            self._staging.delete()
            if not self.in_place:
                return
            if self.target.is_file():
                self.target.delete()
            names = [name for name in self.target.listing() if self.token in name]
            if names and not self._is_published():
                for name in names:
                    (self.target / name).delete()

    def _is_published(self) -> bool:
        index = self.target / INDEX
        return index.is_file() and self.token.encode() in index.fs.cat_file(index.path)

    def _replace_target(self, *, by_folder: bool) -> None:
        """A file and a folder cannot be renamed over each other. Unless they can be exchanged, see `current`."""
        if not (self.target.exists() if by_folder else self.target.is_folder()):
            self.write_path.move(self.target)
            return
        if self.target.is_local and _exchange(self.write_path.path, self.target.path):
            return
        aside = _aside(self.target)
        aside.parent.delete()
        aside.fs.makedirs(aside.parent.path, exist_ok=True)
        _transfer(self.target, aside)
        try:
            _transfer(self.write_path, self.target)
        except Exception:
            self.target.delete()
            _transfer(aside, self.target)
            raise

    def _tidy(self) -> None:
        with suppress(OSError):
            self._staging.delete()
            _aside(self.target).parent.delete()


def trainer_file(token: str) -> str:
    return f"trainer_{token}.pt"


def is_replaceable(fs_path: FsPath) -> bool:
    """False for a folder that holds something other than a checkpoint or the remains of one."""
    return not fs_path.is_folder() or fs_path.is_sharded() or all(map(_OUR_FILE.fullmatch, fs_path.listing()))


def has_our_files(fs_path: FsPath) -> bool:
    """Whether it is a sharded checkpoint, even a damaged one."""
    return any(map(_OUR_FILE.fullmatch, fs_path.listing()))


def current(fs_path: FsPath) -> FsPath:
    """Where the checkpoint for this path is: at the path, unless a change of form was interrupted."""
    if fs_path.is_file() or fs_path.is_sharded():
        return fs_path
    aside = _aside(fs_path)
    return aside if aside.is_file() or aside.is_sharded() else fs_path


def remove_folder(fs_path: FsPath, remove_trainer_file: Callable[[str], None]) -> None:
    _aside(fs_path).parent.delete()
    (fs_path / INDEX).delete()
    for name in fs_path.listing():
        if (match := _OUR_FILE.fullmatch(name)) and name.startswith(file := trainer_file(match[1])):
            remove_trainer_file((fs_path / file).url)
    fs_path.delete()


def _aside(fs_path: FsPath) -> FsPath:
    return fs_path.beside("replaced") / fs_path.name


def _transfer(source: FsPath, target: FsPath) -> None:
    if source.is_local or source.is_file():
        source.move(target)
        return
    # Remote folders move file by file: the index arrives last and leaves first, so one of the two is always whole.
    target.fs.makedirs(target.path, exist_ok=True)
    for name in sorted(source.listing(), key=lambda name: name == INDEX):
        source.fs.cp_file((source / name).path, (target / name).path)
    source.delete()


def _exchange(first: str, second: str) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
