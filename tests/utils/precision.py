"""Training at any precision under the strategy, and by plain PyTorch with fp32 master weights and a loss scale."""

import contextlib
import copy
import ctypes
import functools
import gc
import itertools
import platform
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision

from tests.utils import internals
from tests.utils.training import assert_same, fit, from_rank_zero, rows, split, weights

HALF = (torch.float16, torch.bfloat16)
PRECISIONS = ["32-true", "16-true", "bf16-true", "bf16-mixed", "16-mixed"]
# Several buckets even for a tiny model.
TINY_BUCKETS = 1500 / 2**20
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for the bytes in use")


def precision_flags(precision, accelerator="cpu"):
    """On CPU the Trainer turns "16-mixed" into "bf16-mixed", so that one is given as a plugin."""
    if (precision, accelerator) == ("16-mixed", "cpu"):
        return {"plugins": [MixedPrecision("16-mixed", "cpu")]}
    return {"precision": precision}


class Plain:
    """The optimizer updates `self.exact`. Gradients come from a rounded copy, one micro-batch at a time."""

    def __init__(self, model, precision="32-true", recast=None):
        model.log = lambda *args, **kwargs: None
        self.exact, self.working = model, copy.deepcopy(model)
        self.dtype = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32}[precision.split("-")[0]]
        self.mixed = precision.endswith("mixed")
        if precision in ("16-true", "bf16-true"):
            self.working.to(self.dtype)
        if recast:
            recast(self.working)
        self.pairs = list(zip(model.parameters(), self.working.parameters(), strict=True))
        for exact, working in self.pairs:
            exact.data = (exact if working.dtype in HALF and exact.requires_grad else working).data.float().clone()
        self.scales, self.norms, self.updates = [], [], 0

    @contextlib.contextmanager
    def _forward(self):
        torch.set_default_dtype(torch.float32 if self.mixed else self.dtype)
        try:
            with torch.autocast(self.exact.device.type, self.dtype) if self.mixed else contextlib.nullcontext():
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    def _add_gradients(self, part, index, factor):
        def convert(value):
            value = value.to(self.exact.device)
            return value.to(self.dtype) if value.is_floating_point() and not self.mixed else value

        part = {k: convert(v) for k, v in part.items()} if isinstance(part, dict) else [convert(v) for v in part]
        with self._forward():
            loss = self.working.training_step(part, index)
        (loss.float() * factor).backward()
        for exact, working in self.pairs:
            if working.grad is not None:
                exact.grad = working.grad.float() + (0 if exact.grad is None else exact.grad)
                working.grad = None

    def fit(self, batches, microbatches, replicas, accumulate=1, clip=None):
        configured = self.exact.configure_optimizers()
        optimizer = configured["optimizer"] if isinstance(configured, dict) else configured
        listed = {id(exact) for group in optimizer.param_groups for exact in group["params"]}
        for exact, working in self.pairs:
            if id(exact) not in listed:  # It is not trained, so it has no master weight.
                exact.data.copy_(working)
        scaled = self.dtype == torch.float16
        scale, steps = 2.0**16 if scaled else 1.0, len(batches) // replicas
        for start in range(0, steps, accumulate):
            for index, replica in itertools.product(range(start, min(start + accumulate, steps)), range(replicas)):
                batch = batches[index * replicas + replica]
                for part in split(batch, microbatches):
                    self._add_gradients(part, index, rows(part) / rows(batch) * scale / accumulate)
            gradients = [exact.grad.div_(scale * replicas) for exact, _ in self.pairs if exact.grad is not None]
            self.scales.append(scale)
            self.norms.append(torch.cat([gradient.flatten() for gradient in gradients]).norm().item())
            if scaled and not all(gradient.isfinite().all() for gradient in gradients):
                scale /= 2
            else:
                if clip:
                    clip(self.exact.parameters())
                optimizer.step()
                self.updates += 1
            if isinstance(configured, dict):
                configured["lr_scheduler"]["scheduler"].step()
            optimizer.zero_grad()
            for exact, working in self.pairs:
                working.data.copy_(exact)
        return self

    def weights(self):
        return {name: value.detach().to("cpu", copy=True) for name, value in self.exact.named_parameters()}


def engine_of(trainer):
    return internals.sharded_optimizer(trainer.lightning_module)


def exact_weights(trainer):
    """All parameters, with the master's value where there is one. Each must be its master, rounded."""
    rounded, model = {name: value.cpu() for name, value in weights(trainer).items()}, trainer.lightning_module
    dist.all_gather_object(parts := [None] * dist.get_world_size(), engine_of(trainer).full_masters())
    masters = {name: master for part in parts for name, master in part.items()}
    for name, master in masters.items():
        assert torch.equal(master.to(rounded[name].dtype), rounded[name]), name
    return {name: masters.get(name, rounded[name]).float() for name, _ in model.named_parameters()}


def seeded(make):
    pl.seed_everything(0, verbose=False)
    return make()


def train(make, batches, options, precision="32-true", **flags):
    options = {"num_microbatches": 2, "bucket_cap_mb": TINY_BUCKETS, "schedule": "1f1b", **options}
    return fit(seeded(make), batches, options, **precision_flags(precision, flags.get("accelerator", "cpu")), **flags)


def check(make, batches, options, precision="32-true", *, accumulate=1, clip=None, recast=None, **flags):
    """Train both ways and compare each rank's weights at fp32's resolution. Returns the Trainer and the plain run."""
    trainer = train(make, batches, options, precision, accumulate_grad_batches=accumulate, **flags)
    actual = exact_weights(trainer)

    def by_plain_pytorch():
        plain = Plain(seeded(make).to(trainer.strategy.root_device), precision, recast)
        initial = plain.weights()
        plain.fit(batches, options.get("num_microbatches", 2), trainer.strategy.data_parallel_size, accumulate, clip)
        return initial, plain.weights(), {"scales": plain.scales, "norms": plain.norms, "updates": plain.updates}

    initial, expected, history = from_rank_zero(by_plain_pytorch)
    assert_same(actual, expected, initial)
    return trainer, SimpleNamespace(**history)


def matches_plain(*args, **kwargs):
    """`check` as the function of a `launch`, which cannot return a Trainer. Returns the plain run."""
    return check(*args, **kwargs)[1]


def pairwise(**axes):
    """Few settings among which every two values of different axes occur together."""
    everything = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def pairs(setting):
        return set(itertools.combinations(setting.items(), 2))

    missing, chosen = set().union(*map(pairs, everything)), []
    while missing:
        chosen.append(max(everything, key=lambda setting: len(pairs(setting) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


class _HeapInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


@functools.cache
def _mallinfo():
    info = ctypes.CDLL(None).mallinfo2
    info.restype = _HeapInfo
    return info


def allocated():
    """The bytes that this process has allocated and not freed, as the C library counts them."""
    found = _mallinfo()()
    return found.mapped + found.used


def baseline():
    gc.collect()
    gc.freeze()  # Later collections need not go through all that is imported.
    return allocated()
