"""A split layer's gradients, without processes, against those of an untouched copy."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.pipeline.merged_products import MergedProducts
from lightning_pp.pipeline.split_backward import LinearGrads

pytestmark = pytest.mark.torch_versions


class Own(nn.Module):
    """A layer of the user's, which computes `function(x, weight, bias)`."""

    def __init__(self, function, *shape, dtype=None):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(*shape, dtype=dtype))
        self.bias = nn.Parameter(torch.randn(shape[1], dtype=dtype))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


class Calling(nn.Module):
    """A block, which computes `function(layer, x)`."""

    def __init__(self, layer, function=lambda layer, x: layer(x).relu_()):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * (2 if func is F.linear else 1)


def doubled(layer, x):
    with Doubling():
        return layer(x)


def with_a_hook_that_differentiates(layer, x):
    inner = layer(leaf := x.detach().requires_grad_())
    out = layer(x)
    out.register_hook(lambda grad: grad + torch.autograd.grad(inner, leaf, grad)[0])
    return out


def with_a_penalty(layer, x):
    (slope,) = torch.autograd.grad((out := layer(x)).tanh().sum(), x, create_graph=True)
    return out + slope.square().mean()


def by_rows(x, weight, bias):
    return torch.addmm(bias, x.view(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)


IDS = torch.tensor([[1, 2, 2], [0, 1, 2]])
ATTENTION = 2 * hasattr(torch.overrides, "redispatch_function")
# A block, the shape of its input, and the number of products.
CASES = {
    "linear": (lambda: Calling(nn.Linear(4, 5)), (2, 3, 4), 1),
    "linear of a vector": (lambda: Calling(nn.Linear(4, 5, bias=False)), (4,), 1),
    "by keyword": (lambda: Calling(nn.Linear(4, 5), lambda layer, x: layer(input=x)), (2, 4), 1),
    "twice the same": (lambda: Calling(nn.Linear(4, 5), lambda layer, x: layer(x) + layer(x)), (2, 4), 2),
    "addmm": (lambda: Calling(Own(by_rows, 4, 5)), (2, 3, 4), 1),
    "matmul": (lambda: Calling(Own(lambda x, w, b: x.transpose(0, 1) @ w + b, 4, 5)), (2, 3, 4), 1),
    "read again": (lambda: Calling(Own(lambda x, w, b: x.mm(w) + x.mm(w * w), 4, 5)), (2, 4), 1),
    "conv1d": (lambda: Calling(nn.Conv1d(4, 6, 3, padding="same", dilation=2)), (2, 4, 7), 1),
    "conv2d": (lambda: Calling(nn.Conv2d(4, 6, (3, 2), stride=2, padding=(1, 0), groups=2)), (2, 4, 7, 6), 1),
    "reflected": (lambda: Calling(nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")), (2, 2, 4, 4), 1),
    "channels last": (lambda: Calling(nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)), (2, 2, 4, 4), 1),
    "conv3d": (lambda: Calling(nn.Conv3d(2, 3, 2, padding="valid", bias=False)), (2, 2, 3, 3, 3), 1),
    "transposed": (lambda: Calling(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)), (2, 4, 3, 3), 1),
    "embedding": (lambda: Calling(nn.Embedding(5, 4, padding_idx=1), lambda layer, x: layer(IDS) * x), (4,), 1),
    "by frequency": (lambda: Calling(nn.Embedding(5, 4, scale_grad_by_freq=True), lambda f, x: f(IDS) * x), (4,), 1),
    "attention": (lambda: Calling(nn.MultiheadAttention(4, 2), lambda f, x: f(x, x, x)[0]), (3, 2, 4), ATTENTION),
    "recomputed": (
        lambda: Calling(nn.Conv1d(2, 3, 1), lambda f, x: checkpoint(f, x, use_reentrant=False)),
        (2, 2, 3),
        1,
    ),
    "reentrant": (lambda: Calling(Own(by_rows, 4, 4), lambda f, x: checkpoint(f, x, use_reentrant=True)), (2, 4), 1),
    "hook that differentiates": (lambda: Calling(nn.Linear(4, 4), with_a_hook_that_differentiates), (2, 4), 1),
    "penalty": (lambda: Calling(nn.Conv1d(2, 3, 2), with_a_penalty), (2, 2, 3), 1),
    "checkpoint inside": (
        lambda: Calling(Own(lambda x, w, b: checkpoint(torch.mm, x, w, use_reentrant=False), 4, 4)),
        (4, 4),
        0,
    ),
    "another mode": (lambda: Calling(nn.Linear(4, 5), doubled), (2, 4), 0),
    "scaled addmm": (lambda: Calling(Own(lambda x, w, b: torch.addmm(b, x, w, alpha=2), 4, 5)), (2, 4), 0),
    "uneven padding": (lambda: Calling(nn.Conv1d(2, 3, 2, padding="same")), (2, 2, 5), 0),
    "unbatched": (lambda: Calling(nn.Conv1d(2, 3, 2)), (2, 5), 0),
    "renormalised": (lambda: Calling(nn.Embedding(5, 4, max_norm=1.0), lambda f, x: f(IDS) * x), (4,), 0),
    "complex": (lambda: Calling(nn.Linear(4, 5, dtype=torch.cfloat), lambda f, x: f(x * (1 + 2j)).abs()), (2, 4), 0),
    "no outputs": (lambda: Calling(nn.Linear(4, 0)), (2, 4), 0),
    "no inputs": (lambda: Calling(nn.Linear(0, 4)), (2, 0), 0),
    "no rows": (lambda: Calling(nn.Linear(4, 5)), (0, 4), 0),
}


def split(*blocks):
    model = nn.Sequential(*blocks)
    grads, parameters = LinearGrads(ModelBlocks(model, 1), direct=False), list(model.parameters())
    grads.defer(frozenset(range(9)), parameters, set(map(id, parameters)))
    return grads


def backward(grads, loss):
    """Returns the products, after adding each to its weight's gradient."""
    products = []
    with grads.handing_to(lambda product: products.append(product) or True):
        loss.backward()
    for weight, operation, output_grad, inputs, options, _ in products:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad.add_(operation.addend(output_grad, inputs, weight.shape, options))
    return products


def check(case, context=contextlib.nullcontext, prepare=lambda block: None, splits=True):
    make, shape, count = CASES[case]
    torch.manual_seed(0)
    plain = copy.deepcopy(block := make())
    grads, x = split(block), torch.randn(shape, requires_grad=True)
    prepare(block)
    twin = x.detach().requires_grad_()
    with context():
        ours, theirs = block(x.clone()), plain(twin.clone())  # Autocast treats a leaf as a weight.
    torch.testing.assert_close(ours, theirs)
    scale = torch.randn(ours.shape)
    assert len(backward(grads, (ours * scale).sum())) == count * splits
    (theirs * scale).sum().backward()
    torch.testing.assert_close(*([p.grad for p in (t, *m.parameters())] for t, m in ((x, block), (twin, plain))))


@pytest.mark.filterwarnings("ignore:Initializing zero-element", "ignore:Using padding")
@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_autograds(case):
    check(case)


@pytest.mark.parametrize("case", ["linear", "addmm", "read again", "conv2d", "transposed", "embedding"])
def test_gradients_equal_autograds_under_autocast(case):
    check(case, lambda: torch.autocast("cpu", torch.bfloat16))


@pytest.mark.parametrize(
    ("case", "autocast"),
    [("linear", True), ("twice the same", False), ("addmm", False), ("conv2d", False), ("embedding", False)],
)
def test_gradients_equal_autograds_in_a_compiled_block(case, autocast):
    torch.compiler.reset()
    check(
        case,
        lambda: torch.autocast("cpu", torch.bfloat16, enabled=autocast),
        lambda block: block.compile(backend="aot_eager", fullgraph=True),
    )


@pytest.mark.parametrize("case", ["recomputed", "checkpoint inside", "another mode"])
def test_a_compiled_checkpoint_or_mode_is_left_to_autograd(case):
    torch.compiler.reset()
    check(case, prepare=lambda block: block.compile(backend="aot_eager", fullgraph=True), splits=False)


def test_compiled_blocks_share_a_graph_and_call_a_late_hook():
    torch.compiler.reset()
    graphs, blocks = [], [Calling(Own(by_rows, 4, 4), lambda layer, x: layer(layer(x))) for _ in range(3)]
    model = nn.Sequential(*blocks)
    plain, grads, x = copy.deepcopy(model), split(*blocks), torch.randn(2, 4, requires_grad=True)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in blocks:
        block.compile(backend=backend, fullgraph=True)
    losses = [each(x).sum() for each in (model, plain)]
    for each in (model, plain):
        each[1].layer.weight.register_hook(torch.tanh)
    assert len(backward(grads, losses[0])) == 4
    losses[1].backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    assert len(graphs) == 1
    assert grads.is_stale()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_split_layer_computes_with_its_own_weights(duplicate):
    split(layer := nn.Conv1d(2, 3, 1))
    assert list(inspect.signature(layer.forward).parameters) == ["input"]
    twin = duplicate(duplicate(layer))
    twin(torch.ones(1, 2, 1)).sum().backward()
    assert layer.weight.grad is None
    assert twin.weight.grad.eq(1).all()
    assert b"lightning_pp" not in pickle.dumps(twin)


def test_a_weight_that_is_frozen_after_the_forward_pass_gets_no_gradient():
    plain = copy.deepcopy(block := Calling(nn.Linear(4, 5)))
    grads, loss = split(block), sum(each(torch.randn(2, 4)).sum() for each in (block, plain))
    for each in (block, plain):
        each.layer.weight.requires_grad_(False)
    assert backward(grads, loss) == []
    assert block.layer.weight.grad is plain.layer.weight.grad is None


def test_an_input_that_changes_before_the_weight_pass_is_an_error():
    grads, x = split(block := Calling(nn.Linear(4, 5))), torch.randn(2, 4)
    (product,) = backward(grads, block(x).sum())
    product.check_unchanged()
    x.zero_()
    with pytest.raises(UnsupportedError, match="changed in place"):
        product.check_unchanged()


@pytest.mark.parametrize(("rows", "merged"), [(4, [20, 12]), (16, [32] * 4), (17, [17] * 8)])
def test_products_are_merged_within_an_eighth_of_the_weights_memory(rows, merged):
    weight, computed = nn.Parameter(torch.zeros(256, 256)), []
    products, expected = MergedProducts(lambda _, a, b: computed.append((len(b), a @ b))), 0
    for _ in range(8):
        first, second = torch.randint(5, (2, rows, 256)).float()
        expected += first.t() @ second
        products.add(weight, first, second, may_wait=True)
        first.zero_()
    products.flush()
    assert [count for count, _ in computed] == merged
    assert torch.equal(sum(product for _, product in computed), expected)
