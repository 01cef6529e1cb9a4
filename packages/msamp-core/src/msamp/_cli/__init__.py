"""The `msamp` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import msamp
from msamp._bench.usage import UsageError
from msamp._cli import bench, demo, doctor, plan, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="msamp", description=msamp.__doc__)
    parser.add_argument("--version", action="version", version=f"msamp {msamp.__version__}")
    parser.add_argument(
        "--local_rank", "--local-rank", help=argparse.SUPPRESS
    )  # Some launchers add it.
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"run": run, "plan": plan, "demo": demo, "bench": bench, "doctor": doctor}
    for name, module in modules.items():
        about = module.__doc__
        command = commands.add_parser(
            name, help=about, description=about, allow_abbrev=module is not run
        )
        module.add_arguments(command)
    words = list(sys.argv[1:] if argv is None else argv)
    ours, first = len(words), int(bool(words) and words[0].startswith("--local"))
    if words[first : first + 1] == ["run"]:
        ours = first + 1 + run.split(commands.choices["run"], words[first + 1 :])
    args = parser.parse_args(words[:ours])
    args.script_arguments = words[:first] + words[ours:]
    if args.command == "run":  # The script's errors are its own.
        run.run(args, commands.choices["run"])
        return 0
    try:
        return modules[args.command].run(args) or 0
    except (UsageError, torch.OutOfMemoryError) as error:
        print(f"msamp {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
