"""`torch.autograd.grad` in a whole step under a pipeline. Its checks are on the tape, so all ranks raise alike."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_pp.engine.spread_graph import GradCall
from lightning_pp.engine.whole_steps import WholeSteps
from lightning_pp.errors import UnsupportedError


def grad_across_ranks(
    steps: WholeSteps,
    device: torch.device,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """Takes the arguments as torch hands them to a function mode."""
    if is_grads_batched or not all(isinstance(each, Tensor) for each in (*outputs, *inputs)):
        raise UnsupportedError(
            "Under a pipeline, `autograd.grad` takes neither `is_grads_batched` nor a `GradientEdge`. Call it with "
            "tensors, once for each vector, or use `pipeline_parallel_size=1`."
        )
    for what, tensors in (("Output", outputs), ("Input", inputs)):
        for index in (index for index, tensor in enumerate(tensors) if not tensor.requires_grad):
            raise RuntimeError(f"{what} {index} of `autograd.grad` does not require grad.")
    seeds = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs or [None] * len(outputs)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"`autograd.grad` has got {len(outputs)} outputs, but {len(seeds)} `grad_outputs`.")
    with torch.enable_grad():  # A copy is a tensor of the step, also if the original is a weight or a gradient.
        outputs, seeds = [each.clone() for each in outputs], [None if each is None else each.clone() for each in seeds]
    kind = device.type
    autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    retains = create_graph if retain_graph is None else retain_graph
    found = list(steps.grad(GradCall(outputs, inputs, seeds, retains, create_graph, autocast)))
    for index in (index for index, gradient in enumerate(found) if gradient is None):
        if materialize_grads:
            found[index] = torch.zeros_like(inputs[index], requires_grad=create_graph)
        elif not allow_unused:
            raise RuntimeError(
                f"Input {index} of `autograd.grad` appears to not have been used in the graph. Set `allow_unused=True` "
                "if that is intended."
            )
    return tuple(found)
