"""Reading, in a hook, a value that was computed from other ranks' weights.

The rank that reads asks the owners, whose watchdogs answer while they run the same hook. An owner computes what needs
only its own tensors, such as a norm, so that little is sent. No rank leaves the hook before all have finished it.
Inside it they are not in step, so an answer counts only if nothing changes its sources afterwards. Both sides check.
"""

from __future__ import annotations

import contextlib
import io
import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_pp.distributed.p2p import Transport
from lightning_pp.distributed.rank_status import RankState, status_of
from lightning_pp.distributed.requests import Requests
from lightning_pp.engine.lone_updates import LoneUpdates
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import PeerError, PipelineError, UnsupportedError
from lightning_pp.tensors import history
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.held import HeldTensors, Path, dotted
from lightning_pp.tensors.history import Node
from lightning_pp.tensors.placeholder import fill, is_placeholder
from lightning_pp.tensors.swap import overlap, unobserved
from lightning_pp.utils.torch_compat import OpOverload, storage_id
from lightning_pp.utils.trees import map_leaves, tensors_in

_SERVICE = "weights"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.2
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class WeightReader:
    """For one run of a Trainer with a pipeline. `held` finds the tensors that can be asked for."""

    def __init__(self, model: PartitionedModel, transport: Transport, held: HeldTensors) -> None:
        self._model, self._transport, self._held = model, transport, held
        self._lone_updates, self._main = LoneUpdates(model, transport, held), threading.get_ident()
        self._weights = {weight.name: index for index, weight in enumerate(model.model_blocks.weights)}
        self._hooks = 0
        self._requests: Requests | None = None
        self._recording: history.Recording | None = None
        self._paths: dict[int, Path] = {}  # By a tensor's `id`.
        self._asked: list[tuple[Node, Path]] = []
        self._answered: dict[Path, int] = {}  # Fingerprints.
        self._waiting = False  # At the hook's end, or for a rank that has to catch up.

    @property
    def is_open(self) -> bool:
        return self._recording is not None

    @contextlib.contextmanager
    def during(self, hook: str) -> Iterator[None]:
        """Around a hook that all ranks of the pipeline run."""
        assert self._model.distributed.watchdog is not None
        if (requests := self._model.distributed.watchdog.requests) is not self._requests:
            self._requests = requests
            requests.serve_with(self._serve, _SERVICE)
            self._transport.all_gather(None)  # No rank may ask before all can answer.
        self._hooks, self._asked, self._answered = self._hooks + 1, [], {}
        try:
            with history.recording(self) as self._recording:
                with self._lone_updates.during(hook):
                    yield
                self._fill_scalars(self._recording)
                self._check_asked(hook)
                touched = self._lone_updates.touched(hook, self._recording)
                with self._waits():
                    hooks, counts = zip(*self._transport.all_gather((hook, [*map(len, touched)])), strict=True)
        finally:
            self._recording = None
        if len(set(hooks)) > 1:
            raise PipelineError(
                f"The ranks of a pipeline have come to different hooks: {', '.join(map(str, hooks))}. Make a decision "
                "such as `trainer.should_stop` on all ranks alike, with `trainer.strategy.reduce_boolean_decision`."
            )
        for path, before in self._answered.items():
            if (tensor := self._held.at(path)) is None or is_placeholder(tensor) or fingerprint(tensor) != before:
                raise _changed(path, hook)
        self._lone_updates.check(hook, touched, counts)

    @contextlib.contextmanager
    def _waits(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    def _fill_scalars(self, recording: history.Recording) -> None:
        """A number that the hook keeps, such as a norm in a list, could not be computed later."""
        for tensor in list(recording.computed.values()):
            if is_placeholder(tensor) and tensor.dim() == 0 and (value := self.read(tensor)) is not None:
                fill(tensor, value)

    def _check_asked(self, hook: str) -> None:
        for node, path in self._asked:
            if (tensor := node.current_tensor()) is None or self._held.at(path) is not tensor:
                raise _changed(path, hook)

    # The rank that reads.

    def read(self, tensor: Tensor) -> Tensor | None:
        if threading.get_ident() != self._main:
            return None
        with unobserved():
            goal = history.node_of(tensor)
            return self._value_of(goal) if isinstance(goal, Node) else goal

    def is_weight(self, tensor: Tensor) -> bool:
        weights, storage = (weight.tensor for weight in self._model.model_blocks.weights), storage_id(tensor)
        return any(not is_placeholder(w) and storage_id(w) == storage and overlap(w, tensor) for w in weights)

    def _value_of(self, goal: Node) -> Tensor | None:
        sources = self._sources(goal, computed=False)
        if sources is None:  # A tensor may have been put somewhere since the last search.
            self._paths = {id(tensor): path for path, tensor in self._held.find().items()}
            sources = self._sources(goal, computed=False) or self._sources(goal, computed=True)
        if sources is None:
            return None
        nodes = history.needed(goal, sources.__contains__)
        remote: set[Node] = set()
        for node in nodes:
            if node in sources or (node.label and _can_be_sent(node) and remote.issuperset(node.inputs())):
                remote.add(node)
        wanted = {goal, *(source for node in nodes if node not in remote for source in node.inputs())}
        by_owner = defaultdict(list)
        for node in (node for node in nodes if node in remote):
            by_owner[self._model.placement.owner(self._weights[str(node.label)])].append(node)
        values: dict[Node, Tensor] = {}
        for owner, program in by_owner.items():
            if (answers := self._ask(owner, program, wanted, sources)) is None:
                return None
            values.update(answers)
        self._asked += sources.items()
        history.compute((node for node in nodes if node not in remote), values)
        return values[goal]

    def _sources(self, goal: Node, *, computed: bool) -> dict[Node, Path] | None:
        """The nodes on the way to `goal` that another rank can look up. None if they do not suffice.

        With `computed`, results of this hook count too, as a new average must once the old one is gone.
        """
        sources: dict[Node, Path] = {}

        def is_source(node: Node) -> bool:
            tensor = node.current_tensor()
            path = self._paths.get(id(tensor)) if computed or node.func is None else None
            if path is not None and node.label in self._weights and self._held.at(path) is tensor:
                sources[node] = path
            return node in sources

        complete = all(node.func is not None or node in sources for node in history.needed(goal, is_source))
        return sources if complete else None

    def _ask(
        self, owner: int, program: list[Node], wanted: set[Node], sources: dict[Node, Path]
    ) -> dict[Node, Tensor] | None:
        if owner == self._model.mesh.pipeline_rank:
            return None
        numbers, results = {node: number for number, node in enumerate(program)}, [n for n in program if n in wanted]
        steps = [
            {"path": sources[node], "layout": _layout(node.tensor())} if node in sources else _encode(node, numbers)
            for node in program
        ]
        request = json.dumps([steps, [numbers[node] for node in results]])
        # The owner may not have made the writes yet that this rank has seen.
        catch_up = not all(self._is_untouched_weight(node) for node in program if node in sources)
        assert self._requests is not None
        rank, pause = self._model.mesh.pipeline_ranks[owner], _FIRST_PAUSE
        deadline = time.monotonic() + self._model.distributed.timeout.total_seconds()
        with self._waits() if catch_up else contextlib.nullcontext():
            while True:
                answer = self._requests.fetch(rank, self._hooks, catch_up, request, service=_SERVICE)
                if answer is None or answer.numel():
                    return None if answer is None else dict(zip(results, _unpack(answer, self._model), strict=True))
                if time.monotonic() > deadline:
                    raise PeerError(f"Rank {self._model.mesh.rank} timed out waiting for rank {rank} to send a weight.")
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _is_untouched_weight(self, node: Node) -> bool:
        assert self._recording is not None
        weight = self._model.model_blocks.weights[self._weights[str(node.label)]].tensor
        return node.current_tensor() is weight and id(weight) not in self._recording.written

    # The owner, on its watchdog's thread.

    def _serve(self, hook: int, catch_up: bool, request: str) -> Tensor | None:
        """None if this rank lacks a source, and an empty tensor for "ask again"."""
        behind = hook != self._hooks or self._recording is None
        if behind or (catch_up and not self._waiting and status_of(self._main).state is RankState.BUSY):
            return torch.empty(0, device="cpu")
        steps, results = json.loads(request)
        values: list[Tensor] = []
        with torch.no_grad():
            for step in steps:
                if "path" not in step:
                    values.append(_run(step, values, self._model.mesh.device))
                    continue
                tensor = self._held.at(path := tuple(step["path"]))
                if tensor is None or is_placeholder(tensor) or _layout(tensor) != step["layout"]:
                    return None
                if path not in self._answered:
                    self._answered[path] = fingerprint(tensor)
                values.append(tensor)
            return _pack([values[number] for number in results])


def _changed(path: Path, hook: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{hook}` reads `{dotted(path)}`, which lives on one pipeline rank, and changes it afterwards, so the other "
        "ranks may have read either value. Read it after the change, or do both inside "
        "`with trainer.strategy.full_weights():` on all ranks."
    )


def _layout(tensor: Any) -> str:
    return f"{tensor.shape} {tensor.dtype}"


def _can_be_sent(node: Node) -> bool:
    plain = all(type(value) is not complex for value in (*node.args, *node.kwargs.values()))
    known = isinstance(node.func, OpOverload) and node.func.namespace == "aten"
    return known and plain and not tensors_in((node.args, node.kwargs))


def _encode(node: Node, numbers: dict[Node, int]) -> dict[str, Any]:
    def encode(value: Any) -> dict[str, Any]:
        if isinstance(value, Node):
            return {"node": numbers[value]}
        return {"device": value.type} if isinstance(value, torch.device) else {"name": str(value).rpartition(".")[2]}

    args, kwargs = map_leaves((node.args, node.kwargs), (Node, torch.device, *_NAMED), encode)
    return {"operator": str(node.func).split(".")[1:], "args": args, "kwargs": kwargs, "index": node.index}


def _run(step: dict[str, Any], values: list[Tensor], device: torch.device) -> Tensor:
    def decode(value: dict[str, Any]) -> Any:
        if "device" in value:
            return device if value["device"] == device.type else torch.device("cpu")
        return values[value["node"]] if "node" in value else getattr(torch, value["name"])

    name, overload = step["operator"]
    kwargs = {key: map_leaves(value, dict, decode) for key, value in step["kwargs"].items()}
    result = getattr(getattr(torch.ops.aten, name), overload)(*map_leaves(step["args"], dict, decode), **kwargs)
    return tensors_in(result)[step["index"]]


def _pack(tensors: list[Tensor]) -> Tensor:
    stream = io.BytesIO()
    torch.save([(tensor.detach().to("cpu", copy=True), tensor.is_cpu) for tensor in tensors], stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _unpack(data: Tensor, model: PartitionedModel) -> list[Tensor]:
    tensors = torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=True)
    return [tensor if on_host else tensor.to(model.mesh.device) for tensor, on_host in tensors]
