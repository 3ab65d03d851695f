"""Ranks that are spawned or forked for one run. Afterwards the parent process has the whole trained model."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils import parsing
from lightning_pp.utils.patching import Patch, Patches


def parse_start_method(value: object) -> Any:
    return parsing.choice("popen", "spawn", "fork", "forkserver")("start_method", value)


def check_start_method(start_method: str) -> None:
    if start_method != "fork" and lightning_compat.is_interactive():
        raise UnsupportedError(
            f"In a notebook the ranks must be forked, and start_method={start_method!r} does not do that. Use "
            '`strategy="pp_sharding_notebook"`, or give the strategy `start_method="fork"`.'
        )


def unshare(model: nn.Module) -> None:
    """A spawned rank gets the parent's tensors in shared memory, where all ranks would update the same ones."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.device.type == "cpu" and not tensor.is_sparse and tensor.is_shared():
            tensor.data = tensor.data.clone()


def send_whole_model(whole: Callable[[], dict[str, Any]], send: Callable[..., Any], trainer: Any, results: Any) -> Any:
    """In each rank, after the run. Lightning's `send` takes the state dict of each node's first rank."""
    state = whole() if trainer.state.fn == "fit" else {}
    if trainer.num_nodes > 1:
        state = trainer.strategy.broadcast(state)
    with Patches().set(Patch.SPAWNED_WEIGHTS, trainer.lightning_module, "state_dict", lambda: state):
        return send(trainer, results)


def receive_whole_model(receive: Callable[..., None], output: Any, trainer: Any) -> None:
    """In the parent. Lightning's `receive` loads only the weights that the parent's model has."""
    model, load = trainer.lightning_module, trainer.lightning_module.load_state_dict

    def build_and_load(state: dict[str, Any], **options: Any) -> None:
        patches.undo()
        if state.keys() - model.state_dict().keys():
            model.configure_model()  # As `load_from_checkpoint` does.
        if any(tensor.is_meta for tensor in model.parameters()):
            options["assign"] = True
        load(state, **options)
        if lost := sorted(state.keys() - model.state_dict().keys()):
            rank_zero_warn(
                f"The ranks have trained `{lost[0]}` and {len(lost) - 1} more weights that this process's model "
                "lacks, so it has not got them. Build layers in `__init__` or `configure_model`, or use a checkpoint."
            )

    with Patches().set(Patch.SPAWNED_WEIGHTS, model, "load_state_dict", build_and_load) as patches:
        receive(output, trainer)
