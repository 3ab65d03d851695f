"""On a release of torch that has not been tested: does a small pipeline still give plain PyTorch's gradients?

Replay rests on private names and on reference counts, whose meaning can change without any error. So this runs the real
programs, executor and recorder for two ranks in one process, on a step that uses what has broken before.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_pp.distributed import serialization
from lightning_pp.distributed.p2p import Message, MessageKey, Transport
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import place
from lightning_pp.pipeline.executor import BatchState, Executor
from lightning_pp.pipeline.lowering import ActionKind
from lightning_pp.pipeline.planner import build_program
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.timeline import Timeline
from lightning_pp.replay.coroutine import Environment
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.patches import patch_torch
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.session import ReplaySession
from lightning_pp.replay.wrappers import wrap_modules
from lightning_pp.tensors.placeholder import drop, is_placeholder
from lightning_pp.utils import torch_compat
from lightning_pp.utils.profiling import logger

_RECEIVES = (ActionKind.RECV_F, ActionKind.RECV_B)


def check_torch() -> None:
    if ".".join(torch.__version__.split(".")[:2]) in torch_compat.TESTED_VERSIONS:
        return
    with ThreadPoolExecutor(1) as pool:  # In a new thread, no profiler or mode of the user's can make it fail.
        failure = pool.submit(self_test).result()
    if failure:
        raise UnsupportedError(
            f"lightning_pp has not been tested with torch {torch.__version__}, and fails its self-test on it, so "
            f"training could be wrong. {torch_compat.REMEDY} ({failure})"
        )


@functools.cache
def self_test() -> str | None:
    """What went wrong, if anything."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        plain, batches = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).double(), torch.randn(2, 2, 3).double()
        try:
            models = [copy.deepcopy(plain) for _ in range(4)]
            sum(losses := [_step(plain, batch) for batch in batches], torch.zeros(())).backward()
            for pair, opaque in ((models[:2], frozenset()), (models[2:], frozenset(range(4)))):
                for runs in run_two_ranks(pair, _step, list(batches), StepProfile(opaque)):
                    torch.testing.assert_close([run.output for run in runs], losses)
                gradients = [p.grad for model in pair for p in model.parameters() if not is_placeholder(p)]
                torch.testing.assert_close(gradients, [p.grad for p in plain.parameters()])
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    logger.debug("The self-test has passed on torch %s.", torch.__version__)
    return None


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        return inputs * 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return -gradient


def _step(model: Any, batch: Tensor) -> Tensor:
    first = _Reversed.apply(skip := model[0](batch))
    hidden = checkpoint(model[1], first.tanh(), use_reentrant=True)
    hidden = _Reversed.apply(checkpoint(model[2], hidden, use_reentrant=False))
    return (model[3](hidden) + first.mul_(2) * skip).square().mean()


class _Mailbox(Transport):
    def __init__(self, rank: int, messages: dict[tuple[int, MessageKey], Message]) -> None:
        super().__init__(rank, {}, (0, 1))
        self._messages = messages

    def send(self, peer: int, key: MessageKey, values: Any, tensors: Sequence[Tensor] = ()) -> None:
        self._messages[peer, key] = Message(
            serialization.loads(serialization.dumps(values)), [t.clone() for t in tensors]
        )

    def receive(self, peer: int, key: MessageKey) -> Message:
        return self._messages.pop((self.rank, key))


def run_two_ranks(
    models: Sequence[nn.Module], step: Callable[[Any, Any], Any], batches: Sequence[Any], profile: StepProfile
) -> list[list[MicrobatchRun]]:
    """Divide two copies of a model as two ranks would, and run 1F1B. Returns each rank's runs."""
    cpu, messages, sessions, ranks = torch.device("cpu"), {}, [], []  # type: ignore[var-annotated]
    with contextlib.ExitStack() as stack:
        for rank, model in enumerate(models):
            placement = place(blocks := ModelBlocks(model, 2), (0, 1))
            for weight in (
                w for w, holders in zip(blocks.weights, placement.holders, strict=True) if rank not in holders
            ):
                drop(weight.tensor, weight.name)
            local = LocalModel(blocks, placement, rank, cpu, rank > 0)
            sessions.append(session := ReplaySession(local, lambda peer, *key: sessions[peer].serve(*key)))
            stack.callback(session.close)
            for wrapper in wrap_modules(session, lambda forward, args, kwargs: forward(*args, **kwargs)):
                stack.callback(wrapper.remove)
            session.begin_batch(Environment(cpu))
            runs = [
                session.new_run(partial(step, model, copy.deepcopy(batch)), profile, alone=False) for batch in batches
            ]
            count, executor = len(runs), Executor(_Mailbox(rank, messages), lambda: None, Timeline(rank, cpu))
            program = build_program("1f1b", Route.through((0, 1)), rank, count, count, False, False)
            ranks.append((session, executor, deque(program), BatchState(runs, [1.0] * count), runs))
        while any(program for _, _, program, _, _ in ranks):
            for rank, (session, executor, program, batch, _) in enumerate(ranks):
                with patch_torch(session, ()):  # The ranks take turns, each until it would have to wait.
                    while program and (program[0].kind not in _RECEIVES or any(to == rank for to, _ in messages)):
                        executor.run([program.popleft()], batch)
    return [runs for *_, runs in ranks]
