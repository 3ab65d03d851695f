"""Modules with manual optimization, and their comparison with stock Lightning on one device and whole batches."""

import copy
import warnings
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from lightning_pp.strategy.batch_parts import BatchParts
from tests.utils.models import Stack, regression
from tests.utils.training import loader, make_trainer, weights


class Manual(Stack):
    """Whatever is noted must come out the same too. `whole` is part of the warning if the step cannot be cut."""

    whole = None

    def __init__(self):
        super().__init__(depth=2)
        self.automatic_optimization = False
        self.notes = []

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        logged = [value for name, value in sorted(self.trainer.callback_metrics.items()) if name != "loss"]
        rates = [group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        self.notes += [float(value) for value in (self.global_step, *rates, *logged)]


class TwoOptimizers(Manual):
    """The common form in full. Adafactor stands in for Muon, which rounds to bfloat16 and so magnifies differences."""

    for_matrices = staticmethod(lambda matrices: torch.optim.Adafactor(matrices, lr=0.02))

    def configure_optimizers(self):
        matrices = [parameter for parameter in self.layers.parameters() if parameter.ndim == 2]
        rest = [parameter for parameter in self.parameters() if all(parameter is not each for each in matrices)]
        first, second = self.for_matrices(matrices), torch.optim.AdamW(rest, lr=0.01, eps=1e-3)
        phases = [lr_scheduler.LinearLR(second, 0.5, total_iters=2), lr_scheduler.ExponentialLR(second, 0.8)]
        return [first, second], [lr_scheduler.StepLR(first, 2, 0.5), lr_scheduler.SequentialLR(second, phases, [2])]

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        loss = self.loss(batch)
        self.zero_grad()
        self.manual_backward(loss)
        self.log("norm", clip_grad_norm_(self.parameters(), 0.5))
        self.clip_gradients(second, 0.2)
        self.clip_gradients(first, 0.02, "value")
        for optimizer, scheduler in zip((first, second), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()
        self.log_dict({"loss": loss, "rate": second.param_groups[0]["lr"], "step": float(self.global_step)})
        return loss


class WithMuon(TwoOptimizers):
    for_matrices = staticmethod(lambda matrices: torch.optim.Muon(matrices, lr=0.02))


class Accumulating(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 3)
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad(set_to_none=False)

    def on_train_epoch_end(self):
        self.optimizers().step()
        self.zero_grad()


class NeverZeroing(Manual):
    """Its gradients outlive their updates."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class WithClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.log("loss", self.optimizers().step(closure))


class Raw(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        F.mse_loss(self(batch[0]), batch[1]).backward()
        optimizer.step()
        for parameter in self.parameters():
            parameter.grad = None


class SometimesReading(Manual):
    """Two of its batches have to be taken back, or fail their trial."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 0:
            self.log("norm", self.head.weight.grad.norm())
            self.first.weight.grad.mul_(2)
        optimizer.step()
        optimizer.zero_grad()


class Restarting(Manual):
    """In one batch each, it resets the momentum, adds a group, and changes a tensor that the backward pass needs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("divisor", torch.ones(()))

    def configure_optimizers(self):
        return torch.optim.SGD([*self.layers.parameters(), *self.head.parameters()], lr=0.05, momentum=0.9)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.zero_grad()
        if batch_idx == 2:
            optimizer.add_param_group({"params": list(self.first.parameters()), "lr": 0.1})
        self.manual_backward(self.loss(batch) / self.divisor)
        optimizer.step()
        if batch_idx == 0:
            optimizer.state.clear()
        if batch_idx == 4:
            self.divisor += 1


class Skipping(Manual):
    whole = "computes with the gradients' norm"

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        if clip_grad_norm_(self.parameters(), 1.0) < (100 if batch_idx % 2 else 0.001):
            optimizer.step()


class Gan(Manual):
    """The generator's graph is made before the critic's update, and used after it."""

    whole = "toggle_optimizer"

    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def configure_optimizers(self):
        generator = [p for name, p in self.named_parameters() if not name.startswith("critic")]
        return [torch.optim.Adam(each, lr=0.01, eps=1e-3) for each in (generator, self.critic.parameters())]

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self(batch[0])
        self.toggle_optimizer(for_critic)
        for_critic.zero_grad()
        self.manual_backward(F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(batch[1])).mean())
        for_critic.step()
        self.untoggle_optimizer(for_critic)
        with for_generator.toggle_model():
            for_generator.zero_grad()
            self.manual_backward(F.softplus(-self.critic(fake)).mean())
            self.clip_gradients(for_generator, 0.05)
            for_generator.step()


class SeveralPasses(Manual):
    """With a tied weight, `retain_graph`, `inputs`, `gradient`, and changes to the gradients in between."""

    whole = "is given `inputs`"

    def __init__(self):
        super().__init__()
        self.layers[1].up.weight = self.layers[0].up.weight

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        output = self(batch[0])
        self.manual_backward(output.square().mean(), retain_graph=True, inputs=list(self.layers.parameters()))
        self.log("missing", float(sum(parameter.grad is None for parameter in self.parameters())))
        self.manual_backward(F.mse_loss(output, batch[1]), retain_graph=True)
        self.log("norm", torch.stack([parameter.grad.norm() for parameter in self.parameters()]).norm())
        self.first.weight.grad.mul_(0.5)
        self.log("largest", self.first.weight.grad.abs().max())
        self.head.bias.grad = None
        self.manual_backward(output, torch.full_like(output, 0.1 / len(output)))
        optimizer.step()
        self.lr_schedulers().step()
        self.manual_backward(self.loss(batch))
        optimizer.step()
        optimizer.zero_grad()


class Hooked(Manual):
    """Its hooks decide about the update."""

    whole = "runs in the middle of the step"

    def training_step(self, batch, batch_idx):
        self.skip = False
        self.manual_backward(self.loss(batch))
        if not self.skip:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_before_backward(self, loss):
        assert loss > 0
        self.notes.append(float(self.head.weight.grad is None))

    def on_after_backward(self):
        self.skip = self.trainer.fit_loop.epoch_loop.batch_idx == 1

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.first.weight.grad.norm())
        self.notes.append(float(self.global_step))
        self.head.weight.grad.mul_(0.5)


class ChangingWeights(Manual):
    """Sharpness-aware minimization: it moves the weights between two backward passes."""

    whole = "reads `.grad`"

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        moves = [0.05 * parameter.grad for parameter in self.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(self.parameters()), moves)
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            torch._foreach_sub_(list(self.parameters()), moves)
        self.optimizers().step()
        self.zero_grad()


class Averaging(Manual):
    whole = "uses a weight after its backward pass"

    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.head).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.average.weight.lerp_(self.head.weight.detach(), 0.5)


class AveragingData(Manual):
    """Averages of all weights, through `.data`, so that most lie on another rank than their weight. One is tied."""

    whole = "uses a weight after its backward pass"

    def __init__(self):
        super().__init__()
        self.layers[1].up.weight = self.layers[0].up.weight
        self.averages = nn.ModuleList(copy.deepcopy(self.layers).requires_grad_(False) for _ in range(3))

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        weights, (first, second, third) = list(self.layers.parameters()), (each.parameters() for each in self.averages)
        for weight, one, other in zip(weights, first, second, strict=True):
            (view := one.data).mul_(0.9).add_(weight.data, alpha=0.1)
            other.data.copy_(0.5 * view + 0.5 * other.detach())
            weight.data *= 0.99
        torch._foreach_lerp_([each.data for each in third], [weight.data for weight in weights], 0.1)
        old = self.head.weight.data
        self.head.weight.data = old.flip(0)
        self.log("flipped", (old - self.head.weight.data).norm())
        self.first.weight.data.t_()  # Only the view.


class Clamping(Gan):
    """A WGAN, which clamps between its updates. The generator's pass saves weights that have just been changed."""

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        with self.toggled_optimizer(for_critic):
            self.manual_backward(self.critic(self(batch[0]).detach()).mean() - self.critic(batch[1]).mean())
            for_critic.step()
        self.critic[0].weight.data.clamp_(-0.3, 0.3)
        self.critic[2].weight.data = 0.9 * self.critic[2].weight.data
        with torch.no_grad():
            self.critic[4].weight.mul_(0.9)
            nn.init.constant_(self.critic[2].bias, 0.1)
            torch._foreach_mul_([self.first.weight, self.head.weight], 0.95)
        self.manual_backward(-self.critic(self(batch[0])).mean())
        for_generator.step()
        self.zero_grad()


class Shrinking(Manual):
    """It has the common form, but in two batches first changes a weight."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.first.weight.data.mul_(0.9)
        if batch_idx == 3:
            self.head.weight.detach().mul_(0.9)
        super().training_step(batch, batch_idx)


class LateUses(Manual):
    """After one update it shrinks the weights, and after another it calls the model, when other steps are under way."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.lr_schedulers().step()
        for parameter in self.parameters() if batch_idx == 1 else ():
            parameter.data.mul_(0.9)
        if batch_idx == 3:
            self.log("loss", self.loss(batch))


class UsingState(Manual):
    whole = "optimizer's state"

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-3)

    def training_step(self, batch, batch_idx):
        state = self.optimizers().state
        if batch_idx:
            state[self.head.weight]["exp_avg"].mul_(0.5)
        super().training_step(batch, batch_idx)
        first, last = state[self.first.weight], state[self.head.weight]
        self.log_dict({"step": last["step"], "first": first["exp_avg"].norm(), "last": last["exp_avg_sq"][0].sum()})
        first["exp_avg"].copy_(first["exp_avg"].flip(0) / int(first["step"]))


class OwnScaler(Manual):
    """In the second batch the head's gradient is not finite."""

    whole, fused = "`GradScaler` of its own", False

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, fused=self.fused)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=not self.fused)
        optimizer.zero_grad()
        self.manual_backward(self.scaler.scale(self.loss(batch) + self.head.bias.sum() * 1e38 * (batch_idx == 1)))
        if batch_idx > 1:
            self.scaler.unscale_(optimizer)
            self.log("norm", clip_grad_norm_(self.parameters(), 0.5))
        self.scaler.step(optimizer)
        self.scaler.update()
        self.log("scale", self.scaler.get_scale())


class FusedScaler(OwnScaler):
    """The optimizer unscales, and skips the update."""

    fused = True


class ByRows(Manual):
    whole = "depend on the rows"

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().param_groups[0]["lr"] = 0.01 * len(batch[0])
        self.optimizers().step()
        self.zero_grad()


class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        self.param_groups[0]["lr"] *= 0.5


class WritingGroups(Manual):
    whole = "changes its own groups"

    def configure_optimizers(self):
        return Decaying(self.parameters(), lr=0.1)


COMMON = [Manual, TwoOptimizers, Accumulating, NeverZeroing, WithClosure, Raw, SometimesReading, Restarting]
GENERAL = [Skipping, Gan, SeveralPasses, Hooked]


def train(make, options, batches=5, plugins=list, ckpt_path=None, **flags):
    """Each replica gets some rows of every batch. Without `options`, stock Lightning gets all, on one device."""
    pl.seed_everything(0, verbose=False)
    model, data = make(), regression(batches, 8)
    if options is None:
        flags.update(strategy="auto", devices=1)
    else:
        size = 1 if options.get("batch_per_rank") else options["pipeline_parallel_size"]
        count, own = dist.get_world_size() // size, dist.get_rank() // size
        data = [[tensor.chunk(count)[own] for tensor in batch] for batch in data]
    trainer = make_trainer(options, plugins=plugins(), **flags)
    # Batches are cut as finely as those of a large model.
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(BatchParts, "count", lambda *args: args[-1]):
        warnings.simplefilter("always")
        trainer.fit(model, loader(data), ckpt_path=ckpt_path)
    trainer.warnings = "\n".join(str(warning.message) for warning in caught)
    return trainer


def outcome(trainer):
    model = trainer.lightning_module
    state = weights(trainer) if hasattr(trainer.strategy, "full_weights") else model.state_dict()
    return {name: value.float().cpu() for name, value in state.items()}, model.notes
