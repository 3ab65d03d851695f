"""What a job takes from the thread that assigns it, and what it leaves there."""

import contextlib

import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_pp.replay.coroutine import Environment, Pool


def run(*jobs):
    with contextlib.closing(Pool()) as pool:
        for job in jobs:
            pool.use(Environment(torch.device("cpu")))
            pool.assign(lambda _, job=job: job()).resume()


def test_the_default_device_goes_to_the_job_and_back():
    found = []

    def look():
        found.append(torch.empty(0).device.type)

    with torch.device("meta"):
        run(look)
    try:
        run(look, lambda: torch.set_default_device("meta"), look)
        look()
    finally:
        torch.set_default_device(None)
    look()
    assert found == ["meta", "cpu", "meta", "meta", "cpu"]


def test_dispatch_modes_and_hooks_for_saved_tensors_go_to_the_job():
    square, saved = torch.ones(2, 2, requires_grad=True), []
    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        run(lambda: square @ square)
    assert (counter.get_total_flops(), len(saved)) == (16, 2)
