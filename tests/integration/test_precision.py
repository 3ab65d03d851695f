"""Half precision through the Trainer: master weights, the loss scale and overflow."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_pp import PipelineError
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, regression
from tests.utils.precision import PRECISIONS, Plain, check, exact_weights, matches_plain, pairwise, seeded, train
from tests.utils.training import assert_same, fit, loader, make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

COVER = pairwise(
    precision=PRECISIONS,
    sharding_stage=[0, 1, 2],
    pipeline_parallel_size=[1, 2, 4],
    sharding_layout=["flat", "parameter"],
    release_grads=[False, True],
    offload_optimizer=[False, True],
    activation_checkpointing=[False, True],
)


def describe(setting):
    """Such as `16-true-2-4-flat-release_grads`: the values, with a switch named if it is on."""
    return "-".join(name if value is True else str(value) for name, value in setting.items() if value is not False)


@pytest.mark.parametrize("setting", COVER, ids=describe)
def test_pairwise_cover_of_the_options(setting):
    options = dict(setting)
    precision, replicas = options.pop("precision"), 4 // options["pipeline_parallel_size"]
    for plain in launch(4, matches_plain, Stack, regression(5 * replicas), options, precision, accumulate=2):
        assert plain.updates >= 2


@pytest.mark.parametrize(("precision", "stage"), [("16-true", 2), ("bf16-true", 1), ("bf16-mixed", 2), ("16-mixed", 1)])
@pytest.mark.parametrize("schedule", ["gpipe", "interleaved", "zero_bubble", "zero_bubble_v"])
def test_half_precision_under_every_schedule(schedule, precision, stage):
    options = {"pipeline_parallel_size": 2, "schedule": schedule, "sharding_stage": stage, "num_microbatches": 4}
    launch(4, matches_plain, Stack, regression(8), options, precision)


class Watched(Stack):
    def __init__(self):
        super().__init__()
        self.scales, self.logged, self.rates = [], [], []

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer):
        self.log("scale", self.trainer.strategy.loss_scale)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, *args):
        self.logged.append(self.trainer.callback_metrics["scale"].item())


class Spiking(Watched):
    """Where a target is 7, the gradient of the first layer's bias overflows, and no other."""

    def training_step(self, batch, batch_idx):
        spike = self.first.bias.float().sum() * ((batch[1] == 7).sum().float() * 1e36)
        return F.mse_loss(self(batch[0]).float(), batch[1].float()) / 16 + spike


def _overflow(precision, size, stage):
    replicas = 4 // size
    batches = regression(9 * replicas)
    # Five in a row also set off the search for the cause, which must not disturb the steps that follow.
    for step in range(1, 6):
        batches[step * replicas + 1][1][-1, 0] = 7
    options = {"pipeline_parallel_size": size, "sharding_stage": stage}
    trainer, plain = check(Spiking, batches, options, precision)
    model = trainer.lightning_module
    assert model.logged == plain.scales == [2.0**power for power in (16, 16, 15, 14, 13, 12, 11, 11, 11)]
    assert model.rates == [0.01 * 0.5**step for step in range(9)]


@pytest.mark.parametrize(
    ("precision", "size", "stage"), [("16-true", 2, 2), ("16-true", 1, 1), ("16-mixed", 2, 1), ("16-mixed", 1, 2)]
)
def test_overflow_on_one_rank_skips_the_step_on_all(precision, size, stage):
    launch(4, _overflow, precision, size, stage)


def _like_stock(precision):
    results = []
    for ours in (True, False):
        scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=2) if precision == "16-mixed" else None
        flags = {"plugins": [MixedPrecision(precision, "cpu", scaler)], "gradient_clip_val": 0.5}
        options = {"pipeline_parallel_size": 1, "sharding_stage": 2}
        trainer = make_trainer(options, **flags) if ours else make_trainer(strategy="ddp", **flags)
        trainer.fit(model := seeded(Stack), loader(regression(20), dist.get_rank(), 2))
        results.append((model.state_dict(), scaler and scaler.state_dict()))
    assert_same(results[0][0], results[1][0], seeded(Stack).state_dict())
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.torch_versions
def test_mixed_precision_and_a_users_scaler_behave_as_under_ddp(precision):
    launch(2, _like_stock, precision)


class Broken(Stack):
    def __init__(self, where):
        super().__init__()
        self.where = where
        if where == "block":
            self.layers[1].up.weight.data.fill_(float("nan"))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.where == "gradient":
            return loss + (self.head.bias * 0).sqrt().sum()
        return loss * float("nan") if self.where == "loss" else loss


V_SHAPED = {"schedule": "zero_bubble_v", "split_points": ["layers.1", "layers.2", "layers.3"]}
FAULTS = [
    ("block", {"pipeline_parallel_size": 1}, "the output of `layers.1`"),
    ("block", {"pipeline_parallel_size": 2, **V_SHAPED}, "the output of `layers.1` on rank 1"),
    ("loss", {"pipeline_parallel_size": 2}, "but the loss computed from them is not"),
    ("gradient", {"pipeline_parallel_size": 1, "sharding_stage": 2}, "that of `head.bias`"),
]


def _diverge(where, options):
    train(lambda: Broken(where), regression(80, rows=2), options, "16-true")


@pytest.mark.parametrize(("where", "options", "place"), FAULTS)
def test_a_loss_that_stays_nan_says_where_it_arose(where, options, place):
    for failure in launch(2, _diverge, where, options, may_fail=True, limit=60):
        assert failure.kind == PipelineError.__name__, failure.traceback
        assert place in failure.message


class Positional(Residual):
    def forward(self, x):
        angles = torch.arange(8, dtype=torch.float32).sin()
        return super().forward(x * torch.full((8,), 0.7) + angles.to(x.dtype))


class Making(Stack):
    def __init__(self):
        super().__init__(layer=Positional)
        self.seen = set()

    def training_step(self, batch, batch_idx):
        before, explicit = torch.ones(2), torch.ones(2, dtype=torch.float32)
        output = self(batch[0])
        made = {"batch": batch[0], "before": before, "after": torch.zeros(1), "explicit": explicit, "output": output}
        self.seen |= {(name, tensor.dtype) for name, tensor in made.items()}
        return F.mse_loss(output * explicit, batch[1].float()) / 16

    def on_before_optimizer_step(self, optimizer):
        self.seen.add(("hook", torch.ones(1).dtype))


def _made_tensors(precision, size, recompute):
    stock = make_trainer(strategy="ddp", precision=precision)
    stock.fit(seeded(Making), loader(regression(1)))
    options = {"pipeline_parallel_size": size, "activation_checkpointing": recompute}
    trainer, _ = check(Making, regression(6), options, precision)
    assert trainer.lightning_module.seen == stock.lightning_module.seen
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(("size", "recompute"), [(2, False), (2, True), (1, True)])
@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
def test_tensors_made_in_a_half_step_are_as_under_stock_lightning(precision, size, recompute):
    launch(2, _made_tensors, precision, size, recompute)


class WideNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


def widen_norms(model):
    for layer in model.layers:
        layer.norm.float()


class Blended(Stack):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.norm = WideNorm(8)

    def on_fit_start(self):
        widen_norms(self)


class HalfByHand(Blended):
    def __init__(self):
        super().__init__()
        widen_norms(self.bfloat16())

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0].bfloat16()).float(), batch[1])


def _blended(size, stage, layout):
    options = {"pipeline_parallel_size": size, "sharding_stage": stage, "sharding_layout": layout}
    trainer, _ = check(Blended, regression(12), options, "bf16-true", recast=widen_norms)
    dtypes = {name: value.dtype for name, value in weights(trainer).items()}
    assert dtypes == {name: torch.float32 if "norm" in name else torch.bfloat16 for name in dtypes}
    check(HalfByHand, regression(12), options)


@pytest.mark.parametrize(("size", "stage", "layout"), [(1, 2, "flat"), (2, 1, "parameter"), (2, 2, "flat")])
@pytest.mark.torch_versions
def test_fp32_parameters_among_half_ones(size, stage, layout):
    launch(4, _blended, size, stage, layout)


class Creeping(pl.LightningModule):
    """Every weight starts at 1, and its gradient is the mean of the rows."""

    def __init__(self, rate=2.0**-10):
        super().__init__()
        self.rate = rate
        self.layers = nn.ModuleList(nn.Linear(16, 1, bias=False) for _ in range(2))
        for layer in self.layers:
            nn.init.ones_(layer.weight)

    def training_step(self, batch, batch_idx):
        return sum(layer(batch[0]).float().mean() for layer in self.layers)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


def slopes(*values):
    return [(torch.tensor(value).reshape(-1, 1).expand(-1, 16),) for value in values]


def _small_updates(size, grad_dtype):
    # A step is 2**-14, an eighth of the gap between 1 and the fp16 value below it.
    options = {"pipeline_parallel_size": size, "sharding_stage": 2, "grad_dtype": grad_dtype}
    model = Creeping()
    for count in range(1, 5):  # Each fit alone is too short to change a weight.
        trainer = fit(model, slopes([2.0**-4] * 2) * (4 // size), options, precision="16-true")
        assert all((value == 1 - count * 2.0**-13).all() for value in exact_weights(trainer).values())
    assert all((value == 1 - 2.0**-11).all() for value in weights(trainer).values())


@pytest.mark.parametrize(("size", "grad_dtype"), [(1, None), (1, "fp16"), (2, None)])
def test_updates_below_the_resolution_of_fp16_add_up_also_over_several_fits(size, grad_dtype):
    launch(2, _small_updates, size, grad_dtype)


def _refit(second):
    batches = regression(4)
    trainer = train(Stack, batches, {"pipeline_parallel_size": 2}, "bf16-true")
    model = trainer.lightning_module
    trainer = fit(model, batches, {"num_microbatches": 2, **second}, precision="bf16-true")
    plain = Plain(seeded(Stack), "bf16-true").fit(batches, 2, 1)
    initial = plain.weights()
    plain.fit(batches, 2, trainer.strategy.data_parallel_size)
    assert_same(exact_weights(trainer), plain.weights(), initial)


@pytest.mark.parametrize(
    "second",
    [{"pipeline_parallel_size": 2}, {"pipeline_parallel_size": 1, "sharding_stage": 2}],
    ids=["same layout", "another layout"],
)
def test_a_second_fit_keeps_the_master_weights(second):
    launch(2, _refit, second)


SMALL = 2.0**-14
REPLICAS, MICROBATCHES = ([0.25] * 2, [SMALL] * 2), ([0.25, SMALL],) * 2
SUMS = {
    "replicas": ({}, "32-true", REPLICAS, 0.25 + SMALL),
    "replicas, fp16 reduction": ({"all_reduce_dtype": "fp16"}, "32-true", REPLICAS, 0.25),
    "replicas, fp16 gradients": ({"grad_dtype": "fp16"}, "16-true", REPLICAS, 0.25),
    "replicas, fp16 gradients, fp32 reduction": (
        {"grad_dtype": "fp16", "all_reduce_dtype": "fp32"},
        "16-true",
        REPLICAS,
        0.25,
    ),
    "micro-batches": ({"num_microbatches": 2}, "16-true", MICROBATCHES, 0.25 + SMALL),
    "micro-batches, fp16 gradients": ({"num_microbatches": 2, "grad_dtype": "fp16"}, "16-true", MICROBATCHES, 0.25),
}


def _lost_sums(options, precision, data, expected):
    trainer = fit(Creeping(rate=2.0), slopes(*data), {"pipeline_parallel_size": 1, **options}, precision=precision)
    assert all((value == 1 - expected).all() for value in exact_weights(trainer).values())


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_fp16_loses_and_fp32_keeps(name):
    launch(2, _lost_sums, *SUMS[name])
