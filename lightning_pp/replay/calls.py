"""The kinds of call that a step makes: torch operations, blocks, autograd functions and logging.

Each goes to the step's watcher first, if it has one. Then it is replayed from the tape, or computed and recorded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.replay.block_effects import BlockWatch, add_arguments, repeat_effects
from lightning_pp.replay.gradients import LATE_HOOK
from lightning_pp.replay.recorder import StepPhase, StepRecorder
from lightning_pp.replay.refs import POSITION_SHIFT
from lightning_pp.replay.results import TRACED, VALUE, VIEWS, versions_of, views_of
from lightning_pp.replay.signature import Call
from lightning_pp.replay.stand_ins import idle_handle
from lightning_pp.replay.tape import PENDING, Entry
from lightning_pp.tensors.swap import is_dispatch_subclass
from lightning_pp.utils.trees import map_leaves, tensors_in

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_GRADIENT_HOOKS = frozenset({"register_hook", "retain_grad"})


def call_operation(step: StepRecorder, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if step.watcher is None:
        return _call_operation(step, name, function, args, kwargs)
    return step.watcher.call(name, function, args, kwargs, partial(_call_operation, step))


def _call_operation(step: StepRecorder, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
    call = step.describe(name, args, kwargs)
    if len(call.weights) > 1 and not step.local.placement.holding(call.weights):
        return _call_across_ranks(step, name, function, args, kwargs)
    entry = step.reach(call)
    if name in _GRADIENT_HOOKS and call.refs and (entry is not None or step.activations.origin(call.refs[0])):
        return _hook_activation(step, call, entry is PENDING, [*args, *kwargs.values()])
    if entry is None:
        return _call_off_tape(step, call, function, args, kwargs)
    if entry is PENDING:
        versions = versions_of(call.tensors)
        result = step.saving_plainly(function)(*args, **kwargs)
        if call.refs or call.weights or call.foreign or not call.older or not views_of(result, call.tensors[0]):
            return step.record(call, result, versions)
        step.entries.append(Entry(call.key, VIEWS, step.cursor.next_number))
        step.cursor.continue_from(step.results.share_views(result, call, step.cursor.next_number))
    elif entry.kind is VIEWS:
        step.results.share_views(result := function(*args, **kwargs), call, entry.payload)
    else:
        return step.replay(entry, call)
    if step.profiler:
        step.profiler.call(call)
    return result


def _hook_activation(step: StepRecorder, call: Call, records: bool, arguments: list[Any]) -> RemovableHandle | None:
    """The hook goes to the stage that made the tensor, whose rank comes here too before its backward pass."""
    activations, tensor, ref, retains = step.activations, arguments[0], call.refs[0], call.name == "retain_grad"
    hook = step.gradients.retain(tensor, (activations.serial, ref.number)) if retains else arguments[1]
    if retains:
        step.expect_gradient()
    if step.profiler:
        step.profiler.call(call)
        if retains or ref.number >> POSITION_SHIFT != step.cursor.position:
            step.profiler.must_trace()
    if records:
        step.entries.append(Entry(call.key, VALUE))
    made_here, key = records and not activations.is_received(ref, tensor), (activations.serial, ref.number)
    edge = (tensor.grad_fn and get_gradient_edge(tensor)) if made_here else activations.origin(ref)
    if made_here and not (retains and edge):
        handle = tensor.register_hook(hook)
    else:
        handle = idle_handle() if edge is None else _before_node(edge, hook)
        if edge is not None and not retains:
            edge.node.metadata[LATE_HOOK] = True  # type: ignore[attr-defined,index]
    if edge is not None:  # As in torch, `.grad` is what all of the tensor's hooks leave, even later ones.
        step.gradients.keep_last(key, partial(_before_node, edge), (hook, handle) if retains else None)
    return None if retains else handle


def _before_node(edge: GradientEdge, hook: Function) -> RemovableHandle:
    return edge.node.register_prehook(partial(_hook_output, hook, edge.output_nr))


def _hook_output(hook: Function, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    if gradients[index] is None or (new := hook(gradients[index])) is None:
        return None
    return (*gradients[:index], new, *gradients[index + 1 :])


def go_to_block(step: StepRecorder, block: int, args: Args) -> None:
    """End the stage here if it ends before the block, since what follows has to be on the block's rank."""
    if step.watcher is not None and not step.watcher.computes:
        return
    call = step.describe("the backward hooks of a block", args, None)
    if step.require(call, block) is PENDING:
        step.entries.append(Entry(call.key, VALUE))
    if step.profiler:
        step.profiler.read(call, step.cursor.position + 1)


def _call_off_tape(step: StepRecorder, call: Call, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call that only this rank makes. If its result reaches a block or the loss, the keys there will differ."""
    try:
        step.bring(call)
    except PipelineError as error:
        raise PipelineError(f"{error}\nIf all ranks should run that code: {step.mismatch(call.key)}") from None
    step.profile.request(ref.number for ref in call.refs)
    versions = versions_of(call.tensors)
    result = function(*args, **kwargs)
    if any(argument not in call.older for argument in step.results.changed(call, versions)):
        raise step.mismatch(call.key)
    return result


def _call_across_ranks(step: StepRecorder, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call on weights that no one rank has. A weight that it changes stays where it is, and the others come."""
    if not name.endswith("_") or name.endswith("__") or not args:
        return _call_operation(step, name, function, *_copy_weights(step, (args, kwargs)))
    if name.startswith("_foreach_") and (count := len(args[0])) > 1:
        for half in (slice(count // 2), slice(count // 2, None)):
            halves = tuple(arg[half] if isinstance(arg, (list, tuple)) else arg for arg in args)
            _call_operation(step, name, function, halves, kwargs)
        return args[0]
    others, kwargs = _copy_weights(step, (args[1:], kwargs))
    return _call_operation(step, name, function, (args[0], *others), kwargs)


def _copy_weights(step: StepRecorder, arguments: tuple[Args, Kwargs]) -> tuple[Args, Kwargs]:
    """Turn each weight into a tensor of the step, which can travel."""

    def read(tensor: Tensor) -> Tensor:
        is_weight = id(tensor) in step.local.weight_indices
        return _call_operation(step, "view_as", Tensor.view_as, (tensor, tensor), {}) if is_weight else tensor

    return map_leaves(arguments, Tensor, read)


def call_block(step: StepRecorder, block: int, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    """An opaque block is one entry, with the attributes that it set. A traced one has an entry for each inner call."""
    if step.watcher is None or step.watcher.hidden:
        return _call_block(step, block, forward, args, kwargs)
    if not step.watcher.computes:
        return step.watcher.block(block, args, kwargs, partial(step.trace, forward, args, kwargs))
    return step.watcher.block(block, args, kwargs, partial(_call_block, step, block, forward, args, kwargs))


def _call_block(step: StepRecorder, block: int, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    call, placement = step.describe(block, args, kwargs), step.local.placement
    if call.weights and placement.ranks[placement.chunk_of[block]] not in placement.holding(call.weights):
        args, kwargs = _copy_weights(step, (args, kwargs))
        call = step.describe(block, args, kwargs)
    if (entry := step.reach(call, block)) is None:
        raise step.mismatch(call.key)
    # Without gradients, an object argument is probably a decoding cache, whose Python state all ranks must follow.
    traced = block not in step.profile.opaque or (call.objects and not torch.is_grad_enabled())
    if traced or (step.local.has_additions(block) if entry is PENDING else entry.kind is TRACED):
        if entry is PENDING:
            step.entries.append(Entry(call.key, TRACED))
        return _trace_block(step, block, call, forward, args, kwargs)
    if entry is PENDING:
        return _record_block(step, block, call, forward, args, kwargs)
    step.pass_block()
    if not entry.sets_attributes and not entry.block_effects:
        return step.replay(entry, call)
    given = len(call.tensors)
    if entry.block_effects:
        add_arguments(step, block, (args, kwargs), call, entry.block_effects)
    output, writes = step.replay(entry, call) if entry.sets_attributes else (step.replay(entry, call), ())
    with step.results.collecting(left := call.tensors[given:]):
        if entry.block_effects:
            repeat_effects(step, block, (args, kwargs), call, entry.block_effects)
    for write in writes:
        step.set_attribute(*write)
    _note_left_behind(step, left + tensors_in(writes))
    return output


def _record_block(step: StepRecorder, block: int, call: Call, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    versions, watch = versions_of(call.tensors), BlockWatch(step, block, None if call.is_flat else (args, kwargs))
    output, writes = step.run_block(block, forward, args, kwargs)
    given = len(call.tensors)
    watch.add_arguments(call, versions)
    output = step.record(call, (output, writes), versions, True)[0] if writes else step.record(call, output, versions)
    if effects := watch.effects(call, left := call.tensors[given:]):
        step.entries[-1] = step.entries[-1]._replace(block_effects=effects)
    if effects or writes:
        _note_left_behind(step, left + tensors_in(writes))
    return output


def _note_left_behind(step: StepRecorder, tensors: list[Tensor]) -> None:
    if step.watcher is not None:
        step.watcher.left_behind([tensor for tensor in tensors if step.activations.own(tensor) is not None])


def _trace_block(step: StepRecorder, block: int, call: Call, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    if step.profiler:
        step.profiler.enter(block, call, (args, kwargs))
    first = (step.cursor.position + 1) << POSITION_SHIFT
    output, writes = step.run_block(block, forward, args, kwargs, traced=True)
    sendable = step.results.rename((output, writes) if writes else output, call, first)
    if step.local.serves_rank_zero and step.phase is StepPhase.RECORDING:
        step.keep_for_rank_zero(leaf for leaf in tensors_in(output) if not is_dispatch_subclass(leaf))
    if step.profiler:
        step.profiler.leave(block, sendable, (args, kwargs))
    return output


def call_function(step: StepRecorder, name: str, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    """`autograd.Function.apply`, which a function mode does not see.

    It is one entry, so that its kernels never meet a `RemoteTensor`. But if it calls a block, as a reentrant
    checkpoint does, every rank enters it and a second entry gives its result.
    """
    if step.watcher is None:
        return _call_function(step, name, apply, args, kwargs)
    return step.watcher.function(name, args, kwargs, partial(_call_function, step, name, apply, args, kwargs))


def _call_function(step: StepRecorder, name: str, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    call = step.describe(name, args, kwargs)
    if len(call.weights) > 1 and not step.local.placement.holding(call.weights):
        return _call_function(step, name, apply, *_copy_weights(step, (args, kwargs)))
    entry = step.reach(call, around=step.profile.blocks.get(step.cursor.position + 1))
    if entry is None:
        step.bring(call)
        return apply(*args, **kwargs)
    if entry is PENDING:
        step.entries.append(Entry(call.key, TRACED))
    elif entry.kind is not TRACED:
        return step.replay(entry, call)
    ending, versions, start = (f"the end of {name}", *call.key[1:]), [], len(step.entries) - 1
    if not step.tape.has(ending):
        step.bring(call)  # This rank may compute inside, and its backward pass will then need the arguments.
        versions = versions_of(call.tensors)
    side_effects = step.side_effects
    result = step.trace_function(apply, args, kwargs)
    if entry is PENDING and step.side_effects == side_effects:
        del step.entries[start:]
    else:
        if step.profiler:  # The arguments are needed until here.
            step.profiler.read(call, step.cursor.position)
        call.sign_as(ending, needs_arguments=False)
        if (entry := step.require(call)) is not PENDING:
            return step.replay(entry, call)
    # The results have a new history, so they get new numbers.
    for tensor in result if isinstance(result, (tuple, list)) else [result]:
        ref = step.activations.own(tensor) if isinstance(tensor, Tensor) else None
        if ref is not None and not any(tensor is argument for argument in call.tensors):
            step.activations.forget(ref)
    return step.record(call, result, versions)


def call_log(step: StepRecorder, name: str, value: Any, paused: bool) -> None:
    """Check that the ranks which log a tensor under `name` log the same one. `paused` is as the caller found it."""
    if step.profiler:
        step.profiler.must_trace()
    elif paused and (block := step.cursor.block) in step.profile.opaque:
        raise UnsupportedError(
            f"`{name}` is logged inside {step.local.name_call((block,))}, which did not log in the first step. "
            "Keep the value in an attribute of the block, and log it from the step."
        )
    key = (f"self.log({name!r})",)
    numbers = [ref.number for ref in step.describe(key[0], (value,), None).refs]
    if step.phase is StepPhase.RECORDING:
        step.entries.append(Entry(key, VALUE, numbers))
    elif isinstance(entry := step.tape.match(key, step.activations.refs), Entry) and entry.payload != numbers:
        raise step.mismatch(key)
