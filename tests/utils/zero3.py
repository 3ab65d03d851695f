"""Options for stage 3, and a model whose replicas take different routes."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.utils.models import Stack, regression

ALONE = {"pipeline_parallel_size": 1, "sharding_stage": 3, "bucket_cap_mb": 0.0001}  # Each block is a unit.
PIPELINE = {**ALONE, "pipeline_parallel_size": 2}


class Routed(Stack):
    """The batch chooses the layers, their order and how often they run. `scale` is read between them, as a view."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4, 8))

    def training_step(self, batch, batch_idx):
        x = self.first(batch[0])
        for index in batch[2][0].tolist():
            x = self.layers[index](x) * self.scale[index] if index >= 0 else x
        return F.mse_loss(self.head(x), batch[1])


def routes(*ways, rows=4):
    batches = regression(len(ways), rows)
    return [
        (x, y, torch.tensor([[*way, -1, -1, -1, -1][:5]] * len(x))) for (x, y), way in zip(batches, ways, strict=True)
    ]


ROUTES = routes(
    [0, 1, 2, 3],
    [0, 1, 2, 3],
    [3, 2, 1, 0],
    [1],
    [],
    [0, 2, 0, 2, 3],
    [0, 1, 2, 3],
    [2, 3],
    rows=[4, 4, 1, 4, 4, 2, 4, 4],
)
