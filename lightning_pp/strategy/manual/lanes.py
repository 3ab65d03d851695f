"""Manual steps with `batch_per_rank` under a pipeline, where every rank runs the steps of all."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_pp.engine.engine import BatchSettings
from lightning_pp.engine.weight_views import following_weight_views
from lightning_pp.engine.whole_steps import Lanes, Visit
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.multibatch.lane import refuse
from lightning_pp.pipeline.broadcast import copy_of
from lightning_pp.sharding.standing_grads import StandingGradients
from lightning_pp.strategy.attempt import Batch
from lightning_pp.strategy.cutting import Patience
from lightning_pp.strategy.manual.deferred import Start
from lightning_pp.strategy.manual.host import ManualHost
from lightning_pp.strategy.manual.optimizer_state import without_repeated_changes
from lightning_pp.strategy.manual.weight_edits import WeightEdits
from lightning_pp.strategy.per_rank import PerRank, Steps
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.python_state import is_same, put

_PLAIN = (bool, int, float, str, type(None))


class DeferredRounds:
    """Sends the ranks' batches through the pipeline together, for as long as the step has the common form.

    Attributes:
        whole: Why they take turns from here on.
    """

    def __init__(self, host: ManualHost, per_rank: PerRank) -> None:
        self.whole: str | None = None
        self._host, self._engine, self._per_rank = host, host.engine, per_rank
        self._patience = Patience()

    def train(self, arguments: tuple[Any, ...], settings: BatchSettings) -> Batch | None:
        """None, with nothing done, if a step has an objection."""
        engine = self._engine
        self._patience.count_batch()
        # The first batch moves the weights, and their buffers could not be taken back after that.
        if engine.model.optimizer is None and self._rehearsal_objects(arguments, settings):
            return None
        point, steps = engine.save_point(), self._prepare(arguments)
        with self._running(steps):
            outputs = engine.train_batch(steps.microbatches, settings)
        if self._objects():
            self._take_back()
            engine.rewind(point)
            engine.discard_gradients()
            return None
        self._patience.note_success()
        return self._per_rank.keep(steps, outputs, settings.context, updates=False)

    def _prepare(self, arguments: tuple[Any, ...]) -> Steps:
        self._host.forget_scripts()
        return self._per_rank.prepare(arguments)

    @contextlib.contextmanager
    def _running(self, steps: Steps) -> Iterator[None]:
        edits, session = WeightEdits(), self._engine.runtime.session
        assert session is not None

        def note(weight: Tensor, name: str) -> None:
            self._host.object(f"the step changes {name} in place")
            edits.note(weight, name)

        steps.round.allow_weight_changes(note)
        with steps.round.running(), following_weight_views(session):
            yield
            edits.undo()

    def _rehearsal_objects(self, arguments: tuple[Any, ...], settings: BatchSettings) -> bool:
        engine, point = self._engine, self._engine.save_point()
        self._host.prepare()
        steps = self._prepare(copy_of(arguments, self._host.device))
        with self._per_rank.muted(), self._running(steps):
            for microbatch in steps.microbatches:
                engine.rehearse(microbatch, settings.context)
        engine.rewind(point)
        self._take_back()
        return self._objects()

    def _objects(self) -> bool:
        host = self._host
        if not host.any_rank((objection := host.objection()) is not None):
            return False
        objection = next(filter(None, host.gather(objection)))
        logger.debug("The batch is taken back, because %s.", objection)
        self._patience.count_setback()
        if self._patience.gives_up():
            self.whole = objection
        return True

    def _take_back(self) -> None:
        self._per_rank.rounds.drop()
        self._host.logs.from_backward.clear()
        if lost := self._per_rank.snapshot.restore():
            refuse(
                f"a manual step that has to run again has changed {lost}, which is too large to be put back",
                "Change it in a hook",
            )


class Turns(Lanes):
    """Each rank's step has its own `.grad`, `requires_grad` and settings. This rank's own stay in place."""

    def __init__(
        self, steps: Steps, host: ManualHost, snapshot: Snapshot, gradients: StandingGradients, start: Start
    ) -> None:
        self.own, self._snapshot, self._all_gather = steps.own, snapshot, host.engine.runtime.transport.all_gather
        self._round, self._gradients, self._settings = steps.round, gradients, start.settings
        self._optimizers, self._edits = start.optimizers, WeightEdits()
        steps.round.allow_weight_changes(self._edits.note)
        self._parameters = list(host.engine.model.module.parameters())
        self._states = [self._save()] * len(steps.microbatches)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._round.running():
            yield
        self._edits.keep()

    @contextlib.contextmanager
    def turn(self, index: int) -> Iterator[None]:
        with self._edits.turn(), without_repeated_changes(self._optimizers), self._as_step(index):
            yield

    @contextlib.contextmanager
    def _as_step(self, index: int) -> Iterator[None]:
        if index == self.own:
            self._gradients.show()  # So that zeroing them waits for the next meeting, after the others' turns.
            yield
            return
        own = self._save()
        self._restore(self._states[index])
        try:
            with self._gradients.for_other_step(index):
                yield
        finally:
            self._states[index] = self._save()
            self._restore(own)

    @contextlib.contextmanager
    def hooks(self, visit: Visit) -> Iterator[None]:
        """The numbers and flags that they set go to the other ranks, where the rest of this rank's step runs too."""
        with visit(self.own):
            before = self._attributes()
            yield
            own = [(at, value) for at, value in self._attributes().items() if not is_same(before.get(at), value)]
        places = self._places()
        for index, found in self._all_gather((self.own, own)):
            with visit(index) if found and index != self.own else contextlib.nullcontext():
                for (place, key), value in found if index != self.own else ():
                    put(places.get(place, {}), key, value)

    def _places(self) -> dict[str, Any]:
        """The mappings that all ranks know by one name."""
        locations = [location for location, _ in self._snapshot.mappings() if location.owned]
        counts = Counter(location.name for location in locations)
        return {location.name: location.container for location in locations if counts[location.name] == 1}

    def _attributes(self) -> dict[tuple[str, str], Any]:
        items = ((name, key, place.get(key)) for name, place in self._places().items() for key in place.keys())  # noqa: SIM118
        return {(name, key): value for name, key, value in items if type(key) is str and type(value) in _PLAIN}

    def _save(self) -> tuple[list[bool], Any]:
        return [parameter.requires_grad for parameter in self._parameters], self._settings.save()

    def _restore(self, state: tuple[list[bool], Any]) -> None:
        for parameter, flag in zip(self._parameters, state[0], strict=True):
            parameter.requires_grad = flag
        self._settings.restore(state[1])
