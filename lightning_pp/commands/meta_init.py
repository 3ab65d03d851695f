"""Building the user's model and optimizer on the meta device, where tensors have shapes and no memory."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pp.commands.project import describe
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils.patching import Patch, Patches


def meta_model(make: Callable[[], Any], notes: list[str]) -> Any:
    """The model that `make` builds, after `setup` and `configure_model`."""
    # A constructor may read values, as in `torch.linspace(0, rate, depth).tolist()`. Other errors will come again.
    with contextlib.suppress(Exception), torch.device("meta"), _without_weight_files():
        return _build(make, notes)
    try:
        with _emptying_parameters(), _without_weight_files():
            model = _build(make, notes)
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(
            f"The model cannot be built without its weights: {describe(error)}. If it builds in a real run, do that "
            "in Python and pass the module to `lightning_pp.plan`."
        ) from error
    notes.append("The model reads tensors while it is built, so each parameter was made and then freed at once.")
    return model


def _build(make: Callable[[], Any], notes: list[str]) -> Any:
    model = make()
    trainer = lightning_compat.package_of(model).Trainer(
        accelerator="cpu", devices=1, max_steps=1000, logger=False, enable_checkpointing=False
    )
    model.trainer = trainer
    failure = None
    try:
        model.setup("fit")
    except Exception as error:  # Mostly for want of data, which a plan does not load.
        failure = describe(error)
    model.configure_model()
    if not any(True for _ in model.parameters()):
        raise UnsupportedError(
            "The model has no parameters after `__init__`, `setup` and `configure_model`"
            + (f", as `setup` failed with {failure}" if failure else "")
            + ". Build its layers from its own arguments."
        )
    if failure:
        notes.append(f"Any layers that `setup` adds are not counted, because it failed here: {failure}.")
    return model


def meta_copy(model: nn.Module) -> Any:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): _emptied(tensor) for tensor in tensors})


def _emptied(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise UnsupportedError("A lazy layer has no size until it has seen a batch. Give the layer its input size.")
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


@contextlib.contextmanager
def _emptying_parameters() -> Iterator[None]:
    emptied = WeakIdKeyDictionary()  # So that tied parameters stay tied.

    def replace(module: nn.Module, name: str, parameter: Tensor) -> Any:
        return parameter if parameter.is_meta else emptied.setdefault(parameter, _emptied(parameter))

    with register_module_parameter_registration_hook(replace):
        yield


@contextlib.contextmanager
def _without_weight_files() -> Iterator[None]:
    """`torch.load` reads no values, and transformers fetches only a model's configuration."""
    load = torch.load

    def load_shapes(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(file, "meta" if torch.get_default_device().type == "meta" else map_location, *args, **kwargs)

    with Patches().set(Patch.META_INIT, torch, "load", load_shapes) as patches:
        if transformers := sys.modules.get("transformers"):
            with torch.device("cpu"):  # This attribute imports modules, whose tensors outlive the plan.
                base = transformers.PreTrainedModel
            patches.set(Patch.META_INIT, base, "from_pretrained", classmethod(_from_configuration))
        yield


def _from_configuration(cls: Any, path: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    quantized = kwargs.pop("quantization_config", None)
    if not hasattr(config, "to_dict"):
        config, _ = cls.config_class.from_pretrained(config or path, return_unused_kwargs=True, **kwargs)
    if quantized or getattr(config, "quantization_config", None):
        raise UnsupportedError("The size of quantized weights is not known without loading them. Plan it unquantized.")
    model = cls(config, *args)
    dtype = getattr(config, "dtype", None) if dtype == "auto" else dtype
    return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32).eval()


def meta_optimizers(model: Any, notes: list[str]) -> list[Optimizer]:
    """The user's optimizers. They are caught as they are made, because the schedulers that follow may need the data."""
    made: list[Optimizer] = []
    initialise = Optimizer.__init__

    def noting(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        made.append(self)

    try:
        with Patches().set(Patch.META_INIT, Optimizer, "__init__", noting):
            optimizers = lightning_compat.create_optimizers(model)[0]
        if not lightning_compat.is_mock(model, optimizers[0]):
            return optimizers
        reason = "the model has no optimizer"
    except Exception as error:
        if len(made) == 1 or (made and not model.automatic_optimization):
            return made
        reason = f"`configure_optimizers` failed here with {describe(error)}"
    notes.append(f"AdamW on all trainable parameters is assumed, because {reason}.")
    return [torch.optim.AdamW(model.parameters())]
