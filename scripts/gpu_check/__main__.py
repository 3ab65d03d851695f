"""Check lightning_pp on this machine's GPUs, and print a table. Exits with 1 unless every check that can run passes."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time

from gpu_check.plan import Check, Layout, checks_for
from gpu_check.ranks import RankFailure, Ranks

_MOST_GPUS = 8
_LONGEST_START = 180  # In seconds, for importing torch and Lightning from a cold disk.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--gpus", type=int, help=f"how many to use (default: all, up to {_MOST_GPUS})")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the checks whose names contain one of these")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole run (default: 9.5)")
    parser.add_argument("--patience", type=float, default=90, help="seconds until a check has hung (default: 90)")
    parser.add_argument("--fake", action="store_true", help="use the tests' fake CUDA device, with tiny models")
    arguments = parser.parse_args()
    if arguments.gpus is not None and arguments.gpus < 1:
        parser.error("--gpus must be at least 1")
    return arguments


def _inspect(arguments: argparse.Namespace) -> tuple[int, str]:
    """How many GPUs to use, and a description of the machine."""
    with contextlib.closing(Ranks(fake=arguments.fake)) as ranks:
        try:
            count, description = ranks.call(Layout(1), "describe_machine", {}, _LONGEST_START)
        except RankFailure as failure:
            sys.exit(f"{failure.details}\ngpu-check: {sys.executable} cannot start a rank: {failure}")
    if not count:
        sys.exit(f"gpu-check: {sys.executable} sees no GPU ({description}). Name another interpreter with PYTHON=.")
    if (arguments.gpus or 0) > count:
        sys.exit(f"gpu-check: --gpus is {arguments.gpus}, but torch sees {count}.")
    return arguments.gpus or min(count, _MOST_GPUS), description


def _run(ranks: Ranks, check: Check, patience: float, left: float) -> tuple[str, str, str]:
    """The verdict, the measurement or cause, and details of a failure."""
    if check.layout is None:
        return "skipped", "needs two GPUs", ""
    if left <= 0:
        return "NOT RUN", "out of time; raise `--minutes`", ""
    try:
        passed, finding = ranks.call(check.layout, check.job, check.arguments, min(patience, left))
    except RankFailure as failure:
        if failure.hung and left < patience:
            return "NOT RUN", "out of time; raise `--minutes`", ""
        return "HUNG" if failure.hung else "FAILED", str(failure), failure.details
    return "ok" if passed else "FAILED", finding, ""


def main() -> int:
    started, arguments = time.monotonic(), _parse_arguments()
    gpus, description = _inspect(arguments)
    checks = [check for check in checks_for(gpus) if any(text in check.name for text in arguments.only or [""])]
    if not checks:
        sys.exit(f"gpu-check: --only matches none of: {'; '.join(check.name for check in checks_for(gpus))}")

    print(f"{gpus} x {description}\n\n| Check | Ranks | Result | Finding |\n|---|---|---|---|", flush=True)
    verdicts, reports = [], []
    with contextlib.closing(Ranks(fake=arguments.fake)) as ranks:
        for check in checks:
            left = started + 60 * arguments.minutes - time.monotonic()
            verdict, finding, details = _run(ranks, check, arguments.patience, left)
            print(f"| {check.name} | {check.layout or ''} | {verdict} | {finding.replace('|', '/')} |", flush=True)
            verdicts.append(verdict)
            reports += [f"\n{check.name}:\n\n```\n{details.strip()}\n```"] if details else []
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts))
    print(f"\n{counts}, in {time.monotonic() - started:.0f} s.", *reports, sep="\n")
    return int(not {"ok", "skipped"}.issuperset(verdicts))


if __name__ == "__main__":
    sys.exit(main())
