"""Manual steps that call `torch.autograd.grad`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from tests.utils.manual import Gan, Manual


class GradientPenalty(Gan):
    """WGAN-GP and R1. The critic is the larger part, so it lies on several ranks."""

    whole = "autograd.grad"

    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(
            *(each for sizes in ((2, 32), (32, 32), (32, 32)) for each in (nn.Linear(*sizes), nn.Tanh())),
            nn.Linear(32, 1),
        )

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake, real = self(batch[0]), batch[1].detach().requires_grad_()
        mixed = torch.lerp(real.detach(), fake.detach().float(), batch[0][:, :1].sigmoid()).requires_grad_()
        scores, real_scores = self.critic(mixed), self.critic(real)
        (slope,) = grad(scores, mixed, torch.ones_like(scores), create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        penalty = penalty + grad(real_scores.sum(), real, create_graph=True)[0].square().sum(1).mean()
        for_critic.zero_grad()
        self.manual_backward(self.critic(fake.detach()).mean() - real_scores.mean() + 10 * penalty)
        for_critic.step()
        for_generator.zero_grad()
        self.manual_backward(-self.critic(fake).mean())
        for_generator.step()


class SmallCritic(GradientPenalty):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))


class Adversarial(Manual):
    """Projected gradient ascent on the input, in place. The perturbation is added to a graph that is spent."""

    whole = "after its backward pass"

    def training_step(self, batch, batch_idx):
        hidden = self.layers[0](self.first(batch[0]))
        self.manual_backward(hidden.square().mean())
        delta = torch.zeros_like(hidden, requires_grad=True)
        for _ in range(2):
            (slope,) = grad(F.mse_loss(self.head(self.layers[1](hidden + delta)), batch[1], reduction="sum"), delta)
            with torch.no_grad():
                delta += 0.1 * slope.tanh()
            delta.requires_grad = True
        delta.requires_grad = False
        self.manual_backward(F.mse_loss(self.head(self.layers[1](hidden.detach() + delta)), batch[1]))
        self.optimizers().step()
        self.zero_grad()


class WeightGradients(Manual):
    """VQGAN's adaptive weight, a penalty on all gradients, and a Hessian-vector product. One weight is tied."""

    whole = "autograd.grad"

    def __init__(self):
        super().__init__()
        self.layers[1].up.weight = self.layers[0].up.weight
        self.unused = nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        losses, used = [F.mse_loss(output, batch[1]), output.sin().mean()], list(self.parameters())[:-2]
        norms = [grad(loss, self.first.weight, retain_graph=True)[0].norm() for loss in losses]
        *slopes, missing = grad(losses[0], [*used, self.unused.weight], create_graph=True, allow_unused=True)
        assert missing is None
        curvatures = grad(slopes, used, [0.1 * slope for slope in slopes], create_graph=True, materialize_grads=True)
        penalty = sum(each.square().sum() for each in (*slopes, *curvatures))
        self.manual_backward(losses[0] + (norms[0] / (norms[0] + norms[1])) * losses[1], retain_graph=True)
        self.manual_backward(0.01 * penalty)
        self.optimizers().step()
        self.zero_grad()


class HookedActivation(Manual):
    """Its hooks are not linear, so they have to get each pass's whole gradient. Two inputs lie on one path."""

    whole = "autograd.grad"

    def training_step(self, batch, batch_idx):
        early = self.first(batch[0])
        (middle := self.layers[0](early).tanh()).register_hook(torch.tanh)
        (late := self.layers[1](middle).tanh()).register_hook(torch.tanh)
        output = self.head(late + early)
        slopes = grad(output.square().sum(), [early, middle], create_graph=True)
        self.manual_backward(0.1 * output.sum() + 0.1 * sum(slope.square().sum() for slope in slopes))
        self.optimizers().step()
        self.zero_grad()


class SecondDerivatives(Manual):
    """A physics-informed loss, in one batch only. Its activations are large enough for their leaves to be freed."""

    def training_step(self, batch, batch_idx):
        points = (batch[0][:, None] * torch.linspace(-1, 1, 300)[:, None]).requires_grad_(batch_idx == 1)
        loss = (values := self(points).tanh()[..., 0]).square().mean()
        if batch_idx == 1:
            (first,) = grad(values, points, torch.ones_like(values), create_graph=True)
            (second,) = grad(first[..., 0], points, torch.ones_like(values), create_graph=True)
            loss = (second[..., 0] + first[..., 1] - values).square().mean()
        self.zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


class AdaptiveWeight(Manual):
    """It has the common form, but for a factor that depends on the whole batch's gradients."""

    whole = "autograd.grad"

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        losses = F.mse_loss(output, batch[1]), output.sin().mean()
        norms = [grad(loss, self.head.weight, retain_graph=True)[0].norm() for loss in losses]
        self.manual_backward(losses[0] + (norms[0] / (norms[1] + 1e-4)).clamp(0, 1e4).detach() * losses[1])
        self.optimizers().step()
        self.zero_grad()
