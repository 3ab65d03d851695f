"""Calls that take weights of different ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_pp.utils.trees import map_leaves

if TYPE_CHECKING:
    from lightning_pp.replay.run import MicrobatchRun


def across_ranks(run: MicrobatchRun, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A call on weights that no one rank has. A weight that it changes stays where it is, and the others come."""
    if not name.endswith("_") or name.endswith("__") or not args:
        return run.operate(name, function, *copies_of_weights(run, (args, kwargs)))
    if name.startswith("_foreach_") and (count := len(args[0])) > 1:
        for half in (slice(count // 2), slice(count // 2, None)):
            halves = tuple(arg[half] if isinstance(arg, (list, tuple)) else arg for arg in args)
            run.operate(name, function, halves, kwargs)
        return args[0]
    others, kwargs = copies_of_weights(run, (args[1:], kwargs))
    return run.operate(name, function, (args[0], *others), kwargs)


def copies_of_weights(run: MicrobatchRun, arguments: Any) -> Any:
    """For a call on weights of different ranks: turn each into a tensor of the step, which can travel."""

    def read(tensor: Tensor) -> Tensor:
        is_weight = id(tensor) in run.relay.weight_indices
        return run.operate("view_as", Tensor.view_as, (tensor, tensor), {}) if is_weight else tensor

    return map_leaves(arguments, Tensor, read)
