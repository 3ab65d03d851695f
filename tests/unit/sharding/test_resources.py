"""What reaches the collectives, and what is held in memory."""

import itertools
from functools import partial

import torch

from tests.utils.harness import launch
from tests.utils.sharding_rig import Bare, Rig, case, held_bytes, traffic

COUNT, SIZE = 16, 1024
ELEMENTS = COUNT * SIZE
Layers = partial(Rig, build=partial(Bare, COUNT, SIZE), bucket_cap_mb=2 * SIZE / 2**20)


def sent(calls, group):
    chosen = [call for call in calls if call[1] is group]
    return {dtype for _, _, dtype, _ in chosen}, sum(size for *_, size in chosen)


def _wire():
    fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16
    for options, scattered, all_reduced in [
        ({}, fp32, fp32),
        ({"all_reduce_dtype": fp16}, fp16, fp16),
        ({"all_reduce_dtype": bf16, "reduce_scatter_dtype": fp32}, fp32, bf16),
        ({"convert": fp16, "grad_dtype": fp16}, fp16, fp16),
        ({"convert": fp16, "grad_dtype": fp16, "all_reduce_dtype": fp32}, fp32, fp32),
    ]:
        for stage, rounds in [(1, 1), (2, 4)]:
            with case(options, stage):
                rig = Layers(shard_count=2, stage=stage, **options)
                with traffic() as calls:
                    rig.train(1, batches=2, microbatches=2).check()
                assert sent(calls, rig.mesh.shard_group) == ({scattered}, rounds * ELEMENTS // 2 * scattered.itemsize)
                assert sent(calls, rig.mesh.replicate_group) == ({all_reduced}, ELEMENTS // 2 * all_reduced.itemsize)

    rig = Layers(stage=0, shard_count=1)
    with traffic() as calls:
        rig.train(1)
    assert sent(calls, rig.mesh.replicate_group) == ({fp32}, ELEMENTS * 4)

    # Each of the small terms vanishes when it is added to the large one in fp16.
    for dtype, expected in [(fp32, (1 + 2.0**-12) / 4), (fp16, 1 / 4)]:
        rig = Layers(all_reduce_dtype=dtype)
        rig.backward(loss=lambda model, seed, replica: model(seed, [1, 2.0**-12, 0, 0][replica]))
        rig.sharded.finish(1.0, check=False)
        assert rig.sharded.grad_norm("inf").item() == expected


def test_dtypes_and_bytes_on_the_wire():
    launch(4, _wire)


def _overlap():
    rig = Layers()
    rig.train(1)
    rig.sharded.begin_batch()
    with traffic() as calls:
        rig.model(0).backward()
        assert not any(param._post_accumulate_grad_hooks for param in rig.model.parameters())
        with rig.sharded.backward_pass([0], last=True, expected=rig.model.weights[1:]):
            sum(weight.sum() for weight in rig.model.weights[1:]).backward()
            rig.sharded._reducer._stream.wait()
            assert sent(calls, rig.mesh.shard_group)[1] == ELEMENTS * 2
        rig.sharded.end_batch()
        rig.sharded.finish(1.0, check=False)
        assert sent(calls, rig.mesh.shard_group)[1] == ELEMENTS * 2
    assert rig.sharded.grad_norm(1) == 2 * ELEMENTS - SIZE


def test_stage_one_reduces_during_the_last_backward():
    launch(2, _overlap)


def _memory():
    half = {"convert": torch.bfloat16}
    for (options, gradient, master), stage, layout, release in itertools.product(
        [({}, 4, 0), (half, 4, 4), ({**half, "grad_dtype": torch.bfloat16}, 2, 4)],
        [1, 2],
        ["flat", "parameter"],
        [False, True],
    ):
        with case(options, stage, layout, release):
            rig = Layers(stage=stage, layout=layout, release_grads=release, **options).train(2, batches=1)
            assert held_bytes(rig.sharded) == {
                "gradients": 0 if release else ELEMENTS * gradient // stage,
                "masters": ELEMENTS * master // 2,
                "state": ELEMENTS * 8 // 2 + 4 * len(rig.sharded.param_shards()),
            }

    def freeze(model):
        model.bfloat16().weights[COUNT // 2 :].requires_grad_(False)

    rig = Layers(convert=freeze).train(1)
    assert held_bytes(rig.sharded)["gradients"] == ELEMENTS * 2
    assert held_bytes(rig.sharded)["masters"] == ELEMENTS

    # The last parameter is never used, which must not hold up the buckets behind it.
    def loss(model, seed, replica):
        return sum(weight.sum() for weight in model.weights[:-1])

    for options, first, peak in [({"stage": 2}, None, ELEMENTS * 2 + 3 * SIZE * 4), ({}, 0, ELEMENTS * 4)]:
        rig = Layers(release_grads=True, **options).train(1, loss=loss)
        held = []
        for param in rig.model.parameters():
            param.register_hook(lambda _, rig=rig, held=held: held.append(held_bytes(rig.sharded)["gradients"]))
        rig.train(1, microbatches=4, loss=loss).check()
        assert max(held) <= peak
        assert first is None or held[:3] == [0, SIZE * 4, 2 * SIZE * 4]

    # The bucket that is launched first gets its gradient last.
    rig, held = Layers(stage=2), []
    for param in rig.model.parameters():
        param.register_hook(lambda _: held.append(held_bytes(rig.sharded)["gradients"]))
    rig.train(2, loss=lambda model, seed, replica: model.weights[-1].sum() + loss(model, seed, replica)).check()
    shard, backlog, in_flight, set_aside = ELEMENTS * 2, ELEMENTS, 2 * SIZE * 4, SIZE * 4
    assert max(held) <= shard + backlog + in_flight + set_aside


def test_bytes_held():
    launch(2, _memory)
