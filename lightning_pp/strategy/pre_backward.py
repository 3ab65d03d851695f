"""A precision plugin's own `pre_backward`. It must come before the backward passes, so it runs at the end of the step.

What it inherits from Lightning, the loss scale and `on_before_backward`, is left out there and keeps its usual place.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_pp.strategy.lightning_compat import is_lightnings
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.trees import rebuild


def with_pre_backward(trainer: Any, output: Any) -> Any:
    """A step's output. Its loss keeps its value, and has the gradient of what the plugin makes of it."""
    plugin, loss = trainer.precision_plugin, loss_of(output)
    if is_lightnings(plugin.pre_backward) or not isinstance(loss, Tensor):
        return output
    count = trainer.accumulate_grad_batches
    root = plugin.pre_backward(loss / count, trainer.lightning_module)
    loss = loss.detach() + (root - root.detach()) * count
    if isinstance(output, Mapping):
        return rebuild(output, [(key, loss if key == "loss" else value) for key, value in output.items()])
    return loss


class InheritedPreBackward:
    """Lightning's own part of the method, which `patches` holds back when the plugin's part calls it."""

    def __init__(self, plugin: Any, patches: Patches) -> None:
        base = next(kind for kind in type(plugin).__mro__ if is_lightnings(vars(kind).get("pre_backward")))
        self._plugin, self._method = plugin, vars(base)["pre_backward"]
        self._is_called = is_lightnings(plugin.pre_backward)

        def held_back(owner: Any, tensor: Tensor, module: Any) -> Tensor:
            if owner is not plugin:
                return self._method(owner, tensor, module)
            self._is_called = True
            return tensor

        if not self._is_called:
            patches.set(Patch.PRE_BACKWARD, base, "pre_backward", held_back)

    def __call__(self, loss: Tensor, module: Any) -> Tensor:
        return self._method(self._plugin, loss, module) if self._is_called else loss
