"""Finds out whether a model keeps its parameters anywhere but in its modules' own tables."""

from __future__ import annotations

import gc
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_pp.utils.torch_compat import PARAMETERS

_OPAQUE = (Tensor, Optimizer, Dataset, DataLoader, ModuleType, type)
_FRAMEWORKS = {"lightning_pp", "lightning", "pytorch_lightning"}


def keeps_reference(model: nn.Module, parameters: list[nn.Parameter]) -> bool:
    targets, modules = set(map(id, parameters)), list(model.modules())
    seen = set(map(id, modules))
    pending = [value for module in modules for name, value in vars(module).items() if name != PARAMETERS]
    while pending:
        if id(value := pending.pop()) in targets:
            return True
        if gc.is_tracked(value) and id(value) not in seen:
            seen.add(id(value))
            pending += _contents(value)
    return False


def _contents(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would run the code of a proxy.
    maker = value if kind is FunctionType else kind
    package = str(getattr(maker, "__module__", "")).partition(".")[0]
    if issubclass(kind, _OPAQUE) or (package in _FRAMEWORKS and not issubclass(kind, dict | nn.Module)):
        return []
    if kind is FunctionType:  # Its globals lead to the whole process.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)
