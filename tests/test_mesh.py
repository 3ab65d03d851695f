import torch
import torch.distributed as dist

from lightning_pp.mesh import Mesh
from tests.harness import launch


def members(pipeline_size, shard_count):
    mesh = Mesh(pipeline_size, torch.device("cpu"), shard_count=shard_count)
    return [dist.get_process_group_ranks(group) for group in (mesh.pipeline, mesh.replicas, mesh.shards, mesh.across)]


def test_pipelines_are_adjacent_ranks():
    assert launch(4, members, 2, None)[3] == [[2, 3], [1, 3], [1, 3], [3]]


def test_sharding_groups_divide_the_replicas():
    assert launch(4, members, 1, 2)[2] == [[2], [0, 1, 2, 3], [2, 3], [0, 2]]
