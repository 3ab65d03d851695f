"""Ordinary manual-optimization programs against stock Lightning."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp import PipelineError
from tests.utils.harness import launch
from tests.utils.like_ddp import assert_close, table
from tests.utils.models import Residual
from tests.utils.training import make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


def net(i, o, n=2, norm=False):
    return nn.Sequential(
        nn.Linear(i, 8), *(Residual() for _ in range(n)), *([nn.BatchNorm1d(8)] if norm else []), nn.Linear(8, o)
    )


def sgd(p, lr=0.05):
    return torch.optim.SGD(p, lr, momentum=0.9, weight_decay=0.01)


def adam(p):
    return torch.optim.Adam(p, 0.01, eps=1e-3)


class One(pl.LightningModule):
    flags = {}

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.notes = []
        self.build()

    def build(self):
        self.net = net(8, 2, 4)

    def loss(self, b):
        return F.mse_loss(self.net(b[0]), b[1])

    def configure_optimizers(self):
        return sgd(self.parameters())

    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        l = self.loss(b)
        self.manual_backward(l)
        o.step()
        self.log("l", l, on_epoch=True)


class Sam(One):
    def training_step(self, b, i):
        o = self.optimizers()
        self.manual_backward(self.loss(b))
        with torch.no_grad():
            n = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            es = [p.grad * 0.05 / n for p in self.parameters()]
            for p, e in zip(self.parameters(), es):
                p.add_(e)
        o.zero_grad()
        self.manual_backward(self.loss(b))
        with torch.no_grad():
            for p, e in zip(self.parameters(), es):
                p.sub_(e)
        o.step()
        o.zero_grad()


class TorchClip(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.manual_backward(self.loss(b))
        n = nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        self.log("n", n)
        self.notes.append(n.item())
        o.step()


class SkipBig(One):
    def training_step(self, b, i):
        o = self.optimizers()
        l = self.loss(b)
        self.manual_backward(l)
        n = nn.utils.clip_grad_norm_(self.parameters(), 100.0)
        self.notes.append(bool(n < 3))
        if n < 3:
            o.step()
        o.zero_grad()


class NeverZero(One):
    def training_step(self, b, i):
        self.manual_backward(self.loss(b) * 0.1)
        self.optimizers().step()


class ModuleZero(One):
    def training_step(self, b, i):
        self.manual_backward(self.loss(b))
        self.optimizers().step()
        self.zero_grad()


class PartZero(One):
    def training_step(self, b, i):
        self.manual_backward(self.loss(b))
        self.net[1].zero_grad()
        self.net[-1].bias.grad = None
        self.optimizers().step()
        self.optimizers().zero_grad()


class ZeroNotNone(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad(set_to_none=False)
        x = b[0]
        for k, m in enumerate(self.net):
            if not (k == 2 and i % 2):
                x = m(x)
        self.manual_backward(F.mse_loss(x, b[1]))
        o.step()


class RawBackward(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.loss(b).backward()
        o.step()

    single = True


class RawOptimizer(One):
    def training_step(self, b, i):
        o = self.optimizers(use_pl_optimizer=False)
        o.zero_grad()
        self.manual_backward(self.loss(b))
        o.step()


class Closure(One):
    def training_step(self, b, i):
        o = self.optimizers()

        def c():
            o.zero_grad()
            l = self.loss(b)
            self.manual_backward(l)
            return l

        o.step(closure=c)


class LrByHand(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.manual_backward(self.loss(b))
        for g in o.param_groups:
            g["lr"] = 0.05 / (1 + self.global_step)
        o.step()
        for g in o.param_groups:
            g["lr"] = 0.0
        self.notes.append(self.global_step)


class LrDecay(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.manual_backward(self.loss(b))
        o.step()
        o.param_groups[0]["lr"] *= 0.8


class Plateau(One):
    def configure_optimizers(self):
        o = sgd(self.parameters())
        return {"optimizer": o, "lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.5)}

    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        l = self.loss(b)
        self.manual_backward(l)
        o.step()
        self.lr_schedulers().step(l.detach())
        self.log("lr", self.lr_schedulers().get_last_lr()[0])

    single = True


class EmaInStep(One):
    def build(self):
        self.net = net(8, 2)
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def configure_optimizers(self):
        return sgd(self.net.parameters())

    def training_step(self, b, i):
        super().training_step(b, i)
        with torch.no_grad():
            for e, p in zip(self.ema.parameters(), self.net.parameters()):
                e.lerp_(p, 0.3)


class EvalAfter(One):
    def training_step(self, b, i):
        super().training_step(b, i)
        with torch.no_grad():
            self.notes.append(self.loss(b).item())


class Chunks(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        for x, y in zip(b[0].chunk(2), b[1].chunk(2)):
            self.manual_backward(self.loss((x, y)) / 2)
        o.step()


class Retain(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        y = self.net(b[0])
        self.manual_backward(F.mse_loss(y, b[1]), retain_graph=True)
        self.manual_backward(y.abs().mean())
        o.step()


class VectorGrad(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        y = self.net(b[0])
        self.manual_backward(y, gradient=(y.detach() - b[1]) / len(y))
        o.step()


class Inputs(One):
    single = True

    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.manual_backward(self.loss(b), inputs=list(self.net[-2].parameters()))
        o.step()


class Fgsm(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        x = b[0].clone().requires_grad_()
        self.manual_backward(self.loss((x, b[1])))
        self.manual_backward(self.loss((x.detach() + 0.1 * x.grad, b[1])))
        o.step()


class Accumulate(One):
    def training_step(self, b, i):
        o = self.optimizers()
        l = self.loss(b)
        self.manual_backward(l / 3)
        if (i + 1) % 3 == 0:
            self.clip_gradients(o, 0.5, "norm")
            o.step()
            o.zero_grad()
        return {"loss": l.detach()}

    def validation_step(self, b, i):
        self.log("v", self.loss(b))


class NoSync(One):
    def training_step(self, b, i):
        o = self.optimizers()
        last = i % 2 == 1
        with o.toggled_model(sync_grad=last) if False else o.toggle_model(sync_grad=last):
            self.manual_backward(self.loss(b))
            if last:
                o.step()
                o.zero_grad()


class StepInHook(One):
    def training_step(self, b, i):
        self.manual_backward(self.loss(b))

    def on_train_batch_end(self, *a):
        self.optimizers().step()
        self.optimizers().zero_grad()


class Tbptt(One):
    def build(self):
        self.net = net(8, 8)
        self.head = nn.Linear(8, 2)

    def training_step(self, b, i):
        o, h = self.optimizers(), torch.zeros_like(b[0])
        for t in range(2):
            h = self.net(b[0] + h).tanh()
            o.zero_grad()
            self.manual_backward(F.mse_loss(self.head(h), b[1]))
            o.step()
            h = h.detach()


class GradNoise(One):
    def training_step(self, b, i):
        o = self.optimizers()
        o.zero_grad()
        self.manual_backward(self.loss(b))
        for p in self.net[1].parameters():
            p.grad.mul_(0.1)
        self.net[-1].weight.grad += 0.01
        o.step()


class HookNorms(One):
    def on_before_optimizer_step(self, o):
        self.notes.append(pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item())

    def on_after_backward(self):
        self.notes.append(self.net[0].weight.grad.norm().item())

    def on_before_backward(self, l):
        self.notes.append(l.item())


class Gan(One):
    def build(self):
        self.g, self.d = net(2, 8), net(8, 1)

    def configure_optimizers(self):
        return adam(self.g.parameters()), adam(self.d.parameters())

    def training_step(self, b, i):
        g, d = self.optimizers()
        fake = self.g(b[1])
        ld = F.softplus(self.d(fake.detach())).mean() + F.softplus(-self.d(b[0])).mean() + self.penalty(b)
        d.zero_grad()
        self.manual_backward(ld)
        d.step()
        self.after()
        if self.turn(i):
            lg = F.softplus(-self.d(fake)).mean()
            g.zero_grad()
            self.manual_backward(lg)
            g.step()
            self.log("g", lg)

    def penalty(self, b):
        return 0

    def after(self):
        pass

    def turn(self, i):
        return True


class Wgan(Gan):
    def after(self):
        for p in self.d.parameters():
            p.data.clamp_(-0.3, 0.3)

    def turn(self, i):
        return i % 2 == 1


class R1(Gan):
    def penalty(self, b):
        x = b[0].clone().requires_grad_()
        (g,) = torch.autograd.grad(self.d(x).sum(), x, create_graph=True)
        return g.square().sum(1).mean()


class SnGan(Gan):
    def build(self):
        sn = nn.utils.parametrizations.spectral_norm
        self.g, self.d = (
            net(2, 8, norm=True),
            nn.Sequential(sn(nn.Linear(8, 8)), nn.Tanh(), sn(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 1)),
        )

    def configure_optimizers(self):
        return sgd(self.g.parameters(), 0.01), sgd(self.d.parameters(), 0.01)

    single = True


class Toggled(Gan):
    def training_step(self, b, i):
        g, d = self.optimizers()
        with self.toggled_optimizer(g):
            self.fake = self.g(b[1])
            self.manual_backward(F.softplus(-self.d(self.fake)).mean())
            g.step()
            g.zero_grad()
        self.toggle_optimizer(d)
        self.manual_backward(F.softplus(self.d(self.g(b[1]).detach())).mean() + F.softplus(-self.d(b[0])).mean())
        d.step()
        d.zero_grad()
        self.untoggle_optimizer(d)


class Leaky(Gan):
    "The generator's pass leaves gradients in the discriminator, which its next update uses."

    def training_step(self, b, i):
        g, d = self.optimizers()
        self.manual_backward(self.d(self.g(b[1])).tanh().mean())
        g.step()
        g.zero_grad()
        self.manual_backward(F.softplus(-self.d(b[0])).mean())
        d.step()
        d.zero_grad()


class Shared(One):
    def build(self):
        self.trunk, self.a, self.b = net(8, 8), nn.Linear(8, 2), nn.Linear(8, 2)

    def configure_optimizers(self):
        return adam([*self.trunk.parameters(), *self.a.parameters()]), sgd(
            [*self.trunk.parameters(), *self.b.parameters()]
        )

    def training_step(self, b, i):
        for o, h in zip(self.optimizers(), (self.a, self.b)):
            o.zero_grad()
            self.manual_backward(F.mse_loss(h(self.trunk(b[0])), b[1]))
            o.step()


class Sac(One):
    def build(self):
        self.net = net(8, 2)
        self.log_alpha = nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return adam(self.net.parameters()), adam([self.log_alpha])

    def training_step(self, b, i):
        o, a = self.optimizers()
        l = self.loss(b)
        o.zero_grad()
        self.manual_backward(l * self.log_alpha.exp().detach())
        o.step()
        a.zero_grad()
        self.manual_backward(-self.log_alpha * (l.detach() - 0.5))
        a.step()
        self.log("alpha", self.log_alpha.exp())


class Alternate(One):
    def configure_optimizers(self):
        return sgd(self.net[:3].parameters()), adam(self.net[3:].parameters())

    def training_step(self, b, i):
        self.manual_backward(self.loss(b))
        o = self.optimizers()[i % 2]
        o.step()
        o.zero_grad()


class Tied(Alternate):
    def build(self):
        super().build()
        self.net[4].up.weight = self.net[1].up.weight

    def configure_optimizers(self):
        return sgd(p for p in self.parameters() if p.dim() == 2), adam(p for p in self.parameters() if p.dim() < 2)


class MaxSteps(Gan):
    flags = {"max_steps": 5}


class Resumed(Alternate):
    resume = True


CASES = {k: v for k, v in list(globals().items()) if isinstance(v, type) and issubclass(v, One)}
LAYOUTS = {
    "pipe": {},
    "perrank": {"batch_per_rank": True},
    "z1": {"pipeline_parallel_size": 1},
    "z2": {"pipeline_parallel_size": 1, "sharding_stage": 2},
    "z3": {"pipeline_parallel_size": 1, "sharding_stage": 3},
}


def run(make, options, ddp):
    pl.seed_everything(0, verbose=False)
    m = make()

    def trainer(**more):
        flags = {"use_distributed_sampler": ddp, "max_epochs": 2, **make.flags, **more}
        if options is None:
            return make_trainer(strategy="ddp_find_unused_parameters_true" if ddp else "auto", **flags)
        return make_trainer({"timeout": 40, **options}, **flags)

    data = table(64 if ddp else 32, 8), table(16, 8) if "validation_step" in vars(make) else None
    if getattr(make, "resume", 0):
        t = trainer(max_epochs=1)
        t.fit(m, *data)
        t.save_checkpoint("r.ckpt")
        m = make()
        t = trainer()
        t.fit(m, *data, ckpt_path="r.ckpt")
    else:
        t = trainer()
        t.fit(m, *data)
    return dict(m.state_dict()) if options is None else weights(t), m.notes, dict(t.callback_metrics), t.global_step


def compare(make, layout):
    ddp = layout != "pipe"
    if ddp and getattr(make, "single", 0):
        pytest.skip()
    expected = launch(2, run, make, None, True) if ddp else launch(1, run, make, None, False) * 2
    actual = launch(2, guarded, make, LAYOUTS[layout], ddp, limit=90)
    if isinstance(actual[0], str):
        pytest.xfail(actual[0][:230])
    for k, (a, e) in enumerate(zip(actual[0], expected[0])):
        try:
            assert_close(a, e)
        except AssertionError as err:
            pytest.fail(
                f"WRONG part {k}: {' '.join(str(err).split())[:200]} {(a, e) if k else ''}"[:500], pytrace=False
            )


def guarded(*a):
    try:
        return run(*a)
    except PipelineError as e:
        return f"{type(e).__name__}: {e}"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_it(name, layout):
    compare(CASES[name], layout)
