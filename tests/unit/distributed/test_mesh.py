import torch
import torch.distributed as dist

from lightning_pp.distributed.collectives import all_gather_values, all_reduce_max, any_rank
from lightning_pp.distributed.mesh import Mesh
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


def device_mesh():
    mesh = Mesh(2, torch.device("cpu")).device_mesh
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=mesh["data_parallel"].get_group())
    return mesh.mesh_dim_names, mesh.mesh.tolist(), list(mesh.get_coordinate()), int(total)


def test_the_device_mesh_has_named_dimensions_with_working_groups():
    assert launch(4, device_mesh)[3] == (("data_parallel", "pipeline_parallel"), [[0, 1], [2, 3]], [1, 1], 1 + 3)


def agreements():
    rank, group = dist.get_rank(), dist.group.WORLD
    values = all_gather_values((torch.float16, list(range(1000 * rank))), group)
    return values, all_reduce_max([rank, -rank], group), any_rank([rank == 1, False], group)


def test_small_collectives_give_every_rank_the_same():
    values = [(torch.float16, []), (torch.float16, list(range(1000)))]
    assert launch(2, agreements) == [(values, [1, 0], [True, False])] * 2
