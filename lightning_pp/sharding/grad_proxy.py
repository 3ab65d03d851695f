"""What a user's hook finds in `.grad` when the gradient is sharded over several ranks."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.divided import QUERIES, Divided, DividedTensor, Edit, call_on_wholes, scalar_edit
from lightning_pp.sharding.gradients import ORDERS
from lightning_pp.tensors.storageless import Args, Func, Kwargs, Types, call_plainly
from lightning_pp.utils.torch_compat import DATA_TYPE_CHECK, UNSCALE

REMEDY = (
    "Read norms with `trainer.strategy.grad_norm()` in on_before_optimizer_step, "
    "and clip with `self.clip_gradients` or the Trainer's gradient_clip_val."
)

_VIEWS = {"data", "detach", "contiguous", "flatten", "ravel", "view", "reshape", "requires_grad_", "detach_"}
_CASTS = {"float", "double", "half", "bfloat16", "to"}
_WHEN_FINITE = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True}
_NORM_ARGUMENTS = {
    "norm": ("p", "dim", "keepdim", "out", "dtype"),
    "linalg_vector_norm": ("ord", "dim", "keepdim"),
    "linalg_norm": ("ord", "dim", "keepdim"),
}
_FOREACH = {
    "_foreach_mul_": Tensor.mul_,
    "_foreach_div_": Tensor.div_,
    "_foreach_zero_": Tensor.zero_,
    "_foreach_clamp_min_": Tensor.clamp_min_,
    "_foreach_clamp_max_": Tensor.clamp_max_,
    "_foreach_norm": torch.linalg.vector_norm,
}


class GradAccess(Protocol):
    """The way from a summary to the shards. Each method raises if what it does is not possible at the time."""

    def learn_norms(self, summary: GradSummary) -> None: ...

    def gather(self, summary: GradSummary) -> Tensor: ...

    def store(self, summary: GradSummary, whole: Tensor) -> None: ...

    def edit(self, summary: GradSummary, edit: Edit) -> None: ...

    def accumulate(self, summary: GradSummary, grad: Tensor) -> None: ...


class GradSummary(Divided):
    """What every rank knows of one parameter's gradient. The proxy and its views share it.

    Attributes:
        norms: The global norms in `ORDERS`, or None when they are not known.
        edits: How often it has been changed.
        is_zeroed: The last change was `zero_`.
    """

    def __init__(self, name: str, access: GradAccess, norms: Tensor | None = None) -> None:
        self.name, self.norms, self.edits, self.is_zeroed = name, norms, 0, False
        self._access: GradAccess | None = access
        self._is_mixed = False

    def gather(self) -> Tensor:
        return self._shards().gather(self)

    def store(self, whole: Tensor) -> None:
        self._shards().store(self, whole)
        self.changed()

    def edit(self, edit: Edit) -> None:
        self._shards().edit(self, edit)

    def accumulate(self, grad: Tensor) -> None:
        """Add what a backward pass in a hook has computed."""
        if self.kept is not None:
            self.kept.add_(grad)
        elif not self._is_mixed:
            self._shards().accumulate(self, grad)
        self.changed()

    def mix(self) -> None:
        """This replica has added a gradient of its own to the mean, which has no place in the shards."""
        self._is_mixed = True

    def known_norms(self) -> Tensor:
        if self.norms is None:
            self._shards().learn_norms(self)
        assert self.norms is not None
        return self.norms

    def learned(self, norms: Tensor) -> None:
        self.norms = norms

    def changed(self, factor: float | Tensor | None = None) -> None:
        """It has been multiplied by `factor`, or changed in another way."""
        self.norms = None if self.norms is None or factor is None else (self.norms * factor).abs()
        self.edits, self.is_zeroed = self.edits + 1, False

    def zeroed(self, device: torch.device) -> None:
        self.changed()
        self.norms, self.is_zeroed = torch.zeros(len(ORDERS), dtype=torch.float32, device=device), True

    def revoke(self) -> None:
        """A proxy that a hook has kept must not reach a later step's gradient."""
        self._access = None

    def refuse(self, state: str) -> NoReturn:
        raise PipelineError(f"The gradient of `{self.name}` {state}. {REMEDY}")

    def _shards(self) -> GradAccess:
        if self._is_mixed:
            self.refuse("is sharded, so a hook's own backward pass could not add to it. Call `zero_grad()` before that")
        if self._access is None:
            self.refuse("was kept beyond its step or its hook, and is gone. Keep a `.clone()` of it")
        return self._access


class _Cast(GradSummary):
    """A copy in another dtype. It is made only if more than its norms are needed, and its changes stay with it."""

    def __init__(self, original: GradSummary, dtype: torch.dtype) -> None:
        self.name, self.norms, self.edits = original.name, original.norms, 0
        self._original, self._edits, self._dtype = original, original.edits, dtype

    def gather(self) -> Tensor:
        self.kept = self._unchanged().gather().to(self._dtype)
        return self.kept

    def known_norms(self) -> Tensor:
        return self._unchanged().known_norms() if self.norms is None else self.norms

    def _unchanged(self) -> GradSummary:
        if self._original.edits != self._edits:
            self.refuse("has changed since it was cast. Cast a `.clone()` of it")
        return self._original


class GradProxy(DividedTensor):
    """Answers norms and tests for finiteness from its summary, and passes changes by scalars on to the shards."""

    source: GradSummary
    _pp_same_everywhere = True

    @staticmethod
    def __new__(cls, summary: GradSummary, like: Tensor, device: torch.device) -> GradProxy:
        self = cls.make(like.shape, like.dtype, device)
        self.source = summary
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.source.name}>"

    def _pp_fitted_to(self, parameter: Tensor) -> GradProxy:
        """For a parameter that has been filled or dropped, perhaps on another device."""
        return GradProxy(self.source, parameter, parameter.device)

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.empty(0, device=self.device).untyped_storage()

    @classmethod
    def __torch_function__(cls, func: Any, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if func in QUERIES or (name == "__set__" and func.__self__.__name__ == "grad"):
            return call_plainly(func, args, kwargs)
        if name == "__set__" and isinstance(args[0], GradProxy) and func.__self__.__name__ == "data":
            return args[0]._assign(args[1])
        if name == DATA_TYPE_CHECK:
            return True
        if name == "__get__":
            name = func.__self__.__name__
        if name == UNSCALE:
            return _unscale(*args)
        if name in _FOREACH:
            return _foreach(_FOREACH[name], args, kwargs)
        answer = None
        if args and isinstance(self := args[0], GradProxy) and self.source.kept is None:
            answer = self._answer(func, name, args[1:], kwargs)
        return call_on_wholes(func, args, kwargs) if answer is None else answer

    @classmethod
    def __torch_dispatch__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.add_.Tensor and isinstance(args[0], GradProxy):  # Only autograd comes here.
            args[0].source.accumulate(args[1])
            return args[0]
        cls.first_in(args, kwargs).source.refuse(f"is sharded over several ranks, so `{func}` is not possible")

    def _assign(self, value: Tensor) -> None:
        if isinstance(value, GradProxy) and value.source is self.source:  # As in `grad.data *= 2`.
            return
        whole = value.detach().clone(memory_format=torch.contiguous_format)
        if isinstance(self.source, _Cast):
            self.source.kept = whole
        else:
            self.source.flush()
            self.source.store(whole)

    def _answer(self, func: Func, name: str, args: Args, kwargs: Kwargs) -> Tensor | None:
        """None if the call needs the whole tensor."""
        if name == self.device.type and not args:
            return self
        if name in _VIEWS or name in _CASTS:
            return self._derive(func, name, args, kwargs)
        if name in _NORM_ARGUMENTS:
            return self._norm(name, dict(zip(_NORM_ARGUMENTS[name], args, strict=False)) | kwargs)
        if name in _WHEN_FINITE and not kwargs and self.source.known_norms()[0].isfinite():
            return torch.full((), _WHEN_FINITE[name], device=self.device).expand(self.shape)
        if isinstance(self.source, _Cast) or (edit := scalar_edit(name, args, kwargs)) is None:
            return None
        self.source.edit(Tensor.zero_ if name == "zero_" else edit)
        if name == "zero_":
            self.source.zeroed(self.device)
        elif ("mul" in name or "div" in name) and len(args) == 1 and not kwargs:
            factor = torch.as_tensor(args[0]).detach().reshape(())
            factor = factor if factor.is_cpu else factor.to(self.device)
            self.source.changed(factor if "mul" in name else 1 / factor)
        else:
            self.source.changed()
        return self

    def _derive(self, func: Func, name: str, args: Args, kwargs: Kwargs) -> GradProxy | None:
        values = (*args, *kwargs.values())
        dtypes = [value for value in values if isinstance(value, torch.dtype)]
        if name == "to":  # As `Module.to` calls it, with a device and flags that change nothing.
            others = [value for value in values if not isinstance(value, (torch.dtype, bool, type(None)))]
            if any(
                not isinstance(value, (str, torch.device)) or torch.device(value) != self.device for value in others
            ):
                return None
            if kwargs.get("copy"):
                return None
            args, kwargs = dtypes or [self.dtype], {}
        elif dtypes:
            return None
        like = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)
        if not like.is_floating_point():
            return None
        return GradProxy(self.source if like.dtype == self.dtype else _Cast(self.source, like.dtype), like, self.device)

    def _norm(self, name: str, options: Kwargs) -> Tensor | None:
        order = options.get("p", options.get("ord"))
        # Given an order, `linalg.norm` of a matrix is an operator norm.
        is_operator = name == "linalg_norm" and order not in (None, "fro") and self.ndim != 1
        order = 2.0 if order in (None, "fro") else order
        if is_operator or order not in ORDERS or options.get("keepdim") or options.get("out") is not None:
            return None
        if options.get("dim") is not None and self.ndim > 1:
            return None
        norm = self.source.known_norms()[ORDERS.index(order)]
        return norm.to(options.get("dtype") or norm.dtype, copy=True)


def _unscale(gradients: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """For a `GradScaler`, without gathering them all."""
    if not all(gradient.isfinite().all() for gradient in gradients):
        found_inf.fill_(1)
    for gradient in gradients:
        gradient.mul_(factor)


def _foreach(func: Func, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [
        func(tensor, *(value[index] if isinstance(value, (list, tuple)) else value for value in args[1:]), **kwargs)
        for index, tensor in enumerate(args[0])
    ]
