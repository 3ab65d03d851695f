"""Every private name of torch's that the package uses. No other module may use one, and each has a test.

Most are plain aliases, which cost nothing on the hot path.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, UntypedStorage, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError

TESTED_VERSIONS = ("2.11", "2.13", "2.14")
"""On any other release, `engine/self_test.py` runs before the first step."""
REMEDY = f"Install torch {' or '.join(TESTED_VERSIONS)}, or a newer lightning-pp."

try:
    from torch._dynamo import config as _dynamo_config
    from torch._dynamo import eval_frame, external_utils
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.autograd.function import _SingleLevelFunction
    from torch.autograd.graph import _engine_run_backward
    from torch.nn.utils import _named_member_accessor
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

    _C: Any = torch._C

    # Modes and subclasses.
    DisableTorchFunction = _C.DisableTorchFunction
    DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
    DisableTorchDispatch = _C._DisableTorchDispatch
    DisableAutocast = _C._DisableAutocast
    function_mode_count: Callable[[], int] = _C._len_torch_function_stack
    function_mode_at: Callable[[int], object] = _C._get_function_stack_at
    pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack
    push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
    dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
    push_dispatch_mode: Callable[[Any], None] = _push_mode
    pop_dispatch_mode: Callable[[], object] = _pop_mode
    make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass

    # Tensors and storages.
    is_alias: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
    tensor_use_count: Callable[[Tensor], int] = _C.TensorBase._use_count
    unsafe_view = torch.ops.aten._unsafe_view.default  # To autograd, the result is no view.
    to_copy = torch.ops.aten._to_copy.default  # What a conversion, autocast's too, is to the dispatcher.
    foreach_zero = torch._foreach_zero_
    foreach_norm = torch._foreach_norm
    _swap_tensor_impl = _C._swap_tensor_impl
    _set_versions = _C._autograd._unsafe_set_version_counter
    _has_storage, _storage_address, _storage_use_count = _C._has_storage, _C._storage_address, _C._storage_Use_Count

    # Autograd, the compiler and the profiler.
    weight_swapper: Any = _named_member_accessor  # `functional_call` calls its `swap_tensor` for each weight.
    FunctionBase: Any = _SingleLevelFunction
    in_functorch_transform: Callable[[], bool] = _C._are_functorch_transforms_active
    unwrap_if_dead: Callable[[Tensor], Tensor] = _C._functorch.unwrap_if_dead  # One that outlived its transform.
    is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # Not `grad`, and no `inputs`.
    is_forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
    saved_tensors_hooks: Callable[[], object] = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
    never_compile = eval_frame.skip_code
    EAGER_STANCE: object = eval_frame.DynamoStance("force_eager")
    is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
except (ImportError, AttributeError) as error:
    raise UnsupportedError(f"torch {torch.__version__} lacks what lightning_pp needs: {error}. {REMEDY}") from error

version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
storage_key: Callable[[UntypedStorage], int] = attrgetter("_cdata")
schema_of: Callable[[OpOverload], Any] = attrgetter("_schema")
function_of: Callable[[object], type] = attrgetter("_forward_cls")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
is_left_aligned: Callable[[Tensor, Tensor], bool] = torch._nested_tensor_from_mask_left_aligned

# Names that are patched, or looked for in `vars`.
PARAMETERS, BUFFERS = "_parameters", "_buffers"
FILE_WRITER = "_open_zipfile_writer_file"  # In `torch.serialization`: the context in which `save` has a file open.
MAKE_SUBCLASS = "_make_subclass"
IS_PARAMETER = "_is_param"  # What `isinstance(tensor, nn.Parameter)` asks of other classes.
DATA_TYPE_CHECK = "_has_compatible_shallow_copy_type"  # The one operator that `tensor.data = value` calls.
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"  # What a `GradScaler` calls on the gradients.
GRAD_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
grad_hooks_of: Callable[[Tensor], tuple[dict[int, Any] | None, dict[int, Any] | None]] = attrgetter(*GRAD_HOOKS)

# In torch 2.11 a checkpoint keeps its inputs in this autograd function's node.
CheckpointInputSaver: type | None = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode without torch's wrapper for the compiler, which would double the cost of each call."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _ParametrizeCache:
    """The state of `parametrize.cached`. It is compared by identity, since it holds tensors."""

    def __init__(self) -> None:
        self.depth, self.values = parametrize._cache_enabled, parametrize._cache

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ParametrizeCache) and self.depth == other.depth and self.values is other.values

    def __copy__(self) -> _ParametrizeCache:
        twin = _ParametrizeCache()
        twin.depth, twin.values = self.depth, dict(self.values)
        return twin

    @staticmethod
    def put(state: Any) -> None:
        parametrize._cache_enabled, parametrize._cache = (state.depth, state.values) if state else (0, {})


def _unless_mixed(get: Callable[[], Any]) -> Any:
    """The older getters of the float32 precision raise once the newer setters have been used."""
    try:
        return get()
    except RuntimeError:
        return None


def _process_flags() -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    def spreading(set_flag: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda value: set_flag(*value) if type(value) is tuple else set_flag(value)

    yield (lambda: parametrize._cache_enabled and _ParametrizeCache()), _ParametrizeCache.put
    yield torch.get_default_dtype, torch.set_default_dtype
    yield (
        (lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())),
        spreading(_C.set_anomaly_enabled),
    )
    yield (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    )
    for kernel in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable"):
        if hasattr(_C, f"_get_{kernel}_sdp_enabled"):
            yield getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}")
    for name in (
        *("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction", "deterministic_fill_uninitialized_memory"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled", "mkldnn_deterministic"),
        *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
        *("cublas_allow_fp16_accumulation", "nnpack_enabled"),
    ):
        if hasattr(_C, f"_get_{name}"):
            yield getattr(_C, f"_get_{name}"), spreading(getattr(_C, f"_set_{name}"))
    for name in ("float32_matmul_precision", "cudnn_allow_tf32"):
        yield functools.partial(_unless_mixed, getattr(_C, f"_get_{name}")), getattr(_C, f"_set_{name}")
    operations = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    for place in [("generic", "all"), *operations]:
        yield (
            functools.partial(_C._get_fp32_precision_getter, *place),
            functools.partial(_C._set_fp32_precision_setter, *place),
        )


PROCESS_FLAGS = list(_process_flags())
"""The getter and the setter of each setting that torch keeps for the whole process. None is for an unknown value."""


def swap_tensor_impl(first: Tensor, second: Tensor) -> None:
    """Exchange the C++ tensors behind two Python objects."""
    try:
        _swap_tensor_impl(first, second)
    except RuntimeError as error:
        if "weakrefs" not in str(error):
            raise
        raise UnsupportedError(
            "A tensor cannot move between pipeline ranks, because native code has a weak reference to it. A profiler "
            "with `record_shapes=True` or `with_flops=True` keeps one to every tensor that it has seen, even after it "
            "has stopped. Profile without those two, or with `pipeline_parallel_size=1`."
        ) from error


def storage_id(tensor: Tensor) -> int:
    """Equal for live tensors on the same storage, and to its `storage_key`; 0 for a tensor without one."""
    return _storage_address(tensor) if _has_storage(tensor) else 0


def storage_use_count(storage: UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


def check_data_type(target: Tensor, value: Tensor) -> bool:
    """torch's own kernel for `DATA_TYPE_CHECK`."""
    operator = getattr(torch.ops.aten, DATA_TYPE_CHECK).default
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, target, value)


def run_backward(
    roots: tuple[Any, ...],
    gradients: tuple[Tensor, ...],
    *,
    retain_graph: bool = False,
    inputs: tuple[Tensor, ...] = (),
) -> None:
    """`torch.autograd.backward` from tensors or gradient edges, without its checks of their shapes."""
    _engine_run_backward(roots, gradients, retain_graph, False, inputs, allow_unreachable=True, accumulate_grad=True)


def before_accumulating(callback: Callable[[], None]) -> tuple[Any, str, Callable[..., Any]]:
    """A patch that calls `callback` before each backward pass of the user's that writes to `.grad`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            callback()
        return _engine_run_backward(*args, **kwargs)

    return torch.autograd, "_engine_run_backward", run


def set_version(tensor: Tensor, version: int) -> None:
    _set_versions((tensor,), (version,))


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def call_attribute(module: nn.Module) -> str:
    """The attribute through which a call of the module goes: `forward`, unless `module.compile()` was called."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


@torch.compiler.assume_constant_result
def is_tracing_plainly() -> bool:
    """In code that is being compiled: it is in no checkpoint, `torch.cond` or the like, and in no `torch.func`."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is None and not in_functorch_transform()


def own_fake_device_guard() -> None:
    """A CUDA build without a GPU compiles with a stand-in, which in torch 2.11 dies with the first thread to ask."""
    if torch.backends.cuda.is_built() and not torch.cuda.device_count() and hasattr(_C, "_ensureCUDADeviceGuardSet"):
        _C._ensureCUDADeviceGuardSet()


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def compiler_of(function: Any) -> Callable[..., Any] | None:
    """What compiles other functions with the settings that `torch.compile` was given for this one."""
    function = getattr(function, "__func__", function)
    if not (inspect.isfunction(function) and is_compiled_function(function)):
        return None
    context = inspect.getclosurevars(function).nonlocals.get("self")
    return context if isinstance(context, eval_frame.OptimizeContext) else None


def compiled_source(function: Any) -> Callable[..., Any]:
    """What was given to `torch.compile`."""
    source = function._torchdynamo_orig_callable
    is_extra_frame = inspect.isfunction(source) and source.__code__.co_filename == external_utils.__file__
    return source.__wrapped__ if is_extra_frame else source  # type: ignore[attr-defined]


def uses_cuda_graphs(compiler: Any) -> bool:
    backend = getattr(eval_frame.innermost_backend(compiler.callback), "compiler_name", None)
    return backend == "cudagraphs" or bool((compiler.compiler_config or {}).get("triton.cudagraphs"))


def more_recompilations(factor: int) -> contextlib.AbstractContextManager[None]:
    limits = ("recompile_limit", "accumulated_recompile_limit")
    return _dynamo_config.patch({name: getattr(_dynamo_config, name) * factor for name in limits})


def swap_stance(stance: object) -> object:
    """`torch.compiler.set_stance` without a context, since suspended steps do not end in the order of a stack."""
    previous, eval_frame._stance = eval_frame._stance, stance  # type: ignore[assignment]
    return previous


def step_hooks(optimizer: Optimizer) -> tuple[list[dict[int, Any]], list[dict[int, Any]]]:
    """The registries of the hooks before a step and of those after it, in the order in which torch calls them."""
    before = [_global_optimizer_pre_hooks, getattr(optimizer, "_optimizer_step_pre_hooks", {})]
    return before, [getattr(optimizer, "_optimizer_step_post_hooks", {}), _global_optimizer_post_hooks]


def has_state_dict_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that skips `Optimizer.__init__`."""
    return "_optimizer_state_dict_pre_hooks" in vars(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    """Schedulers read this flag to tell whether they were stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_functional_collective(operator: object) -> bool:
    return str(getattr(operator, "__module__", "")).startswith("torch._ops._c10d_functional")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def group_counter(value: int | None = None) -> int:
    """The number that the next process group is named by. With a `value`, it is set."""
    world = dist.distributed_c10d._world
    world.group_count = world.group_count if value is None else value
    return world.group_count


@contextlib.contextmanager
def nccl_group_call(group: Any, device: torch.device) -> Iterator[None]:
    """`ncclGroupStart` and `ncclGroupEnd`, if the group's backend has them."""
    backend = group._get_backend(device)
    with contextlib.ExitStack() as stack:
        if hasattr(backend, "_group_start"):
            backend._group_start()
            stack.callback(backend._group_end)
        yield


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # Takes a second, and only sharded saves need it.

    return _StorageInfo(file, offset, length)


class _SharedPointer(ctypes.Structure):
    _fields_ = (("words", ctypes.c_void_p * 4),)  # Larger than it is, so that every ABI returns it through memory.


@functools.cache
def _profiler_functions() -> tuple[Any, ...]:
    library = ctypes.PyDLL(torch._C.__file__)
    functions = (
        (library["_ZN2at24get_record_function_tls_Ev"], ctypes.c_void_p),
        (library["_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE"], None),
        (library["_ZN3c1020ThreadLocalDebugInfo7currentEv"], _SharedPointer),
        (library["_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E"], None),
    )
    for function, result in functions:
        function.restype = result
    return tuple(function for function, _ in functions)


def export_profiler_state() -> Callable[[], None]:
    """A function that gives another thread this one's profiler, or its lack of one. Call it once, while this waits.

    torch does that for its own threads with `at::ThreadLocalState`, which has no Python binding. So this calls the C++
    functions behind it. Raises AttributeError where they have other names, as outside Linux.
    """
    get_callbacks, set_callbacks, get_state, set_state = _profiler_functions()
    callbacks, state = ctypes.c_void_p(get_callbacks()), get_state()

    def adopt() -> None:
        set_callbacks(callbacks)
        set_state(ctypes.byref(state))

    return adopt
