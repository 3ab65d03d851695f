"""What surrounds the user's hooks under a pipeline: they can read any weight, and all ranks draw the same numbers."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.engine.engine import Engine
from lightning_pp.engine.weight_reader import WeightReader
from lightning_pp.multibatch.hook_writes import HookWrites
from lightning_pp.partition.replaced_buffers import ReplacedBuffers
from lightning_pp.pipeline.broadcast import broadcast
from lightning_pp.strategy import lightning_compat
from lightning_pp.tensors.held import HeldTensors
from lightning_pp.tensors.placeholder import fetched
from lightning_pp.utils import rng

# The ranks of a pipeline do not always call these together.
_UNSHARED = ("on_exception", "_batch_transfer")
_EVALUATION_BATCHES = ("on_validation_batch", "on_test_batch", "on_predict_batch")
_EPOCH_ENDS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


def held_tensors(model: Any, trainer: Any) -> HeldTensors:
    """Those of the module, and of the Trainer's callbacks."""

    def roots() -> dict[str, object]:
        found, seen = {"self": model}, Counter[str]()
        for callback in trainer.callbacks if trainer is not None else ():
            name = type(callback).__name__
            found[f"{name}[{seen[name]}]" if seen[name] else name] = callback
            seen[name] += 1
        return found

    package = lightning_compat.package_of(model)
    return HeldTensors(roots, (package.Trainer, package.loggers.Logger, package.LightningDataModule, DeviceMesh))


class Hooks:
    """For one run. Making it is collective, and patches Lightning until the run's last hook."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._mesh, self._transport = trainer, engine.mesh, engine.runtime.transport
        self._reader = WeightReader(engine.model, self._transport, held_tensors(engine.model.module, trainer))
        self._per_rank, self._uneven = engine.model.dims.lanes > 1, False
        own = [hook for hook in lightning_compat.users_hooks(trainer) if not hook[1].endswith(_UNSHARED)]
        self._hooks = {hook for hooks in all_gather_values(own, self._mesh.world_host) for hook in hooks}
        self._distributed, self._runtime = engine.model.distributed, engine.runtime
        self._open = contextlib.ExitStack()
        self._writes: HookWrites | None = None
        self._buffers = ReplacedBuffers(engine.model.model_blocks)
        self._patches = lightning_compat.surround_hooks(trainer, self._around, partial(fetched, action="`self.log`"))

    def tell(self, writes: HookWrites) -> None:
        """Of each hook from now on."""
        self._writes = writes

    def start_loop(self, *, uneven: bool) -> None:
        """If the ranks of the pipeline may have `uneven` numbers of batches, they cannot meet in the batches' hooks."""
        self._uneven = uneven

    def close(self, *, failed: bool) -> None:
        """At the strategy's teardown. Unless the run has `failed`, the last hooks are still to come."""
        if failed or not self._hooks:
            self._patches.undo()

    @contextlib.contextmanager
    def _around(self, owner: str, hook: str) -> Iterator[None]:
        if (owner, hook) == ("module", "teardown"):  # The last hook.
            self._patches.undo()
        apart = self._uneven and hook.startswith(_EVALUATION_BATCHES)
        if (owner, hook) not in self._hooks or apart or self._reader.is_open or not self._distributed.usable:
            alone = apart and (owner, hook) in self._hooks
            with self._writes.refusing(hook) if alone and self._writes else contextlib.nullcontext():
                yield
            self._join_epoch_reduction(hook)
            return
        with self._connected(), self._open:
            self._enter(hook)
            yield
            self._join_epoch_reduction(hook)

    def _join_epoch_reduction(self, hook: str) -> None:
        """One rank, or its progress bar, may have read the epoch's logged values, and be waiting to reduce them.

        Under DDP the others join it after the epoch's last hook, but here they would wait for it in that hook.
        """
        if self._per_rank and hook in _EPOCH_ENDS and any(name == hook for _, name in self._hooks):
            were_read = lightning_compat.compute_epoch_values(self._trainer)
            if not any_rank([were_read], self._mesh.world_host)[0]:  # A later hook may still update a metric.
                lightning_compat.forget_epoch_values(self._trainer)

    def _enter(self, hook: str) -> None:
        if self._transport.direct:  # So that a raw collective waits on the host first.
            self._runtime.patch()
        if not self._per_rank:
            self._follow(broadcast(self._transport, None, self._generators(), self._mesh.device)[1])
        reading = self._reader.during(hook)
        self._open.enter_context(reading if self._writes is None else self._writes.around(hook, reading))
        self._open.enter_context(self._buffers.adopting())

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the step and the update. What an overridden `optimizer_step` does before and after are two hooks."""
        with self.interrupting("optimizer_step"):
            yield

    @contextlib.contextmanager
    def interrupting(self, name: str) -> Iterator[None]:
        """Around training that a hook starts. The rest of the hook is another one, of this `name`."""
        in_hook = self._reader.is_open
        self._open.close()
        yield
        if in_hook:
            self._enter(name)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """`on_fit_end` comes after the strategy's teardown."""
        if self._distributed.watchdog is not None:
            yield
            return
        self._distributed.watch(self._mesh.pipeline_host)
        try:  # Unlike `watched`, this ends without a barrier, since the hook may destroy the process group.
            yield
        except BaseException as error:
            self._distributed.fail(error)
            raise
        finally:
            self._distributed.unwatch()
            self._runtime.rest()

    # In steps only rank 0 draws from the user's generators. Ranks that have its seeds catch up with it before a hook,
    # as DDP's ranks, which all draw, stay in step.

    def after_training_step(self) -> None:
        """Replicas cannot meet before a hook: rank 0's progress bar may be waiting for them in an earlier one."""
        mesh = self._mesh
        if self._hooks and not self._per_rank and mesh.pipeline_rank == 0 and mesh.replica_count > 1:
            parts = self._generators()
            data = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
            dist.broadcast(data, group=mesh.replicas_host, group_src=0)
            self._follow([part.numpy().tobytes() for part in data.split([len(part) for part in parts])])

    def _generators(self) -> list[bytes]:
        """Their seeds, and then their states."""
        seeds = b"".join(seed.to_bytes(8, "little") for seed in rng.torch_seeds(self._mesh.device))
        return [seeds, *rng.torch_states(self._mesh.device)]

    def _follow(self, theirs: list[bytes]) -> None:
        if (own := self._generators()) != theirs and own[0] == theirs[0]:
            rng.set_torch_states(theirs[1:], self._mesh.device)
