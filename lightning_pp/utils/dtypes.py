"""Half precision, and what it is accumulated in."""

import torch

HALF = (torch.float16, torch.bfloat16)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype
