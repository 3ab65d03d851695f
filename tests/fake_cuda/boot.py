"""Import this before torch, and the process has `cuda:0` to `cuda:7` and an "nccl" backend."""

import ctypes
import sys

from tests.fake_cuda.build import library_path

assert "torch" not in sys.modules, "torch looks for CUDA only once, when it is imported"
_library = ctypes.CDLL(str(library_path()))

import torch._dynamo  # noqa: E402, F401  It would look for more of CUDA than there is.

from tests.fake_cuda import kernels, nccl, runtime  # noqa: E402

runtime.install(_library)
kernels.install()
nccl.install()
