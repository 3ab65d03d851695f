"""The module has a `device_mesh`, as under Lightning's ModelParallelStrategy."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import loader, make_trainer

pytestmark = pytest.mark.torch_versions


class Meshed(Stack):
    def setup(self, stage):
        self.early = self.device_mesh

    def on_train_start(self):
        self.total = torch.tensor(dist.get_rank())
        dist.all_reduce(self.total, group=self.device_mesh["data_parallel"].get_group())


def fit(size):
    model, trainer = Meshed(), make_trainer({"pipeline_parallel_size": size})
    trainer.fit(model, loader(regression(2)))
    mesh, strategy = model.device_mesh, trainer.strategy
    assert list(mesh.get_coordinate()) == [strategy.data_parallel_rank, strategy.pipeline_rank]
    with strategy.full_weights():
        assert pickle.loads(pickle.dumps(copy.deepcopy(model.layers))) is not None
        assert copy.deepcopy(model).device_mesh.shape == mesh.shape
    return mesh.mesh_dim_names, mesh.mesh.tolist(), int(model.total), model.early is mesh


def test_a_given_size_makes_it_available_from_setup_on():
    assert launch(4, fit, 2)[3] == (("data_parallel", "pipeline_parallel"), [[0, 1], [2, 3]], 1 + 3, True)


def test_with_auto_it_comes_once_the_model_is_built():
    assert launch(2, fit, "auto")[1] == (("data_parallel", "pipeline_parallel"), [[0, 1]], 1, False)
