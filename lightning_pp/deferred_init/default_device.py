"""Lightning builds a model with the rank's device as the default. One that is to be divided is built on the host."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp.tensors.storageless import Args, Func, Kwargs, Types
from lightning_pp.tensors.swap import is_dispatch_subclass, unobserved
from lightning_pp.utils.torch_compat import storage_id
from lightning_pp.utils.trees import leaves, tensors_in

_GET_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]


class DefaultDevice(TorchFunctionMode):
    """Notes the tensors that would have been made on the default device, so that they can be moved there later."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._devices: list[torch.device] = []  # What their `.device` gave. Unlike "cpu", it means the default.

    def __torch_function__(self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func == _GET_DEVICE and self._has(args[0]):
            self._devices.append(result)
        elif (made := tensors_in(result)) and self._follows_default(func, args, kwargs or {}, result):
            self._tensors.update({id(tensor): tensor for tensor in made})
        elif func in (Tensor.cpu, Tensor.to) and result is args[0] and id(result) in self._tensors:
            return result.clone()  # From the device, it would be a copy.
        return result

    def _has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors or isinstance(tensor, nn.Parameter)

    def _follows_default(self, func: Func, args: Args, kwargs: Kwargs, result: Any) -> bool:
        named = kwargs.get("device") or next(iter(leaves(args[1:], (str, torch.device)) * (func is Tensor.to)), None)
        if named is not None:
            return any(named is device for device in reversed(self._devices))
        inputs = tensors_in((args, kwargs))
        if inputs and result is inputs[0] and func is not Tensor.to:  # A write leaves its target where it is.
            inputs = inputs[:1]
        return func is not Tensor.cpu and (not inputs or any(map(self._has, inputs)))

    def move(self, model: nn.Module, device: torch.device) -> None:
        """Move those that are still in use, in place. The model's weights, and views of them, are left alone."""
        with unobserved():
            weights = {storage_id(tensor) for tensor in (*model.parameters(), *model.buffers())}
            for tensor in list(self._tensors.values()):
                if tensor.is_cpu and not is_dispatch_subclass(tensor) and storage_id(tensor) not in weights:
                    tensor.data = tensor.to(device)
