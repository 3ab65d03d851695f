"""How to compute a storage's bytes again: the calls that made them, with their inputs and their random state."""

import ctypes
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_pp.errors import PipelineError
from lightning_pp.tensors.storageless import Args, Kwargs
from lightning_pp.tensors.swap import alias
from lightning_pp.utils.torch_compat import OpOverload
from lightning_pp.utils.trees import map_leaves, tensors_in


class View(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)


class Recipe(NamedTuple):
    """The bytes of one storage after a call. The call's storages are its operands', then those of its result."""

    call: "Call"
    position: int


class Operand(NamedTuple):
    """A storage that a call uses. Without a recipe its bytes do not matter."""

    recipe: Recipe | None
    nbytes: int
    written: bool


class Argument(NamedTuple):
    operand: int
    view: View


class Constant:
    """A real tensor that a call reads. It is copied only before it changes, so a mapped file stays on disk."""

    def __init__(self, tensor: Tensor, *, written: bool) -> None:
        self._tensor = alias(tensor)
        self._checksum: int | None = _checksum(tensor)
        self._written = written  # The call changes it, so each run gets a copy.

    def copy(self) -> None:
        if self._checksum is not None:
            self._tensor, self._checksum = self._checked().clone(), None

    def value(self) -> Tensor:
        return self._checked().clone() if self._written else self._checked()

    def _checked(self) -> Tensor:
        if self._checksum is not None and self._checksum != _checksum(self._tensor):
            raise PipelineError(
                f"A tensor of shape {tuple(self._tensor.shape)} was used to initialise a weight in `configure_model`, "
                "and its memory was then overwritten from outside, for instance through NumPy. "
                "Initialise the weight from a `.clone()` of it."
            )
        return self._tensor


class Draws(NamedTuple):
    """An explicit generator as the call found it."""

    device: torch.device
    state: Tensor


@dataclass(eq=False, repr=False)
class Call:
    func: OpOverload
    args: Args
    kwargs: Kwargs
    operands: list[Operand]
    default_dtype: torch.dtype
    random_state: Tensor | None

    def finish(self) -> None:
        """After the first run: a call that drew no random numbers need not keep the generator's 5 kB of state."""
        if self.random_state is not None and torch.equal(self.random_state, torch.get_rng_state()):
            self.random_state = None

    def needs(self) -> list[Recipe]:
        return [operand.recipe for operand in self.operands if operand.recipe is not None]

    def run(self, storages: list[UntypedStorage]) -> list[UntypedStorage]:
        def build(leaf: Any) -> Tensor | torch.Generator:
            if isinstance(leaf, Argument):
                return leaf.view.on(storages[leaf.operand])
            if isinstance(leaf, Draws):
                return torch.Generator(leaf.device).set_state(leaf.state)
            return leaf.value()

        args, kwargs = map_leaves((self.args, self.kwargs), (Argument, Draws, Constant), build)
        with self._as_then():
            result = self.func(*args, **kwargs)
        return [*storages, *(t.untyped_storage() for t in tensors_in(result) if t.layout == torch.strided)]

    @contextmanager
    def _as_then(self) -> Iterator[None]:
        dtype, state = torch.get_default_dtype(), torch.get_rng_state()
        torch.set_default_dtype(self.default_dtype)
        if self.random_state is not None:
            torch.set_rng_state(self.random_state)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_rng_state(state)


def scratch(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


def compute(goal: Recipe) -> UntypedStorage:
    """Run the calls that `goal` depends on, freeing each intermediate storage after its last use."""
    calls = _dependencies_first(goal.call)
    uses = Counter([goal, *(recipe for call in calls for recipe in call.needs())])
    ready: dict[Recipe, UntypedStorage] = {}

    def take(call: Call, operand: Operand) -> UntypedStorage:
        recipe = operand.recipe
        if recipe is None:
            return scratch(operand.nbytes)
        uses[recipe] -= 1
        storage = ready[recipe] if uses[recipe] else ready.pop(recipe)
        # Two copies of a tensor have one recipe until either is written.
        shared = uses[recipe] or call.needs().count(recipe) > 1
        return storage.clone() if operand.written and shared else storage

    for call in calls:
        made = enumerate(call.run([take(call, operand) for operand in call.operands]))
        ready.update({Recipe(call, i): storage for i, storage in made if uses[Recipe(call, i)]})
    return ready[goal]


def _dependencies_first(last: Call) -> list[Call]:
    # Depth first keeps few storages alive; no recursion, as a loop over a weight's rows makes a long chain.
    order, seen, stack = [], {last}, [(last, iter(last.needs()))]
    while stack:
        call, needs = stack[-1]
        earlier = next((recipe.call for recipe in needs if recipe.call not in seen), None)
        if earlier is None:
            order.append(call)
            stack.pop()
        else:
            seen.add(earlier)
            stack.append((earlier, iter(earlier.needs())))
    return order


def _checksum(tensor: Tensor) -> int:
    # `.numpy()` would make the user's storage unresizable for good.
    dense = tensor.cpu().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else 0
