"""Lets the next forward pass begin while the updated weights of later layers are still being gathered.

Until its bucket has arrived, both ways to a parameter wait for it:

    through its module      `module._parameters` is a view that waits, so `module.weight` gives finished values
    by another reference    the parameter has a class that sees every torch call on it

Both are undone on arrival, so the rest of the step pays nothing. The step waits for all gathers at once if something
could bypass both: a view of the weights, compiled code, or a reference that the model may hand to native code.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import UserDict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import Work

from lightning_pp.distributed.mesh import is_direct
from lightning_pp.sharding.buckets import Bucket
from lightning_pp.sharding.references import keeps_reference
from lightning_pp.tensors.storageless import Args, Func, Kwargs, Types, call_plainly, metadata_queries
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import (
    PARAMETERS,
    DisableTorchFunction,
    call_before_compiling,
    has_compiled_anything,
)

# What can be asked of a parameter without its values.
_QUERIES = metadata_queries("grad", "requires_grad", "register_post_accumulate_grad_hook") | {
    getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")
}
_LAST_CHANCE = timedelta(seconds=2)

_waits: dict[int, Callable[[], None]] = {}  # By the `id` of each parameter that is under way.


def _wait_for_all(*_: object) -> None:
    for wait in list(_waits.values()):
        wait()


class _PendingParameter(nn.Parameter):
    _pp_goes_first = True  # A placeholder in the same call leaves the call to this class.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # Copies are made by `type(self)(...)`.
        return nn.Parameter(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait_for_all()
        return nn.Parameter.__reduce_ex__(self, protocol)

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if func in _QUERIES:
            return call_plainly(func, args, kwargs)
        # The call below comes back here if a pending parameter is nested in a list. Then all are waited for.
        for wait in [_waits[id(arg)] for arg in args if id(arg) in _waits] or [_wait_for_all]:
            wait()
        return func(*args, **(kwargs or {}))


class _PendingParameters(UserDict[str, nn.Parameter | None]):
    """A view of a module's parameters."""

    def __init__(self, parameters: dict[str, nn.Parameter | None]) -> None:
        self.data = parameters

    def __getitem__(self, name: str) -> nn.Parameter | None:
        if (wait := _waits.get(id(parameter := self.data[name]))) is not None:
            wait()
        return parameter

    def copy(self) -> Any:
        return dict(self)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class PendingGathers:
    """The all-gathers that are under way. Without a `model`, `can_guard` is always False."""

    def __init__(self, model: nn.Module | None, device: torch.device) -> None:
        self._model, self._device = model, device
        self._reference_counts: list[int] = []
        self._keeps_reference = False
        self._works: dict[Bucket, list[Work]] = {}
        self._modules_of: dict[Bucket, list[nn.Module] | None] = {}
        self._stream: torch.cuda.Stream | None = None
        self._lock = threading.RLock()

    def can_guard(self, buckets: list[Bucket]) -> bool:
        """Whether all code that could read these weights can be made to wait, given that they have no views."""
        if self._model is None or has_compiled_anything() or torch.cuda.graph.default_capture_stream is not None:
            return False
        if any(bucket not in self._modules_of for bucket in buckets):
            self._find_modules(self._model, buckets)
        parameters = [param.tensor for bucket in buckets for param in bucket.params]
        if any(type(p) is not nn.Parameter for p in parameters) or any(self._modules_of[b] is None for b in buckets):
            return False
        # The search is slow, so it is repeated only when the number of references to a parameter has changed.
        if (counts := list(map(sys.getrefcount, parameters))) != self._reference_counts:
            self._reference_counts, self._keeps_reference = counts, keeps_reference(self._model, parameters)
        return not self._keeps_reference

    def _find_modules(self, model: nn.Module, buckets: list[Bucket]) -> None:
        modules_of: dict[int, list[nn.Module]] = {}
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                modules_of.setdefault(id(parameter), []).append(module)
        for bucket in buckets:
            modules = [module for param in bucket.params for module in modules_of.get(id(param.tensor), ())]
            # A scripted module reads its parameters without Python.
            known = all(isinstance(vars(module).get(PARAMETERS), dict) for module in modules)
            self._modules_of[bucket] = modules if known else None

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def expect(self, gathers: dict[Bucket, list[Work]], *, guard: bool) -> None:
        """Take over the gathers of an update. Without `guard`, wait for them."""
        if not guard:
            for work in chain(*gathers.values()):
                work.wait()
            return
        call_before_compiling(_wait_for_all)  # The compiler must not trace the classes that wait.
        self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for bucket, works in gathers.items():
            self._works[bucket], wait = works, partial(self._wait, bucket)
            for param in bucket.params:
                _waits[id(param.tensor)], param.tensor.__class__ = wait, _PendingParameter
            for fields in map(vars, self._modules_of[bucket] or ()):
                if type(fields[PARAMETERS]) is not _PendingParameters:
                    fields[PARAMETERS] = _PendingParameters(fields[PARAMETERS])

    def wait(self) -> None:
        for bucket in list(self._works):
            self._wait(bucket)

    def abandon(self) -> None:
        """After a failure: complete the weights if the peers let that be done quickly, and stop guarding them."""
        with contextlib.suppress(RuntimeError):
            for work in chain(*self._works.values()):
                # On NCCL it is the stream that waits, and a time limit that runs out aborts the communicator.
                work.wait() if is_direct(self._device) else work.wait(_LAST_CHANCE)
        for bucket in list(self._works):
            self._release(bucket)

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def _wait(self, bucket: Bucket) -> None:
        with self._lock, DisableTorchFunction():
            works = self._works.get(bucket, [])
            while works:
                works[0].wait()
                if self._stream is not None and self._stream != torch.cuda.current_stream(self._device):
                    with torch.cuda.stream(self._stream):  # On CUDA, it is only the current stream that waits.
                        works[0].wait()
                del works[0]
            self._release(bucket)

    def _release(self, bucket: Bucket) -> None:
        if self._works.pop(bucket, None) is None:
            return
        for param in bucket.params:
            param.tensor.__class__ = nn.Parameter
            del _waits[id(param.tensor)]
        for fields in map(vars, self._modules_of[bucket] or ()):
            view = fields[PARAMETERS]
            if type(view) is _PendingParameters and not any(id(tensor) in _waits for tensor in view.data.values()):
                fields[PARAMETERS] = view.data
