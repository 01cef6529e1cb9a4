"""Run an unchanged script with each of its DDP and FSDP models switched on."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from msamp._audit import audit
from msamp._bench.usage import UsageError
from msamp._cli import arguments
from msamp._cli.run import script, summary
from msamp._cli.run.compare import Comparison
from msamp._cli.run.local import Local
from msamp._formats import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "msamp run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    arguments.add_format(parser)
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a parameter or module whose traffic stays exact; may be given several times",
    )
    parser.add_argument(
        "--weights",
        action=argparse.BooleanOptionalAction,
        help="round the weights that FSDP gathers; default: unless there may be a reference model",
    )
    parser.add_argument(
        "--local-steps",
        type=arguments.count(10**6),
        metavar="N",
        help="exchange weights between nodes every N steps, in place of gradients",
    )
    parser.add_argument(
        "--warm-up",
        type=arguments.count(10**9, 0),
        default=0,
        metavar="N",
        help="with --local-steps, exchange more often in the first N steps: use it from scratch",
    )
    parser.add_argument("--audit", action="store_true", help="print a table of all traffic")
    parser.add_argument(
        "--compare", action="store_true", help="time exact and rounded steps, in turns"
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m")
    parser.add_argument("script", nargs="?", metavar="SCRIPT")


def split(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    """Return how many of the words are ours. argparse would read the script's options too."""
    takes_value = [
        name for action in parser._actions if action.nargs != 0 for name in action.option_strings
    ]
    place = 0
    while place < len(words) and words[place].startswith("-"):
        word = words[place]
        place += 1 + (word in takes_value)
        if word.startswith("-m"):
            return place
    return place + 1


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    from msamp._cli.run.models import Models  # It imports FSDP, which is slow.

    try:
        start = script.prepare(args.script, args.module, args.script_arguments)
    except UsageError as error:
        parser.error(str(error))
    if args.compare and args.local_steps:
        parser.error("--compare times rounding alone: leave out --local-steps")
    if args.warm_up and not args.local_steps:
        parser.error("--warm-up needs --local-steps")
    models = Models(Recipe(args.format), args.exclude, args.weights)
    comparison = Comparison(models) if args.compare else None
    local = Local(models, args.local_steps, args.warm_up) if args.local_steps else None
    with audit() if args.audit else contextlib.nullcontext() as report:
        process = os.getpid()
        try:
            with local.until_the_end() if local else contextlib.nullcontext():
                start()
        finally:
            if os.getpid() == process and models.rank() == 0:  # A forked worker may exit here too.
                lines = [
                    *summary.lines(models),
                    *(comparison.lines_at_exit() if comparison else ()),
                ]
                summary.say(lines)
                if report is not None:
                    print(report, file=sys.stderr)
