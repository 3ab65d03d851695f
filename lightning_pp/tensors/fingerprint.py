"""Telling whether a tensor has changed, without keeping a copy."""

import torch
from torch import Tensor

from lightning_pp.tensors.swap import unobserved

_CHUNK = 1 << 18  # Words. Each takes 24 bytes of temporary memory.


def fingerprint(tensor: Tensor) -> int:
    """A sum of its 16-bit words or bytes, weighted by their positions. It is computed on the tensor's device."""
    with unobserved():
        words = tensor.detach().reshape(-1).contiguous().view(torch.int16 if tensor.element_size() > 1 else torch.uint8)
        weights = torch.arange(1, min(len(words), _CHUNK) + 1, device=tensor.device).square_()
        sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
        return hash(tuple(torch.stack(sums).tolist()))
