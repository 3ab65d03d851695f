"""The checks, as each rank runs them. Each returns whether it passed, and what it measured."""

from __future__ import annotations

import contextlib
import gc
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any
from unittest import mock

import lightning
import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from gpu_check.model import FullySharded, LanguageModel, Size
from gpu_check.training import Contender, Overflows, Rank, largest, update_error

Finding = tuple[bool, str]

# For the error of the update. A lost micro-batch or a stale weight gives far more.
_TOLERANCE = {"32-true": 1e-3, "16-mixed": 2e-2, "bf16-mixed": 1e-1}
_DELAY = 5_000_000  # In GPU cycles: a few milliseconds.
_WARM_UP = 5  # Steps.
_MIB = 2**20


def describe_machine(rank: Rank) -> tuple[int, str]:
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}"
    if not torch.cuda.is_available():
        return 0, software
    gpu, nccl = torch.cuda.get_device_properties(0), ".".join(map(str, torch.cuda.nccl.version()))
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("NCCL_", "TORCH_NCCL_"))]
    libraries = "which is no GPU" if rank.fake else f"CUDA {torch.version.cuda}, NCCL {nccl}"
    parts = [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)", libraries, software, *settings]
    return torch.cuda.device_count(), ", ".join(parts)


def _small(rank: Rank) -> Size:
    return Size(2 * rank.world, *((8, 2, 16, 4, 2) if rank.fake else (256, 4, 512, 128, 8)))


def _in_both_passes(model: LanguageModel, action: Callable[[], Any]) -> None:
    def on_backward(grad: Tensor) -> None:
        action()

    def on_forward(block: nn.Module, args: Any, output: Tensor) -> None:
        action()
        if output.requires_grad:
            output.register_hook(on_backward)

    for block in model.blocks:
        next(module for module in block.modules() if isinstance(module, nn.Linear)).register_forward_hook(on_forward)


@contextlib.contextmanager
def _slow_side_streams() -> Iterator[None]:
    """Each stream but the default one idles before it starts on what it has waited for."""
    wait_event = torch.cuda.Stream.wait_event

    def wait_and_idle(stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        wait_event(stream, event)
        if stream != torch.cuda.default_stream():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(_DELAY)

    with mock.patch.object(torch.cuda.Stream, "wait_event", wait_and_idle):
        yield


def _verdict(error: float, precision: str = "32-true") -> Finding:
    return error < _TOLERANCE[precision], f"update off by {error:.1e}, limit {_TOLERANCE[precision]:.0e}"


def parity(
    rank: Rank, options: dict[str, Any], precision: str = "32-true", resume: bool = False, slow: str = ""
) -> Finding:
    """Compare with plain PyTorch on whole batches. If one stream is `slow`, a missing wait for it shows."""
    make, overflows = partial(LanguageModel, _small(rank), rank.world, 6 if precision == "16-mixed" else 3), Overflows()
    options = {"bucket_cap_mb": 0.002 if rank.fake else 1, **options}
    if slow:  # The hooks that slow the compute stream would keep batches whole.
        options["num_microbatches"] = 2 * options["pipeline_parallel_size"]
    trainer, model = rank.trainer(options, precision=precision, callbacks=[overflows]), make()
    if slow == "compute":
        _in_both_passes(model, lambda: torch.cuda._sleep(_DELAY))
    with _slow_side_streams() if slow == "communication" else contextlib.nullcontext():
        trainer.fit(model)
    if resume:
        trainer.save_checkpoint("first.ckpt")
        trainer = rank.trainer(options, max_epochs=2)
        trainer.fit(make(), ckpt_path="first.ckpt")
    return _verdict(update_error(trainer, make(), overflows.steps), precision)


def hang(rank: Rank, options: dict[str, Any]) -> Finding:
    """Every pass synchronises the device, and each message has 64 MiB: a small one would fit NCCL's buffers."""
    size = Size(2 * rank.world, 8, 0, 16, 4, 2) if rank.fake else Size(2 * rank.world, 256, 0, 32, 2**16, 2)
    make, parts = partial(LanguageModel, size, rank.world, 2), size.rows * options["pipeline_parallel_size"]
    trainer, model = rank.trainer({"num_microbatches": parts, "bucket_cap_mb": 0.25, **options}), make()
    _in_both_passes(model, torch.cuda.synchronize)
    trainer.fit(model)
    return _verdict(update_error(trainer, make(), parts=size.rows * rank.world))


def error_on_one_rank(rank: Rank) -> Finding:
    """It has to end the others' waits. The process group is gone afterwards, so this runs last."""

    class Breaking(pl.Callback):
        def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
            if trainer.global_step == 2 and rank.index == rank.world - 1:
                raise ValueError("broken on purpose")

    try:
        trainer = rank.trainer({"pipeline_parallel_size": 1}, callbacks=[Breaking()])
        trainer.fit(LanguageModel(_small(rank), rank.world, 20))
    except (ValueError, RuntimeError) as error:
        if "broken on purpose" not in "\n".join([str(error), *getattr(error, "__notes__", [])]):
            raise
        return True, "every rank raised it"
    raise RuntimeError("the fit went on without the rank that had failed")


class _AtSteps(pl.Callback):
    """Calls `action` before the first steady step and before the last step, and keeps both results."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self.results: list[Any] = []
        self._action = action

    def on_fit_start(self, *_: Any) -> None:
        torch.cuda.synchronize()  # Lightning sets DDP up on a stream of its own, and does not wait for it.

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, index: int) -> None:
        if index in (_WARM_UP, trainer.num_training_batches - 1):
            self.results.append(self._action())


def host_syncs(rank: Rank) -> Finding:
    """In one steady step on whole batches."""
    places: SimpleQueue[str] = SimpleQueue()
    modes = iter(["warn", "default"])

    def note(message: Warning | str, category: type, filename: str, line: int, *_: Any) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            places.put(f"{os.path.basename(filename)}:{line}")

    window = _AtSteps(lambda: torch.cuda.set_sync_debug_mode(next(modes)))
    trainer = rank.trainer({"num_microbatches": 1}, precision="bf16-true", callbacks=[window])
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        trainer.fit(LanguageModel(_small(rank), rank.world, _WARM_UP + 2, adam=True))
    count, own = largest(places.qsize()), sorted({places.get() for _ in range(places.qsize())})
    return not count, f"{count:.0f} in a step" + (f"; rank 0's at {', '.join(own)}" if own else "")


def _measure(rank: Rank, contender: Contender, size: Size, steps: int, precision: str) -> tuple[float, float, float]:
    """The worst rank's seconds for a steady step, its peak bytes in the whole fit, and its growth between steps."""

    def read() -> tuple[float, int]:
        torch.cuda.synchronize()
        return time.perf_counter(), torch.cuda.memory_allocated()

    gc.collect()
    torch.cuda.set_device(rank.index)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, readings = torch.cuda.memory_allocated(), _AtSteps(read)
    kind = FullySharded if contender == "fsdp2" else LanguageModel
    trainer = rank.trainer(contender, precision=precision, callbacks=[readings])
    trainer.fit(kind(size, rank.world, _WARM_UP + steps + 1, adam=True))
    (started, early), (ended, late) = readings.results
    return (
        largest((ended - started) / steps),
        largest(torch.cuda.max_memory_allocated() - before),
        largest(late - early),
    )


def memory(rank: Rank, options: dict[str, Any]) -> Finding:
    """Where weights dominate, the peak is below DDP's, and nothing piles up from step to step."""
    size = Size(4 * rank.world, 128, 0, 16, 2, 1) if rank.fake else Size(16, 2048, 0, 512, 8, 2)
    options = {"bucket_cap_mb": 4 * size.width**2 / _MIB, **options}
    (_, peak, growth), (_, stock, _) = (_measure(rank, each, size, 2, "32-true") for each in (options, "ddp"))
    finding = f"peak {peak / _MIB:.1f} MiB, DDP {stock / _MIB:.1f} MiB; {growth / _MIB:+.1f} MiB in two steps"
    return peak < stock and growth < 0.01 * peak, finding


def speed(rank: Rank, strategy: Contender) -> Finding:
    """All contenders train the same model on the same global batch, in bf16 with float32 weights and AdamW."""
    size, steps = (_small(rank), 1) if rank.fake else (Size(16, 1024, 16, 8192, 512, 8), 10)
    seconds, peak, _ = _measure(rank, strategy, size, steps, "bf16-mixed")
    return True, f"{rank.world * size.rows * size.length / seconds:,.0f} tokens/s, peak {peak / _MIB:,.1f} MiB"
