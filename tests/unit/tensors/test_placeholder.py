import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

from lightning_pp.errors import PipelineError
from lightning_pp.tensors.placeholder import Placeholder, drop, fill, is_placeholder, protect, unprotect

pytestmark = pytest.mark.torch_versions

NAMES_IT = r"`w`.*lives on another rank.*full_weights"


@pytest.fixture
def p():
    weight = nn.Parameter(torch.randn(4, 3))
    drop(weight, "w")
    return weight


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))


def split(model, rank):
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if int(name[0]) // 2 == rank:
            protect(tensor, name)
        else:
            drop(tensor, name)
    return model


def assert_union(parts, whole):
    """Every tensor is real on some rank, and right wherever it is real."""
    for name, expected in whole.items():
        real = [part[name] for part in parts if not is_placeholder(part[name])]
        assert real, name
        assert all(torch.equal(tensor, expected) for tensor in real), name


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("cls", [nn.Parameter, Tagged])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_drop_and_fill_keep_the_object(cls, device):
    weight = cls(torch.ones(4, 3, device=device))
    weight.note = "mine"
    calls = []
    weight.register_hook(lambda grad: grad * 2)
    weight.register_post_accumulate_grad_hook(calls.append)
    held = weakref.ref(weight), weight[0], (weight * weight).sum()
    drop(weight, "w", dtype=torch.float16)
    assert isinstance(weight, Placeholder) and isinstance(weight, nn.Parameter) and held[0]() is weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((4, 3), torch.float16, "cpu")
    assert weight.requires_grad and weight.is_leaf and not weight.is_meta
    assert (weight.label, weight.note) == ("w", "mine") and "'w'" in repr(weight)
    drop(weight, "w", dtype=torch.float64)
    assert weight.dtype == torch.float64
    value = torch.randn(4, 3)
    fill(weight, value)
    assert type(weight) is cls and vars(weight) == {"note": "mine"} and weight.data_ptr() == value.data_ptr()
    weight.sum().backward()
    assert torch.equal(weight.grad, torch.full((4, 3), 2.0)) and len(calls) == 1


def test_drop_frees_the_storage():
    weight = nn.Parameter(torch.ones(4))
    storage = weakref.ref(weight.untyped_storage())
    drop(weight, "w")
    assert storage() is None


def test_a_weight_filled_in_inference_mode_can_be_trained(p):
    with torch.inference_mode():
        assert is_placeholder(p.t().reshape(-1) * 2) and is_placeholder(p.data[0])
        fill(p, torch.ones(4, 3))
    (p * p).sum().backward()
    p.data.sub_(p.grad)


def test_module_methods():
    model = split(network(), 0)
    weight = model[2].weight
    weight.grad = torch.zeros_like(weight)
    weight.register_hook(print).remove()
    model.half().cpu().to(torch.float64).requires_grad_(False).requires_grad_().share_memory()
    assert model[2].weight is weight and weight.dtype == weight.grad.dtype == torch.float64
    model.zero_grad(set_to_none=False)
    model.zero_grad()
    assert weight.grad is None
    twin = copy.deepcopy(model)[2].weight
    assert twin is not weight and isinstance(twin, nn.Parameter) and twin.requires_grad and twin.label == "2.weight"
    model.load_state_dict(network().state_dict())
    assert model.state_dict()["3.running_mean"].label == "3.running_mean"


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"fused": True}])
@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.AdamW])
def test_optimizers(optimizer, options):
    models = [network(), split(network(), 0), split(network(), 1)]
    for model in models:
        stepper = optimizer(model.parameters(), **options)
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        stepper.step()
    assert_union([model.state_dict() for model in models[1:]], models[0].state_dict())


WRITES = [
    lambda p: p.copy_(torch.ones(3)),
    lambda p: p.data.mul_(2).clamp_(0, 1),
    lambda p: p.__setitem__(0, 1.0),
    lambda p: p.__setitem__(p > 0, 0.0),
    lambda p: setattr(p, "data", torch.ones(4, 3)),
    lambda p: torch._foreach_add_([p], [torch.ones(4, 3)]),
    lambda p: torch.add(torch.ones(4, 3), 1, out=p),
    lambda p: nn.init.sparse_(p, 0.5),
    lambda p: nn.init.dirac_(p.view(2, 2, 3)),
    nn.init.trunc_normal_,
    nn.init.orthogonal_,
    nn.init.kaiming_uniform_,
    nn.init.xavier_normal_,
    nn.init.eye_,
    nn.init.zeros_,
]


@pytest.mark.parametrize("write", WRITES)
def test_writes_do_nothing(p, write):
    with torch.no_grad():
        write(p)
    assert is_placeholder(p) and isinstance(p, nn.Parameter) and p.shape == (4, 3) and p.requires_grad


@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 3)])
@pytest.mark.parametrize("write", [torch.Tensor.copy_, torch.Tensor.add_, lambda a, b: torch._foreach_mul_([a], [b])])
def test_writes_check_shapes(p, write, shape):
    with pytest.raises(RuntimeError) as error:
        write(p.data, torch.ones(shape))
    assert not isinstance(error.value, PipelineError)


def test_writes_that_change_the_shape(p):
    assert p.data.t_().unsqueeze_(0).shape == (1, 3, 4)
    p.data = torch.ones(5, 3, dtype=torch.float64)
    assert (p.shape, p.dtype) == ((5, 3), torch.float64)


@pytest.mark.parametrize(
    "derive",
    [
        lambda p: p.data,
        lambda p: p.detach().clone().to(torch.float16),
        lambda p: p.long() * 2,
        lambda p: p.long() * 2.0,
        lambda p: torch.ones(2, 4) @ p,
        lambda p: torch.stack([p.norm(), torch.tensor(1.0)]).sum(),
        lambda p: p.max(dim=0).indices,
        lambda p: p.split(3)[1],
        lambda p: p[torch.tensor([0, 2])],
        lambda p: torch._foreach_norm([torch.ones(2), p])[1],
        torch.zeros_like,
    ],
)
def test_derived_tensors_are_placeholders(p, derive):
    found, expected = derive(p), derive(nn.Parameter(torch.ones(4, 3)))
    assert (found.label, found.shape, found.dtype) == ("w", expected.shape, expected.dtype)


def test_a_dtype_or_a_device_can_be_borrowed(p):
    real = torch.ones(4, 3, dtype=torch.float64)
    for tensor in (real.type_as(p), real.to(p), p.new_ones(4, 3), p.new_tensor(real.tolist()), p.new(4, 3).fill_(1)):
        assert tensor.dtype == p.dtype and tensor.sum().item() == 12


@pytest.mark.parametrize(
    "read",
    [
        lambda p: p.sum().item(),
        lambda p: bool(p.any()),
        lambda p: f"{p.sum():.2f}",
        lambda p: p.tolist(),
        lambda p: p.detach().numpy(),
        lambda p: p.data_ptr(),
        lambda p: p.untyped_storage(),
        lambda p: p.nonzero(),
        lambda p: p[p > 0],
        lambda p: p.unique(),
        lambda p: torch.equal(p, p),
        lambda p: torch.allclose(torch.ones(4, 3), p),
        lambda p: torch.tensor([p.data.sum()]),
        lambda p: torch.full((2,), p.data.sum()),
        lambda p: p.sum().backward(),
        lambda p: torch.autograd.grad(p.sum(), p),
        lambda p: fill(torch.ones(4, 3), p),
        pickle.dumps,
    ],
)
def test_reads_raise(p, read):
    with pytest.raises(PipelineError, match=NAMES_IT):
        read(p)


def test_collectives_raise(p):
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    for collective in (group.allreduce, lambda tensors: group.send(tensors, 0, 0)):
        with pytest.raises(PipelineError, match=NAMES_IT):
            collective([p.data])


def test_saving_leaves_no_loadable_file(tmp_path):
    with pytest.raises(PipelineError, match=r"2\.weight"):
        torch.save(split(network(), 0).state_dict(), tmp_path / "half.pt")
    with pytest.raises(RuntimeError):
        torch.load(tmp_path / "half.pt")


def test_save_pretrained_writes_no_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    save_file = pytest.importorskip("safetensors.torch").save_file
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=8, n_positions=8))
    drop(model.ln_f.weight, "w")
    with pytest.raises(PipelineError, match=NAMES_IT):
        model.save_pretrained(tmp_path, max_shard_size="1KB")
    with pytest.raises(PipelineError, match=NAMES_IT):
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert {path.name for path in tmp_path.iterdir()} <= {"config.json"}


@pytest.mark.parametrize(
    "write",
    [
        lambda real, p: real.lerp_(p, 0.1),
        lambda real, p: real.detach().copy_(p),
        lambda real, p: real.data.mul_(0.9).add_(p.data),
        lambda real, p: real.__setitem__(0, p[0]),
        lambda real, p: real.__iadd__(p),
        lambda real, p: torch._foreach_lerp_([real.data], [p], 0.1),
        lambda real, p: torch._foreach_mul_([real], p.sum()),
        lambda real, p: torch.mul(p, 2, out=real.data),
        lambda real, p: nn.functional.batch_norm(p, real.data[0], real.data[1], training=True),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_contagion_reaches_every_alias(p, write, mode):
    real = nn.Parameter(torch.ones(4, 3))
    aliases = {"flat": real.data.view(-1), "row": real.detach()[0]}
    with mode():
        write(real, p)
    assert all(is_placeholder(t) and t.label == "w" for t in (real, *aliases.values()))
    assert isinstance(real, nn.Parameter) and real.requires_grad
    real.data.copy_(torch.ones(4, 3))
    assert is_placeholder(real)


def test_assigning_data_rebinds_one_object(p):
    real = nn.Parameter(torch.ones(2))
    old = real.data
    real.data = p.data * 2
    assert is_placeholder(real) and real.shape == (4, 3) and old.tolist() == [1, 1]


def test_neighbours_in_a_flat_buffer_stay_real_until_they_would_be_stale(p):
    flat = torch.zeros(24)
    first, second = flat[:12], flat[12:]
    first.copy_(p.data.flatten())
    assert is_placeholder(flat) and second.add_(1).tolist() == [1] * 12
    flat[12:].mul_(2)
    assert is_placeholder(second)


@pytest.mark.parametrize("write", [lambda own, p: own.data[0].copy_(p.data[0]), lambda own, p: setattr(own, "data", p)])
def test_an_owned_weight_refuses_contagion(p, write):
    own = nn.Parameter(torch.zeros(4, 3))
    protect(own, "mine")
    own.data = torch.ones(4, 3)
    with pytest.raises(PipelineError, match=f"`mine`.*{NAMES_IT}"):
        write(own, p)
    assert own.sum().item() == 12
    unprotect(own)
    write(own, p)
    assert is_placeholder(own)


def test_one_scan_serves_many_contagions(p, monkeypatch):
    shadows = [torch.ones(4, 3) for _ in range(10)]
    gc.collect(1)
    scans, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda age=None: scans.append(age) or get_objects(age))
    for shadow in shadows:
        detached = shadow.detach()
        detached.data.mul_(0.9).add_(p.data)
    assert all(map(is_placeholder, shadows)) and scans.count(None) == 1


def test_contagion_finds_a_frozen_alias(p):
    shadow = torch.ones(4, 3)
    gc.freeze()
    shadow.data.add_(p.data)
    assert is_placeholder(shadow)


def test_a_numpy_alias_does_not_pass_for_a_result(p):
    shadow = torch.ones(4, 3)
    array = shadow.numpy()
    shadow.add_(p.data)
    del shadow
    assert torch.ones(4, 3).sum() == 12 and torch.from_numpy(array).isnan().all()


def test_evaluation_leaves_statistics_real(p):
    norm = nn.BatchNorm1d(3).eval()
    assert is_placeholder(norm(p)) and norm.running_var.tolist() == [1, 1, 1]


def train_a_little(model, step):
    for tensor in model.state_dict().values():
        tensor.add_(step + 1)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"avg_fn": get_ema_avg_fn(0.9)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}],
)
def test_averaged_model(options, use_buffers):
    def run(rank):
        model = network()
        average = AveragedModel(model, use_buffers=use_buffers, **options)
        if rank is not None:
            split(model, rank)
        for step in range(3):
            train_a_little(model, step)
            average.update_parameters(model)
        for averaged, current in zip(average.module.parameters(), model.parameters(), strict=True):
            held = averaged.data.clone()
            averaged.data.copy_(current.data)
            current.data.copy_(held)
        return average.state_dict() | model.state_dict()

    assert_union([run(0), run(1)], run(None))


class LitEma(nn.Module):
    def __init__(self, model):
        super().__init__()
        for i, weight in enumerate(model.parameters()):
            self.register_buffer(f"shadow{i}", weight.clone().detach().data)

    @torch.no_grad()
    def forward(self, model):
        for shadow, weight in zip(self.buffers(), model.parameters(), strict=True):
            shadow = shadow.type_as(weight)
            shadow.sub_(torch.tensor(0.1) * (shadow - weight))

    def swap_in(self, model):
        self.stored = [weight.clone() for weight in model.parameters()]
        for shadow, weight in zip(self.buffers(), model.parameters(), strict=True):
            weight.data.copy_(shadow.data)

    def restore(self, model):
        for stored, weight in zip(self.stored, model.parameters(), strict=True):
            weight.data.copy_(stored.data)


def test_shadow_buffers():
    def run(rank):
        model = network()
        ema = LitEma(model)
        if rank is not None:
            split(model, rank)
        for step in range(3):
            train_a_little(model, step)
            ema(model)
        ema.swap_in(model)
        swapped = copy.deepcopy(model).state_dict(prefix="swapped.")
        ema.restore(model)
        return ema.state_dict() | swapped | model.state_dict()

    assert_union([run(0), run(1)], run(None))
