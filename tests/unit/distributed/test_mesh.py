import torch
import torch.distributed as dist

from lightning_pp.distributed.mesh import Mesh, exchange_plain
from tests.utils.harness import launch


def members(pipeline_size, shard_count):
    mesh = Mesh(pipeline_size, torch.device("cpu"), shard_count=shard_count)
    return [
        dist.get_process_group_ranks(group)
        for group in (mesh.pipeline, mesh.replicas, mesh.shard_group, mesh.replicate_group)
    ]


def test_pipelines_are_adjacent_ranks():
    assert launch(4, members, 2, None)[3] == [[2, 3], [1, 3], [1, 3], [3]]


def test_sharding_groups_divide_the_replicas():
    assert launch(4, members, 1, 2)[2] == [[2], [0, 1, 2, 3], [2, 3], [0, 2]]


def plain_values():
    rank = dist.get_rank()
    return [exchange_plain(value, dist.group.WORLD) for value in (("small", rank), list(range(1000 * rank)))]


def test_plain_values_of_any_size_reach_every_rank():
    assert launch(2, plain_values) == [[[("small", 0), ("small", 1)], [[], list(range(1000))]]] * 2
