"""Print each schedule's simulated idle share and peak activation memory as a Markdown table. Starts no processes.

python examples/benchmarks/simulate.py --ranks 8 16 32 64
"""

import argparse

from lightning_pp.pipeline.schedules import SCHEDULES, build_schedule, stage_ranks
from lightning_pp.pipeline.simulator import Costs, simulate_schedule


def cell(name: str, ranks: int, microbatches: int, stages_per_rank: int, latency: float) -> str:
    route = stage_ranks(name, ranks, stages_per_rank)
    # The model is the same for every schedule, so more stages on a rank are smaller ones, in time and in memory.
    size = ranks / len(route)
    result = simulate_schedule(build_schedule(name, route, microbatches), route, Costs(size, size, size, latency))
    return f"{result.idle_share:.1%} / {max(result.peak_live) * size:g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64], help="pipeline sizes")
    parser.add_argument("--microbatches-per-rank", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--stages-per-rank", type=int, default=2, help="for the interleaved schedule")
    parser.add_argument("--latency", type=float, default=0.0, help="of a transfer, in forward passes of one rank")
    args = parser.parse_args()
    if min(*args.ranks, *args.microbatches_per_rank, args.stages_per_rank) < 1 or not args.latency >= 0:
        parser.error("counts must be at least 1, and the latency at least 0")

    print(
        "Simulated, not measured: idle share / peak live activations on the fullest rank, in micro-batches of one "
        "rank's layers. Forward, input gradient and weight gradient take equal time, a transfer takes "
        f"{args.latency:g} forwards, and interleaved has {args.stages_per_rank} stages on each rank.\n"
    )
    print(f"| Ranks | Micro-batches | {' | '.join(f'`{name}`' for name in SCHEDULES)} |")
    print("|" + "---:|" * (2 + len(SCHEDULES)))
    for ranks in args.ranks:
        for factor in args.microbatches_per_rank:
            cells = [cell(name, ranks, factor * ranks, args.stages_per_rank, args.latency) for name in SCHEDULES]
            print(f"| {ranks} | {factor * ranks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
