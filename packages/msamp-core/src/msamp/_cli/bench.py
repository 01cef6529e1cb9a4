"""Time the kernels and, under a launcher, each collective beside torch's own."""

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from msamp._bench import launch, races
from msamp._bench.timing import OURS, Race, measure
from msamp._bench.usage import UsageError
from msamp._cli import installation
from msamp._cli.arguments import add_format, add_repeats, add_sizes, check_memory, size_text
from msamp._kernels import backends

_LOCAL = ("codec", "adam")
_NAMES = (*_LOCAL, *races.COLLECTIVES, "tensor_dist", "ddp")
_HOW_TO_LAUNCH = "torchrun --nproc-per-node 2 -m msamp bench"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=_NAMES, metavar="NAME", help=", ".join(_NAMES))
    add_sizes(parser, "4Ki,64Ki,1Mi,16Mi")
    add_format(parser)
    add_repeats(parser, 7)
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")


def run(args: argparse.Namespace) -> None:
    ranks = launch.launched_ranks() or 1
    names = args.only or (_NAMES if ranks > 1 else list(_LOCAL))
    if ranks == 1 and (grouped := [name for name in names if name not in _LOCAL]):
        raise UsageError(f"{grouped[0]} needs at least 2 ranks, as in: {_HOW_TO_LAUNCH}")
    with launch.joined() as device:
        check_memory(args.sizes, device)
        installation.check(device)
        report = {
            "ranks": ranks,
            "backend": dist.get_backend() if dist.is_initialized() else None,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "threads": torch.get_num_threads(),
            "kernels": backends.describe(device),
            "format": args.format,
            "torch": torch.__version__,
            "results": [
                measure(race, device, args.repeats)
                for race in _races(names, args.sizes, device, args.format)
            ],
        }
        if not launch.is_first_rank():
            return
        if args.json:
            print(json.dumps(report, indent=2))
        else:
            _print(report)


def _races(
    names: Sequence[str], numels: Sequence[int], device: torch.device, format: str
) -> Iterator[Race]:
    for name in names:
        if name == "tensor_dist":
            yield from races.tensor_dist(device)
        elif name == "ddp":
            yield from races.ddp(device, format)
        elif name in races.COLLECTIVES:
            for numel in numels:
                yield from races.collective(name, numel, device, format)
        elif launch.is_first_rank():  # The others wait, and leave it the machine.
            local = races.adam if name == "adam" else partial(races.codec, format=format)
            for numel in numels:
                yield from local(numel, device)


def _print(report: dict[str, Any]) -> None:
    table = Table("", "values", "msamp", "peers, and msamp's speed against them", box=None)
    for result in report["results"]:
        seconds = result["seconds"]
        peers = [
            f"{name} {seconds[name] * 1e3:.2f} ms {ratio:.2f}x"
            for name, ratio in result["speedup"].items()
        ]
        if "error" in result:
            peers.append(f"error {result['error']:.2%}")
        if "link_bytes" in result:
            each = (
                f"{name} {sent / result['numel']:.2f}"
                for name, sent in result["link_bytes"].items()
            )
            peers.append(f"link bytes a value: {', '.join(each)}")
        table.add_row(
            result["name"],
            size_text(result["numel"]),
            f"{seconds[OURS] * 1e3:.2f} ms",
            "\n".join(peers),
        )
    console = Console(markup=False, highlight=False)
    console.print(
        ", ".join(f"{key}: {value}" for key, value in report.items() if key != "results" and value)
    )
    console.print(table)
    if report["ranks"] == 1:
        console.print(f"For the collectives, use a launcher: {_HOW_TO_LAUNCH}")
