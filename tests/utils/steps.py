"""A model whose training step is a plain function, for the tests of record and replay."""

import torch.nn.functional as F

from tests.utils.models import Residual, Stack


class Step(Stack):
    """`step(self, x, y, batch_idx)` is the training step; `setup(self)` may add to the model."""

    def __init__(self, step, setup=None, layer=Residual):
        super().__init__(layer=layer)
        self.step = step
        if setup:
            setup(self)

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch, batch_idx)

    def through(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def loss(self, x, y):
        return F.mse_loss(self.head(x), y)


def add_hooks(self):
    self.features = {}
    for index, layer in enumerate(self.layers):
        layer.up.register_forward_hook(lambda _, __, out, index=index: self.features.__setitem__(index, out * 1))


def kept_by_hook(self, x, y, _):
    return F.mse_loss(self(x), y) + sum(feature.mean() for feature in self.features.values())
