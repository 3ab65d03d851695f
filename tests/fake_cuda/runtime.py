"""The parts of `torch.cuda` that a CPU-only build lacks, on top of the device that `device.cpp` registers."""

from __future__ import annotations

import contextlib
import ctypes
import types
from collections.abc import Iterator
from typing import Any
from warnings import warn

import torch
from torch.types import Device

from tests.fake_cuda import nccl

_DEVICES = 8
_CUDA_TYPE = 1  # c10::DeviceType::CUDA
_sync_debug_mode = "default"


def _index(device: Device = None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _exchange_device(index: int) -> int:
    previous = _index()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return previous


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Stream:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event:
    """Gives a `torch.Event` itself, whose methods refuse a subclass."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        return torch.Event("cuda", enable_timing=enable_timing)


def _stream(stream_id: int, device: Device) -> Stream:
    return Stream(stream_id=stream_id, device_index=_index(device), device_type=_CUDA_TYPE)


def _current_stream(device: Device = None) -> Stream:
    return _stream(torch._C._accelerator_getStream(_index(device)).stream_id, device)


@contextlib.contextmanager
def _on_stream(stream: torch.Stream | None) -> Iterator[None]:
    previous = _current_stream()
    torch._C._accelerator_setStream(stream or previous)
    try:
        yield
    finally:
        torch._C._accelerator_setStream(previous)


def _synchronize(device: Device = None) -> None:
    nccl.finish_all()
    torch._C._accelerator_synchronizeDevice(_index(device))


def _properties(device: Device = None) -> types.SimpleNamespace:
    # Old enough that Inductor and the attention kernels expect nothing of it.
    return types.SimpleNamespace(name="Fake CUDA device", major=7, minor=0, total_memory=2**34, multi_processor_count=1)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _set_sync_debug_mode(mode: str) -> None:
    global _sync_debug_mode
    _sync_debug_mode = mode


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)
def _on_sync(cause: bytes) -> bool:
    """The host is about to wait for the device. Returns whether it may."""
    nccl.wait_for_queue()
    if _sync_debug_mode == "warn":
        warn(f"called a synchronizing CUDA operation: {cause.decode()}", stacklevel=2)
    return _sync_debug_mode != "error"


def _install_storages() -> None:
    """torch's own code for making and resizing a CUDA storage is compiled out."""
    host_new, host_resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return host_new(cls, *args, **kwargs)
        with nccl.unobserved():
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    def resize(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if self.device.type != "cuda":
            return host_resize(self, size)
        with nccl.unobserved():
            torch.ops.fake_cuda.resize_storage(torch.empty(0, dtype=torch.uint8, device=self.device).set_(self), size)
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize  # type: ignore[assignment]


def install(library: ctypes.CDLL) -> None:
    library.fake_cuda_allocated_bytes.restype = library.fake_cuda_peak_bytes.restype = ctypes.c_int64
    library.fake_cuda_teach_gloo()
    library.fake_cuda_observe_syncs(_on_sync)
    # The compiler needs different functions under different names.
    replacements = {
        "_initialized": True,
        "_lazy_init": _nothing,
        "is_available": lambda: True,
        "device_count": lambda: _DEVICES,
        "current_device": lambda: _index(),
        "set_device": lambda device: _exchange_device(_index(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": tuple(torch.ops.fake_cuda.default_generator(index) for index in range(_DEVICES)),
        "Stream": Stream,
        "Event": Event,
        "current_stream": _current_stream,
        "default_stream": lambda device=None: _stream(0, device),
        "set_stream": torch._C._accelerator_setStream,
        "stream": _on_stream,
        "synchronize": _synchronize,
        "is_current_stream_capturing": lambda: False,
        "_sleep": _nothing,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "empty_cache": _nothing,
        "memory_allocated": lambda device=None: library.fake_cuda_allocated_bytes(),
        "max_memory_allocated": lambda device=None: library.fake_cuda_peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: library.fake_cuda_reset_peak(),
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.graphs, torch.cuda.memory):
        vars(module).update({name: value for name, value in replacements.items() if name in vars(module)})
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch.accelerator.synchronize = lambda device=None: _synchronize(device)
    _install_storages()
