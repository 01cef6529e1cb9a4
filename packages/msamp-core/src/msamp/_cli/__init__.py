"""The `msamp` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import msamp
from msamp._bench.usage import UsageError
from msamp._cli import bench, demo, doctor, plan


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="msamp", description=msamp.__doc__)
    parser.add_argument("--version", action="version", version=f"msamp {msamp.__version__}")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # deepspeed's launcher adds it.
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"plan": plan, "demo": demo, "bench": bench, "doctor": doctor}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except (UsageError, torch.OutOfMemoryError) as error:
        print(f"msamp {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
