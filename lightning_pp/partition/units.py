"""Which weights are gathered together under ZeRO-3: those of a block, or of several small ones."""

from __future__ import annotations

from torch import nn

from lightning_pp.partition.blocks import ModelBlocks

_LEAST_BLOCKS = 8  # A block with much more than this share of the model is divided further.


def find_units(model: nn.Module, least_bytes: float) -> dict[int, int]:
    """The unit of each parameter, by its `id`. A bare parameter may be used anywhere, so it joins only other such."""
    groups: dict[tuple[bool, int], list[nn.Parameter]] = {}
    for index, weight in enumerate(ModelBlocks(model, _LEAST_BLOCKS).weights):
        if isinstance(weight.tensor, nn.Parameter):
            key = (False, weight.home) if weight.blocks else (True, index)
            groups.setdefault(key, []).append(weight.tensor)
    units: dict[int, int] = {}
    unit, size, was_bare = 0, 0, False
    for (is_bare, _), parameters in sorted(groups.items(), key=lambda item: item[0]):
        if size >= least_bytes or is_bare != was_bare:
            unit, size, was_bare = unit + 1, 0, is_bare
        size += sum(parameter.nbytes for parameter in parameters)
        units.update(dict.fromkeys(map(id, parameters), unit))
    return units
