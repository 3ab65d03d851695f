"""What a rank needs in order to run steps. It outlives the Trainer, since a divided model can still be called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.distributed.p2p import Transport
from lightning_pp.distributed.rank_status import is_raw_call
from lightning_pp.engine.flop_counts import summed_flops
from lightning_pp.engine.plain_weights import PlainWeights, compiled_modules
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import rank_zero_writes, redistribute
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.broadcast import broadcast
from lightning_pp.pipeline.executor import BatchState, Executor
from lightning_pp.pipeline.lowering import lower_ring
from lightning_pp.pipeline.recompute import Recomputed
from lightning_pp.pipeline.split_backward import LinearGrads
from lightning_pp.pipeline.timeline import Timeline
from lightning_pp.replay.coroutine import Environment
from lightning_pp.replay.fast_paths import keep_fast_results
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.patches import patch_torch
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.replay.session import ReplaySession
from lightning_pp.replay.watcher import Watcher
from lightning_pp.replay.wrappers import Outside, Wrapper, wrap_modules, wrapper_of
from lightning_pp.utils import rng
from lightning_pp.utils.dropped_arguments import keep_dropped_arguments
from lightning_pp.utils.patching import Patches
from lightning_pp.utils.torch_compat import call_attribute
from lightning_pp.utils.trees import tensors_in

_ALL_RANKS = "Run it on every rank, or enter `with trainer.strategy.full_weights():` on every rank around it."


class RankRuntime:
    """Takes over the modules' calls until `remove`.

    Attributes:
        session: None without a pipeline.
        has_full_weights: Inside `full_weights`, where the model is called as if there were no pipeline.
    """

    def __init__(
        self,
        model_blocks: ModelBlocks,
        placement: Placement,
        context: DistributedContext,
        mesh: Mesh,
        timeline: Timeline,
        recompute: bool,
        lanes: int = 1,
        shards_weights: bool = False,
    ) -> None:
        self._model_blocks, self._context, self._mesh = model_blocks, context, mesh
        self.transport: Transport = context.transport(mesh)
        self.executor = Executor(self.transport, lambda: self.linear_grads, timeline)
        self.session: ReplaySession | None = None
        self.linear_grads: LinearGrads | None = None
        self.has_full_weights = self._stepping = False
        self._patches: Patches | None = None
        self._replayed: list[Wrapper] = []
        self._deferring: StepProfile | None = None
        self._outside_calls = 0
        self._outside: Outside | None = None
        self._fast_paths = keep_fast_results(model_blocks.model)
        if mesh.pipeline_size > 1:
            serves_rank_zero = lanes > 1 or (mesh.replica == 0 and mesh.pipeline_rank != 0)
            local = LocalModel(model_blocks, placement, mesh.pipeline_rank, mesh.device, serves_rank_zero)
            self.session = ReplaySession(local, self._fetch)
            self.linear_grads = LinearGrads(model_blocks, direct=False, is_recorded=self.session.is_recorded)
        compiled = dict.fromkeys(compiled_modules(model_blocks.model) if shards_weights else ())
        self._plain = [PlainWeights(module, self.session.is_recorded if self.session else bool) for module in compiled]
        # Recomputing a single layer saves nothing.
        blocks = [block for _, block in model_blocks.blocks if recompute and any(True for _ in block.children())]
        self._recomputed = [
            Recomputed(block, call_attribute(block), mesh.device, lambda: self.linear_grads) for block in blocks
        ]
        self.wrap()
        self._serve()

    def wrap(self) -> None:
        """Done again before a step is profiled, since hooks may have compiled blocks."""
        while self._replayed:
            self._replayed.pop().remove()
        if self.session is not None:
            self._replayed = wrap_modules(self.session, self._call_outside_a_step)

    def prepare_training(self) -> None:
        """Put in place whatever surrounds the modules' calls in a training step."""
        if self.has_full_weights:
            raise UnsupportedError("Training cannot go on inside `full_weights`. Leave the context first.")
        self.linear_grads = self.linear_grads or LinearGrads(self._model_blocks, direct=True)
        self.wrap()
        self.patch()

    def rest(self) -> None:
        """End the threads and undo the patches to torch. The next batch brings them back."""
        if self._patches is not None:
            self._patches.undo()
            self._patches = None
        if self.session is not None:
            self.session.close()
        elif self.linear_grads is not None:
            self.linear_grads.remove()
            self.linear_grads = None
        while self._fast_paths and not (self.session or self._recomputed or self._plain):  # Which may be around them.
            self._fast_paths.pop().remove()

    def remove(self) -> None:
        self.rest()
        for wrapper in (*self._replayed, *self._recomputed, *self._plain, *self._fast_paths):
            wrapper.remove()
        if self.linear_grads is not None:
            self.linear_grads.remove()

    def defer_weight_grads(self, profile: StepProfile | None, least_share: float = 0.0) -> bool:
        """Defer them in a profile's opaque blocks, if they are more than `least_share`. Returns whether any are."""
        if self.session is None or self.linear_grads is None:
            return False
        if profile is not self._deferring or self.linear_grads.is_stale():
            local, known = self.session.local, profile or StepProfile()
            weights = [weight.tensor for weight in local.model_blocks.weights]
            owned = [tensor for index, tensor in enumerate(weights) if local.placement.owner(index) == local.rank]
            share = self.linear_grads.defer(known.opaque, owned, {id(weights[i]) for i in known.linear_weights})
            self._deferring = profile
            if share <= least_share:
                self.linear_grads.defer(frozenset(), [])
        return bool(self.linear_grads.enabled)

    def patch(self) -> None:
        """Until `rest`."""
        if self._patches is None:
            self._fast_paths = self._fast_paths or keep_fast_results(self._model_blocks.model)
            meet = self._meet_first if self.transport.direct else None
            patches = Patches() if self.session is None else patch_torch(self.session, self._mesh.pipeline_ranks, meet)
            self._patches = keep_dropped_arguments(patches)

    def _meet_first(self, group: ProcessGroup) -> None:
        if self._context.watchdog is not None and self._context.usable and is_raw_call():
            self._mesh.meet_on_host(group)

    @contextlib.contextmanager
    def batch(self, context: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
        """Around the programs of one batch, each of whose steps runs inside the precision plugin's `context`."""
        self.patch()
        if self.session is not None:
            self.session.begin_batch(Environment(self._mesh.device, context))
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False
        self.transport.settle()

    def note_disorder(self) -> str | None:
        """Why the last batch's micro-batches should not have overlapped, if this rank has seen a reason."""
        return None if self.session is None else self.session.note_disorder()

    def keep_batch(self) -> None:
        """On all ranks together, after a training batch that is not taken back."""
        if self.session is not None:
            self.session.keep_batch(self.transport.all_gather)

    def forward_on_ring(self, batch: BatchState, done: Sequence[int] = ()) -> None:
        """Run one micro-batch's step to its end on every rank, without knowing its route."""
        self.defer_weight_grads(None)  # That would put calls on the tape that only some ranks make.
        program = lower_ring(self.transport.rank, self.transport.size, lambda _: batch.runs[0].last_rank, done)
        self.executor.run(program, batch)

    def run_alone(self, step: Callable[[], Any], watcher: Watcher | None = None) -> Any:
        """A step without gradients that is a batch by itself, and of which nothing is known."""
        assert self.session is not None
        with self.batch(contextlib.nullcontext):
            self.forward_on_ring(BatchState([run := self.session.new_run(step, StepProfile(), watcher=watcher)]))
        return run.output

    def forget_batch(self) -> None:
        """Free the tensors that the last batch has kept for other ranks. None of them may still be running it."""
        if self.session is not None:
            self.session.begin_batch(Environment(self._mesh.device, contextlib.nullcontext))

    def call_outside_steps_with(self, outside: Outside) -> None:
        """In place of making a hook's call of a module with the first rank's arguments."""
        self._outside = outside

    def _serve(self) -> None:
        if self.session is not None and self._context.watchdog is not None:
            self._context.watchdog.requests.serve_with(self.session.serve)

    def _fetch(self, rank: int, serial: int, number: int) -> Tensor | None:
        watchdog = self._context.watchdog
        return None if watchdog is None else watchdog.requests.fetch(self._mesh.pipeline_ranks[rank], serial, number)

    # Collective work that the user starts, during or after a run of the Trainer.

    @contextlib.contextmanager
    def _on_all_ranks(self, what: str, remedy: str) -> Iterator[None]:
        self._context.checked_barrier(self._mesh, what, remedy)
        idle = self._context.watchdog is None
        with self._context.watched(self._mesh):
            self._serve()
            try:
                rank_zero_writes.deliver(self._model_blocks.model, self._mesh)
                yield
            finally:
                if idle:
                    self.rest()

    @contextlib.contextmanager
    def full_weights(self, device: torch.device) -> Iterator[None]:
        if self.has_full_weights or self.session is None:
            yield
            return
        if self._stepping:
            raise UnsupportedError("`full_weights` cannot be entered in a step. Call the model, or use it in a hook.")
        self.defer_weight_grads(None)
        with contextlib.ExitStack() as stack:
            with self._on_all_ranks("`full_weights`", "Enter it on every rank, and test for rank 0 inside it."):
                stack.enter_context(redistribute.gathered(self._model_blocks.model, self._mesh, device))
            self.has_full_weights = True
            try:
                yield
            finally:
                self.has_full_weights = False

    def _call_outside_a_step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module's call from a hook, or after the run, is a step of its own, without gradients."""
        if self.session is None or self._stepping or self.has_full_weights:
            return forward(*args, **kwargs)
        return self._call_on_all_ranks(forward, args, kwargs)

    @torch.compiler.disable(reason="The model is divided between ranks. Call it inside `full_weights()`.")
    def _call_on_all_ranks(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = wrapper.inner if (wrapper := wrapper_of(forward)) else forward
        name, device = type(getattr(original, "__self__", original)).__name__, self._mesh.device
        self._outside_calls += 1
        with self._on_all_ranks(f"a call of `{name}` outside a step", _ALL_RANKS), torch.no_grad():
            if self._outside is not None:
                with summed_flops(self.transport, calls=self.transport.size):
                    return self._outside(forward, args, kwargs)
            # What a hook draws at random can differ between ranks: the first rank's arguments and generators count.
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is Tensor]
            theirs, state = broadcast(self.transport, inputs, rng.host_state(), device)
            rng.set_host_state(state)
            for ours, their in zip(inputs, theirs, strict=True):
                if ours is not their and not (ours.shape == their.shape and torch.equal(ours, their)):
                    ours.data = their
            stream = rng.own_torch_stream(self._mesh.pipeline_rank, self._outside_calls, device)
            with summed_flops(self.transport), stream:
                output = self.run_alone(partial(forward, *args, **kwargs))
            rng.set_torch_states(broadcast(self.transport, None, rng.torch_states(device), device)[1], device)
        return output
