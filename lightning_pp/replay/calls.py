"""The calls of a step that are more than one torch operation: blocks, autograd functions and logging."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.borrowing import copies_of_weights
from lightning_pp.replay.refs import POSITION_SHIFT
from lightning_pp.replay.results import VALUE, versions_of
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.tape import PENDING
from lightning_pp.utils.trees import tensors_in

_OPENED = (VALUE, "taped inside")
Arguments = tuple[Any, ...]


def call_block(
    run: MicrobatchRun, block: int, forward: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """Make one entry of a block's call, with the attributes that it set, or tape inside it if it leaks."""
    if run.watcher is None or run.watcher.hidden:
        return _call_block(run, block, forward, args, kwargs)
    if not run.watcher.computes:
        return run.watcher.block(block, args, kwargs, partial(run.relay.taped, run, forward, args, kwargs))
    return run.watcher.block(block, args, kwargs, partial(_call_block, run, block, forward, args, kwargs))


def _call_block(
    run: MicrobatchRun, block: int, forward: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    relay = run.relay
    call = run.describe(block, args, kwargs)
    if call.weights and relay.placement.ranks[relay.placement.chunk_of[block]] not in relay.placement.holding(
        call.weights
    ):
        args, kwargs = copies_of_weights(run, (args, kwargs))
        call = run.describe(block, args, kwargs)
    entry = run.reach(call, block)
    if entry is None:
        raise run.mismatch(call.key)
    run.side_effects += 1
    position = run.position
    # Without gradients, an object argument is probably a decoding cache, whose Python state all ranks must follow.
    if block not in run.profile.opaque or (call.objects and not torch.is_grad_enabled()):
        if entry is PENDING:
            run.entries.append((call.key, _OPENED, None))
        if run.profiler:
            run.profiler.enter(run, block, call, (args, kwargs))
        run.set_position(position + 1)
        run.block = block
        try:
            output = relay.taped(run, forward, args, kwargs)
        finally:
            run.block, writes, run.block_writes = None, run.block_writes, []
        run.set_position(position + 2)
        sendable = run.results.rename((output, writes) if writes else output, call, (position + 1) << POSITION_SHIFT)
        if relay.keeps_last_results and run.recording:
            run.keep_for_rank_zero(leaf for leaf in tensors_in(output) if type(leaf) is torch.Tensor)
        if run.profiler:
            run.profiler.leave(run, block, sendable, (args, kwargs))
        return output

    if entry is not PENDING:
        run.set_position(position + 2)
        result = run.replay(entry, call)
        if len(entry[1]) == 2:
            return result
        output, writes = result
        for module, name, value in writes:
            relay.set_attribute(run, module, name, value)
        return output

    versions = versions_of(call.tensors)
    run.block = block
    try:
        output = relay.untaped(run.saving_plainly(forward), args, kwargs)
    finally:
        run.block, writes, run.block_writes = None, run.block_writes, []
    run.set_position(position + 2)
    if not writes:
        return run.record(call, output, versions)
    output, _ = run.record(call, (output, writes), versions)
    key, encoded, effects = run.entries.pop()
    run.entries.append((key, (*encoded, "and attributes"), effects))
    return output


def call_function(
    run: MicrobatchRun, name: str, apply: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """`autograd.Function.apply`, which a function mode does not see.

    It is one entry, so that its kernels never meet a stand-in. But if it calls a block, as a reentrant checkpoint
    does, every rank enters it and a second entry gives its result.
    """
    if run.watcher is None:
        return _call_function(run, name, apply, args, kwargs)
    return run.watcher.function(name, args, kwargs, partial(_call_function, run, name, apply, args, kwargs))


def _call_function(
    run: MicrobatchRun, name: str, apply: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    call = run.describe(name, args, kwargs)
    if len(call.weights) > 1 and not run.relay.placement.holding(call.weights):
        return _call_function(run, name, apply, *copies_of_weights(run, (args, kwargs)))
    entry = run.reach(call, around=run.profile.blocks.get(run.position + 1))
    if entry is None:
        run.bring(call)
        return apply(*args, **kwargs)
    if entry is not PENDING and entry[1] != _OPENED:
        return run.replay(entry, call)

    ending = (f"the end of {name}", *call.key[1:])
    if entry is PENDING:
        run.entries.append((call.key, _OPENED, None))
    versions, start = [], len(run.entries) - 1
    if not run.tape.has(ending):
        run.bring(call)  # This rank may compute inside, and its backward pass will then need the arguments.
        versions = versions_of(call.tensors)
    side_effects, outer = run.side_effects, run.scope
    if torch.is_grad_enabled() and outer is None:
        run.scope = run.values.stage, run.position
    try:
        result = run.relay.taped(run, run.saving_plainly(apply), args, kwargs)
    finally:
        run.scope = outer

    if entry is PENDING and run.side_effects == side_effects:
        del run.entries[start:]
    else:
        call.key = ending
        if run.profiler:  # The arguments are needed until here.
            run.profiler.read(call, run.position)
        call.refs = []
        if (entry := run.reach(call)) is None:
            raise run.mismatch(ending)
        if entry is not PENDING:
            return run.replay(entry, call)
    # The results have a new history, so they get new numbers.
    for tensor in result if isinstance(result, (tuple, list)) else [result]:
        ref = run.values.own(tensor) if isinstance(tensor, torch.Tensor) else None
        if ref is not None and not any(tensor is argument for argument in call.tensors):
            del run.values.refs[ref.number], run.values.table[ref.key]
    return run.record(call, result, versions)


def agree_on_log(run: MicrobatchRun, name: str, value: Any) -> None:
    """Check that the ranks which log a tensor under `name` log the same one."""
    if run.block is not None:
        if run.profiler:
            run.profiler.traced_blocks.add(run.block)
        elif run.block in run.profile.opaque and run.paused:
            raise UnsupportedError(
                f"`{name}` is logged inside block `{run.relay.model_blocks.blocks[run.block].name}`, which did not "
                "log in the first step. Keep the value in an attribute of the block, and log it from the step."
            )
    call = run.describe(f"self.log({name!r})", (value,), None)
    numbers = [ref.number for ref in call.refs]
    call.key = (call.key[0],)
    if run.recording:
        run.entries.append((call.key, (VALUE, numbers), None))
    elif (entry := run.tape.match(call.key, run.values.refs)) is not None and entry[1][1] != numbers:
        raise run.mismatch(call.key)
