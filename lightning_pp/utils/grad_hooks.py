"""Tells the user's gradient hooks from ours."""

from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pp.utils.torch_compat import grad_hooks_of


class OwnHook(partial[None]):
    """A post-accumulate hook that can be passed by, since the gradient is then handed over another way."""

    count: int = 0

    def register(self, parameter: Tensor) -> RemovableHandle:
        OwnHook.count += 1
        return parameter.register_post_accumulate_grad_hook(self)


def hook_count() -> int:
    """Changes whenever a hook of any kind is registered, other than ours, which come and go with each batch."""
    return RemovableHandle.next_id - OwnHook.count


def is_hooked(parameter: Tensor) -> bool:
    """Whether the user has a hook on its gradient, which must then go through autograd."""
    before, after = grad_hooks_of(parameter)
    return bool(before or (after and any(type(hook) is not OwnHook for hook in after.values())))
