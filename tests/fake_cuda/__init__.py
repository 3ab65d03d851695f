"""A stand-in for CUDA and NCCL in a CPU-only torch. It is no GPU: docs/gpu.md says what it can and cannot show.

| Module | Job |
|---|---|
| `harness` | For tests: `launch_cuda`, and `host_syncs` |
| `build` | Compiles the C++ files, once |
| `boot` | Importing it, before torch, gives a process the device |
| `runtime`, `kernels`, `nccl` | `torch.cuda`; the operators that only CUDA has; the "nccl" backend |
| `device.cpp`, `streams.h`, `memory.h` | The dispatch to CPU kernels; streams and events; allocations and races |

This file imports nothing, because the library has to be loaded before torch.
"""
