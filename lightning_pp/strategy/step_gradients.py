"""`.grad` inside `training_step`. Under DDP it still has the last batch's gradient, which the passes overwrite here."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.grad_proxy import GradProxy, GradSummary
from lightning_pp.sharding.grad_views import GradView, Norms, SpentGradView
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.python_state import is_users_function
from lightning_pp.utils.source import reads_for_itself
from lightning_pp.utils.torch_compat import DisableTorchFunction, before_accumulating

_PLAIN: Any = Tensor.grad
_REASON = (
    "is read in `training_step`, where only its norms are left, and not even those if batches overlap, or if the first "
    "step has read none and its code does not mention `grad`"
)


def step_reads_gradients(module: nn.Module) -> bool:
    """Whether it seems to, in the code that it names. The norms are then kept for a first read in a later step."""
    functions = [inspect.unwrap(inspect.getattr_static(module, name)) for name in ("training_step", "forward")]
    for function in (function for function in functions if inspect.isfunction(function)):
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for name in code.co_names:
                if name == "grad" or "grad_norm" in name:
                    return True
                named = inspect.getattr_static(module, name, None), function.__globals__.get(name)
                plain = (each.__func__ if type(each) is staticmethod else each for each in named)
                found = [inspect.unwrap(each) for each in plain if inspect.isfunction(each)]
                functions += [each for each in found if is_users_function(each) and each not in functions]
    return False


class _Step:
    """One run of the step. `shown` has what it finds in `.grad`, by a parameter's `id`."""

    def __init__(self) -> None:
        self.shown: dict[int, Tensor | None] = {}
        self.cleanup: contextlib.ExitStack | None = None  # From its first use of a gradient on.


class StepGradients:
    """Stands in for `Tensor.grad`. Each run of the step finds proxies of its own there. Other code does not.

    Attributes:
        were_read: A step has read a parameter's.
    """

    def __init__(self, model: PartitionedModel) -> None:
        self.were_read = False
        self._model = model
        self._norms: Norms | None = None
        self._known: dict[int, tuple[str, bool, Tensor | None]] | None = None
        self._view = GradView({}, {})
        self._steps: dict[int, _Step] = {}  # By thread.

    @contextlib.contextmanager
    def batch(self, norms: Norms | None, *, spent: bool) -> Iterator[None]:
        """Without `norms`, every trainable parameter is taken to have a gradient."""
        self._view, self._norms = (SpentGradView if spent else GradView)({}, {}, _REASON), norms
        try:
            with Patches().set(Patch.GRADIENT_READS, Tensor, "grad", self) as patches:
                if self._model.mesh.pipeline_size == 1:  # A pipeline refuses a step's own backward pass.
                    patches.set(Patch.GRADIENT_READS, *before_accumulating(self._prepare))
                yield
        finally:
            self._norms = self._known = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        step = self._steps[thread := threading.get_ident()] = _Step()
        try:
            yield
        except BaseException:
            with contextlib.suppress(UnsupportedError), step.cleanup or contextlib.nullcontext():
                pass
            raise
        finally:
            del self._steps[thread]
        if step.cleanup is not None:
            step.cleanup.close()

    @property
    def _earlier(self) -> dict[int, tuple[str, bool, Tensor | None]]:
        """For each parameter: its name, whether it has a gradient, and that one's norms."""
        if self._known is None:
            norms = self._norms
            with DisableTorchFunction():
                self._known = {
                    id(tensor): (
                        name,
                        tensor.requires_grad if norms is None else name in norms,
                        (norms or {}).get(name),
                    )
                    for name, tensor in self._model.module.named_parameters()
                }
        return self._known

    def _prepare(self) -> None:
        """Before a step uses gradients. Most never do, and pay nothing."""
        step = self._steps.get(threading.get_ident())
        if step is not None and step.cleanup is None and self._model.mesh.pipeline_size == 1:
            step.cleanup = contextlib.ExitStack()
            step.cleanup.enter_context(self._own_passes())

    @contextlib.contextmanager
    def _own_passes(self) -> Iterator[None]:
        """Lightning zeroes what a step's own backward passes leave, so that stays out of the accumulated gradients."""
        named, optimizer = dict(self._model.module.named_parameters()), self._model.optimizer
        with DisableTorchFunction():
            aside = {name: tensor.grad for name, tensor in named.items()}
            for tensor in named.values():
                tensor.grad = None
        try:
            with contextlib.nullcontext() if optimizer is None else optimizer.not_accumulating():
                yield
        finally:
            with DisableTorchFunction():
                left = [name for name, tensor in named.items() if tensor.grad is not None]
                for name, tensor in named.items():
                    tensor.grad = aside[name]
        if left and not isinstance(self._view, SpentGradView):
            raise UnsupportedError(
                f"A backward pass in `training_step` adds to the gradient of `{left[0]}` while it is being "
                "accumulated. Use `torch.autograd.grad` there, which leaves `.grad` alone."
            )

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # torch looks the descriptor up to hand it to `__torch_function__`.
            return _PLAIN
        if threading.get_ident() not in self._steps or (shown := self._shown_to_caller(tensor)) is None:
            return _PLAIN.__get__(tensor)
        self.were_read = True
        name, exists, norms = self._earlier[id(tensor)]
        with DisableTorchFunction():
            own = _PLAIN.__get__(tensor) if self._model.mesh.pipeline_size == 1 else None
            if own is not None and isinstance(shown.get(id(tensor), own if exists else None), Tensor):
                # The step's own backward pass has added to a gradient of which only the norms were left.
                return GradProxy(GradSummary(name, self._view), tensor, tensor.device)
        if own is not None:
            return own
        if id(tensor) not in shown:
            with DisableTorchFunction():
                summary = GradSummary(name, self._view, norms)
                shown[id(tensor)] = GradProxy(summary, tensor, tensor.device) if exists else None
        return shown[id(tensor)]

    def __set__(self, tensor: Tensor, value: Tensor | None) -> None:
        if threading.get_ident() not in self._steps or (shown := self._shown_to_caller(tensor)) is None:
            _PLAIN.__set__(tensor, value)
            return
        if not isinstance(self._view, SpentGradView) and self._earlier[id(tensor)][1]:
            raise UnsupportedError(
                f"`training_step` zeroes or replaces the gradient of `{self._earlier[id(tensor)][0]}` while it is "
                "being accumulated. Remove that: Lightning zeroes the gradients itself."
            )
        if self._model.mesh.pipeline_size == 1 and not isinstance(value, GradProxy):
            _PLAIN.__set__(tensor, value)
            value = None
        shown[id(tensor)] = value

    def __delete__(self, tensor: Tensor) -> None:
        _PLAIN.__delete__(tensor)

    def _shown_to_caller(self, tensor: Tensor) -> dict[int, Tensor | None] | None:
        if reads_for_itself(sys._getframe(2).f_code.co_filename) or id(tensor) not in self._earlier:
            return None
        self._prepare()
        return self._steps[threading.get_ident()].shown
