"""Gradients under manual optimization, where they last until the user's code zeroes them, as `.grad` does in torch.

    set_aside    copy out this rank's part of those that are there, and free the buckets
    ...          backward passes
    complete     average the new gradients over the replicas, as DDP does after each backward pass, and add the others

At any other time they are reduced, and can be read, clipped, zeroed and used for any number of updates.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.sharding.divided import Edit
from lightning_pp.sharding.grad_proxy import GradProxy
from lightning_pp.sharding.grad_views import GradView, Norms, ProxyGradView, RealGradView, SpentGradView
from lightning_pp.sharding.gradients import Gradients
from lightning_pp.sharding.sharded_grads import ShardedGradients, untracked
from lightning_pp.sharding.state_entry import Together

UNLISTED = "is not kept, as no optimizer has that parameter. Freeze it with `requires_grad_(False)`"


class StandingGradients:
    """Parameters are known by their `id`. All ranks make the same calls, except those of `show`.

    Attributes:
        present: Those that have a gradient on any rank.
        spent: Those of them that an update has used since their last backward pass.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, together: Together) -> None:
        self.present: set[int] = set()
        self.spent: set[int] = set()
        self._model, self._mesh, self._together = model, mesh, together
        self._sharded: ShardedGradients | None = None
        self._parameters: dict[str, nn.Parameter] = {}
        self._names: dict[int, str] = {}
        self._lost: dict[int, str] = {}  # Those that have one under stock Lightning only, with the reason.
        self._aside: dict[BucketParam, Tensor | None] | None = None  # None stands for zeros.
        self._views: list[GradView] = []
        self._is_own = True
        self._others: dict[int, tuple[list[GradView], list[Tensor | None]]] = {}
        self.follow(None)

    def follow(self, sharded: ShardedGradients | None) -> None:
        """Take up the model's present parameters, and where their gradients are kept."""
        if sharded is not self._sharded:
            self.lose(self.present, "was freed when the optimizer was replaced. Zero it")
        self._sharded, self._parameters = sharded, dict(self._model.named_parameters())
        self._names = {id(tensor): name for name, tensor in self._parameters.items()}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._names

    def set_aside(self) -> None:
        self.hide()
        self._aside = {}
        if (sharded := self._sharded) is not None:
            with untracked():
                self._aside = {param: sharded.gradients.copy(param) for param in self._params(self.present)}
            sharded.forget()

    def complete(self, sharded: ShardedGradients, divisor: float) -> None:
        """Divide the new gradients by `divisor` too. Collective."""
        self._sharded, aside, self._aside = sharded, self._aside or {}, None
        sharded.finish(divisor, check=False)
        gradients, params, keys = sharded.gradients, sharded.registry.params, list(self._names)
        new = set(compress(keys, any_rank([gradients.has(params.get(key)) for key in keys], self._mesh.pipeline_host)))
        self.present, self.spent = self.present | new, self.spent - new
        with untracked():
            while aside:
                param, earlier = aside.popitem()
                if not gradients.has(param):
                    self._make_zero(param)
                if earlier is not None:
                    gradients.edit(param, _adding(earlier))
        dropped = filter(sharded.registry.is_dropped, self._parameters.values())
        self._lost.update(dict.fromkeys(map(id, dropped), UNLISTED))

    def zero(self, keys: Iterable[int], set_to_none: bool) -> None:
        """As `zero_grad` does. They must be hidden."""
        keys = [key for key in keys if key in self.present or key in self._lost]
        for key in keys:
            listed = self._lost.pop(key, None) != UNLISTED
            (self.present.add if listed and not set_to_none else self.present.discard)(key)
        for param in self._params(keys):
            stays = id(param.tensor) in self.present
            if self._aside is not None:
                self._aside[param] = None
                if not stays:
                    del self._aside[param]
            elif stays:
                with untracked():
                    self._make_zero(param)
            else:
                self._gradients.set_has(param, False)

    def lose(self, keys: Iterable[int], reason: str) -> None:
        """Free gradients that the user's code has not zeroed. Any use of one is an error until it does."""
        keys = list(keys)
        self.zero(keys, True)
        self._lost.update(dict.fromkeys(keys, reason))

    def spend(self, keys: Iterable[int]) -> None:
        self.spent |= self.present.intersection(keys)

    def release(self, reason: str) -> None:
        """Free the buckets if no update is still to use them."""
        if self._sharded is not None and self.present <= self.spent:
            self.lose(self.present, reason)
            self._sharded.forget()

    def require(self, keys: Iterable[int]) -> None:
        for key in (key for key in keys if key in self._lost):
            raise UnsupportedError(f"The gradient of `{self._names[key]}` {self._lost[key]}.")

    def norm(self, keys: Collection[int], order: float) -> Tensor:
        """Collective."""
        self.require(keys)
        if self.present.isdisjoint(keys):
            return torch.zeros((), device=self._mesh.device)
        with untracked():
            return self._gradients.norm_of(set(self._params(keys)), order)

    def edit(self, keys: Iterable[int], edit: Edit) -> None:
        with untracked():
            for param in self._params(keys):
                self._gradients.edit(param, edit)

    def non_finite(self) -> list[str]:
        """The names of the parameters of which this rank's part of the gradient is not finite."""
        return self._sharded.gradients.non_finite() if self._sharded else []

    # What the user's code finds in `.grad`.

    @property
    def is_shown(self) -> bool:
        return bool(self._views)

    def show(self, *, with_norms: bool = False) -> None:
        """Fill `.grad` until `hide`. With norms, that is collective, and a rank can then read them by itself."""
        if self._views:
            return
        kept = {name: tensor for name, tensor in self._parameters.items() if id(tensor) not in self._lost}
        norms: Norms = {name: None for name, tensor in kept.items() if id(tensor) in self.present}
        view = GradView(kept, {}, "cannot be set before the first backward pass")
        if self._sharded is not None and self._sharded.is_reduced:
            gradients, params = self._sharded.gradients, self._sharded.registry.params
            if gradients.complete:
                view = RealGradView(kept, params, gradients)
            else:
                source = cast(Gradients, _FromStep(gradients, self._together, self._names, writes=self._is_own))
                view = ProxyGradView(kept, params, source, lambda what, across_replicas: None)
                norms = view.norms() if with_norms else norms
        view.open(norms)
        self._views = [view]
        for reason in set(self._lost.values()):
            lost = {name: tensor for name, tensor in self._parameters.items() if self._lost.get(id(tensor)) == reason}
            self._views.append(SpentGradView(lost, {}, reason))
            self._views[-1].open(dict.fromkeys(lost))

    def hide(self) -> None:
        """Take over what the user's code has done to the gradients, and leave every `.grad` None."""
        if not self._views:
            return
        lost = {id(tensor): tensor.grad for tensor in self._parameters.values() if id(tensor) in self._lost}
        try:
            with untracked():
                self._views[0].take_changes()
            shown = {id(tensor) for tensor in self._parameters.values() if tensor.grad is not None}
        finally:
            self.close()
        self.present = shown - lost.keys()
        self.zero([key for key, grad in lost.items() if grad is None], True)
        self.zero([key for key, grad in lost.items() if isinstance(grad, GradProxy) and grad.source.is_zeroed], False)

    def close(self) -> None:
        """Hide them without looking at them."""
        views, self._views, self._others = self._views, [], {}
        for view in views:
            view.close()
            if isinstance(view, RealGradView) and self._sharded is not None:
                self._sharded.leave_to_user(view.kept)

    @contextlib.contextmanager
    def for_other_step(self, number: int) -> Iterator[None]:
        """Another rank's step, which runs here too, has a `.grad` of its own. What it changes is only noted there."""
        own = self._exchange(*self._others.pop(number, ([], [None] * len(self._parameters))))
        self._is_own = False
        try:
            self.show()
            yield
        finally:
            self._is_own, self._others[number] = True, self._exchange(*own)

    def forget_other_steps(self) -> None:
        self._others = {}

    def _exchange(self, views: list[GradView], grads: list[Tensor | None]) -> tuple[list[GradView], list[Any]]:
        before, self._views = (self._views, [tensor.grad for tensor in self._parameters.values()]), views
        for tensor, grad in zip(self._parameters.values(), grads, strict=True):
            tensor.grad = grad
        return before

    @property
    def _gradients(self) -> Gradients:
        assert self._sharded is not None
        return self._sharded.gradients

    def _params(self, keys: Iterable[int]) -> list[BucketParam]:
        params = self._sharded.registry.params if self._sharded else {}
        return [params[key] for key in keys if key in params]

    def _make_zero(self, param: BucketParam) -> None:
        self._gradients.set_has(param, True)
        self._gradients.edit(param, Tensor.zero_)


def _adding(earlier: Tensor) -> Edit:
    return lambda gradient: gradient.add_(earlier)


class _FromStep:
    """The gradients, for proxies that may be used in a step, where the ranks have to catch up before a collective."""

    def __init__(self, gradients: Gradients, together: Together, names: dict[int, str], *, writes: bool) -> None:
        self._gradients, self._together, self._names, self._writes = gradients, together, names, writes

    def table(self, params: list[BucketParam | None]) -> list[Tensor | None]:
        return self._together("a read of the gradients' norms", lambda: self._gradients.table(params))

    def gather(self, param: BucketParam | None, like: Tensor) -> Tensor:
        what = f"a read of the gradient of `{self._names[id(like)]}`"
        return self._together(what, lambda: self._gradients.gather(param, like))

    def __getattr__(self, name: str) -> Any:
        if not self._writes and name in ("edit", "store", "add", "set_has"):
            return lambda *args: None
        return getattr(self._gradients, name)
