"""Before each step, the ranks of a pipeline take the first one's batch, and its state of Python's generators."""

from __future__ import annotations

from typing import Any, NamedTuple

from lightning_pp.distributed.p2p import Transport
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import PipelineError
from lightning_pp.pipeline.broadcast import broadcast
from lightning_pp.replay.block_parts import has_inner_hooks
from lightning_pp.utils import rng
from lightning_pp.utils.grad_hooks import hook_count
from lightning_pp.utils.profiling import Phase, phase


class DataPosition(NamedTuple):
    loop: str
    batch: int
    is_last: bool

    def __str__(self) -> str:
        return f"batch {self.batch} of {self.loop}" + ", its last" * self.is_last


class BatchSharing:
    def __init__(self, model: PartitionedModel, transport: Transport) -> None:
        self._blocks, self._mesh, self._transport = model.model_blocks.blocks, model.mesh, transport
        self._hooked, self._last_hook = self._find_hooked(), hook_count()

    @property
    def hooked(self) -> list[int]:
        """The blocks with a forward hook inside."""
        return self._hooked

    def _find_hooked(self) -> list[int]:
        return [index for index, (_, block) in enumerate(self._blocks) if has_inner_hooks(block)]

    @phase(Phase.SHARE_BATCH)
    def share(self, batch: Any, position: DataPosition) -> tuple[Any, bool]:
        """The first rank's batch, and whether a block of that rank has gained a forward hook inside."""
        if self._transport.size == 1:
            return batch, False
        hooked, own = self._hooked, rng.host_state()
        if self._last_hook != hook_count():
            self._last_hook, hooked = hook_count(), self._find_hooked()
        note = (position.loop, position.batch, position.is_last), hooked, own
        batch, (theirs, hooked, state) = broadcast(self._transport, batch, note, self._mesh.device)
        if theirs != position:
            raise PipelineError(
                f"The ranks of a pipeline are at different places in their data: rank {self._mesh.pipeline_ranks[0]} "
                f"at {DataPosition(*theirs)}, and rank {self._mesh.rank} at {position}. Their loaders must have the "
                "same length. Divide data by `trainer.strategy.data_parallel_rank`, not by the global rank, "
                'or use `strategy="pp_sharding_ddp"`, under which every rank has batches of its own.'
            )
        if state != own:
            rng.set_host_state(state)
        has_new_hooks, self._hooked = not set(hooked) <= set(self._hooked), hooked
        return batch, has_new_hooks
