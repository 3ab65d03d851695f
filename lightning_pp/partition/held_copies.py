"""Tensors outside the model that are divided as its weights are, such as an average that a callback keeps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.partition import transfer
from lightning_pp.tensors.held import HeldTensors
from lightning_pp.tensors.placeholder import Placeholder, drop, fill


@contextlib.contextmanager
def gathered(held: HeldTensors, mesh: Mesh, device: torch.device) -> Iterator[None]:
    """Fill each placeholder whose value another rank of the pipeline has under the same path, for the time being."""
    lacking = {path: tensor for path, tensor in held.find().items() if isinstance(tensor, Placeholder)}
    wishes = all_gather_values({path: (tuple(t.shape), t.dtype) for path, t in lacking.items()}, mesh.pipeline_host)
    layouts = {path: layout for each in wishes for path, layout in each.items()}
    own = {
        path: tensor
        for path, layout in layouts.items()
        if (tensor := held.at(path)) is not None
        and not isinstance(tensor, Placeholder)
        and (tuple(tensor.shape), tensor.dtype) == layout
    }
    offers = all_gather_values(dict.fromkeys(own), mesh.pipeline_host)
    borrowed = []
    try:
        for path, layout in layouts.items():
            source = next((rank for rank, each in zip(mesh.pipeline_ranks, offers, strict=True) if path in each), None)
            targets = [rank for rank, each in zip(mesh.pipeline_ranks, wishes, strict=True) if each.get(path) == layout]
            if source == mesh.rank:
                transfer.send(own[path], targets, mesh, mesh.pipeline)
            elif source is not None and mesh.rank in targets:
                tensor = lacking[path]
                borrowed.append((tensor, tensor.label, tensor.device))
                value = transfer.receive(*layout, source, mesh, mesh.pipeline)
                fill(tensor, value.to("cpu" if tensor.is_cpu else device))
        yield
    finally:
        for tensor, label, reported in borrowed:
            drop(tensor, label, device=reported)
