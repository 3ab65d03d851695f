"""A model that is compiled whole would skip the work between its blocks, so its blocks are compiled instead."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import forward_of, is_compiled
from lightning_pp.replay.wrappers import Wrapper, wrapper_of
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils import torch_compat
from lightning_pp.utils.patching import fields_of
from lightning_pp.utils.torch_compat import call_attribute, compiler_of

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _CompiledBlock(Wrapper):
    """Blocks of one class share torch's limit of recompilations, so it is raised by the number of `blocks`."""

    def __init__(self, module: nn.Module, compiler: Compiler, blocks: int) -> None:
        super().__init__(module)
        self.__wrapped__, self._blocks = compiler(self.inner), blocks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        with torch_compat.more_recompilations(self._blocks):
            return self.__wrapped__(*args, **kwargs)


def compile_blocks_instead(model: PartitionedModel) -> None:
    """Before a run, if something has to happen at the blocks' edges. The model stays that way afterwards."""
    options, model_blocks = model.options, model.model_blocks
    if not (model.dims.pipeline_size > 1 or options.sharding_stage > 2 or options.activation_checkpointing):
        return
    if model.runtime is not None:
        model.runtime.remove()
    compilers: dict[int, Compiler] = {}
    names = []
    for name, shell in model_blocks.shells:  # The outermost come first, and their settings count, as in torch.
        if (compiler := _uncompile(shell)) is not None:
            names.append(f"`{name or type(shell).__name__}`")
            _check_settings(names[-1], compiler, model.mesh.device)
            compilers = {**dict.fromkeys(model_blocks.blocks_under(shell), compiler), **compilers}
    if not names:
        return
    blocks = {block: compilers[i] for i, (_, block) in enumerate(model_blocks.blocks) if i in compilers}
    blocks = {block: compiler for block, compiler in blocks.items() if not _is_single_layer(block)}
    for block, compiler in blocks.items():
        if isinstance(block.forward, _CompiledBlock):
            block.forward.remove()
        if not is_compiled(block):
            _CompiledBlock(block, compiler, len(blocks))
    rank_zero_info(
        f"lightning_pp: {', '.join(names)} is compiled whole, but the strategy works between its blocks. "
        f"Instead, {len(blocks)} block(s) are compiled one by one, with the same settings. Single layers of torch's, "
        "and the code between the blocks, are not compiled."
    )


def _uncompile(shell: nn.Module) -> Compiler | None:
    """Have the module's own code run eagerly. Returns what it was compiled with, if it was."""
    steps = _STEPS if lightning_compat.is_lightning_module(shell) else ()
    attributes = dict.fromkeys([call_attribute(shell), "forward", *steps])
    functions = [getattr(shell, name) for name in attributes]
    found = next(filter(None, (compiler_of(f.__wrapped__ if isinstance(f, Wrapper) else f) for f in functions)), None)
    if found is None:
        return None
    if steps:
        lightning_compat.uncompile(shell)
    for name in attributes:
        if (plain := _plain(function := getattr(shell, name))) is not function:
            fields_of(shell)[name] = plain if name == "forward" or name in steps else None
    return found


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """What is compiled after a run has that run's wrappers inside."""
    if (wrapper := wrapper_of(function)) is not None:
        return _plain(wrapper.inner)
    if compiler_of(function) is None:
        return function
    if isinstance(function, types.MethodType):
        return types.MethodType(_plain(function.__func__), function.__self__)
    return _plain(torch_compat.compiled_source(function))


def _is_single_layer(block: nn.Module) -> bool:
    """There is nothing to fuse in one."""
    return not any(True for _ in block.children()) and forward_of(block).__module__.startswith("torch.nn.")


def _check_settings(name: str, compiler: Compiler, device: torch.device) -> None:
    if device.type == "cuda" and torch_compat.uses_cuda_graphs(compiler):
        raise UnsupportedError(
            f"{name} is compiled with CUDA graphs, which reuse their memory while other micro-batches and stages "
            'still need it. Compile it with the default `mode`, or with "max-autotune-no-cudagraphs".'
        )
