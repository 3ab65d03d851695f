"""Without a pipeline nothing is replayed, so this brings a step's calls to its watcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_pp.microbatch.watching import Watcher
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.replay.refs import QUERIES
from lightning_pp.replay.session import SETTINGS
from lightning_pp.replay.signature import name_of
from lightning_pp.replay.wrappers import Wrapper
from lightning_pp.tensors.storageless import is_same_everywhere
from lightning_pp.utils.torch_compat import (
    call_attribute,
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
)


class Solo(TorchFunctionMode):
    def __init__(self, model_blocks: ModelBlocks) -> None:
        super().__init__()
        self.watcher: Watcher | None = None
        self._model_blocks = model_blocks

    def run(self, watcher: Watcher, step: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for index, (_, block) in enumerate(self._model_blocks.blocks):
                stack.callback(_Block(block, index, self).remove)
            stack.callback(setattr, self, "watcher", None)
            self.watcher = watcher
            stack.enter_context(self)
            try:
                return step()
            except Exception as error:
                if not watcher.tolerant:
                    raise
                watcher.fail(error)
                return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and is_same_everywhere(types):
            return func(*args, **kwargs)
        if self.watcher is None or func in QUERIES or (name := name_of(func)).startswith(SETTINGS):
            return func(*args, **kwargs)
        return self.watcher.call(name, func, args, kwargs, lambda _, function, args, kwargs: function(*args, **kwargs))


class _Block(Wrapper):
    def __init__(self, module: nn.Module, index: int, solo: Solo) -> None:
        super().__init__(module, call_attribute(module))
        self._index, self._solo = index, solo

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        solo, depth = self._solo, function_mode_count()
        if solo.watcher is None or not depth or function_mode_at(depth - 1) is not solo:
            return self.inner(*args, **kwargs)
        call = partial(self.inner, *args, **kwargs)

        def followed() -> Any:
            with solo, torch.compiler.set_stance("force_eager"):
                return call()

        pop_function_mode()
        try:
            return solo.watcher.block(self._index, args, kwargs, followed if solo.watcher.opens(self._index) else call)
        finally:
            push_function_mode(solo)
