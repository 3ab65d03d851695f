"""Compiles the device against the installed torch. The result is kept until the sources or torch change."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_pp"


class Unavailable(Exception):
    """This machine cannot have the fake device. The message says why."""


@functools.cache
def library_path() -> Path:
    """Builds the library if need be, in about 15 s. Processes that ask at the same time wait for one of them."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    torch = Path(spec.origin).parent
    compiler = os.environ.get("CXX", "g++")
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    if any((torch / "lib" / f"libtorch_{backend}.so").exists() for backend in ("cuda", "hip", "xpu")):
        raise Unavailable("it needs a CPU-only build of torch, and this one has a GPU backend of its own")

    sources = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h"), Path(__file__)])
    digest = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode())
    digest.update(b"".join(source.read_bytes() for source in sources))
    target = _CACHE / f"fake_cuda-{digest.hexdigest()[:16]}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _compile(compiler, torch, target)
    return target


def _compile(compiler: str, torch: Path, target: Path) -> None:
    if shutil.which(compiler) is None:
        raise Unavailable(f"it needs a C++20 compiler, and `{compiler}` was not found")
    unfinished = target.with_suffix(".tmp")
    command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", str(_SOURCES / "device.cpp"), "-o", str(unfinished)]
    command += ["-isystem", f"{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"it does not compile against this torch:\n{result.stderr[:3000]}")
    unfinished.rename(target)
