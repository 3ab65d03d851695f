"""Random numbers. In a pipeline's steps, Python's and NumPy's must agree between the ranks, and torch's must differ."""

from __future__ import annotations

import array
import contextlib
import ctypes
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

HostRngState = tuple[Any, ...]


def _memory_of(generator: object) -> memoryview:
    """A live view of an object's fields, behind the header with its reference count."""
    size = type(generator).__basicsize__ - object.__basicsize__
    return memoryview((ctypes.c_char * size).from_address(id(generator) + object.__basicsize__))


def _draws_show_in_memory() -> bool:
    """Whether these releases of Python and NumPy keep a generator's whole state in its objects."""
    ours, bits = random.Random(0), np.random.MT19937(0)
    theirs = np.random.RandomState(bits)
    theirs.standard_normal()  # The next one is only taken from a cache.
    for generator, draw in ((ours, ours.random), (theirs, theirs.standard_normal), (bits, theirs.random)):
        before = _memory_of(generator).tobytes()
        draw()
        if _memory_of(generator).tobytes() == before:
            return False
    return True


class _GlobalGenerators:
    """Their state is wanted around each call of a block. It is read again only if their memory has changed."""

    def __init__(self) -> None:
        self._python: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._numpy: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
        self._shows = _draws_show_in_memory()
        self._known: tuple[Any, HostRngState, list[memoryview], object] = (None, (), [], None)

    def state(self) -> HostRngState:
        seen, state, views, _ = self._known
        if self._shows and seen == (b"".join(views), self._python.gauss_next):
            return state
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        views = [_memory_of(generator) for generator in (self._python, self._numpy, bits)]
        seen = b"".join(views), self._python.gauss_next
        version, words, gauss = self._python.getstate()
        name, keys, *rest = self._numpy.get_state()
        state = version, array.array("I", words).tobytes(), gauss, name, keys.tobytes(), *rest
        self._known = seen, state, views, bits
        return state


host_state = _GlobalGenerators().state
"""The state of Python's and NumPy's global generators, as plain values."""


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
