"""What a user's hook finds in `.grad` when the gradient is sharded over several ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.gradients import ORDERS, Edit, clamp, multiply
from lightning_pp.tensors.storageless import (
    Args,
    Func,
    Kwargs,
    StoragelessTensor,
    Types,
    call_plainly,
    metadata_queries,
)

REMEDY = (
    "Read norms with `trainer.strategy.grad_norm()` in on_before_optimizer_step, "
    "and clip with `self.clip_gradients` or the Trainer's gradient_clip_val."
)

_QUERIES = metadata_queries("layout", "requires_grad", "grad_fn", "is_leaf", "is_sparse")
_VIEWS = {"data", "detach", "contiguous", "flatten", "ravel", "view", "reshape", "requires_grad_"}
_CASTS = {"float", "double", "to"}
_NORM_ARGUMENTS = {
    "norm": ("p", "dim", "keepdim", "out", "dtype"),
    "linalg_vector_norm": ("ord", "dim", "keepdim"),
    "linalg_norm": ("ord", "dim", "keepdim"),
}
_FOREACH = {
    "_foreach_mul_": "mul_",
    "_foreach_div_": "div_",
    "_foreach_zero_": "zero_",
    "_foreach_clamp_min_": "clamp_min_",
    "_foreach_clamp_max_": "clamp_max_",
    "_foreach_norm": "linalg_vector_norm",
}


@dataclass(eq=False)
class GradSummary:
    """What every rank knows of one parameter's gradient. The proxy and its views share it.

    Attributes:
        norms: The global norms in `ORDERS`, or None when they are not known.
        apply: Passes an edit on to the shards. None while the gradient is not yet reduced, and after `revoke`.
    """

    name: str
    norms: Tensor | None = None
    apply: Callable[[Edit], None] | None = None

    def scaled(self, factor: float | Tensor) -> None:
        if self.norms is not None:
            self.norms = (self.norms * factor).abs()

    def clamped(self) -> None:
        self.norms = None

    def revoke(self) -> None:
        """A proxy that a hook has kept must not edit a later step's gradient."""
        self.apply = None

    def refuse(self, what: str) -> NoReturn:
        state = "is sharded over several ranks" if self.apply else "is not available in this hook"
        raise PipelineError(f"The gradient of `{self.name}` {state}, so {what} is not possible. {REMEDY}")


class GradProxy(StoragelessTensor):
    """Answers whole-tensor norms, passes scalar in-place edits on, and raises on everything else."""

    summary: GradSummary
    # A cast makes a copy, and edits to a copy must not reach the gradient.
    is_copy: bool

    @staticmethod
    def __new__(cls, summary: GradSummary, like: Tensor, device: torch.device, is_copy: bool = False) -> GradProxy:
        self = cls.make(like.shape, like.dtype, device)
        self.summary, self.is_copy = summary, is_copy
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.summary.name}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if name == "__set__" and func.__self__.__name__ == "grad":
            return call_plainly(func, args, kwargs)
        if name == "__set__" and _same_gradient(*args):  # As in `grad.data *= 2`.
            return None
        if name == "__get__":
            name = func.__self__.__name__
        if func in _QUERIES:
            return call_plainly(func, args, kwargs)
        if name in _FOREACH:
            return _foreach(_FOREACH[name], args, kwargs)
        if not args or not isinstance(args[0], GradProxy):
            cls.first_in(args, kwargs).summary.refuse(f"`{name}`")
        if name in _VIEWS or name in _CASTS:
            return args[0]._derive(func, name, args[1:], kwargs)
        return args[0]._call(name, args[1:], kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        cls.first_in(args, kwargs).summary.refuse(f"`{func}`")

    def _derive(self, func: Func, name: str, args: Args, kwargs: Kwargs) -> GradProxy:
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        if name == "to":
            dtypes = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
            if len(dtypes) != len(args) + len(kwargs):
                self.summary.refuse("moving it")
        elif any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            self.summary.refuse("reinterpreting it")
        like = func(like, *args, **kwargs)
        if not like.is_floating_point():
            self.summary.refuse(f"a cast to {like.dtype}")
        if like.dtype == self.dtype:
            return GradProxy(self.summary, like, self.device, self.is_copy)
        summary = GradSummary(self.summary.name, self.summary.norms, self.summary.apply)
        return GradProxy(summary, like, self.device, is_copy=True)

    def _call(self, name: str, args: Args, kwargs: Kwargs) -> Tensor:
        summary = self.summary
        if name in _NORM_ARGUMENTS:
            return self._norm(name, dict(zip(_NORM_ARGUMENTS[name], args, strict=False)) | kwargs)
        if summary.apply is None or self.is_copy or not all(map(_is_scalar, (*args, *kwargs.values()))):
            summary.refuse(f"`{name}`")
        if name in ("mul_", "__imul__", "div_", "__idiv__", "__itruediv__") and len(args) == 1 and not kwargs:
            # The edit may be applied later, by when the caller could have changed the tensor.
            factor = args[0].detach().reshape(()).to(self.device, copy=True) if torch.is_tensor(args[0]) else args[0]
            factor = factor if "mul" in name else 1 / factor
            summary.apply(multiply(factor))
            summary.scaled(factor)
        elif name == "zero_":
            summary.apply(Tensor.zero_)
            summary.norms = torch.zeros(len(ORDERS), dtype=torch.float32, device=self.device)
        elif name in ("clamp_", "clip_", "clamp_min_", "clamp_max_"):
            limits = dict(zip(("max",) if name == "clamp_max_" else ("min", "max"), args, strict=False)) | kwargs
            low, high = (None if limits.get(key) is None else float(limits[key]) for key in ("min", "max"))
            summary.apply(clamp(low, high))
            summary.clamped()
        else:
            summary.refuse(f"`{name}`")
        return self

    def _norm(self, name: str, options: Kwargs) -> Tensor:
        order = options.get("p", options.get("ord"))
        # Given an order, `linalg.norm` of a matrix is an operator norm.
        is_operator = name == "linalg_norm" and order not in (None, "fro") and self.ndim != 1
        order = 2.0 if order in (None, "fro") else order
        if is_operator or order not in ORDERS or options.get("keepdim") or options.get("out") is not None:
            self.summary.refuse("a norm other than the whole tensor's 1, 2 or inf norm")
        if options.get("dim") is not None and self.ndim > 1:
            self.summary.refuse("a norm along a dimension")
        if self.summary.norms is None:
            self.summary.refuse("a norm after clamping it" if self.summary.apply else "a norm")
        norm = self.summary.norms[ORDERS.index(order)]
        return norm.to(options.get("dtype") or norm.dtype, copy=True)


def _foreach(name: str, args: Args, kwargs: Kwargs) -> list[Tensor]:
    results = []
    for index, tensor in enumerate(args[0]):
        rest = [value[index] if isinstance(value, (list, tuple)) else value for value in args[1:]]
        if isinstance(tensor, GradProxy):
            results.append(tensor._call(name, rest, kwargs))
        elif name == "linalg_vector_norm":
            results.append(torch.linalg.vector_norm(tensor, *rest, **kwargs))
        else:
            results.append(getattr(tensor, name)(*rest, **kwargs))
    return results


def _same_gradient(*tensors: Any) -> bool:
    return all(isinstance(tensor, GradProxy) and tensor.summary is tensors[0].summary for tensor in tensors)


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, GradProxy) and value.numel() == 1
    return value is None or isinstance(value, (int, float))
