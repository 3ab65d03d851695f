"""The user's hooks on a weight's gradient, which must see its sum over the ranks and stages that use the weight."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_pp.utils.grad_hooks import OwnHook
from lightning_pp.utils.torch_compat import grad_hooks_of


class HeldGradients:
    """Keeps a parameter's gradients from its hooks and from `.grad`.

    Attributes:
        sums: For each micro-batch.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.sums: dict[int, Tensor] = {}
        self._parameter = parameter
        self._arrived: list[Tensor] = []

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Around a backward pass."""
        registries = [hooks for hooks in grad_hooks_of(self._parameter) if hooks]
        theirs = [
            {key: hooks.pop(key) for key in list(hooks) if type(hooks[key]) is not OwnHook} for hooks in registries
        ]
        try:
            with OwnHook(self._hold).register_before_accumulation(self._parameter):
                yield
        finally:
            for hooks, muted in zip(registries, theirs, strict=True):
                in_order = {**muted, **hooks}
                hooks.clear()
                hooks.update(in_order)

    def file_under(self, microbatch: int) -> None:
        while self._arrived:
            self.add(microbatch, self._arrived.pop())

    def add(self, microbatch: int, gradient: Tensor) -> None:
        self.sums[microbatch] = self.sums[microbatch] + gradient if microbatch in self.sums else gradient

    def release(self) -> None:
        """Let autograd call the hooks and accumulate, one micro-batch after another."""
        for microbatch in sorted(self.sums):
            torch.autograd.backward(self._parameter, self.sums.pop(microbatch))

    def _hold(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        self._arrived.append(gradient.detach().to_dense().clone())
        return torch.zeros_like(gradient)
