"""The state of the host's generators is cached, and never out of date."""

import random

import numpy as np
import pytest

from lightning_pp.utils import rng

CHANGES = {
    "random": random.random,
    "gauss": lambda: random.gauss(0, 1),
    "seed": lambda: random.seed(random.getstate()[1][1] + 1),
    "numpy": np.random.rand,
    "numpy's normal": np.random.randn,
    "numpy's seed": lambda: np.random.seed(np.random.get_state()[1][1] // 2),
    "numpy's bit generator": lambda: np.random.set_bit_generator(np.random.MT19937(np.random.get_state()[1][1])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_shows_and_can_be_undone(change):
    for _ in range(4):  # Every second normal draw comes from a cache.
        before = rng.host_state()
        assert rng.host_state() is before
        CHANGES[change]()
        after, draws = rng.host_state(), (random.getstate(), repr(np.random.get_state()))
        assert after != before
        rng.set_host_state(before)
        assert rng.host_state() == before
        rng.set_host_state(after)
        assert (random.getstate(), repr(np.random.get_state())) == draws
