"""The user's optimizer state: whole for hooks, and this rank's part of it for updates and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.divided import DividedTensor, Meeting, assemble
from lightning_pp.sharding.groups import StateTable, state_tables
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_registry import ParamRegistry
from lightning_pp.sharding.param_shard import (
    WRAPPER_STATES,
    ParamShard,
    ParamState,
    StateReader,
    copied_for,
    offloaded,
    sliced,
)
from lightning_pp.sharding.state_entry import SavedEntry, StateEntry, StatePart, StateTensor, Together
from lightning_pp.tensors.placeholder import drop, is_placeholder
from lightning_pp.utils.torch_compat import DisableTorchFunction
from lightning_pp.utils.trees import map_leaves, tensors_in

_READ = "a use of the optimizer's sharded state"

Outline = dict[str, tuple[Any, ...]]
"""An entry as other ranks hear of it. For each key: the kind of its value, and the value or its shape and dtype."""


class ShardedState:
    """Keeps a `StateEntry` for each parameter in the optimizer's tables. All ranks call its methods together."""

    def __init__(
        self, optimizer: Optimizer, registry: ParamRegistry, weights: MasterWeights, mesh: Mesh, meet: Meeting | None
    ) -> None:
        self._optimizer, self._registry, self._weights, self._mesh = optimizer, registry, weights, mesh
        self._meet = meet
        self._through: Together | None = None
        self._groups = [group for group in (mesh.shard_host, mesh.pipeline_host) if group.size() > 1]
        self._numbers: dict[int, int] = {}  # By `id`, as all ranks know the parameters.
        self._entries: dict[tuple[int, int], StateEntry] = {}
        self._outlines: dict[tuple[int, int], Outline] | None = None
        self._gathered: list[StatePart] = []

    def use_through(self, together: Together | None) -> None:
        """For a manual step's uses of the state."""
        self._through = together

    def take(self) -> list[StateTable]:
        """Take over what the user has done to the state, and cut what is whole, such as a constructor's."""
        for source in self._gathered:
            source.flush()
        tables, entries = state_tables(self._optimizer), {}
        for index, (state, tensors) in enumerate(tables):
            for tensor in tensors.values():
                self._numbers.setdefault(id(tensor), len(self._numbers))
                if (found := state.get(tensor)) is None:
                    continue
                if (entry := self._taken(found, index, tensor)) is None:
                    del state[tensor]
                else:
                    state[tensor] = entries[entry.key] = entry
        self._entries, self._outlines, self._gathered = entries, None, []
        return tables

    @contextmanager
    def for_update(self, is_trained: Callable[[Tensor], bool]) -> Iterator[None]:
        """Inside, the tables have this rank's parts. `is_trained` tells which parameters have state afterwards."""
        tables, masters = self.take(), self._weights.masters
        for entry in self._entries.values():
            state = tables[entry.key[0]].state
            del state[entry.tensor]
            if entry.param in masters and entry.own:
                state[entry.tensor] = entry.own
        try:
            yield
        finally:
            for index, (state, tensors) in enumerate(tables):
                for tensor in tensors.values():
                    own, param = state.pop(tensor, None), self._registry.params.get(id(tensor))
                    known = self._entries.get((index, self._numbers[id(tensor)]))
                    if known is None and not is_trained(tensor) and (self._groups or not own):
                        continue
                    entry = state[tensor] = self._entry(index, tensor) if known is None else known
                    if param in masters:
                        entry.replace(own or {}, param)

    def shards(self, *, frozen: bool) -> list[tuple[Tensor, ParamShard]]:
        """What this rank updates, in forward order, and with `frozen` the optimizer's other parameters that it owns."""
        tables = self.take()

        def state_of(tensor: Tensor) -> ParamState:
            entries = [table.state.get(tensor) for table in tables if id(tensor) in table.tensors]
            states: list[ParamState] = [{} if entry is None else entry.own for entry in entries]
            inner, *outer = states or [{}]
            return {**inner, WRAPPER_STATES: outer} if any(outer) else inner

        shards: list[tuple[Tensor, ParamShard]] = []
        names = self._registry.current_names()
        for param, master in sorted(self._weights.masters.items(), key=lambda item: item[0].position):
            if name := names.get(id(tensor := param.tensor)):
                extent = param.start, param.stop, param.bucket.whole
                shards.append((tensor, ParamShard(name, *extent, master.detach(), state_of(tensor))))
        for tensor in self._registry.listed_unbucketed() if frozen else ():
            if (name := names.get(id(tensor))) and tensor.numel():
                shards.append((tensor, ParamShard(name, 0, tensor.numel(), True, tensor.detach(), state_of(tensor))))
        return shards

    def load(self, reader: StateReader) -> None:
        """Where nothing was saved, the state stays: the optimizer may create it only in its constructor."""
        shards, tables, loaded = self.shards(frozen=True), state_tables(self._optimizer), set()
        for tensor, shard in shards:
            saved, param = dict(reader(shard)), self._registry.params.get(id(tensor))
            indices = [index for index, table in enumerate(tables) if id(tensor) in table.tensors]
            for index, state in zip(indices, [saved, *saved.pop(WRAPPER_STATES, ())], strict=False):
                if state:
                    state = copied_for(state, self._master(tensor), self._registry.group(tensor))
                    entry = tables[index].state[tensor] = self._entry(index, tensor)
                    entry.replace(state if param else offloaded(state, tensor), param)
                    loaded.add(entry.key)
        for group in self._groups:
            loaded = loaded.union(*all_gather_values(list(loaded), group))
        for index, table in enumerate(tables):
            for tensor in table.tensors.values():
                if (index, self._numbers[id(tensor)]) in loaded and tensor not in table.state:
                    table.state[tensor] = self._entry(index, tensor)

    def free(self) -> None:
        """Without communication."""
        for state, _ in state_tables(self._optimizer):
            for tensor in [tensor for tensor, entry in state.items() if isinstance(entry, StateEntry)]:
                del state[tensor]
        self._entries.clear()

    def _entry(self, table: int, tensor: Tensor) -> StateEntry:
        entry = StateEntry(tensor, (table, self._numbers[id(tensor)]), self._fill)
        self._entries[entry.key] = entry
        return entry

    def _master(self, tensor: Tensor) -> Tensor:
        param = self._registry.params.get(id(tensor))
        return tensor.detach().float() if param is None else self._weights.masters[param]

    def _taken(self, found: Any, table: int, tensor: Tensor) -> StateEntry | None:
        param = self._registry.params.get(id(tensor))
        if not isinstance(found, Mapping):
            raise PipelineError(f"The optimizer's state for a parameter is a {type(found).__name__}. Make it a dict.")
        if isinstance(found, SavedEntry) and found.tensor is tensor and found.shown() is None:
            found.take()
            return None
        if not (isinstance(found, StateEntry) and found.tensor is tensor and found.fill == self._fill):
            if not (values := dict(found)):
                return None
            entry = self._entry(table, tensor)
            entry.replace(self._cut(values, tensor, {}), param)
            return entry
        if (shown := found.shown()) is not None:
            found.replace(self._cut(shown, tensor, found.own if found.param is param else {}), param)
        elif found.param is not param:  # It has been unfrozen.
            found.replace(self._cut(found.own, tensor, {}), param)
        return found

    def _cut(self, values: ParamState, tensor: Tensor, own: ParamState) -> ParamState:
        """This rank's part of a parameter's whole state. What is in `own` already is not copied."""
        param, result = self._registry.params.get(id(tensor)), {}
        holds = param in self._weights.masters or (id(tensor) in self._registry.unbucketed and tensor.numel())
        for key, value in values.items():
            source = value.source if isinstance(value, StateTensor) else None
            if source is not None and source.tensor is tensor and source.layout is self._registry:
                source.flush()
                value = source.part
                if source.param is param:
                    result[key] = value
                    continue
            value = map_leaves(value, DividedTensor, torch.clone)
            if not holds or (key in own and value is own[key]):
                result[key] = value
                continue
            if any(map(is_placeholder, tensors_in(value))):
                raise PipelineError(
                    f"`{key}` in the optimizer's state for `{self._registry.name(tensor)}` was computed from a weight "
                    "on another rank. Compute it inside `trainer.strategy.full_weights()`."
                )
            if param is None:
                result.update(offloaded({key: value}, tensor))
            else:
                state = sliced({key: value}, param)
                result.update(copied_for(state, self._weights.masters[param], self._registry.group(tensor)))
        return result if holds else {}

    # What hooks see.

    def _fill(self, entry: StateEntry) -> ParamState:
        with DisableTorchFunction():  # In a step, calls that differ between the ranks must not go on the tape.
            for key, value in entry.own.items():
                if isinstance(value, Tensor) and 0 in value.stride():  # A frozen parameter's constant.
                    entry.own[key] = value.clone(memory_format=torch.contiguous_format)
        if not self._groups:
            return entry.own
        if self._entries.get(entry.key) is not entry:
            raise PipelineError(
                "This state was taken out of the sharded optimizer before its last update, and is no longer whole. "
                "To keep state, take a `copy.deepcopy` of it."
            )
        if self._outlines is None:
            self._together(_READ, self._learn_outlines)
        outline = (self._outlines or {}).get(entry.key, {})
        with DisableTorchFunction():
            return {key: self._value(entry, key, *known) for key, known in outline.items()}

    def _learn_outlines(self) -> None:
        self._wait_for_all()
        outlines = {key: _outline(each) for key, each in self._entries.items() if each.own}
        for group in self._groups:
            outlines = {key: outline for rank in all_gather_values(outlines, group) for key, outline in rank.items()}
        self._outlines = outlines

    def _value(self, entry: StateEntry, key: str, kind: str, value: Any, dtype: Any = None) -> Any:
        if kind == "divided":
            like = torch.empty(value, dtype=dtype, device="meta")
            part = entry.own.get(key)
            source = StatePart(like, part, entry.tensor, entry.param, self._registry, self._gather, self._together)
            return StateTensor(source, self._mesh.device)
        if key in entry.own:
            return entry.own[key]
        if kind == "elsewhere":
            drop(value := torch.empty(()), f"optimizer.state[...][{key!r}]")
        return torch.tensor(value, dtype=dtype, device="cpu") if kind == "scalar" else value

    def _gather(self, source: StatePart) -> Tensor:
        number = self._numbers[id(source.tensor)]
        return self._together(f"a read of the optimizer's state for parameter {number}", partial(self._join, source))

    def _join(self, source: StatePart) -> Tensor:
        self._wait_for_all()
        self._gathered.append(source)
        whole = torch.zeros_like(source.like, device="cpu")
        # Every replica has all of a frozen parameter's state.
        if source.part is not None and not (source.param is None and self._mesh.shard_rank):
            source.within(whole).copy_(source.part)
        return assemble(whole, self._groups).to(self._mesh.device)

    def _together(self, what: str, work: Callable[[], Any]) -> Any:
        return work() if self._through is None else self._through(what, work)

    def _wait_for_all(self) -> None:
        if self._meet is not None:
            self._meet(_READ, across_replicas=self._mesh.shard_count > 1)


def _outline(entry: StateEntry) -> Outline:
    param: BucketParam | None = entry.param

    def describe(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, Tensor):
            return ("plain", value) if type(value) in (bool, int, float, str, type(None)) else ("elsewhere", None)
        if not value.ndim:
            return "scalar", value.item(), value.dtype
        return "divided", tuple(param.shape if param and not param.bucket.whole else value.shape), value.dtype

    return {key: describe(value) for key, value in entry.own.items()}
