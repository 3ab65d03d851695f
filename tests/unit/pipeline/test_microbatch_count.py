import pytest

from lightning_pp.engine.config import parse_options
from lightning_pp.engine.parallel_dims import resolve_dims
from lightning_pp.pipeline.microbatch_count import Workload, choose_count


def count(ranks, tokens, parameters, device, **options):
    dims = resolve_dims(parse_options(pipeline_parallel_size=ranks, **options), None, ranks, ranks)
    return choose_count(dims.candidates, Workload(2.0 * tokens * parameters, 200, parameters), 4 * ranks, device)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_count_grows_with_the_batch_from_one_to_four_for_each_rank(ranks, device):
    counts = [count(ranks, 2**power, 10**7, device) for power in range(26)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (ranks, 4 * ranks)
    assert len(set(counts)) > 2


def test_a_schedule_with_more_idle_time_gets_more_microbatches():
    assert count(2, 1024, 10**7, "cpu", schedule="1f1b") > count(2, 1024, 10**7, "cpu", schedule="zero_bubble_v")


def test_a_large_model_keeps_the_count_that_holds_least_memory():
    assert count(8, 32 * 2048, 7 * 10**9, "cuda") == 32
