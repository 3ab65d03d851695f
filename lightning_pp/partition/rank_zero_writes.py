"""Between two runs of a Trainer, rank 0 alone may load or edit weights: DDP sends them to all when a run starts.

A write into a placeholder counts on the owner to make it too. So between runs rank 0 keeps its writes, and the owners
note what their weights are. A write that the owner has not made is then made for it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import transfer
from lightning_pp.tensors import history
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.history import Node
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.sharded_weight import source_of
from lightning_pp.tensors.swap import is_dispatch_subclass

# For each model between runs, by a weight's name: its fingerprint or, for one without storage, its count of writes.
_states: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Those that can be sent as bytes."""
    return {
        name: weight
        for name, weight in (*model.named_parameters(), *model.named_buffers())
        if is_placeholder(weight)
        or source_of(weight)
        or not (weight.layout != torch.strided or weight.is_quantized or weight.is_meta or is_dispatch_subclass(weight))
    }


def _state(weight: Tensor) -> int:
    if source := source_of(weight):
        return source.writes
    return history.memory_of(weight).version if is_placeholder(weight) else fingerprint(weight)


def watch(model: nn.Module, mesh: Mesh) -> None:
    """At the end of a run."""
    if mesh.pipeline_size == 1 or mesh.replica:
        return
    weights = _weights(model)
    _states[model] = {name: _state(weight) for name, weight in weights.items() if mesh.rank}
    for weight in filter(is_placeholder, weights.values()):
        history.keep_writes(weight, mesh.rank == 0)


def finish(model: nn.Module, mesh: Mesh) -> None:
    """At the start of the next run: give all ranks rank 0's weights. Collective."""
    if mesh.pipeline_size > 1 and mesh.replica == 0:
        _send(model, mesh)
        _states.pop(model, None)
        for weight in filter(is_placeholder, _weights(model).values()):
            history.keep_writes(weight, False)
    real = {name: weight for name, weight in _weights(model).items() if not is_dispatch_subclass(weight)}
    layouts = all_gather_values({name: _layout(weight) for name, weight in real.items()}, mesh.replicas_host)
    for name, weight in real.items():
        if isinstance(weight, nn.Parameter) and all(each.get(name) == _layout(weight) for each in layouts):
            transfer.broadcast([weight], mesh)


def deliver(model: nn.Module, mesh: Mesh) -> None:
    """Before the weights are used between runs. Collective over the pipeline."""
    if model in _states:
        kept = any(history.memory_of(w).node for w in _weights(model).values() if is_placeholder(w))
        if any_rank([kept], mesh.pipeline_host)[0]:
            _send(model, mesh)
            watch(model, mesh)


@contextlib.contextmanager
def across_gathering(
    model: nn.Module, mesh: Mesh, gathering: contextlib.AbstractContextManager[None]
) -> Iterator[None]:
    """Between runs, keep what rank 0 writes into the weights that it borrows for the time of `gathering`."""
    watched = mesh.rank == 0 and model in _states
    borrowed = [weight for weight in _weights(model).values() if watched and is_placeholder(weight)]
    with contextlib.ExitStack() as afterwards, gathering:
        for weight in borrowed:
            afterwards.callback(history.keep_writes, weight, True)
        before = [fingerprint(weight) for weight in borrowed]
        yield
        changed = [(w, w.detach().cpu()) for w, old in zip(borrowed, before, strict=True) if fingerprint(w) != old]
    for weight, value in changed:
        weight.data.copy_(value)


def _layout(weight: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(weight.shape), weight.dtype


def _send(model: nn.Module, mesh: Mesh) -> None:
    """Give the other ranks of the first pipeline what rank 0 has, or has written, of the weights that they hold."""
    weights, states = _weights(model), _states.get(model, {})
    own = {name: edit for name, weight in weights.items() if mesh.rank == 0 and (edit := _describe(weight))}
    edits = all_gather_values(own, mesh.pipeline_host)[0]
    held = {
        name: edit[0] in ("edited", "mixed") and states.get(name) == _state(weights[name])
        for name, edit in edits.items()
        if name in weights and not is_placeholder(weights[name]) and _layout(weights[name]) == edit[1]
    }
    wrote = any(is_placeholder(w) and states.get(name, _state(w)) != _state(w) for name, w in weights.items())
    reports = all_gather_values((held, wrote), mesh.pipeline_host)[1:]
    for name, (kind, (shape, dtype)) in edits.items():
        holders = [rank for rank, (theirs, _) in zip(mesh.pipeline_ranks[1:], reports, strict=True) if name in theirs]
        unchanged = all(theirs.get(name, True) for theirs, _ in reports)
        if kind == "mixed" and holders and unchanged and not any(also for _, also in reports):
            raise UnsupportedError(
                f"Rank 0 alone has computed `{name}` from tensors that live on other ranks. Do that on every rank, or "
                "inside `with trainer.strategy.full_weights():`, which every rank enters."
            )
        if not holders or kind == "mixed" or (kind == "edited" and not unchanged):
            continue
        if kind == "edited" and mesh.rank == holders[0]:
            transfer.send(weights[name], [0], mesh, mesh.pipeline)
        if mesh.rank == 0:
            old = transfer.receive(shape, dtype, holders[0], mesh, mesh.pipeline) if kind == "edited" else None
            transfer.send(_value(weights[name], old), holders, mesh, mesh.pipeline)
        elif mesh.rank in holders:
            transfer.receive_into(weights[name], 0, mesh, mesh.pipeline)


def _describe(weight: Tensor) -> tuple[str, tuple[tuple[int, ...], torch.dtype]] | None:
    """Whether rank 0 has the weight's value, or has "edited" its old value, or "mixed" other ranks' tensors into it."""
    if not is_placeholder(weight):
        return "known", _layout(weight)
    if (node := history.memory_of(weight).node) is None:
        return None
    sources = [source.tensor() for source in history.needed(node, lambda _: False) if source.func is None]
    return "known" if not sources else "edited" if all(s is weight for s in sources) else "mixed", _layout(weight)


def _value(weight: Tensor, old: Tensor | None) -> Tensor:
    if not is_placeholder(weight):
        return weight
    goal = history.memory_of(weight).node
    assert goal is not None
    nodes = history.needed(goal, lambda _: False)
    values: dict[Node, Tensor] = {n: old.to(weight.device) for n in nodes if n.func is None and old is not None}
    history.compute(nodes, values)
    return values[goal]
