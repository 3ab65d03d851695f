"""Random numbers. In a pipeline's steps, Python's and NumPy's must agree between the ranks, and torch's must differ."""

from __future__ import annotations

import array
import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

HostRngState = tuple[Any, ...]


def host_state() -> HostRngState:
    """The state of Python's and NumPy's global generators, as plain values."""
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    return version, array.array("I", words).tobytes(), gauss, name, keys.tobytes(), *rest  # type: ignore[attr-defined]


def set_host_state(state: HostRngState) -> None:
    version, words, gauss, name, keys, *rest = state
    random.setstate((version, tuple(array.array("I", words)), gauss))
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), *rest))  # type: ignore[arg-type]


class PrivateDraws:
    """A context with one micro-batch's own generators, for a step that draws in several stages and so out of turn."""

    def __init__(self) -> None:
        seed = random.getrandbits(32)
        outside = host_state()
        random.seed(seed)
        np.random.seed(seed)
        self._other = outside
        self._swap()

    def _swap(self, *_: object) -> None:
        current = host_state()
        set_host_state(self._other)
        self._other = current

    __enter__ = __exit__ = _swap


def _generators(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def torch_seeds(device: torch.device) -> list[int]:
    return [generator.initial_seed() for generator in _generators(device)]


def torch_states(device: torch.device) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in _generators(device)]


def set_torch_states(states: list[bytes], device: torch.device) -> None:
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@contextlib.contextmanager
def own_torch_stream(rank: int, step: Any, device: torch.device) -> Iterator[None]:
    """Give `rank` draws of its own for one step, derived from the user's seed. Rank 0 keeps the user's stream.

    The stream outside steps is left alone, so that code such as `random_split` still agrees between replicas.
    """
    if rank == 0:
        yield
        return
    states = torch_states(device)
    digest = hashlib.blake2b(b"".join([*states, repr((rank, step)).encode()]), digest_size=7).digest()
    for generator in _generators(device):
        generator.manual_seed(int.from_bytes(digest, "little"))
    try:
        yield
    finally:
        set_torch_states(states, device)
