"""The operations that are linear in a weight, so that its gradient needs only their input and their output's gradient.

A call with anything unusual in it is not recognised, and autograd then computes all of its gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_pp.errors import UnsupportedError
from lightning_pp.utils.torch_compat import version_of

Options = Sequence[int]
"""An operation's other arguments. They are numbers, so that a compiled graph can hold them."""


class Operation:
    """The gradients are themselves differentiable. Only `input_grad` and `forward` read the weight's values."""

    name: str
    is_autocast = True

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        raise NotImplementedError

    def arrange(self, output_grad: Tensor) -> Tensor:
        """The output's gradient as the methods below take it."""
        return output_grad

    def input_grad(self, output_grad: Tensor, inputs: Tensor, weight: Tensor, options: Options) -> Tensor:
        raise NotImplementedError

    def bias_grad(self, output_grad: Tensor) -> Tensor:
        raise NotImplementedError

    def weight_grad(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        raise NotImplementedError

    def addend(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        """The weight's gradient in the form that is cheapest to add to a dense one."""
        return self.weight_grad(output_grad, inputs, shape, options)


class MatrixProduct(Operation):
    """`inputs @ weight.T`, or with `is_transposed` false, `inputs @ weight`."""

    def __init__(self, name: str, is_transposed: bool) -> None:
        self.name, self._is_transposed = name, is_transposed

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        return _linear(inputs, weight if self._is_transposed else weight.t(), bias)

    def arrange(self, output_grad: Tensor) -> Tensor:
        return _rows(output_grad)

    def input_grad(self, output_grad: Tensor, inputs: Tensor, weight: Tensor, options: Options) -> Tensor:
        rows = output_grad.mm(weight if self._is_transposed else weight.t())
        return rows if inputs.ndim == 2 else rows.view_as(inputs)

    def bias_grad(self, output_grad: Tensor) -> Tensor:
        return output_grad.sum(0)

    def factors(self, output_grad: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Two matrices with a row for each of the input's. The weight's gradient is `first.T @ second`."""
        rows = _rows(inputs)
        return (output_grad, rows) if self._is_transposed else (rows, output_grad)

    def weight_grad(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        first, second = self.factors(output_grad, inputs)
        return first.t().mm(second)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


class _Convolution(Operation):
    """The options are the stride, padding, dilation and output padding, then whether it is transposed, and groups."""

    name = "convolution"

    def _arguments(self, options: Options) -> tuple[Any, ...]:
        count = (len(options) - 2) // 4
        stride, padding, dilation, output_padding = [options[i * count : (i + 1) * count] for i in range(4)]
        return stride, padding, dilation, bool(options[-2]), output_padding, options[-1]

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        return torch.convolution(inputs, weight, bias, *self._arguments(options))

    def input_grad(self, output_grad: Tensor, inputs: Tensor, weight: Tensor, options: Options) -> Tensor:
        wanted = [True, False, False]
        return _convolution_backward(output_grad, inputs, weight, None, *self._arguments(options), wanted)[0]

    def bias_grad(self, output_grad: Tensor) -> Tensor:
        return output_grad.sum([0, *range(2, output_grad.dim())])

    def weight_grad(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        like_weight, wanted = output_grad.new_empty(shape), [False, True, False]
        return _convolution_backward(output_grad, inputs, like_weight, None, *self._arguments(options), wanted)[1]


class _Embedding(Operation):
    """The options are the padding index, or -1, and whether gradients are scaled by frequency."""

    name = "embedding"
    is_autocast = False

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        return torch.embedding(weight, inputs)

    def weight_grad(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        return _embedding_backward(output_grad, inputs, shape[0], options[0], bool(options[1]), False)

    def addend(self, output_grad: Tensor, inputs: Tensor, shape: torch.Size, options: Options) -> Tensor:
        # On other devices, rows with equal indices would be added in no fixed order.
        sparse = inputs.is_cpu and not options[1]
        return _embedding_backward(output_grad, inputs, shape[0], options[0], bool(options[1]), sparse)


_linear = F.linear
_convolution_backward = torch.ops.aten.convolution_backward.default
_embedding_backward = torch.ops.aten.embedding_backward.default

_LINEAR, _MATMUL = MatrixProduct("linear", is_transposed=True), MatrixProduct("matmul", is_transposed=False)
_CONVOLUTION, _EMBEDDING = _Convolution(), _Embedding()
OPERATIONS = {operation.name: operation for operation in (_LINEAR, _MATMUL, _CONVOLUTION, _EMBEDDING)}


class Product(NamedTuple):
    """A weight gradient that is still to be computed. `versions` is the sum of those of its two tensors."""

    weight: nn.Parameter
    operation: Operation
    output_grad: Tensor
    inputs: Tensor
    options: Options
    versions: int

    @classmethod
    def of(
        cls, weight: nn.Parameter, operation: Operation, output_grad: Tensor, inputs: Tensor, options: Options
    ) -> Product:
        return cls(weight, operation, output_grad, inputs, options, version_of(output_grad) + version_of(inputs))

    def check_unchanged(self) -> None:
        if version_of(self.output_grad) + version_of(self.inputs) != self.versions:
            raise UnsupportedError(
                f"The input of a layer with a weight of shape {tuple(self.weight.shape)}, or its output's gradient, "
                "was changed in place before the weight's gradient was computed, which a zero-bubble schedule does "
                'late. Change a copy instead, or use `schedule="1f1b"`.'
            )


Match = tuple[Operation, Tensor, Tensor, Tensor | None, Options]
"""A call's operation, inputs, weight, bias and options."""


def _is_matrix_product(inputs: Any, weight: Any, bias: Any, output_dim: int) -> bool:
    if not (isinstance(inputs, Tensor) and isinstance(weight, Tensor) and weight.ndim == 2 and inputs.ndim):
        return False
    return bias is None or bias.shape == (weight.shape[output_dim],)


def _match_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **others: Any) -> Match | None:
    return (_LINEAR, input, weight, bias, ()) if not others and _is_matrix_product(input, weight, bias, 0) else None


def _match_matmul(*args: Any, **others: Any) -> Match | None:
    if others or len(args) != 2 or not _is_matrix_product(args[0], args[1], None, 1):
        return None
    return _MATMUL, args[0], args[1], None, ()


def _match_mm(*args: Any, **others: Any) -> Match | None:
    return _match_matmul(*args, **others) if args and args[0].dim() == 2 else None


def _match_addmm(*args: Any, **others: Any) -> Match | None:
    if others or len(args) != 3 or not _is_matrix_product(args[1], args[2], args[0], 1) or args[1].dim() != 2:
        return None
    return _MATMUL, args[1], args[2], args[0], ()


def _match_convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Match | None:
    if input.dim() != dims + 2 or weight.dim() != dims + 2:
        return None
    stride, dilation = _for_each(dims, stride), _for_each(dims, dilation)
    if isinstance(padding, str):
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=False)]
        is_even = padding == "same" and stride == [1] * dims and all(total % 2 == 0 for total in totals)
        if not is_even and padding != "valid":
            return None
        padding = [total // 2 for total in totals] if is_even else 0
    lists = [stride, _for_each(dims, padding), dilation, _for_each(dims, output_padding or 0)]
    if any(len(values) != dims for values in lists):
        return None
    options = [value for values in lists for value in values] + [int(output_padding is not None), groups]
    return _CONVOLUTION, input, weight, bias, options


def _match_transposed_convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Match | None:
    return _match_convolution(dims, input, weight, bias, stride, padding, dilation, groups, output_padding)


def _for_each(dims: int, value: Any) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * dims if len(values) == 1 else values


def _match_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Match | None:
    if max_norm is not None or sparse or weight.dim() != 2:
        return None
    if padding_idx is not None and not 0 <= padding_idx < weight.shape[0]:
        return None
    return _EMBEDDING, input, weight, None, (-1 if padding_idx is None else padding_idx, int(scale_grad_by_freq))


MATCHERS: dict[Callable[..., Any], Callable[..., Match | None]] = {
    F.linear: _match_linear,
    F.embedding: _match_embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _match_matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), _match_mm),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _match_addmm),
    **{getattr(F, f"conv{dims}d"): partial(_match_convolution, dims) for dims in (1, 2, 3)},
    **{getattr(F, f"conv_transpose{dims}d"): partial(_match_transposed_convolution, dims) for dims in (1, 2, 3)},
}
"""For each torch function, one that takes the same arguments."""
