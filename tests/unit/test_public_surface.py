"""What users' programs, configs and checkpoints rely on. This may be added to, but nothing in it may change."""

import inspect
import pkgutil

import lightning.pytorch as pl
import pytest
import pytorch_lightning

import lightning_pp
from lightning_pp import cli
from lightning_pp.checkpoint import formats

ERRORS = ["CheckpointError", "PipelineError", "UnsupportedError"]
TRAINER_OBJECTS = "accelerator=None, parallel_devices=None, cluster_environment=None, checkpoint_io=None"
SIGNATURES = {
    "PipelineShardingStrategy": (
        "(*, pipeline_parallel_size='auto', batch_per_rank=False, rank_order='pipeline_first', "
        "num_microbatches='auto', microbatch_weight=None, "
        "overlap_accumulation='auto', schedule='auto', stages_per_rank='auto', split_points=None, sync_recv='auto', "
        "sharding_stage=1, sharding_layout='auto', sharding_group_size=None, all_reduce_dtype=None, "
        "reduce_scatter_dtype=None, grad_dtype=None, release_grads=False, offload_optimizer=False, "
        "activation_checkpointing=False, bucket_cap_mb=None, state_dict_type='full', timeout=1800.0, "
        f"process_group_backend=None, start_method='popen', {TRAINER_OBJECTS}, precision_plugin=None)"
    ),
    "PipelineShardingStrategy.full_weights": "(self, device=None)",
    "PipelineShardingStrategy.grad_norm": "(self, norm_type=2.0)",
    "PipelineShardingStrategy.record_timeline": "(self, path, step=None)",
    "check": (
        "(source, data=None, *, devices=None, precision=None, accumulate_grad_batches=None, steps=3, time_limit=600, "
        "model_class=None, data_class=None, **options)"
    ),
    "consolidate": "(source, destination, *, weights_only=True)",
    "plan": (
        "(source, data=None, *, batch=None, accelerator=None, devices=None, num_nodes=None, precision=None, "
        "accumulate_grad_batches=None, memory=None, model_class=None, data_class=None, **options)"
    ),
}


def test_exported_names():
    assert sorted(lightning_pp.__all__) == sorted([*ERRORS, *(name for name in SIGNATURES if "." not in name)])
    assert all(issubclass(getattr(lightning_pp, name), lightning_pp.PipelineError) for name in ERRORS)
    assert issubclass(lightning_pp.PipelineError, RuntimeError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"lightning_pp:{name}")).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == SIGNATURES[name]


@pytest.mark.parametrize("name", ["data_parallel_rank", "data_parallel_size", "loss_scale", "pipeline_rank"])
def test_properties(name):
    assert isinstance(getattr(lightning_pp.PipelineShardingStrategy, name), property)


def test_the_class_path_that_saved_configs_hold():
    kind = lightning_pp.PipelineShardingStrategy
    assert f"{kind.__module__}.{kind.__qualname__}" == "lightning_pp.strategy.strategy.PipelineShardingStrategy"


@pytest.mark.parametrize("package", [pl, pytorch_lightning], ids=lambda package: package.__name__)
@pytest.mark.parametrize("alias", ["pp_sharding", "pp_sharding_ddp", "pp_sharding_notebook"])
def test_the_alias(package, alias):
    assert type(package.strategies.StrategyRegistry.get(alias)) is lightning_pp.PipelineShardingStrategy


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"])
def test_schedules(name):
    assert lightning_pp.PipelineShardingStrategy(schedule=name) is not None


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("plan", "--config --model --data --batch --accelerator --precision --devices --num-nodes --memory"),
        ("check", "--config --model --data --precision --devices --strict --steps --time-limit"),
        ("consolidate", "--no-weights-only"),
    ],
)
def test_commands(command, flags, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("function", "names"),
    [("plan", "ranks idle_share fits recommended"), ("check", "agrees difference worst_parameter cutting_effect")],
)
def test_the_fields_of_results(function, names):
    result = inspect.get_annotations(getattr(lightning_pp, function), eval_str=True)["return"]
    assert set(names.split()) <= set(result.__dataclass_fields__)


def test_the_checkpoint_format():
    """The integration tests load files that format 1 wrote."""
    assert (formats.KEY, formats.VERSION, formats.MARK) == ("lightning_pp", 1, "lightning_pp.tensor:")
