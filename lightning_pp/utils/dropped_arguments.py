"""Under a function mode, `F.l1_loss` forgets its `weight`. A step runs under ours, and must compute what it would."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F

from lightning_pp.utils.patching import Patch, Patches


def keep_dropped_arguments(patches: Patches) -> Patches:
    """The function that calls the modes is replaced, so that an alias of the loss is covered too."""
    handle, l1_loss = vars(F)["handle_torch_function"], F.l1_loss

    def handle_torch_function(function: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is l1_loss and len(tensors) > 2 and tensors[2] is not None:
            kwargs["weight"] = tensors[2]
        return handle(function, tensors, *args, **kwargs)

    return patches.set(Patch.DROPPED_ARGUMENTS, F, "handle_torch_function", handle_torch_function)
