"""The user's collectives and metrics work across the replicas, since a pipeline is one DDP rank to them."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.tensors.placeholder import fetched
from lightning_pp.utils.patching import Patch, Patches


class _Gather(torch.autograd.Function):
    """torch's differentiable `all_gather` fails in the backward pass on a gloo subgroup."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        dist.all_gather(parts, tensor, group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None


def all_gather(tensor: Tensor, group: dist.ProcessGroup, sync_grads: bool) -> Tensor:
    return _Gather.apply((tensor if sync_grads else tensor.detach()).contiguous(), group)


class ReplicaGather:
    """torchmetrics' gather, with the replicas as its default group. A copy of a metric shares it."""

    def __init__(self, mesh: Mesh, replicas: dist.ProcessGroup | None) -> None:
        self._mesh, self._replicas, self._world = mesh, replicas, dist.group.WORLD

    def __call__(self, result: Tensor, group: Any = None) -> list[Tensor]:
        default = group in (None, self._world) and self._world is dist.group.WORLD
        result, group = fetched(result, "A metric"), self._replicas if default else group
        self._mesh.meet_on_host(group)
        return gather_all_tensors(result, group)

    def __deepcopy__(self, memo: Any) -> ReplicaGather:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


def sync_metrics_over(model: nn.Module, mesh: Mesh, replicas: dist.ProcessGroup | None) -> Patches:
    """Make `replicas` the group of the model's metrics for good, and of any others until the patch is undone."""
    gather = ReplicaGather(mesh, replicas) if mesh.pipeline_size > 1 else None
    for module in model.modules():
        if isinstance(module, Metric) and (module.dist_sync_fn is None or type(module.dist_sync_fn) is ReplicaGather):
            module.dist_sync_fn = None if replicas is None else gather
    return Patches().set(Patch.METRIC_SYNC, torchmetrics.metric, "gather_all_tensors", gather or gather_all_tensors)
