"""torch's encoder has a fast path for inference, which gives zeros at padded positions. Function modes turn it off."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.partition.blocks import forward_of
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.utils.torch_compat import is_left_aligned
from lightning_pp.utils.torch_flags import function_modes


def keep_fast_results(model: nn.Module) -> list[Wrapper]:
    encoders = (module for module in model.modules() if forward_of(module) is nn.TransformerEncoder.forward)
    return [_Encoder(each, as_method=True) for each in encoders if "forward" not in vars(each)]


class _Encoder(Wrapper):
    def __call__(
        self, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Tensor | None = None, is_causal: Any = None
    ) -> Any:
        encoder: Any = self._module
        padding = src_key_padding_mask
        if (
            torch.compiler.is_compiling()
            or mask is not None
            or padding is None
            or not _is_denied(encoder, src, padding)
        ):
            return self.inner(src, mask, padding, is_causal)
        bare = object.__new__(type(encoder))
        vars(bare).update(vars(encoder), norm=None)
        output = nn.TransformerEncoder.forward(bare, src, mask, padding, is_causal)
        output = output.masked_fill(padding.bool().unsqueeze(-1), 0.0)
        return output if encoder.norm is None else encoder.norm(output)


def _is_denied(encoder: Any, src: Tensor, padding: Tensor) -> bool:
    """Whether the encoder would take its fast path, but for our modes or our weights."""
    if (first := encoder.layers[0]).training or not getattr(encoder, "use_nested_tensor", False):
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled() or src.dim() != 3 or src.is_nested:
        return False
    tensors = (src, *first.parameters())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    if not torch.overrides.has_torch_function(tensors):
        return False
    if not all(type(mode).__module__.startswith("lightning_pp.") for mode in function_modes()):
        return False
    return not getattr(encoder, "mask_check", True) or is_left_aligned(src, padding.logical_not())
