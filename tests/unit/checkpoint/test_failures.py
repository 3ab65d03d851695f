"""Interrupted saves and damaged checkpoints: nothing is lost, and every rank is told the cause."""

import errno
import itertools
import os
import pickle
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_pp.checkpoint import atomic_write, consolidate
from lightning_pp.checkpoint.manager import CheckpointManager
from lightning_pp.errors import CheckpointError
from lightning_pp.strategy.lightning_compat import CheckpointIOView
from tests.utils.checkpoint_fakes import Rank, assert_same, mesh_of, plain_checkpoint
from tests.utils.harness import launch

FORMS = ["full", "sharded"]


class DirectIO(CheckpointIO):
    """Writes in place, with no care for interruptions."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with fsspec.open(path, "wb") as stream:
            torch.save(checkpoint, stream)

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        with fsspec.open(path, "rb") as stream:
            return torch.load(stream, weights_only=weights_only)

    def remove_checkpoint(self, path):
        os.remove(path)


def put(form, step, path, mesh, io=None):
    checkpoint = {"global_step": step, "state_dict": {"w": torch.full((3,), step)}}
    CheckpointManager(form).save(checkpoint, path, mesh, CheckpointIOView(io or TorchCheckpointIO()), None, {})


def step_at(path, mesh):
    checkpoint = CheckpointManager("full").load(path, mesh.world_host, CheckpointIOView(TorchCheckpointIO()), True)
    assert checkpoint["state_dict"]["w"].tolist() == [checkpoint["global_step"]] * 3
    return checkpoint["global_step"]


def _interrupt_everywhere():
    """Before each operation on the filesystem, look at what a kill would leave; then fail each one in turn."""
    mesh, watcher = mesh_of(1), []
    events = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}

    def audit(event, _):
        if event in events and watcher:
            watch = watcher.pop()
            try:
                watch()
            finally:
                watcher.append(watch)

    def save_watched(watch, *args):
        watcher.append(watch)
        try:
            put(*args)
        finally:
            watcher.clear()

    sys.addaudithook(audit)
    exchanges = [atomic_write._exchange, lambda *_: False]
    for old, new, io, atomic_write._exchange in itertools.product(FORMS, FORMS, [None, DirectIO()], exchanges):
        if atomic_write._exchange is exchanges[1] and (old == new or io):
            continue
        put(old, 1, "d/last.ckpt", mesh)
        seen = []
        save_watched(lambda seen=seen: seen.append(step_at("d/last.ckpt", mesh)), new, 2, "d/last.ckpt", mesh, io)
        assert seen == sorted(seen) and set(seen) == {1, 2}
        assert os.listdir("d") == ["last.ckpt"] and (new == "full" or len(os.listdir("d/last.ckpt")) == 3)

        for failing in range(len(seen)):

            def full_disk(counter=itertools.count(), failing=failing):  # noqa: B008
                if next(counter) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")

            put(old, 1, "d/last.ckpt", mesh)
            try:
                save_watched(full_disk, new, 2, "d/last.ckpt", mesh, io)
            except CheckpointError:
                assert step_at("d/last.ckpt", mesh) == 1, (old, new, failing)
            else:
                assert step_at("d/last.ckpt", mesh) == 2

    for form in FORMS:
        path = f"new/{form}.ckpt"
        save_watched(lambda path=path: os.path.exists(path) and step_at(path, mesh), form, 1, path, mesh)


def test_the_previous_checkpoint_is_whole_at_every_point_of_a_save():
    launch(1, _interrupt_everywhere)


def _full_disk():
    mesh = mesh_of(2)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for form, victim in [("full", 0), ("sharded", 0), ("sharded", 1)]:
        Rank(mesh, form).save("d/a.ckpt")
        if mesh.rank == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        with pytest.raises(CheckpointError, match=f"on rank {victim}.*File too large"):
            Rank(mesh, form, steps=3).save("d/a.ckpt")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        Rank(mesh, form, steps=0).assert_resumes("d/a.ckpt", Rank(mesh, form))
        assert os.listdir("d") == ["a.ckpt"]

        with pytest.raises(CheckpointError, match="something other than a checkpoint"):
            Rank(mesh, form).save("d")
        with pytest.raises(CheckpointError, match="lambda"):
            Rank(mesh, form).save("d/a.ckpt", lambda checkpoint: checkpoint.update(f=lambda: 0))


def test_a_failed_write_on_one_rank_raises_on_all():
    launch(2, _full_disk)


def _killed(folder, form):
    class Killing(DirectIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)

    mesh = mesh_of(1)
    put(form, 1, folder / "last.ckpt", mesh)
    put(form, 2, folder / "last.ckpt", mesh, Killing())


def _after_the_kill(folder, form):
    mesh = mesh_of(1)
    assert step_at(folder / "last.ckpt", mesh) == 1
    assert len(os.listdir(folder)) == 2
    put(form, 3, folder / "last.ckpt", mesh)
    assert os.listdir(folder) == ["last.ckpt"]


@pytest.mark.parametrize("form", FORMS)
def test_the_next_save_clears_what_a_kill_left(tmp_path, form):
    assert launch(1, _killed, tmp_path, form, may_fail=True)[0].kind == "died"
    launch(1, _after_the_kill, tmp_path, form)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def _damaged():
    def one(path, pattern):
        return next(path.glob(pattern))

    def halve(file):
        os.truncate(file, file.stat().st_size // 2)

    def flip(file):
        data = bytearray(file.read_bytes())
        data[700] ^= 1
        file.write_bytes(data)

    def newer(file):
        torch.save({**torch.load(file), "lightning_pp": {"version": 2}}, file)

    mesh = mesh_of(2)
    for form in FORMS:
        Rank(mesh, form).save(form)
    cases = [
        ("full", halve, "truncated"),
        ("full", lambda path: path.write_bytes(b""), "truncated"),
        ("full", os.remove, "not found"),
        ("full", newer, "version 2 is newer"),
        ("full", lambda path: torch.save({"x": Payload()}, path), "weights_only"),
        ("full", lambda path: shutil.copy(one(Path("sharded"), "trainer*"), path), "folder's path"),
        ("sharded", lambda path: os.remove(one(path, "__1_*")), "shard __1_.* is missing"),
        ("sharded", lambda path: halve(one(path, "__1_*")), "shard __1_.* is truncated"),
        ("sharded", lambda path: flip(one(path, "__1_*")), "rank 1.*checksum"),
        ("sharded", lambda path: os.remove(one(path, "trainer*")), "trainer_.* is missing"),
        ("sharded", lambda path: halve(one(path, "trainer*")), "truncated"),
        ("sharded", lambda path: newer(one(path, "trainer*")), "version 2 is newer"),
        ("sharded", lambda path: os.remove(path / ".metadata"), "no index"),
        ("sharded", lambda path: halve(path / ".metadata"), "index .metadata is damaged"),
        ("sharded", lambda path: (path / ".metadata").write_bytes(pickle.dumps(Payload())), "refers to .*mkdir"),
    ]
    for index, (form, damage, message) in enumerate(cases):
        path = Path(f"{index}.ckpt")
        if mesh.rank == 0:
            (shutil.copy if form == "full" else shutil.copytree)(form, path)
            damage(path)
        dist.barrier()
        with pytest.raises(CheckpointError, match=f"(?s){message}"):
            Rank(mesh, form, steps=0).load(path)
        if form == "sharded":
            with pytest.raises(CheckpointError, match=f"(?s){message.removeprefix('rank 1')}"):
                consolidate(path, "out.ckpt")
    assert not os.path.exists("executed") and not os.path.exists("out.ckpt")

    Rank(mesh, "full", steps=3).save("later")
    with pytest.raises(CheckpointError, match="same checkpoint"):
        Rank(mesh, "full").read(["full", "later"][mesh.rank])
    for source, message in [("full", "is a file"), ("absent", "does not exist")]:
        with pytest.raises(CheckpointError, match=message):
            consolidate(source, "out.ckpt")


def test_damage_is_named_on_every_rank():
    launch(2, _damaged)


class GatedIO(TorchCheckpointIO):
    def __init__(self):
        self.gate, self.broken = threading.Event(), False

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.gate.wait(60)
        if self.broken:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().save_checkpoint(checkpoint, path, storage_options)


def _asynchronous(form):
    mesh, inner = mesh_of(2), GatedIO()
    Rank(mesh, form, steps=1).save("d/old.ckpt")
    rank = Rank(mesh, form, io=AsyncCheckpointIO(inner))

    inner.broken = True
    rank.save("d/new.ckpt")
    rank.checkpoints.remove("d/old.ckpt", mesh, CheckpointIOView(rank.io))
    inner.gate.set()
    with pytest.raises(CheckpointError, match=r"new\.ckpt in the background.*No space"):
        rank.checkpoints.teardown(mesh.world_host)
    assert os.listdir("d") == ["old.ckpt"]

    inner.broken = False
    inner.gate.clear()
    rank.save("d/new.ckpt")
    rank.checkpoints.remove("d/old.ckpt", mesh, CheckpointIOView(rank.io))
    for shard in rank.param_shards():
        shard.master.zero_()
    assert os.path.exists("d/old.ckpt") and not os.path.exists("d/new.ckpt")
    dist.barrier()
    inner.gate.set()
    assert_same(rank.read("d/new.ckpt"), plain_checkpoint())
    assert os.listdir("d") == ["new.ckpt"]

    rank.io = AsyncCheckpointIO(TorchCheckpointIO())
    for rank.steps in (5, 6, 7):
        rank.save("d/new.ckpt")
    rank.io.teardown()
    assert rank.read("d/new.ckpt")["global_step"] == 7


@pytest.mark.parametrize("form", FORMS)
def test_an_asynchronous_save_comes_before_the_removal_that_follows_it(form):
    launch(2, _asynchronous, form)


def _elsewhere():
    mesh, memory = mesh_of(1), fsspec.filesystem("memory")
    for step, form in enumerate(["full", "full", "sharded", "sharded", "full", "sharded"]):
        put(form, step, "memory://runs/last.ckpt", mesh)
        assert step_at("memory://runs/last.ckpt", mesh) == step
        assert len(memory.find("/runs")) == (1 if form == "full" else 3)
    consolidate("memory://runs/last.ckpt", "memory://other/a.ckpt")
    assert step_at("memory://other/a.ckpt", mesh) == 5
    CheckpointManager("full").remove("memory://runs/last.ckpt", mesh, CheckpointIOView(TorchCheckpointIO()))
    assert not memory.find("/runs")

    for form in FORMS:
        put("sharded", 1, f"file://{os.getcwd()}/best [1].ckpt", mesh)
        os.symlink("best [1].ckpt", link := f"{form}.ckpt")
        assert step_at(link, mesh) == 1
        put(form, 2, link, mesh)
        assert (step_at("best [1].ckpt", mesh), step_at(link, mesh)) == (1, 2)
    os.symlink("best [1].ckpt", "link.ckpt")
    CheckpointManager("full").remove("link.ckpt", mesh, CheckpointIOView(TorchCheckpointIO()))
    consolidate("best [1].ckpt", "best [1].ckpt")
    assert os.path.isfile("best [1].ckpt") and step_at("best [1].ckpt", mesh) == 1

    class Database(CheckpointIO, dict):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self[path] = checkpoint

        def load_checkpoint(self, path, weights_only=None):
            return self[path]

        remove_checkpoint = dict.pop

    for path in ["database://a", "plain.ckpt"]:
        put("full", 4, path, mesh, io := Database(version=1))
        assert CheckpointManager("full").load(path, mesh.world_host, CheckpointIOView(io), True)["global_step"] == 4


def test_fsspec_paths_links_and_a_custom_store():
    launch(1, _elsewhere)
