"""Finds out by trial whether an optimizer can update some of its parameters without the others.

The optimizer and its parameters keep their identities for that, so that look-ups and closures work as ever. Only their
contents are exchanged: the parameters' for tiny ones, and the optimizer's for a copy.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import io
import math
import random
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.closure import closure_argument
from lightning_pp.sharding.counters import Numbers, counts, kept_numbers, skip_steps
from lightning_pp.sharding.groups import Groups, hooks_muted, listed, nested, state_tables
from lightning_pp.sharding.state_entry import SavedEntry, StateEntry
from lightning_pp.tensors import swap
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils import rng
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.trees import tensors_in

_SIDE = 6  # Of a tiny parameter.
# Of the gradients, step by step. Clipping shows only with large ones, and an estimate of the step size takes a while.
_SCALES = (1e-2, 1e-2, 1e-2, 1.0, 1e3, 1e-4, 1.0)
_NON_FINITE = (torch.nan, torch.inf)  # One further step for each.
# A second, shorter run skips ahead after its first steps, to just before a step that most periods divide.
_EARLY_STEPS, _LATE_STEP = 2, 120_000
_RATE = 0.01
_OBJECT_DEPTH = 3
_TOLERANCE = 1e-3

Trace = list[list[list[Tensor]]]
"""For each step and parameter: its update, and the tensors of its state."""


class Needs(enum.IntEnum):
    """What a rank must have in order to update one parameter, in ascending order."""

    ITSELF = enum.auto()
    UNKNOWN = enum.auto()  # The optimizer fails on tiny parameters.
    ITS_POSITION = enum.auto()  # The other parameters must be in the groups, though without gradients.
    ALL_STATISTICS = enum.auto()  # It keeps a number that follows from several parameters, and does not use it.
    ALL_DRAWS = enum.auto()  # Its random numbers depend on how many were drawn for the other parameters.
    ALL_WEIGHTS = enum.auto()  # It keeps something that it computes from the weights that other ranks are updating.
    FROZEN_PARAMETERS = enum.auto()  # It changes them.
    ALL_PARAMETERS = enum.auto()
    OUTSIDE_STATE = enum.auto()  # Its step changes something that the trial cannot put back.


def find_needs(optimizer: Optimizer, device: torch.device, *, sharded: bool = False, running: bool = False) -> Needs:
    """If it is `sharded`, the weights that a rank does not update are there, but out of date.

    If it is `running`, it is tried with its present learning rates, which may be what it takes for a clock.
    """
    tensors = list(listed(optimizer).values())
    with (
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
        _kept_generators(device),
        contextlib.ExitStack() as stack,
    ):
        warnings.simplefilter("ignore")
        for tensor in tensors:
            stack.enter_context(_tiny(tensor, device))
        return _Trial(optimizer, tensors, device, running).needs(sharded)


class _Trial:
    def __init__(self, optimizer: Optimizer, tensors: list[Tensor], device: torch.device, running: bool) -> None:
        self._optimizer, self._tensors, self._device, self._running = optimizer, tensors, device, running
        self._numbers: list[Numbers] = []  # Of the last run: before its first step, and after each.
        self._keeps_nan = False  # After the last run's first step, in an attribute.
        generator = torch.Generator().manual_seed(0)

        def draw(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu")

        # A step size that is estimated from the gradients grows only if they keep their direction.
        slopes = [draw(tensor.shape) for tensor in tensors]
        self._weights = [0.02 * draw(tensor.shape) for tensor in tensors]
        self._gradients = [
            [(slope + 0.3 * draw(slope.shape)) * scale * draw(()).exp() for slope in slopes]
            for scale in (*_SCALES, *(1.0 for _ in _NON_FINITE))
        ]
        trained = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.numel()]
        self._trained = [index for index in trained if tensors[index].requires_grad] or trained
        for step, (value, index) in enumerate(zip(_NON_FINITE, self._trained, strict=False), len(_SCALES)):
            self._gradients[step][index].view(-1)[0] = value

    def needs(self, sharded: bool) -> Needs:
        trained, before = self._trained, rng.torch_states(self._device)
        together, kept_nan = self._run(trained, hide=False), self._keeps_nan
        if len(together) < len(_SCALES):
            return Needs.UNKNOWN
        numbers, late = self._numbers, self._run(trained, hide=False, late=True)
        frozen = [index for index, tensor in enumerate(self._tensors) if tensor.is_floating_point()]
        if any(
            steps[-1][index][0].any() for index in set(frozen) - set(trained) for steps in (together, late) if steps
        ):
            return Needs.FROZEN_PARAMETERS
        if rng.torch_states(self._device) != before:
            return Needs.ALL_DRAWS
        parts = [trained[::2], trained[1::2], random.Random(0).sample(trained, len(trained) // 2)]
        for needs, hide in ((Needs.ITSELF, True), (Needs.ITS_POSITION, False)):
            agrees, varying = True, set[Hashable]()
            for part in filter(None, parts):
                agrees = agrees and _agree(together, self._run(part, hide=hide), part)
                varying |= _differing(numbers, self._numbers)
            if agrees and _agree(late, self._run(parts[0], hide=hide, late=True), parts[0]):
                if sharded and self._keeps_nan and not kept_nan:
                    return Needs.ALL_WEIGHTS
                if varying:  # A time differs between any two runs.
                    self._run(trained, hide=False)
                    varying -= _differing(numbers, self._numbers)
                return Needs.ALL_STATISTICS if varying else needs
        repeats = _agree(together, self._run(trained, hide=False), trained)
        return Needs.ALL_PARAMETERS if repeats else Needs.OUTSIDE_STATE

    def _run(self, part: list[int], *, hide: bool, late: bool = False) -> Trace:
        """Train the parameters in `part` as a rank would that has only those. The trace ends at an exception."""
        optimizer, tensors, trace = self._optimizer, self._tensors, []
        own, absent = [tensors[index] for index in part], set(self._trained) - set(part)
        for index, (tensor, weight) in enumerate(zip(tensors, self._weights, strict=True)):
            tensor.data = (weight * torch.nan if index in absent else weight).to(self._device, tensor.dtype, copy=True)
        try:
            with (
                _copied(optimizer, tensors, self._device, keeps_rate=self._running),
                hooks_muted(optimizer),
                Groups(optimizer).only(own) if hide else contextlib.nullcontext(),
            ):
                self._numbers = [kept_numbers(optimizer)]
                for step, gradients in enumerate(self._gradients[: len(_SCALES)] if late else self._gradients, 1):
                    before = counts(optimizer) if late and step == _EARLY_STEPS else None
                    for index, tensor in zip(part, own, strict=True):
                        tensor.grad = gradients[index].to(self._device, tensor.dtype, copy=True)
                    optimizer.step(**closure_argument(optimizer, own, lambda: torch.ones((), device=self._device)))
                    trace.append(self._observe())
                    self._numbers.append(kept_numbers(optimizer))
                    if step == 1:
                        self._keeps_nan = self._finds_nan()
                    if before is not None:  # The largest gradients come at the late step itself.
                        skip_steps(optimizer, before, _LATE_STEP - 1 - _SCALES.index(max(_SCALES)))
        except UnsupportedError:
            raise
        except Exception as error:
            logger.debug("On tiny parameters, step %d of the optimizer raised %r.", len(trace), error)
        finally:
            for tensor in own:
                tensor.grad = None
        return trace

    def _finds_nan(self) -> bool:
        """The weights that a run leaves out are NaN, and so is whatever is computed from them."""
        weights, optimizers = {tensor.untyped_storage().data_ptr() for tensor in self._tensors}, nested(self._optimizer)
        kept = tensors_in([list(vars(each).values()) for each in optimizers])
        plain = (tensor for tensor in kept if type(tensor) is Tensor and tensor.layout == torch.strided)
        return any(tensor.untyped_storage().data_ptr() not in weights and tensor.isnan().any() for tensor in plain)

    def _observe(self) -> list[list[Tensor]]:
        tables = [table.state for table in state_tables(self._optimizer)]
        return [
            [tensor.detach().cpu() - weight]
            + [value.detach().to("cpu", copy=True) for value in tensors_in([table.get(tensor) for table in tables])]
            for tensor, weight in zip(self._tensors, self._weights, strict=True)
        ]


def _agree(together: Trace, apart: Trace, part: list[int]) -> bool:
    """An optimizer may raise on a non-finite gradient, and that ends the run on all ranks."""
    return len(apart) >= len(together) and all(
        len(ours[index]) == len(theirs[index]) and all(map(_close, ours[index], theirs[index]))
        for ours, theirs in zip(together, apart, strict=False)
        for index in part
    )


def _differing(together: list[Numbers], apart: list[Numbers]) -> set[Hashable]:
    """A number of one parameter's stays as it was if that is left out, or becomes NaN if it follows from the weight."""
    return {
        place
        for ours, theirs in zip(together[: len(_SCALES) + 1], apart, strict=False)
        for place, number in theirs.items()
        if number == number and number != apart[0].get(place)
        if not math.isclose(number, ours.get(place, number), rel_tol=_TOLERANCE)
    }


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    first, second = first.double(), second.double()
    limit = _TOLERANCE * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=limit, equal_nan=True)


def _tiny_shape(tensor: Tensor) -> list[int]:
    return [min(size, _SIDE) for size in tensor.shape]


@contextlib.contextmanager
def _kept_generators(device: torch.device) -> Iterator[None]:
    host, states = rng.host_state(), rng.torch_states(device)
    try:
        yield
    finally:
        rng.set_host_state(host)
        rng.set_torch_states(states, device)


@contextlib.contextmanager
def _tiny(tensor: Tensor, device: torch.device) -> Iterator[None]:
    dtype = widened(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
    donor = torch.zeros(_tiny_shape(tensor), dtype=dtype, device=device)
    if is_placeholder(tensor):
        kind = type(tensor)
        with swap.unobserved():
            swap.unmask(tensor, donor)
        try:
            yield
        finally:
            with swap.unobserved():
                swap.swap_parameter(tensor, donor, kind)
        return
    data, gradient = tensor.data, tensor.grad
    tensor.grad, tensor.data = None, donor
    try:
        yield
    finally:
        tensor.data = data
        tensor.grad = gradient


@contextlib.contextmanager
def _copied(optimizer: Optimizer, tensors: list[Tensor], device: torch.device, keeps_rate: bool) -> Iterator[None]:
    """Give the optimizer, and those inside it, attributes that are thrown away afterwards."""
    optimizers, memo = nested(optimizer), {id(tensor): tensor for tensor in tensors}
    originals = [vars(each) for each in optimizers]
    copies = [_shrunk(fields, memo, device, _OBJECT_DEPTH) for fields in originals]
    try:
        for each, fields in zip(optimizers, copies, strict=True):
            each.__dict__ = fields
        for group in (group for each in optimizers for group in each.param_groups):
            if isinstance(rate := group.get("lr"), (int, float)):  # A warm-up may begin at zero.
                group["lr"] = rate if rate and keeps_rate else max(rate, group.get("initial_lr") or 0, _RATE)
        yield
    finally:
        for each, fields in zip(optimizers, originals, strict=True):
            each.__dict__ = fields


def _shrunk(value: Any, memo: dict[int, Any], device: torch.device, depth: int) -> Any:
    """A deep copy with tiny tensors. It stops at modules, at code and at objects that are `depth` away."""
    if id(value) in memo:
        return memo[id(value)]
    twin: Any
    if isinstance(value, Tensor):
        dtype = widened(value.dtype) if value.is_floating_point() else value.dtype
        if swap.is_dispatch_subclass(value):
            twin = torch.full(_tiny_shape(value), 0.1, dtype=dtype, device=device)
        else:
            corner = value.detach()[tuple(map(slice, _tiny_shape(value)))]
            twin = corner.to(device if value.ndim else value.device, dtype, copy=True)
    elif isinstance(value, StateEntry):
        twin = _shrunk(value.saved, memo, device, depth) if isinstance(value, SavedEntry) else {}
    elif isinstance(value, dict):
        twin = memo[id(value)] = copy.copy(value)
        twin.update({key: _shrunk(item, memo, device, depth) for key, item in value.items()})
    elif type(value) in (list, tuple):
        twin = type(value)(_shrunk(item, memo, device, depth) for item in value)
    elif isinstance(value, (Optimizer, nn.Module)) or callable(value) or not depth:
        return value
    else:
        try:
            twin = memo[id(value)] = copy.copy(value)
        except Exception:  # Such as a file or a process group. What the trial took from a generator would be gone.
            return None if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else value
        if twin is not value and isinstance(fields := getattr(twin, "__dict__", None), dict):
            twin.__dict__ = {name: _shrunk(item, memo, device, depth - 1) for name, item in fields.items()}
    memo[id(value)] = twin
    return twin
