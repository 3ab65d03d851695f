"""The `lightning-pp` command. It exits with 0 for a yes, 1 for a no, and 2 if it could not answer."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from lightning_pp.checkpoint import consolidate
from lightning_pp.commands.checking import check
from lightning_pp.commands.planning import plan
from lightning_pp.errors import PipelineError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-pp", description="Tools for the pp_sharding strategy.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str, *, project: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        if project:
            command.add_argument("source", metavar="config.yaml", nargs="*", default=[], help="LightningCLI files")
            command.add_argument(
                "-c", "--config", metavar="FILE", action="append", help="the same, after those; later files override"
            )
            for flag in ("model", "data"):
                command.add_argument(
                    f"--{flag}", dest=f"{flag}_class", metavar="PKG.CLASS", help=f"if `{flag}:` has no class_path"
                )
            command.add_argument("--precision", help="instead of trainer.precision")
        return command

    command = add("plan", "Show the split, the memory per rank and the idle share, without allocating that memory.")
    command.add_argument(
        "--batch", metavar="SHAPES", help="instead of the data: 64x3x224x224,64:int64 or ids=8x512:int64"
    )
    command.add_argument("--accelerator", metavar="NAME", help="cpu or gpu, instead of trainer.accelerator")
    command.add_argument("--devices", metavar="N", help="devices on each node, instead of trainer.devices")
    command.add_argument("--num-nodes", metavar="N", help="instead of trainer.num_nodes")
    command.add_argument("--memory", metavar="SIZE", help="recommend options for devices of this size, such as 80GB")

    command = add("check", "Compare a few steps' gradients with those of plain PyTorch, on the CPU.")
    command.add_argument("--devices", metavar="N", help="processes to start (default: trainer.devices, and at least 2)")
    command.add_argument("--strict", action="store_true", help="also fail if cutting batches changes the gradients")
    command.add_argument("--steps", metavar="N", help="optimizer steps to compare (default: 3)")
    command.add_argument("--time-limit", metavar="SECONDS", help="for the whole check (default: 600)")

    command = add("consolidate", "Turn a sharded checkpoint into an ordinary Lightning file.", project=False)
    command.add_argument("source", help="the checkpoint's folder")
    command.add_argument("destination", help="the file to write")
    command.add_argument(
        "--no-weights-only",
        dest="weights_only",
        action="store_false",
        help="unpickle arbitrary objects, such as hyperparameters: for trusted checkpoints only",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    command = given.pop("command")
    try:
        if command == "consolidate":
            consolidate(**given)
            print(f"Wrote {given['destination']}.")
            return 0
        given["source"] = [*given["source"], *given.pop("config", [])]
        if not given["source"]:
            raise ValueError("Give the yaml that you pass to LightningCLI as --config.")
        if command == "plan":
            print(planned := plan(**given))
            return int(planned.fits is False)
        strict = given.pop("strict", False)
        print(checked := check(**given))
        return int(not checked.agrees or (strict and checked.cutting_matters))
    except (PipelineError, ValueError, TypeError, OSError) as error:
        print(f"lightning-pp {command}: {error}", file=sys.stderr)
        return 2
