import copy
import pickle
import platform
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from lightning_pp.deferred_init.context import DeferredInit
from lightning_pp.deferred_init.oplog import is_deferred
from lightning_pp.errors import PipelineError
from lightning_pp.tensors.placeholder import drop, is_placeholder

pytestmark = pytest.mark.torch_versions


def weights(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def check(build, *, defers=True):
    """Each of two ranks keeps every other tensor, and gets what plain construction gives."""
    torch.manual_seed(0)
    expected = weights(build())
    state = torch.get_rng_state()
    for rank in range(2):
        torch.manual_seed(0)
        with DeferredInit() as init:
            model = build()
        found = weights(model)
        assert list(found) == list(expected)
        assert any(map(is_deferred, found.values())) or not defers
        assert all(t.device.type == "cpu" for t in found.values())
        kept = list(found)[rank::2]
        init.materialize(found[name] for name in kept)
        assert torch.equal(torch.get_rng_state(), state)
        for name, tensor in found.items():
            if name in kept:
                want = expected[name]
                assert (type(tensor), tensor.dtype, tensor.stride()) == (type(want), want.dtype, want.stride()), name
                assert tensor.requires_grad == want.requires_grad, name
                assert vars(tensor).keys() == vars(want).keys(), name
                assert torch.equal(tensor, want), name
            else:
                drop(tensor, name)
                assert isinstance(tensor, nn.Parameter) == isinstance(expected[name], nn.Parameter)
        assert all(tensor is found[name] for name, tensor in weights(model).items())
    return model


def layers():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))


def assign(p, value):
    p.data = value


def through_numpy(p):
    p.detach().numpy()[3] = 7


def in_a_thread(p):
    thread = threading.Thread(target=lambda: p.data.normal_())
    thread.start()
    thread.join()


def in_inference_mode(p):
    with torch.inference_mode():
        p.data.copy_(p.t().reshape(-1).view(32, 32) * 2)


def forked(p):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        p.normal_()


def from_a_source_that_changes(p):
    source = torch.from_numpy(np.ones((32, 32), dtype="float32"))
    p.add_(source)
    source.mul_(3)
    p.mul_(source)


def from_a_deferred_source_that_changes(p):
    source = torch.randn(32, 32)
    twin = copy.deepcopy(source)
    p.add_(source)
    source.mul_(twin).add_(twin)
    p.mul_(source).sub_(twin.t_())


EDITS = {
    "trunc_normal": lambda p: nn.init.trunc_normal_(p, std=1.0),
    "trunc_normal_narrow": lambda p: nn.init.trunc_normal_(p, a=0.1, b=0.3),
    "orthogonal": nn.init.orthogonal_,
    "orthogonal_slice": lambda p: nn.init.orthogonal_(p[:16]),
    "sparse": lambda p: nn.init.sparse_(p, 0.3),
    "eye": nn.init.eye_,
    "dirac": lambda p: nn.init.dirac_(p.view(8, 8, 4, 4)),
    "xavier": nn.init.xavier_normal_,
    "scale": lambda p: p.data.mul_(0.5),
    "by_its_norm": lambda p: p.div_(p.norm().item()),
    "row": lambda p: p[3].zero_(),
    "mask": lambda p: p.__setitem__(p > 0, 1.0),
    "own_transpose": lambda p: p.copy_(p.t().clone()),
    "assign": lambda p: assign(p, torch.randn(48, 32)),
    "assign_real": lambda p: assign(p, torch.tensor([[1.0] * 32] * 32)),
    "assign_view": lambda p: assign(p, p.data.t()),
    "legacy_constructor": lambda p: assign(p, torch.Tensor(32, 32).uniform_() + torch.FloatTensor(32, 32).fill_(1)),
    "set": lambda p: p.set_(torch.randn(16, 32)),
    "out": lambda p: torch.mm(torch.randn(32, 40), torch.randn(40, 32), out=p.data),
    "transpose_in_place": lambda p: p.t_().add_(torch.arange(32.0)),
    "foreach": lambda p: torch._foreach_mul_([p, torch.ones(2), torch.ones(999)], 2.0),
    "reseed": lambda p: (torch.manual_seed(1), p.normal_()),
    "generator": lambda p: p.normal_(generator=torch.Generator().manual_seed(5)).add_(torch.rand(32, 32)),
    "read_on_the_spot": lambda p: p.fill_(torch.linspace(0, 1, 500).tolist()[7]),
    "list_of_elements": lambda p: p.copy_(torch.tensor(list(torch.randn(1024)[:32]))),
    "formatted": lambda p: p.fill_(float(f"{p[0, 0]:.2f}")),
    "pickle": lambda p: p.copy_(pickle.loads(pickle.dumps(torch.randn(32, 32)))),
    "complex": lambda p: p.copy_(torch.randn(32, 32, dtype=torch.cfloat).conj().imag),
    "numpy": through_numpy,
    "thread": in_a_thread,
    "inference_mode": in_inference_mode,
    "fork_rng": forked,
    "source_changes": from_a_source_that_changes,
    "deferred_source_changes": from_a_deferred_source_that_changes,
}


@pytest.mark.parametrize("edit", EDITS)
def test_initialisers(edit):
    def build():
        model = layers()
        with torch.no_grad():
            for layer in model[:4]:
                EDITS[edit](layer.weight)
        return model

    check(build)


class Tagged(nn.Parameter):
    pass


def with_subclass():
    model = layers()
    model[0].weight = Tagged(torch.randn(32, 32))
    return model


def after_a_dry_run():
    model = nn.Sequential(nn.LazyLinear(300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 8))
    model(torch.randn(16, 32))
    return model


def grown():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight.data = torch.randn(32, 32)
    return model


def in_half():
    torch.set_default_dtype(torch.bfloat16)
    try:
        model = layers()
        model[1].weight.data.add_(torch.arange(1024).view(32, 32) / 7)
        return model
    finally:
        torch.set_default_dtype(torch.float32)


def from_meta():
    with torch.device("meta"):
        model = layers()
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    return model


MODULES = {
    "from_meta": from_meta,
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 3),
    "embedding": lambda: nn.Embedding(64, 16, padding_idx=2),
    "lstm": lambda: nn.LSTM(16, 16, 2),
    "channels_last": lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
    "cast": lambda: layers().to(torch.bfloat16).double(),
    "weight_norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), layers()),
    "spectral_norm": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(300, 32)), layers()),
    "subclass": with_subclass,
    "dry_run": after_a_dry_run,
    "grown": grown,
    "half": in_half,
}


@pytest.mark.parametrize("name", MODULES)
def test_torch_modules(name):
    check(MODULES[name])


def transformer(name):
    t = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "llama":
        return t.LlamaForCausalLM(t.LlamaConfig(**sizes, intermediate_size=48, tie_word_embeddings=True))
    if name == "gpt2":
        return t.GPT2LMHeadModel(t.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if name == "bert":
        return t.BertForMaskedLM(t.BertConfig(**sizes, intermediate_size=48))
    return t.T5ForConditionalGeneration(t.T5Config(**sizes, d_ff=48, d_kv=16))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_transformers(name):
    model = check(lambda: transformer(name))
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    with DeferredInit():
        matrices = [p for p in transformer(name).parameters() if p.numel() >= 1024]
    assert all(is_deferred(p) and p._pp_cell.recipe is not None for p in matrices)


def test_from_pretrained_with_lora(tmp_path):
    peft = pytest.importorskip("peft")
    saved = transformer("llama")
    saved.save_pretrained(tmp_path)
    config = {"r": 16, "target_modules": ["q_proj", "v_proj"]}
    check(lambda: peft.get_peft_model(type(saved).from_pretrained(tmp_path), peft.LoraConfig(**config)))
    check(lambda: peft.get_peft_model(transformer("llama"), peft.LoraConfig(**config)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mmap", [False, True])
def test_load_state_dict(tmp_path, mmap, assign):
    torch.save(layers().state_dict(), tmp_path / "weights.pt")

    def build():
        model = layers()
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=mmap), assign=assign)
        return model

    check(build, defers=not assign)


def test_a_source_overwritten_behind_our_back_is_an_error():
    array = np.ones((32, 32), dtype="float32")
    with DeferredInit() as init:
        layer = nn.Linear(32, 32)
        layer.weight.data.copy_(torch.from_numpy(array))
        array[:] = 2
    with pytest.raises(PipelineError, match="clone"):
        init.materialize(layer.parameters())


def test_attributes_come_out_real_and_keep_their_aliases():
    with DeferredInit() as init:
        model = layers()
        model.mask = torch.ones(32, 32).tril()
        model.row = model[0].weight.data[0]
        model.register_buffer("table", torch.ones(32, 32))
    init.materialize(model[0].parameters())
    assert type(model.mask) is torch.Tensor and torch.equal(model.mask, torch.ones(32, 32).tril())
    assert model.row.data_ptr() == model[0].weight.data_ptr()
    assert is_deferred(model.table) and is_deferred(model[1].weight)


def test_a_module_that_was_not_kept_still_trains():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            model(torch.ones(16, 32)).square().sum().backward()
            optimizer.step()
        return model(torch.ones(16, 32))

    torch.manual_seed(0)
    expected = train(layers())
    torch.manual_seed(0)
    with DeferredInit() as init:
        model = layers()
    init.materialize(model[0].parameters())
    assert torch.equal(train(model), expected)


def test_a_gradient_that_would_be_lost_is_an_error():
    with DeferredInit() as init:
        layer = nn.Linear(32, 32)
        transposed = layer.weight.t()
    init.materialize(layer.parameters())
    with pytest.raises(PipelineError, match="forward"):
        transposed.sum().backward()


def test_older_weights_pass_through():
    model = layers()
    drop(model[1].weight, "1.weight")
    before, pointer = model[0].weight.detach().clone(), model[0].weight.data_ptr()
    with DeferredInit() as init:
        model.float()
        nn.init.normal_(model[1].weight)
        twin = copy.deepcopy(model)
        new = nn.Linear(32, 32)
        new.weight.data.copy_(model[1].weight)
    init.materialize(model.parameters())
    assert model[0].weight.data_ptr() == pointer and torch.equal(twin[0].weight, before)
    assert is_placeholder(model[1].weight) and is_placeholder(twin[1].weight) and is_placeholder(new.weight)
    DeferredInit().materialize(model.parameters())


def test_an_exception_leaves_torch_as_it_was():
    new = nn.Parameter.__new__
    with pytest.raises(RuntimeError, match="size"), DeferredInit():
        torch.ones(32, 32).add_(torch.ones(33, 32))
    assert nn.Parameter.__new__ is new and "_make_subclass" not in vars(torch.Tensor)
    assert not is_deferred(torch.ones(32, 32))


def test_peak_memory_is_the_kept_weights_and_a_few_more():
    size = 128 * 128 * 4
    with torch.profiler.profile(profile_memory=True) as profiler:
        with DeferredInit() as init:
            model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(24)))
            for layer in model:
                nn.init.trunc_normal_(layer.weight, std=0.5)
            model = copy.deepcopy(model)
        init.materialize(model[:2].parameters())
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    assert 2 * size < np.cumsum(changes).max() < 12 * size


RESIDENT = """
import os, torch
from lightning_pp.deferred_init.context import DeferredInit

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

before = resident()
with DeferredInit() as init:
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 1536 if i % 2 else 512, bias=False) for i in range(80)))
    for layer in model:
        torch.nn.init.normal_(layer.weight)
init.materialize(model[:2].parameters())
print((resident() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc")
@pytest.mark.slow
def test_freed_weights_go_back_to_the_system():
    # A fresh process, because a used heap has room to hide the growth.
    assert int(subprocess.check_output([sys.executable, "-c", RESIDENT])) < 25
