"""What the package relies on, for each private name of torch's."""

import ast
import copy
import gc
import inspect
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_pp.replay.refs import RefTable, is_held
from lightning_pp.utils import torch_compat as compat
from lightning_pp.utils.torch_flags import read_flags, write_flags
from tests.utils.harness import launch

pytestmark = pytest.mark.torch_versions


def test_every_name_has_a_test():
    tree = ast.parse(inspect.getsource(compat))
    statements = [inner for node in tree.body for inner in (node.body if isinstance(node, ast.Try) else [node])]
    names = {node.name for node in statements if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    for node in (node for node in statements if isinstance(node, (ast.Assign, ast.AnnAssign))):
        names |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    tests = ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    used = {node.attr for node in tests if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "compat"}
    assert {name for name in names if not name.startswith("_")} - used == set()


def test_a_backward_function_can_tell_whether_all_leaves_get_their_gradients():
    seen, leaf = [], torch.ones((), requires_grad=True)
    (result := leaf + 1).register_hook(lambda _: seen.append(compat.is_whole_backward()))
    result.backward()
    result.backward(inputs=[leaf])
    torch.autograd.grad(result, leaf)
    assert seen == [True, False, False]


def test_a_tensor_that_outlives_its_transform_is_unwrapped():
    escaped, plain = [], torch.ones(())
    torch.func.grad(lambda x: escaped.append(x) or x * 2)(plain)
    assert "GradTrackingTensor" in repr(escaped[0]) and repr(compat.unwrap_if_dead(escaped[0])) == repr(plain)
    assert compat.unwrap_if_dead(plain) is plain


def test_compiled_code_can_tell_a_checkpoint_and_a_transform():
    def mark(x):
        return x + int(compat.is_tracing_plainly())

    def marks(x):
        return torch.stack([mark(x), checkpoint(mark, x, use_reentrant=False), torch.vmap(mark)(x)])

    assert torch.compile(marks, backend="eager", fullgraph=True)(torch.zeros(1)).tolist() == [[1], [0], [0]]


def test_functional_call_swaps_each_weight_through_one_function(monkeypatch):
    names, plain = [], compat.weight_swapper.swap_tensor
    monkeypatch.setattr(compat.weight_swapper, "swap_tensor", lambda *a, **k: names.append(a[1]) or plain(*a, **k))
    torch.func.functional_call(nn.Linear(1, 1), {"bias": torch.ones(1)}, torch.ones(1))
    assert names == ["bias", "bias"]


def test_a_fake_tensor_is_on_the_cpu_and_has_a_storage_without_memory():
    with compat.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        fake = torch.empty(2**40)
    assert isinstance(fake, compat.FakeTensor) and fake.is_cpu
    assert fake.untyped_storage().nbytes() == 2**42 and fake[1:].untyped_storage() is fake.untyped_storage()


def test_dispatch_modes_can_be_listed_and_moved():
    with compat.EagerDispatchMode() as mode:
        assert compat.dispatch_modes() == [mode]
        compat.pop_dispatch_mode()
        assert compat.dispatch_modes() == []
        compat.push_dispatch_mode(mode)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "context",
    [
        lambda: sdpa_kernel([SDPBackend.MATH], set_priority=True),
        lambda: torch.backends.cudnn.flags(enabled=False, benchmark=True, deterministic=True, allow_tf32=False),
        lambda: torch.backends.mkldnn.flags(enabled=False),
        nn.utils.parametrize.cached,
        torch.autograd.detect_anomaly,
    ],
)
def test_the_flags_of_the_process_can_be_put_aside(context):
    outside = read_flags()
    with context():
        inside = read_flags()
        write_flags(outside)
        assert [get() for get, _ in compat.PROCESS_FLAGS] == outside != inside
        write_flags(inside)
        assert read_flags() == inside
    write_flags(outside)


def test_functional_collectives_are_told_from_other_operators():
    assert compat.is_functional_collective(torch.ops._c10d_functional.all_reduce)
    assert compat.is_functional_collective(torch.ops._c10d_functional.all_reduce.default)
    assert not compat.is_functional_collective(torch.ops.aten.add)


def test_the_remedy_names_the_tested_releases():
    assert all(version in compat.REMEDY for version in compat.TESTED_VERSIONS)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Operators(compat.EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def test_disabling_torch_functions():
    plain, special = torch.ones(1), torch.ones(1).as_subclass(Subclass)
    with Calls() as mode, compat.DisableTorchFunction():
        plain.neg()
    with Calls() as other, compat.DisableTorchFunctionSubclass():
        result = special.neg()
    assert (mode.seen, len(other.seen), type(result)) == ([], 1, torch.Tensor)


def test_dispatch_modes_and_schemas():
    tensor = torch.ones(1)
    with Operators() as mode:
        tensor.add_(1)
        with compat.DisableTorchDispatch():
            tensor.neg()
    (operator,) = mode.seen
    assert isinstance(operator, compat.OpOverload) and compat.schema_of(operator).arguments[0].alias_info.is_write
    assert not hasattr(Operators.__torch_dispatch__, "__wrapped__")


def test_disabling_autocast():
    with torch.autocast("cpu"), compat.DisableAutocast():
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.float32


def test_the_stack_of_function_modes():
    with Calls() as mode:
        assert compat.function_mode_count() == 1 and compat.function_mode_at(0) is mode
        assert compat.pop_function_mode() is mode
        torch.ones(1)
        compat.push_function_mode(mode)
    assert mode.seen == []


def test_a_wrapper_subclass_has_a_shape_and_no_memory():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    tensor = compat.make_wrapper_subclass(Hollow, (1 << 40, 2), (1, 1 << 40), dtype=torch.half, device="cpu")
    assert (type(tensor), tensor.shape, tensor.stride()) == (Hollow, (1 << 40, 2), (1, 1 << 40))
    assert not isinstance(tensor, nn.Parameter)
    setattr(tensor, compat.IS_PARAMETER, True)
    assert isinstance(tensor, nn.Parameter)


def test_parameters_are_made_through_make_subclass():
    make = getattr(torch.Tensor, compat.MAKE_SUBCLASS)
    with mock.patch.object(torch.Tensor, compat.MAKE_SUBCLASS, staticmethod(spy := mock.Mock(wraps=make))):
        nn.Parameter(torch.ones(1))
    assert spy.called


def test_swapping_leaves_old_graphs_with_the_old_contents():
    leaf = torch.ones(1, requires_grad=True)
    tensor = leaf * 2
    loss = tensor.square().sum()
    compat.swap_tensor_impl(tensor, torch.zeros(3))
    loss.backward()
    assert (tensor.tolist(), tensor.grad_fn, leaf.grad.item()) == ([0, 0, 0], None, 8)


def test_views_versions_and_storages():
    base = torch.ones(4)
    storage = base.untyped_storage()
    before = compat.storage_use_count(storage)
    view = base[1:].add_(1)
    assert compat.is_alias(view, base) and not compat.is_alias(base.clone(), base) and compat.base_of(view) is base
    assert (compat.version_of(base), compat.version_of(base.data)) == (1, 0)
    assert compat.storage_id(view) == compat.storage_key(storage) and compat.storage_id(base.to_sparse()) == 0
    assert (before, compat.storage_use_count(storage)) == (2, 3)


@pytest.mark.parametrize("user", [lambda t: None, lambda t: t.square(), lambda t: t[:1]], ids=["none", "graph", "view"])
def test_reference_counts_tell_whether_python_holds_a_tensor(user):
    tensor = torch.ones(2, requires_grad=True) * 2
    ref, made = RefTable().add(tensor, 0, 0, 0), user(tensor)
    assert is_held(ref) and (compat.tensor_use_count(tensor) > 1) == (made is not None)
    del tensor
    assert not is_held(ref)


def test_a_parameters_reference_count_grows_when_it_is_kept():
    layer = nn.Linear(1, 1)
    before, kept = sys.getrefcount(layer.weight), [layer.weight]
    after = sys.getrefcount(layer.weight)
    assert after == before + len(kept)


def test_foreach_functions():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(1)]
    assert [norm.item() for norm in compat.foreach_norm(tensors, 2)] == [5, 1]
    compat.foreach_zero(tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_assigning_data_calls_the_type_check():
    target = torch.ones(1)
    with Calls() as mode:
        target.data = torch.zeros(1)
    assert hasattr(torch.ops.aten, compat.DATA_TYPE_CHECK) and mode.seen
    assert compat.check_data_type(target, target) and not compat.check_data_type(target, target.to("meta"))


class Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        Probe.seen = compat.function_of(ctx), compat.is_forward_ad_enabled()
        return inputs.clone()


def test_autograd_functions():
    Probe.apply(torch.ones(1))
    assert Probe.seen == (Probe, False) and compat.is_forward_ad_enabled()
    assert torch.autograd.Function.__mro__[1] is compat.FunctionBase


def test_a_checkpoint_shows_in_the_saved_tensors_hooks():
    found = []
    checkpoint(lambda x: found.append(compat.saved_tensors_hooks()) or x * x, torch.ones(1), use_reentrant=False)
    assert found[0] is not None and compat.saved_tensors_hooks() is None
    assert compat.CheckpointInputSaver is None or issubclass(compat.CheckpointInputSaver, torch.autograd.Function)


def test_functorch_transforms_are_noticed():
    found = []
    torch.vmap(lambda x: found.append(compat.in_functorch_transform()) or x)(torch.ones(2))
    assert found == [True] and not compat.in_functorch_transform()


def test_backward_from_an_edge_outlives_the_tensor():
    leaf = torch.ones(2, requires_grad=True)
    edge, ref = torch.autograd.graph.get_gradient_edge(tensor := leaf * 3), weakref.ref(tensor)
    del tensor
    gc.collect()
    compat.run_backward((edge,), (torch.ones(2),))
    assert ref() is None and leaf.grad.tolist() == [3, 3]


def test_a_modules_own_tables_and_hooks():
    module = nn.Sequential(norm := nn.BatchNorm1d(1))
    assert compat.own_parameters(norm) is vars(norm)[compat.PARAMETERS] and "weight" in compat.own_parameters(norm)
    assert compat.own_buffers(norm) is vars(norm)[compat.BUFFERS] and "running_mean" in compat.own_buffers(norm)
    assert compat.own_modules(module) == {"0": norm}
    norm.register_forward_hook(print), norm.register_forward_pre_hook(repr)
    assert compat.forward_hooks_of(norm) == [repr, print]


def test_gradient_hooks():
    parameter = nn.Parameter(torch.ones(1))
    assert not any(compat.grad_hooks_of(parameter))
    parameter.register_hook(torch.neg), parameter.register_post_accumulate_grad_hook(torch.abs)
    assert [list(getattr(parameter, name).values()) for name in compat.GRAD_HOOKS] == [[torch.neg], [torch.abs]]


def compile_something():
    graphs, layer = [], nn.Linear(1, 1)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def skipped(x):
        return x + 1

    assert compat.call_attribute(layer) == "forward"
    compat.never_compile(skipped.__code__)
    compiled = torch.compile(lambda x: x * 2, backend=backend)
    stance = compat.swap_stance(compat.EAGER_STANCE)
    compiled(torch.ones(1))
    compat.swap_stance(stance)
    torch.compile(skipped, backend=backend)(torch.ones(1))
    assert graphs == []
    compiled(torch.ones(1))
    assert len(graphs) == 1
    assert compat.is_compiled_function(compiled) and not compat.is_compiled_function(skipped)
    layer.compile(backend=backend)
    setattr(layer, compat.call_attribute(layer), lambda: "replaced")
    assert layer() == "replaced"


def test_the_compiler():
    launch(1, compile_something, limit=120)


def test_an_optimizers_hooks_and_its_flag_for_schedulers(recwarn):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(repr), optimizer.register_step_post_hook(print)
    with register_optimizer_step_pre_hook(id), register_optimizer_step_post_hook(hash):
        found = [[hook for hooks in side for hook in hooks.values()] for side in compat.step_hooks(optimizer)]
    assert (found[0][-2:], found[1][0], found[1][-1]) == ([id, repr], print, hash)
    compat.mark_stepped(optimizer)
    scheduler.step()
    assert not recwarn.list


def process_groups():
    compat.default_store().clone().set("key", "value")
    assert compat.default_store().get("key") == b"value"
    assert compat.group_counter(compat.group_counter() + 100) >= 100
    group = dist.new_group()
    assert int(group.group_name) >= 100
    with compat.nccl_group_call(group, torch.device("cpu")):
        dist.barrier(group)


def test_process_groups():
    launch(1, process_groups, limit=60)


def test_the_index_entry_of_a_distributed_checkpoint():
    info = copy.copy(compat.dcp_storage_info("file", 1, 2))
    assert (info.relative_path, info.offset, info.length) == ("file", 1, 2)


def test_another_thread_can_join_the_profiler():
    def on_a_thread(*steps):
        found = []
        thread = threading.Thread(target=lambda: [found.append(step()) for step in steps])
        thread.start()
        thread.join()
        return found

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert compat.is_profiling()
        found = on_a_thread(compat.is_profiling, compat.export_profiler_state(), compat.is_profiling, torch.ones(1).sin)
    assert (found[0], found[2]) == (False, True) and "aten::sin" in [event.name for event in profiler.events()]
    assert on_a_thread(compat.export_profiler_state(), compat.is_profiling)[1] is False


def test_autocast_converts_with_to_copy():
    seen = []

    class Listening(compat.EagerDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with torch.autocast("cpu"), Listening():
        torch.ones(1, 1) @ torch.ones(1, 1)
    assert seen.count(compat.to_copy) == 2


def test_an_unsafe_view_of_a_leaf_shares_its_memory_and_may_be_changed():
    leaf = torch.ones(2, 3).t().requires_grad_()
    view = compat.unsafe_view(leaf, leaf.shape)
    assert (view.data_ptr(), view.stride()) == (leaf.data_ptr(), leaf.stride())
    leaf.data = torch.empty_like(leaf)
    view.mul_(3).sum().backward()
    assert view.unique().tolist() == leaf.grad.unique().tolist() == [3]


def test_save_opens_its_file_with_this_class(tmp_path, monkeypatch):
    plain, opened = getattr(torch.serialization, compat.FILE_WRITER), []
    monkeypatch.setattr(torch.serialization, compat.FILE_WRITER, lambda name: opened.append(name) or plain(name))
    torch.save(1, path := str(tmp_path / "file.pt"))
    assert opened == [path]


def test_only_a_constructed_optimizer_has_state_dict_hooks():
    assert compat.has_state_dict_hooks(torch.optim.SGD([torch.ones(1)]))
    assert not compat.has_state_dict_hooks(object.__new__(torch.optim.SGD))


def test_the_settings_of_a_compiled_function():
    def double(x):
        return x * 2

    layer, limit = nn.Linear(1, 1), torch._dynamo.config.recompile_limit
    for source in (double, layer.forward):
        compiled = torch.compile(source, backend="eager")
        assert compat.compiled_source(compiled) == source
    compiler = compat.compiler_of(compiled)
    assert compat.compiler_of(compiler(double)) is compiler and not compat.uses_cuda_graphs(compiler)
    assert compat.compiler_of(double) is compat.compiler_of(torch.compiler.disable(double)) is None
    assert compat.uses_cuda_graphs(compat.compiler_of(torch.compile(double, backend="cudagraphs")))
    with compat.more_recompilations(3):
        assert torch._dynamo.config.recompile_limit == 3 * limit


def test_backward_passes_are_noticed():
    leaf, seen = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _: seen.append(compat.is_in_backward()))
    with mock.patch.object(*compat.before_accumulating(lambda: seen.append("before"))):
        torch.autograd.grad(leaf.sum(), leaf)
        leaf.sum().backward()
    assert seen == [True, "before", True] and not compat.is_in_backward()


def test_is_left_aligned():
    rows = torch.zeros(1, 2, 4)
    assert compat.is_left_aligned(rows, torch.tensor([[True, False]]))
    assert not compat.is_left_aligned(rows, torch.tensor([[False, True]]))


def test_global_forward_hooks():
    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(print), hooks.register_module_forward_hook(repr):
        assert compat.global_forward_hooks() == [print, repr]


def test_fake_tensors_still_work_after_a_thread_that_used_them_has_ended():
    def use():
        with FakeTensorMode():
            return torch.ones(2).add(1).shape

    compat.own_fake_device_guard()
    (thread := threading.Thread(target=use)).start()
    thread.join()
    assert use() == (2,)


def test_a_version_can_be_set():
    compat.set_version(tensor := torch.ones(1).add_(1), 0)
    assert compat.version_of(tensor) == 0


def test_a_grad_scaler_unscales_with_one_call():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(weight.sum()).backward()
    with mock.patch.object(torch, compat.UNSCALE) as unscale:
        scaler.unscale_(torch.optim.SGD([weight]))
    unscale.assert_called_once_with([weight.grad], torch.tensor(0.0), torch.tensor(0.25))
