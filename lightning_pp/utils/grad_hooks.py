"""Tells the user's gradient hooks from ours."""

from functools import partial

from torch import Tensor


class OwnHook(partial[None]):
    """A post-accumulate hook that can be passed by, since the gradient is then handed over another way."""


def is_hooked(parameter: Tensor) -> bool:
    """Whether the user has a hook on its gradient, which must then go through autograd."""
    after = parameter._post_accumulate_grad_hooks or {}
    return bool(parameter._backward_hooks) or any(type(hook) is not OwnHook for hook in after.values())
