"""What torch's own functions mean for rows. Names are given without their leading and trailing underscores.

A function that is not listed needs no entry if it treats rows separately, which the trial finds out. Any other keeps
the batch whole if its result reaches the loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


READS = _names("item tolist numpy array bool int float index complex contains equal allclose is_nonzero")
"""They hand a tensor's values to Python, unless they are the casts of the same names."""

SUMS = _names("sum nansum count_nonzero")
ELEMENTWISE_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss gaussian_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss "
    "multilabel_margin_loss multilabel_soft_margin_loss cosine_embedding_loss triplet_margin_loss "
    "triplet_margin_with_distance_loss"
)
DIVIDED_BY_WEIGHT = _names("mse_loss l1_loss")
"""With a `weight`, their mean is over its sum."""

CLASS_LOSSES = _names("cross_entropy nll_loss")

EXTREMES: dict[str, Callable[[Tensor, int], Tensor]] = {
    **dict.fromkeys(("max", "amax"), torch.amax),
    **dict.fromkeys(("min", "amin"), torch.amin),
    "any": torch.any,
    "all": torch.all,
}
"""How the parts' results give the whole batch's."""

STATISTICS = SUMS | set(EXTREMES) | _names("mean nanmean std var std_mean var_mean norm linalg_vector_norm median")

RESHAPES = _names("view reshape flatten view_as reshape_as unflatten")
REARRANGING = RESHAPES | _names("cat concat concatenate repeat tile")
"""They may leave the rows in another order than one after another."""

INDEXING = _names("getitem setitem gather index_select index_put take_along_dim")
COMPARISONS = _names("eq ne lt gt le ge")
SCALINGS = _names("mul multiply div divide true_divide truediv rdiv rtruediv")

_LINEAR = RESHAPES | _names(
    "add sub subtract rsub neg negative positive sum mean clone detach data contiguous cpu cuda to type type_as float "
    "double half bfloat16 squeeze unsqueeze expand expand_as repeat t T transpose permute stack cat concat unbind "
    "getitem setitem copy masked_fill where requires_grad"
)
_PRODUCTS = _names("mul multiply matmul dot inner mv")
_QUOTIENTS = _names("div divide true_divide truediv")

_ALONG = dict.fromkeys(_names("cumsum cumprod cummax cummin logcumsumexp softmax log_softmax sort argsort flip"), 1)
_ALONG["roll"] = 2  # The position of the argument `dim` or `dims`.

_FORM_OF_FIRST = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like "
    "new_zeros new_ones new_empty new_full new_tensor"
)
_FORM_OF_SECOND = _names("to type_as view_as reshape_as expand_as")
_AUGMENTED = _names("__setitem__ data= __iand__ __ior__ __ixor__ __ifloordiv__ __imod__ __ipow__ __idiv__")


def is_linear(name: str, varying: list[bool], kwargs: dict[str, Any]) -> bool:
    """Whether a call is affine in the tensor arguments that are `varying`."""
    if name in _PRODUCTS:
        return sum(varying) == 1
    if name in _QUOTIENTS:
        return varying[0] and sum(varying) == 1 and kwargs.get("rounding_mode") is None
    return name in _LINEAR


def form_only(name: str) -> int | None:
    """The tensor argument of which a call takes only the shape, dtype and device."""
    return 0 if name in _FORM_OF_FIRST else 1 if name in _FORM_OF_SECOND else None


def writes_in_place(full_name: str, kwargs: dict[str, Any]) -> bool:
    trailing = full_name.endswith("_") and not full_name.endswith("__")
    return trailing or full_name in _AUGMENTED or bool(kwargs.get("inplace"))


def runs_along(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int, ndim: int) -> bool:
    """Whether a call mixes its first argument along `dim`. A trial would not see that if its rows are alike."""
    if (at := _ALONG.get(name)) is None:
        return False
    given = kwargs.get("dim", kwargs.get("dims", args[at] if len(args) > at else None))
    dims = given if isinstance(given, (tuple, list)) else [given]
    return any(type(each) is int and each % ndim == dim for each in dims)


def bound_on_rows(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int, ndim: int) -> Any:
    """The limit that a call puts on dimension `dim` of its first argument, if it has one."""
    if name == "split":
        along = kwargs.get("dim", args[2] if len(args) > 2 else 0)
        return args[1] if along % ndim == dim and len(args) > 1 else None
    index = list(args[1]) if type(args[1]) is tuple else [args[1]]
    index = [item for item in index if item is not None]
    if (gap := next((at for at, item in enumerate(index) if item is ...), None)) is not None:
        index[gap : gap + 1] = [slice(None)] * (ndim - len(index) + 1)
    item = index[dim] if dim < len(index) else None
    return item if isinstance(item, slice) and (item.start or item.stop is not None) else None
