"""Following what a whole batch's step does with things that it has not made itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Args, Function, Kwargs, Proceed
from lightning_pp.microbatch.operations import writes_in_place
from lightning_pp.microbatch.watching import MetricCall, Watcher
from lightning_pp.pipeline.executor import Surroundings
from lightning_pp.replay.recorder import StepPhase
from lightning_pp.replay.refs import EVERYWHERE
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.utils.trees import leaves, map_leaves, tensors_in

# These do not read the values of their first argument, which may be uninitialised.
_FILLS = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"})


class Guard:
    """Hears of a step's passes and calls, and may stop it by raising. Its tensors are those older than the step."""

    def around(self, run: MicrobatchRun, backward: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def read(self, call: str, value: Tensor | torch.Generator) -> None:
        pass

    def write(self, tensor: Tensor) -> None:
        """Before the tensor is changed in place."""

    def collective(self, call: str) -> None:
        pass

    def metric(self, step: GuardedStep, method: Function, args: Args, kwargs: Kwargs) -> Any:
        return method(*args, **kwargs)

    def read_metric(self, metric: object, name: str) -> None:
        """The step reads an attribute that holds the state of a metric."""

    def replayed(self) -> None:
        """A call was answered from the tape."""

    def note(self) -> Any:
        return None

    def take_note(self, note: Any) -> None:
        pass

    def carried(self) -> list[dict[str, Tensor]]:
        return []


class GuardedStep(Watcher, Surroundings):
    """The first of the `guards` is the outermost, and makes the calls of metrics and the notes.

    `serials` is shared by the steps that run together. What any of them has made is known to all ranks.
    """

    def __init__(self, guards: Sequence[Guard], batch: Sequence[Tensor], serials: set[int], *, tolerant: bool) -> None:
        super().__init__(tolerant=tolerant, followed=False)
        self._guards, self._serials = guards, serials
        self._batch = {id(tensor): tensor for tensor in batch}

    @contextlib.contextmanager
    def around(self, run: MicrobatchRun, backward: bool) -> Iterator[None]:
        self._step = run.recorder
        self._serials.add(self._step.activations.serial)
        try:
            with contextlib.ExitStack() as stack:
                for guard in self._guards:
                    stack.enter_context(guard.around(run, backward))
                yield
        finally:
            del self._step  # It holds this object, and a cycle would keep the batch.

    def note(self) -> Any:
        return self._guards[0].note()

    def take_note(self, note: Any) -> None:
        self._guards[0].take_note(note)

    def carried(self) -> list[dict[str, Tensor]]:
        return self._guards[0].carried()

    def call(self, name: str, function: Function, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        for guard in self._guards if name.startswith("distributed.") else ():
            guard.collective(name)
        if not self.in_metric:
            first = (args or tuple(kwargs.values()))[:1]  # `nn.init` passes it by keyword.
            targets = tensors_in([first if writes_in_place(name, kwargs) else (), kwargs.get("out")])
            for older in (older for older in map(self._older, targets) if older is not None):
                for guard in self._guards:
                    guard.write(older)
            unread = name in _FILLS or name.startswith("new") or name.endswith("_like")
            self._look(name, (args[1:] if unread else args, kwargs))
        return self._proceed(partial(proceed, name, function, args, kwargs))

    def function(self, name: str, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        self._look(name, (args, kwargs))
        return self._proceed(proceed)

    def block(self, index: int, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        self._look(f"block {index}", (args, kwargs))
        return self._proceed(proceed)

    def keep_metric_call(self, method: Function, args: Args, kwargs: Kwargs) -> None:
        self.metric_calls.append(MetricCall(method, map_leaves((args, kwargs), Tensor, _copy)))

    def read_metric(self, metric: object, name: str) -> None:
        for guard in self._guards:
            guard.read_metric(metric, name)

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        return self._guards[0].metric(self, method, args, kwargs)

    def _proceed(self, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        for guard in self._guards if self._step.phase is StepPhase.REPLAYING else ():
            guard.replayed()
        return result

    def _look(self, name: str, arguments: object) -> None:
        values: list[Any] = leaves(arguments, (Tensor, torch.Generator))
        for value in values:
            if (older := self._older(value) if isinstance(value, Tensor) else value) is not None:
                for guard in self._guards:
                    guard.read(name, older)

    def _older(self, tensor: Tensor) -> Tensor | None:
        """The older tensor that this is, or is a view of. None for the batch's, and for what the steps have made."""
        activations, weights = self._step.activations, self._step.local.model_blocks.weights
        while (ref := activations.table.get(id(tensor))) is not None and ref.serial in self._serials:
            if ref.stage != EVERYWHERE or ref.root is None:
                weight = activations.weight_views.get(ref.number) if ref.serial == activations.serial else None
                return None if weight is None else weights[weight].tensor
            tensor = ref.root
        return None if id(tensor) in self._batch else tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
