"""What an operator would return and write, worked out by its meta kernel without any values."""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.tensors.storageless import Args, Kwargs
from lightning_pp.utils.torch_compat import OpOverload, schema_of
from lightning_pp.utils.trees import map_leaves, tensors_in

# Tensor methods that may reach the memory without an operator, so that only a torch function sees them.
READS_VALUES = {"item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__"}
EXPOSES_MEMORY = {"numpy", "__array__", "__dlpack__", "map_", "map2_", "data_ptr", "const_data_ptr"}
EXPOSES_MEMORY |= {"storage", "untyped_storage", "_typed_storage"}

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    dtype: torch.dtype


class _Input(NamedTuple):
    position: int


class Inferred(NamedTuple):
    result: object
    written: list[TensorMeta]
    """The layouts, afterwards, of the tensors that `written_by` lists."""

    def rebuild(self, inputs: list[Tensor], wrap: Callable[[Any], Tensor]) -> object:
        """The result, with the inputs that it returns put back and `wrap` applied to the other tensors."""
        return map_leaves(
            self.result,
            (_Input, TensorMeta),
            lambda leaf: inputs[leaf.position] if type(leaf) is _Input else wrap(leaf),
        )


def meta_of(tensor: Tensor) -> TensorMeta:
    return TensorMeta(tuple(tensor.shape), tensor.stride() if tensor.layout == torch.strided else None, tensor.dtype)


@cache
def _written_arguments(func: OpOverload) -> dict[int, str]:
    return {i: a.name for i, a in enumerate(schema_of(func).arguments) if a.alias_info and a.alias_info.is_write}


@cache
def _statistics_arguments(func: OpOverload) -> list[int]:
    """The normalisations' schemas do not declare that they update their statistics: (mean, variance, whether)."""
    names = [argument.name for argument in schema_of(func).arguments]
    roles = ("running_mean", "running_var", "training", "use_input_stats")
    wanted = [names.index(name) for name in roles if name in names]
    return wanted if len(wanted) == 3 and not {"momentum", "exponential_average_factor"}.isdisjoint(names) else []


def written_by(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that the call changes."""
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(func).items()]
    if (statistics := _statistics_arguments(func)) and args[statistics[2]]:
        written += [args[i] for i in statistics[:2] if i not in _written_arguments(func)]
    return tensors_in(written)


@cache
def is_pure_view(func: OpOverload) -> bool:
    """Whether it touches no values. A composite such as `reshape`, which we see in inference mode, may copy."""
    composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return (func.is_view or torch.Tag.inplace_view in func.tags) and not composite


@cache
def is_pairwise(func: OpOverload) -> bool:
    """Whether it works on parallel lists."""
    schema = schema_of(func)
    return schema.name.startswith(("aten::_foreach_", "aten::_fused_")) and "List" in str(schema.arguments[0].type)


def positions_of(args: Args, kwargs: Kwargs, positions: list[int]) -> tuple[Args, Kwargs]:
    """The arguments of such an operator, for some positions of its lists."""

    def pick(value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape == (len(args[0]),):
            return value[positions]
        return [value[i] for i in positions] if isinstance(value, list | tuple) and value else value

    return [pick(value) for value in args], {key: pick(value) for key, value in kwargs.items()}


def infer(func: OpOverload, args: Args, kwargs: Kwargs) -> Inferred | None:
    """None if the result's shape, or a Python value in it, depends on values. Wrong shapes raise torch's own error."""
    elementwise = _is_elementwise(func)

    def key(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return meta_of(value)
        if isinstance(value, list | tuple):
            return tuple(map(key, value))
        if isinstance(value, float) and elementwise:
            return _Constant(float, 0.5)  # A decay that changes every step must not defeat the cache.
        return _Constant(type(value), value)

    skipped = ("generator", "pin_memory")
    kwarg_keys = tuple((name, key(value)) for name, value in kwargs.items() if name not in skipped)
    return _infer(func, key(args), kwarg_keys, torch.get_default_dtype())


class _Constant(NamedTuple):
    kind: type  # 1, 1.0 and True are equal, but promote differently.
    value: Hashable


@cache
def _is_elementwise(func: OpOverload) -> bool:
    return torch.Tag.pointwise in func.tags or schema_of(func).name.startswith("aten::_foreach_")


@lru_cache(maxsize=4096)
def _infer(
    func: OpOverload, arg_keys: Hashable, kwarg_keys: tuple[tuple[str, Hashable], ...], default_dtype: torch.dtype
) -> Inferred | None:
    def build(key: Any) -> Any:
        if isinstance(key, TensorMeta):
            if key.stride is None:
                return torch.empty(key.shape, dtype=key.dtype, device="meta")
            return torch.empty_strided(key.shape, key.stride, dtype=key.dtype, device="meta")
        if isinstance(key, _Constant):
            return torch.device("meta") if key.kind is torch.device else key.value
        return [build(item) for item in key]

    args, kwargs = build(arg_keys), {name: build(key) for name, key in kwarg_keys}
    before = [t.shape for t in written_by(func, args, kwargs)]
    try:
        result = func(*args, **kwargs)
    except NotImplementedError:
        if schema_of(func).returns or not before:
            return None
        result = None  # It only writes, so its kernel has nothing to tell.
    except RuntimeError as error:
        if _NEEDS_VALUES.intersection(func.tags) or "meta" in str(error):
            return None
        raise
    written = written_by(func, args, kwargs)
    if _is_elementwise(func) and func.overloadpacket.__name__.endswith("_"):
        # Some meta kernels resize the target, or ignore the operands, where the real kernel refuses.
        shape = torch.broadcast_shapes(*(t.shape for t in tensors_in(args)))
        if len(before) == 1 and shape != before[0]:
            raise RuntimeError(f"output with shape {list(before[0])} doesn't match the broadcast shape {list(shape)}")
    positions = {id(t): i for i, t in enumerate(tensors_in((args, kwargs)))}
    returned = {id(t) for t in written}

    def describe(leaf: Tensor) -> _Input | TensorMeta:
        return _Input(positions[id(leaf)]) if id(leaf) in returned else meta_of(leaf)

    return Inferred(map_leaves(result, Tensor, describe), [meta_of(t) for t in written])
