"""Tells the user's gradient hooks from ours."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from lightning_pp.utils.torch_compat import DisableTorchFunction, grad_hooks_of


class OwnHook(partial[Tensor | None]):
    """One of ours. After accumulation it can be passed by, since the gradient is then handed over another way."""

    count: int = 0

    def register(self, parameter: Tensor) -> RemovableHandle:
        OwnHook.count += 1
        return parameter.register_post_accumulate_grad_hook(self)

    def register_before_accumulation(self, parameter: Tensor) -> RemovableHandle:
        OwnHook.count += 1
        return parameter.register_hook(self)


def hook_count() -> int:
    """Changes whenever a hook of any kind is registered, other than ours, which come and go with each batch."""
    return RemovableHandle.next_id - OwnHook.count


def is_hooked(parameter: Tensor) -> bool:
    """Whether the user has a hook on its gradient, which must then go through autograd."""
    before, after = grad_hooks_of(parameter)
    return bool(before or (after and any(type(hook) is not OwnHook for hook in after.values())))


class NewHooks:
    """The gradient hooks that the user registers on parameters from now on."""

    def __init__(self) -> None:
        self._count, self._first = hook_count(), RemovableHandle.next_id

    def among(self, tensors: Iterable[tuple[Tensor, str]]) -> list[tuple[Tensor, str]]:
        """Those of the named tensors that have one."""
        return [] if hook_count() == self._count else [each for each in tensors if self._on(each[0])]

    def remove(self, tensors: Iterable[tuple[Tensor, str]]) -> None:
        for tensor, _ in self.among(tensors):
            for hooks, key in self._on(tensor):
                del hooks[key]

    def _on(self, tensor: Tensor) -> list[tuple[dict[int, object], int]]:
        with DisableTorchFunction():
            tables = filter(None, grad_hooks_of(tensor) if isinstance(tensor, Parameter) else ())
        return [(t, key) for t in tables for key, hook in t.items() if key >= self._first and type(hook) is not OwnHook]
