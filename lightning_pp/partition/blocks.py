"""Finding a model's blocks, the modules that are given to ranks whole."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from lightning_pp.utils.torch_compat import call_attribute, is_compiled_function

_LISTS = (nn.ModuleList, nn.Sequential)


class Part(NamedTuple):
    name: str
    module: nn.Module


@dataclass(eq=False)
class Weight:
    """A parameter, or a buffer of a block.

    `blocks` are the blocks that contain it: several if it is tied, none if it is a bare parameter. `home` is the first
    of them, or the block that is registered next.
    """

    name: str
    tensor: Tensor
    blocks: list[int]
    home: int
    is_parameter: bool
    everywhere: bool = False  # The model keeps a view of it, which any rank may read.


class ModelBlocks:
    """A model cut into enough blocks for `stages` stages, in the order of their registration.

    Attributes:
        blocks: Modules that hold parameters and are not looked into.
        shells: The modules around them, the model first.
        weights: All parameters, and the buffers that only blocks hold.
    """

    def __init__(
        self, model: nn.Module, stages: int, split_points: Sequence[str] = (), *, open_layers: bool = True
    ) -> None:
        self.model = model
        self._opened = {id(model)} | _ancestors(model, split_points)
        self._sizes: dict[int, int] = {}
        self._walk()
        while widest := self._too_big(stages, open_layers):
            self._opened.add(id(widest))
            self._walk()
        self.weights = self._find_weights()

    def size(self, module: nn.Module) -> int:
        if id(module) not in self._sizes:
            self._sizes[id(module)] = sum(parameter.numel() for parameter in module.parameters())
        return self._sizes[id(module)]

    def blocks_under(self, module: nn.Module) -> list[int]:
        index = {id(block.module): position for position, block in enumerate(self.blocks)}
        return [index[id(child)] for child in module.modules() if id(child) in index]

    def find_buffers_again(self) -> None:
        """Converting a model to another dtype or device replaces its buffers' objects."""
        for weight in self.weights:
            if not weight.is_parameter:
                weight.tensor = self.model.get_buffer(weight.name)

    def add_new_parameters(self) -> list[Weight]:
        """Append the parameters that the model has gained. Those that it has lost keep their indices."""
        known, current = {id(weight.tensor) for weight in self.weights}, set(map(id, self.model.parameters()))
        for index, weight in enumerate(self.weights):
            if weight.is_parameter and id(weight.tensor) not in current:
                weight.name = f"removed parameter {index}"
        new = [weight for weight in self._find_weights() if weight.is_parameter and id(weight.tensor) not in known]
        for weight in new:
            weight.home = max(weight.home, 0)
        self.weights += new
        return new

    def hold_everywhere(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.weights[index].everywhere = True

    def _walk(self) -> None:
        self.blocks: list[Part] = []
        self.shells: list[Part] = []
        self._homes: dict[int, int] = {}
        seen: set[int] = set()

        def visit(name: str, module: nn.Module, listed: bool) -> None:
            if id(module) in seen or not (self.size(module) or module is self.model):
                return
            seen.add(id(module))
            callable_ = forward_of(module) is not nn.Module.forward or is_compiled(module)
            if callable_ and id(module) not in self._opened and (listed or not self._has_list(module)):
                self.blocks.append(Part(name, module))
                return
            self.shells.append(Part(name, module))
            self._homes[id(module)] = len(self.blocks)
            for child_name, child in module.named_children():
                visit(f"{name}.{child_name}" if name else child_name, child, isinstance(module, _LISTS))

        visit("", self.model, False)

    def _children(self, module: nn.Module) -> list[nn.Module]:
        return [child for child in module.children() if self.size(child)]

    def _has_list(self, module: nn.Module) -> bool:
        return any(isinstance(inner, _LISTS) and self._children(inner) for inner in module.modules())

    def _divisible(self, module: nn.Module) -> bool:
        return any(len(self._children(inner)) > 1 for inner in module.modules())

    def _too_big(self, stages: int, open_layers: bool) -> nn.Module | None:
        """The largest block worth opening. One that holds a list of layers divides well, so it is opened sooner."""
        if stages == 1 and len(self.blocks) > 1:
            return None
        share = self.size(self.model) / stages
        too_few = len(self.blocks) < max(stages, 2)
        for _, module in sorted(self.blocks, key=lambda block: -self.size(block.module)):
            if not self._divisible(module) or (is_compiled(module) and not too_few):
                continue
            if self._has_list(module) and (too_few or self.size(module) > share * 0.6):
                return module
            if len(self.blocks) == 1 or (open_layers and (too_few or self.size(module) > share * 1.2)):
                return module
        return None

    def _find_weights(self) -> list[Weight]:
        weights = {id(p): Weight(name, p, [], -1, True) for name, p in self.model.named_parameters()}
        inside = {id(module) for block in self.blocks for module in block.module.modules()}
        outside = [module for module in self.model.modules() if id(module) not in inside]
        shared = {id(buffer) for module in outside for buffer in module.buffers(recurse=False)}
        weights.update(
            (id(b), Weight(name, b, [], -1, False)) for name, b in self.model.named_buffers() if id(b) not in shared
        )
        for index, (_, module) in enumerate(self.blocks):
            for tensor in (*module.parameters(), *module.buffers()):
                if weight := weights.get(id(tensor)):
                    weight.blocks.append(index)
                    weight.home = weight.blocks[0]
        for _, module in self.shells:
            for parameter in module.parameters(recurse=False):
                if (weight := weights.get(id(parameter))) and weight.home < 0:
                    weight.home = max(min(self._homes[id(module)], len(self.blocks) - 1), 0)
        return list(weights.values())


def forward_of(module: nn.Module) -> object:
    """The `forward` of a module's class, which for a scripted module cannot be read as an attribute."""
    return inspect.getattr_static(type(module), "forward")


def is_compiled(module: nn.Module) -> bool:
    forward = inspect.unwrap(module.forward, stop=is_compiled_function)
    return call_attribute(module) != "forward" or is_compiled_function(forward)


def _ancestors(model: nn.Module, split_points: Sequence[str]) -> set[int]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = set()
    for point in split_points:
        if not point or point not in modules:
            close = [name for name in modules if name.endswith(f".{point}")][:3]
            close = close or difflib.get_close_matches(point, modules, n=3, cutoff=0.3) or list(modules)[1:4]
            raise ValueError(
                f"`split_points` names {point!r}, which is not a submodule of the LightningModule. "
                f"The nearest names are {', '.join(map(repr, close))}."
            )
        words = point.split(".")
        found |= {id(modules[".".join(words[:end])]) for end in range(len(words))}
    return found


def find_twins(model_blocks: ModelBlocks, idle: set[int]) -> dict[int, int]:
    """Pair the blocks of a copy of a network (an average, a teacher, a reference) with those of the original.

    A copy has the original's parameter names and shapes, and is frozen or `idle`. Twins share a rank, so that code
    which walks both networks' parameters finds each pair in one place.
    """
    listed = {id(child) for _, shell in model_blocks.shells if isinstance(shell, _LISTS) for child in shell.children()}
    families: dict[object, list[nn.Module]] = {}
    for parts, by_parent in ((model_blocks.shells, False), (model_blocks.blocks, True)):
        for name, module in parts:
            if id(module) not in listed:
                shapes = tuple((key, tuple(value.shape)) for key, value in module.named_parameters())
                families.setdefault((by_parent and name.rpartition(".")[0], shapes), []).append(module)

    def is_copy(module: nn.Module) -> bool:
        return not any(p.requires_grad for p in module.parameters()) or idle.issuperset(
            model_blocks.blocks_under(module)
        )

    twins: dict[int, int] = {}
    for family in (family for family in families.values() if len(family) > 1):
        originals = [module for module in family if not is_copy(module)]
        for copy in (module for module in family if originals and module not in originals):
            theirs, ours = model_blocks.blocks_under(originals[0]), model_blocks.blocks_under(copy)
            if len(ours) == len(theirs):
                twins.update((a, b) for a, b in zip(ours, theirs, strict=True) if a != b and a not in twins)
    return {copy: original for copy, original in twins.items() if original not in twins}
