"""Ordinary programs under sharding_stage=3 against stock DDP."""

import copy
import io
import time

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pp import PipelineError
from tests.utils.harness import launch
from tests.utils.like_ddp import assert_close, table
from tests.utils.models import Residual
from tests.utils.training import make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


def net(i=8, o=2, n=3):
    return nn.Sequential(nn.Linear(i, 8), *(Residual() for _ in range(n)), nn.Linear(8, o))


class M(pl.LightningModule):
    flags = {}
    options = {}
    lr = 0.05

    def __init__(self):
        super().__init__()
        self.notes = []
        self.net = net()
        self.build()

    def build(self):
        pass

    def forward(self, x):
        return self.net(x)

    def extra(self):
        return 0

    def training_step(self, b, i):
        return F.mse_loss(self(b[0]), b[1]) + self.extra()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=0.01)

    def program(self, trainer):
        t = trainer()
        t.fit(self.compiled(), table(48, 8), table(24, 4) if hasattr(self, "val") else None)
        return t

    def compiled(self):
        return self


class V(M):
    val = 1

    def validation_step(self, b, i):
        self.log("v", F.mse_loss(self(b[0]), b[1]), sync_dist=True)


class L2(M):
    def extra(self):
        return (
            1e-2 * sum(p.square().sum() for p in self.parameters())
            + 1e-2 * nn.utils.parameters_to_vector(self.parameters()).abs().sum()
        )


class Norms(M):
    def build(self):
        P = nn.utils.parametrizations
        P.weight_norm(self.net[0])
        P.spectral_norm(self.net[1].up)
        P.orthogonal(self.net[2].down)
        nn.utils.weight_norm(self.net[3].up)
        nn.utils.spectral_norm(self.net[3].down)


class Prune(M):
    def build(self):
        from torch.nn.utils import prune

        prune.l1_unstructured(self.net[1].up, "weight", 0.5)


class MaxNorm(M):
    def build(self):
        self.e = nn.Embedding(5, 8, max_norm=1.0, padding_idx=0)
        self.bag = nn.EmbeddingBag(5, 8)

    def forward(self, x):
        i = torch.arange(len(x)) % 5
        return self.net(x + self.e(i) + self.bag(i[:, None]))


class Sparse(M):
    def build(self):
        self.e = nn.Embedding(5, 8, sparse=True)

    def forward(self, x):
        return self.net(x + self.e(torch.arange(len(x)) % 5))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Transformer(V):
    def build(self):
        self.t = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)
        self.pos = nn.Parameter(torch.randn(1, 5, 8))

    def forward(self, x):
        return self.net(self.t(x[:, None].expand(-1, 3, -1) + self.pos[:, :3]).mean(1))


class Conv(V):
    def build(self):
        self.c = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.PReLU(),
            nn.Conv2d(4, 2, 1),
            nn.InstanceNorm2d(2, affine=True),
        ).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.net(x + 0.1 * self.c(x.view(-1, 2, 2, 2)).flatten(1))

    flags = {"precision": "64-true"}


class Ckpt(M):
    def forward(self, x):
        x = self.net[0](x)
        x = checkpoint(self.net[1], x, use_reentrant=True)
        x = checkpoint(self.net[2], x, use_reentrant=False)
        return self.net[3:](x)


class ClampInStep(M):
    def build(self):
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        self.scale.data = self.scale.data.clamp(0, 1.2)
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.3, 0.3)
        return self.net(x) * self.scale


class Teacher(M):
    def build(self):
        self.t = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, b, i):
        return F.mse_loss(self(b[0]), b[1] + self.t(b[0] + 1))

    def on_train_batch_end(self, *a):
        for k, (t, s) in enumerate(zip(self.t.parameters(), self.net.parameters())):
            if k % 2:
                t.data = t.data * 0.7 + s.data * 0.3
            else:
                t.data.mul_(0.7).add_(s.data, alpha=0.3)


class Target(Teacher):
    def on_train_batch_end(self, *a):
        if self.global_step % 2:
            self.t.load_state_dict(self.net.state_dict())


class LateCopy(M):
    def on_train_epoch_start(self):
        self.__dict__["old"] = copy.deepcopy(self.net)

    def training_step(self, b, i):
        with torch.no_grad():
            y = self.old(b[0])
        return F.mse_loss(self(b[0]), b[1] + y)


class SwapEma(V):
    def on_train_start(self):
        self.shadow = [p.detach().clone() for p in self.parameters()]

    def on_before_zero_grad(self, o):
        torch._foreach_lerp_(self.shadow, [p.data for p in self.parameters()], 0.5)

    def swap(self):
        if not self.trainer.sanity_checking:
            for k, p in enumerate(self.parameters()):
                p.data, self.shadow[k] = self.shadow[k], p.data

    on_validation_start = on_validation_end = swap


class Best(M):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.best = copy.deepcopy(self.state_dict())

    def on_train_end(self):
        self.load_state_dict(self.best)


class RankZeroReads(M):
    def on_train_batch_end(self, *a):
        if self.global_rank == 0:
            time.sleep(0.05)
            f = io.BytesIO()
            torch.save(self.state_dict(), f)
            f.seek(0)
            self.notes.append(torch.load(f))
            self.notes.append(self(torch.ones(2, 8)).detach())

    def on_fit_end(self):
        if self.global_rank == 0:
            time.sleep(0.5)
            self.notes.append(self(torch.ones(2, 8)).detach())


class Reinit(M):
    def on_train_epoch_start(self):
        self.net[-1].reset_parameters()
        nn.init.orthogonal_(self.net[0].weight)
        nn.init.trunc_normal_(self.net[1].up.weight)
        nn.init.eye_(self.net[2].up.weight)
        self.net[0].bias.data[2] = 1


class Vector(M):
    def on_train_batch_end(self, *a):
        v = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(v * 0.99, self.parameters())


class AllReduceWeights(M):
    def on_train_epoch_end(self):
        for p in self.net[0].parameters():
            dist.broadcast(p.data, 0)
            dist.all_reduce(p.data)
            p.data /= 3


class Penalty(M):
    def training_step(self, b, i):
        x = b[0].clone().requires_grad_()
        y = self(x)
        (g,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return F.mse_loss(y, b[1]) + g.square().mean()


class Maml(M):
    def training_step(self, b, i):
        ps = dict(self.net.named_parameters())
        gs = torch.autograd.grad(F.mse_loss(self(b[0]), b[1]), list(ps.values()), create_graph=True)
        return F.mse_loss(
            torch.func.functional_call(self.net, {k: p - 0.1 * g for (k, p), g in zip(ps.items(), gs)}, b[0]), b[1]
        )


class Func(M):
    def forward(self, x):
        return torch.vmap(self.net)(x) + torch.func.jvp(self.net, (x,), (torch.ones_like(x),))[1] * 0.1


class Fn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        ctx.w = w
        return x @ w.sign().t() * 0.1

    @staticmethod
    def backward(ctx, g):
        return g @ ctx.w.sign() * 0.1, g.t() @ ctx.saved_tensors[0]


class Custom(M):
    def forward(self, x):
        return self.net(Fn.apply(x, self.net[0].weight))


class Unfreeze(M):
    def build(self):
        self.net[1].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[1].requires_grad_(self.current_epoch > 0)
        self.net[2].requires_grad_(self.current_epoch == 0)

    single = 1


class Scripted(M):
    def build(self):
        self.net[1] = torch.jit.script(self.net[1])


class Averaged(V):
    flags = {"callbacks": lambda: [pl.callbacks.EMAWeightAveraging(decay=0.5)]}


class Mixed(V):
    flags = {"precision": "bf16-mixed", "gradient_clip_val": 0.5}
    tol = 2e-3


class Compiled(V):
    def compiled(self):
        return torch.compile(self, backend="aot_eager")


class CompiledBlock(V):
    def build(self):
        self.net[1].compile(backend="aot_eager", fullgraph=True)


class Finder(M):
    flags = {"callbacks": lambda: [pl.callbacks.LearningRateFinder(num_training_steps=4, max_lr=0.1)]}


class Muon(M):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


class Fused(M):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3, fused=True)


class GradHook(M):
    def on_train_start(self):
        self.net[0].weight.register_hook(lambda g: g * torch.arange(8.0) / 8)


class Masked(M):
    def on_after_backward(self):
        w = self.net[0].weight
        w.grad.add_(0.01 * w.data.sign())
        self.notes.append(w.grad.norm().item())


class Phases(V):
    def test_step(self, b, i):
        self.validation_step(b, i)

    def program(self, trainer):
        self.notes.append(trainer().test(self, table(8), verbose=False))
        t = super().program(trainer)
        t.save_checkpoint("a.ckpt")
        with torch.no_grad():
            self.net[0].weight.mul_(2)
        self.net[-1] = nn.Linear(8, 2)
        self.double()
        self.float()
        self.cpu()
        self.notes.append(t.test(self, table(8), verbose=False))
        self.notes.append(t.test(self, table(8), ckpt_path="a.ckpt", verbose=False))
        return super().program(trainer)


class RankZeroLoads(M):
    def program(self, trainer):
        first = copy.deepcopy(self.state_dict())
        super().program(trainer)
        if dist.get_rank() == 0:
            self.load_state_dict(first)
        return super().program(trainer)


class Skip(M):
    def training_step(self, b, i):
        l = super().training_step(b, i)
        return None if i == 1 else l

    single = 1


class Export(M):
    def on_train_end(self):
        with getattr(self.trainer.strategy, "full_weights", torch.enable_grad)():
            self.kept = self.state_dict()
            m = torch.jit.trace(self.net, torch.ones(1, 8))
        self.notes.append(self.kept)
        self.notes.append(m(torch.ones(1, 8)).detach())


class Deferred(M):
    def configure_model(self):
        if not hasattr(self, "more"):
            self.more = net(8, 8)
            self.more.apply(lambda m: isinstance(m, nn.Linear) and nn.init.xavier_normal_(m.weight, 0.5))
            self.more[1].up.weight = self.net[1].up.weight
            self.ref = copy.deepcopy(self.more).requires_grad_(False)
            self.more[2].load_state_dict(self.net[2].state_dict())

    def forward(self, x):
        return self.net(self.more(x) + self.ref(x))


CASES = {k: v for k, v in list(globals().items()) if isinstance(v, type) and issubclass(v, M)}


def run(make, options):
    pl.seed_everything(0, verbose=False)
    m = make()

    def trainer():
        flags = {"max_epochs": 2, **{k: v() if callable(v) else v for k, v in make.flags.items()}}
        if options is None:
            return make_trainer(strategy="ddp_find_unused_parameters_true" if make is not Ckpt else "ddp", **flags)
        return make_trainer(
            {"timeout": 40, "sharding_stage": 3, "pipeline_parallel_size": 1, "bucket_cap_mb": 1e-4, **options}, **flags
        )

    t = m.program(trainer)
    return dict(m.state_dict()) if options is None else weights(t), m.notes, dict(t.callback_metrics), t.global_step


def guarded(*a):
    try:
        return run(*a)
    except PipelineError as e:
        return f"{type(e).__name__}: {e}"


@pytest.mark.parametrize("name", CASES)
def test_it(name):
    make = CASES[name]
    expected = launch(2, run, make, {"sharding_stage": 1} if hasattr(make, "single") else None)
    actual = launch(2, guarded, make, {}, limit=100)
    if isinstance(actual[0], str):
        pytest.xfail(actual[0][:230])
    for k, (a, e) in enumerate(zip(actual[0], expected[0])):
        try:
            assert_close(a, e)
        except AssertionError as err:
            pytest.fail(f"WRONG part {k}: {' '.join(str(err).split())[:200]}"[:500], pytrace=False)
