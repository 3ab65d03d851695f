"""Run many generated programs: `python -m tests.programs --count 2000`. Exits with 1 if any is wrong."""

import argparse
import sys
from collections import defaultdict

import torch

from tests.programs.generator import generate, reduce, run
from tests.utils.harness import sharing_workers


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="run these, in place of a range")
    parser.add_argument("--first", type=int, default=0, help="the first seed of the range")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--reduce", action="store_true", help="leave out what a wrong program does not need")
    parser.add_argument("--stock", action="store_true", help="run them under Lightning's DDP, to check the reference")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    seeds = defaultdict(list)
    with sharing_workers():
        for seed in arguments.seeds or range(arguments.first, arguments.first + arguments.count):
            outcome = run(program := generate(seed), arguments.stock)
            seeds[outcome.kind].append(seed)
            if outcome.kind == "wrong" and arguments.reduce:
                program, outcome = reduce(program, outcome)
            if outcome.kind != "equal":
                print(f"{outcome.kind.upper()} {program}\n    {outcome.detail}", flush=True)
    for kind in ("equal", "refused", "wrong", "invalid"):
        print(f"{kind}: {len(seeds[kind])}", *([seeds[kind]] if kind != "equal" and seeds[kind] else []))
    return bool(seeds["wrong"])


if __name__ == "__main__":
    sys.exit(main())
