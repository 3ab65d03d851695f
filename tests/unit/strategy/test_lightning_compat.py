"""What the package relies on, for each private name of Lightning's and of torchmetrics', under both packages."""

import ast
import contextlib
import importlib
import inspect
import signal
import sys
from unittest import mock

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_pp.replay.block_parts import has_inner_hooks
from lightning_pp.strategy import lightning_compat as compat
from lightning_pp.utils.patching import Patches

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_function_has_a_test():
    names = {node.name for node in ast.parse(inspect.getsource(compat)).body if hasattr(node, "name")}
    tests = ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    used = {node.attr for node in tests if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "compat"}
    assert {name for name in names if not name.startswith("_")} - used == set()


@pytest.fixture(params=compat.PACKAGES, ids=lambda package: package.__name__)
def package(request):
    return request.param


@pytest.fixture
def model(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(1, 1))
            self.probe, self.seen = lambda trainer: None, []

        def training_step(self, batch, batch_idx):
            self.seen.append(self.probe(self.trainer))
            return self.layers(batch).sum()

        def validation_step(self, batch, batch_idx):
            self.inference = torch.is_inference_mode_enabled()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return Model()


def make_trainer(model, **flags):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return compat.package_of(model).Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet, **flags)


def in_each_step(model, probe, loader=None, **flags):
    model.probe = probe
    make_trainer(model, **flags).fit(model, loader or DataLoader(torch.ones(4, 1)), DataLoader(torch.ones(1, 1)))
    return model.seen


def test_the_loops_position(model):
    def probe(trainer):
        position = compat.batch_index(trainer), compat.accumulating(trainer), compat.batches_before_validation(trainer)
        return *position, compat.batch_counts(trainer), compat.fetcher(trainer).length

    found = in_each_step(model, probe, accumulate_grad_batches=2, val_check_interval=3)
    assert found == [(0, True, 2, [4], 4), (1, False, 1, [4], 4), (2, True, 0, [4], 4), (3, False, 2, [4], 4)]


def test_which_hook_is_running(model):
    assert all(in_each_step(model, lambda trainer: compat.is_hook_call(model, "training_step")))


def test_whose_hooks_run_between_steps(model, package):
    assert in_each_step(model, compat.hooks_follow_update) == [False, False, False, True]
    assert compat.hooks_between_batches(model.trainer) == [] and compat.is_lightnings(package.Trainer)
    model.on_after_backward = lambda: None
    assert compat.hooks_between_batches(model.trainer) == ["Model.on_after_backward"]
    assert compat.overrides(model, "on_after_backward") and not compat.anyone_overrides(
        model.trainer, "on_before_backward"
    )


def test_optimizers(model):
    model.trainer = make_trainer(model)
    assert not compat.is_mock(model, compat.create_optimizers(model)[0][0])
    model.configure_optimizers = lambda: None
    assert compat.is_mock(model, compat.create_optimizers(model)[0][0])


def test_only_lightnings_wrapper_is_taken_off_an_optimizer(model, package):
    optimizer = model.configure_optimizers()
    optimizer.optimizer = model.configure_optimizers()
    assert compat.plain_optimizer(optimizer) is optimizer
    assert compat.plain_optimizer(package.core.optimizer.LightningOptimizer(optimizer.optimizer)) is optimizer.optimizer


def test_the_hooks_before_an_optimizer_step(model):
    model.trainer, calls = make_trainer(model), mock.Mock()
    model.trainer.strategy.connect(model)
    model.on_before_optimizer_step, model.configure_gradient_clipping = calls.before, calls.clip
    compat.before_optimizer_step(model.trainer.precision_plugin, model, None)
    assert [call[0] for call in calls.mock_calls] == ["before", "clip"]


def test_a_modules_trainer_and_mesh(model):
    model.trainer = trainer = make_trainer(model)
    with compat.trainer_replaced([model], "view"):
        assert model.trainer == "view"
    compat.set_device_mesh(model, "mesh")
    assert (model.trainer, model.device_mesh) == (trainer, "mesh")
    assert compat.is_lightning_module(model) and not compat.is_lightning_module(model.layers)


def test_a_batch_is_prepared_as_the_loop_does(model):
    model.on_before_batch_transfer = lambda batch, dataloader_idx: batch + 1
    found = in_each_step(model, lambda trainer: compat.prepare_batch(trainer, torch.zeros(())), precision="64-true")
    assert (found[0].item(), found[0].dtype) == (1, torch.float64)


def test_the_fetchers_iterator_can_be_wrapped(model):
    class Counting:
        taken = 0

        def __init__(self, iterator, loader):
            self.iterator = iterator

        def __next__(self):
            self.taken += 1
            return next(self.iterator)

    assert in_each_step(model, lambda trainer: compat.wrap_iterator(trainer, Counting).taken) == [0, 1, 2, 3]


def test_a_checkpoint_saves_pinned_loader_states(model):
    class Stateful(DataLoader):
        def state_dict(self):
            return {"position": "own"}

        def load_state_dict(self, state):
            pass

    def probe(trainer):
        loader = compat.fetcher(trainer).combined_loader
        with compat.pin_loader_states(loader, ["pinned"]):
            saved = trainer.fit_loop.on_save_checkpoint()["combined_loader"]
        return saved, compat.loader_states(loader)

    assert in_each_step(model, probe, Stateful(torch.ones(1, 1))) == [(["pinned"], [{"position": "own"}])]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shuffling_sampler(model, shuffle):
    loader = DataLoader(data := torch.ones(1, 1), sampler=DistributedSampler(data, 1, 0, shuffle))
    assert in_each_step(model, compat.sampler_shuffles, loader) == [shuffle]


def test_timed_validation(model):
    assert compat.has_timed_validation(make_trainer(model, val_check_interval="00:00:01:00"))
    assert not compat.has_timed_validation(make_trainer(model))


def test_inference_mode_can_be_avoided(model):
    compat.avoid_inference_mode(trainer := make_trainer(model))
    trainer.validate(model, DataLoader(torch.ones(1, 1)), verbose=False)
    assert model.inference is False


def test_signals_stay_local(model):
    trainer, signals = make_trainer(model), []
    connector, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    compat.keep_signals_local(trainer, signals.append)
    for owner, name in [(connector, "_sigterm_notifier_fn"), (loop, "_broadcast_sigterm_tensor")]:
        assert f"self.{name}" in inspect.getsource(type(owner)) and name in vars(owner)
    connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)
    connector._sigterm_notifier_fn(signal.SIGTERM, None)
    assert signals == [signal.SIGUSR1] and trainer.received_sigterm
    with mock.patch.object(type(connector), "_slurm_sigusr_handler_fn") as requeue:
        compat.save_and_requeue(trainer, signal.SIGUSR1)
    assert requeue.called


def test_finetuning_finds_parameters_by_identity(model, package):
    listed, twin = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    with compat.finetuning_by_identity(model):
        (found,) = package.callbacks.BaseFinetuning.filter_on_optimizer(torch.optim.SGD([listed]), [listed, twin])
    assert found is twin


def test_an_asynchronous_checkpoint_plugin(package, tmp_path):
    class Failing(package.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            raise OSError("full")

    plain, view = (
        package.plugins.TorchCheckpointIO(),
        compat.CheckpointIOView(package.plugins.AsyncCheckpointIO(Failing())),
    )
    assert compat.CheckpointIOView(plain).executor is None and compat.CheckpointIOView(plain).is_stock(
        "save_checkpoint"
    )
    assert view.is_stock("load_checkpoint") and not view.is_stock("save_checkpoint")
    with contextlib.suppress(OSError):  # If the thread is quick, it is raised here too.
        view.plugin.save_checkpoint({}, tmp_path / "a.ckpt")
    view.executor.submit(int).result()
    assert isinstance(view.take_error(), OSError) and view.take_error() is None
    view.plugin.teardown()


@pytest.mark.parametrize("ranges", compat.MODULE_RANGES)
def test_the_profilers_hooks_do_not_make_a_block_traced(ranges):
    with ranges(block := nn.Sequential(nn.Linear(1, 1))):
        assert block[0]._forward_hooks and not has_inner_hooks(block)
        block[0].register_forward_hook(print)
        assert has_inner_hooks(block)


def test_a_reduction_without_a_process_group_changes_nothing():
    assert compat.all_reduce(torch.tensor(2), group=None, reduce_op="mean") == 2


def test_a_metrics_value_from_the_states_of_its_batches():
    metric, states = torchmetrics.classification.BinaryF1Score(), []
    predictions, targets = torch.tensor([[1, 1, 0], [0, 0, 1]]), torch.tensor([[1, 0, 1], [1, 1, 1]])
    compute = metric.compute
    metric.compute = lambda: states.append(compat.batch_state(metric)) or compute()
    values = [metric(*pair) for pair in zip(predictions, targets, strict=True)]
    assert compat.batch_value(metric) is values[-1]
    compat.set_batch_value(metric, values[0])
    assert compat.batch_value(metric) is values[0] and compat.batch_state(metric) is None
    assert compat.compute_from(metric, states) == torchmetrics.functional.f1_score(predictions, targets, "binary")
    assert compat.compute_from(metric, states[:1]) == values[0]


def test_the_users_hooks_are_found_and_surrounded(model, package):
    seen = []

    @contextlib.contextmanager
    def around(*hook):
        seen.append(hook)
        yield

    model.on_train_epoch_end = lambda: model.log("value", 1.0)
    trainer = make_trainer(model, callbacks=[package.callbacks.LambdaCallback(on_train_end=lambda *_: None)])
    trainer.strategy.connect(model)
    hooks = compat.users_hooks(trainer)
    assert hooks == [("module", "on_train_epoch_end"), ("callbacks", "on_train_end")]
    with compat.surround_hooks(trainer, around, lambda value: value + 1):
        trainer.fit(model, DataLoader(torch.ones(2, 1)))
    assert set(hooks) < set(seen) and trainer.callback_metrics["value"] == 2


def test_an_epochs_values_are_computed_and_forgotten(model):
    def at_the_end():
        model.log("value", 1.0)
        model.seen = [compat.compute_epoch_values(model.trainer) for _ in range(2)]
        compat.forget_epoch_values(model.trainer)
        model.seen.append(compat.compute_epoch_values(model.trainer))

    model.on_train_epoch_end = at_the_end
    make_trainer(model).fit(model, DataLoader(torch.ones(2, 1)))
    assert model.seen == [False, True, False]


def test_an_evaluations_loaders_and_its_end(model):
    def note_start():
        patches.append(compat.before_loop_ends(model.trainer, lambda: model.seen.append("finish")))
        model.seen.append(compat.is_sequential(model.trainer))

    patches, model.on_validation_start = [], note_start
    model.on_validation_epoch_end = lambda: model.seen.append("end")
    (trainer := make_trainer(model)).validate(model, loader := DataLoader(torch.ones(3, 1)), verbose=False)
    assert model.seen == [True, "finish", "end"] and "on_run_end" not in vars(trainer.validate_loop)
    assert (compat.length_of(loader), compat.length_of(iter([]))) == (3, None)


def test_hooks_between_evaluation_batches(model, package):
    class Writer(package.callbacks.BasePredictionWriter):
        pass

    model.on_test_batch_end = lambda *_: None
    (trainer := make_trainer(model, callbacks=[Writer(), package.callbacks.Timer()])).strategy.connect(model)
    found = [
        compat.hooks_between_evaluation_batches(trainer, f"{name}_step") for name in ("validation", "test", "predict")
    ]
    assert found == [[], ["Model.on_test_batch_end"], ["Writer.on_predict_batch_end"]]


def test_acting_as_another_rank(model, package):
    (trainer := make_trainer(model, strategy="ddp", devices=1)).strategy.connect(model)
    on_rank_zero = package.utilities.rank_zero_only(lambda: True)
    with Patches() as patches:
        compat.act_as_rank(patches, trainer, 3, lambda: True)
        assert (trainer.global_rank, trainer.is_global_zero, on_rank_zero()) == (3, False, None)
    assert trainer.is_global_zero and on_rank_zero()


def test_a_module_from_the_compiler(model):
    plain = model.training_step
    compat.uncompile(model)
    utilities = importlib.import_module(f"{compat.package_of(model).__name__}.utilities.compile")
    assert utilities.from_compiled(torch.compile(model, backend="eager")).training_step != plain
    compat.uncompile(model)
    assert model.training_step == plain


def test_the_search_for_a_learning_rate(model, package, tmp_path):
    trainer, seen = make_trainer(model, default_root_dir=tmp_path), []

    @contextlib.contextmanager
    def around():
        seen.extend([compat.is_tuning(trainer.callbacks[0]), len(model.seen)])
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: seen.append(len(model.seen)))
            yield

    with compat.surround_lr_search(model, around):
        package.tuner.Tuner(trainer).lr_find(model, DataLoader(torch.ones(4, 1)), num_training=2, update_attr=False)
    assert seen == [True, 0, 2] and not compat.is_tuning(package.callbacks.LearningRateFinder())


def test_the_spawning_launcher(model, package):
    strategy = package.strategies.DDPStrategy(package.accelerators.CPUAccelerator())
    launcher = compat.spawning_launcher(strategy, "fork", lambda plain: plain, lambda plain: plain)
    assert type(launcher).__module__.startswith(package.__name__) and launcher.is_interactive_compatible
    for name in ("_collect_rank_zero_results", "_recover_results_in_main_process"):
        assert getattr(launcher, name)().func is getattr(type(launcher), name)
    assert compat.is_interactive() is False


def test_the_loader_of_checkpoints(model):
    state = {name: torch.ones_like(value) for name, value in model.state_dict().items()}
    with compat.surround_checkpoint_loading(
        lambda *_, **__: {"state_dict": state, "pytorch-lightning_version": "2.6.0"}
    ):
        assert type(model).load_from_checkpoint("nowhere").layers[0].weight == 1


def test_counting_manual_steps(package, model):
    def training_step(batch, batch_idx):
        trainer = model.trainer
        with compat.steps_uncounted(trainer):
            model.optimizers().step()
        model.seen.append(trainer.global_step)
        with compat.counting_step(trainer):
            model.seen.append(trainer.global_step)
        before = [dict(counts) for counts in compat.step_counts(trainer)]
        compat.pretend_step(trainer)
        model.seen.append(trainer.global_step)
        for counts, saved in zip(compat.step_counts(trainer), before, strict=True):
            counts.update(saved)

    model.automatic_optimization, model.training_step = False, training_step
    trainer = package.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, barebones=True)
    trainer.fit(model, DataLoader(torch.ones(1, 1)))
    assert [*model.seen, trainer.global_step] == [0, 0, 2, 1]


def test_the_trainers_own_loading_is_told_from_a_hooks(model, tmp_path):
    (first := make_trainer(model)).strategy.connect(model)
    first.save_checkpoint(tmp_path / "first.ckpt")
    trainer, seen = make_trainer(model), []
    model.on_load_checkpoint = lambda loaded: seen.extend(compat.is_restoring(trainer, c) for c in (loaded, {**loaded}))
    trainer.validate(model, DataLoader(torch.ones(2, 1)), ckpt_path=tmp_path / "first.ckpt", verbose=False)
    assert seen == [True, False]
