"""Check the installation and, under a launcher, measure which format pays, and from what size."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from msamp._bench import launch, races
from msamp._bench.timing import OURS, Race, measure
from msamp._cli import advice, installation
from msamp._cli.arguments import add_format, add_repeats, add_sizes, check_memory, size_text
from msamp._formats import Recipe
from msamp._wire.planning.topology import node_name
from msamp._wire.running.channel import channel_for

_PEERS = ("bf16", "fp32")
_FEWEST_REPEATS = 5
"""With fewer, chance alone puts all of one side's turns ahead too often."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, "2Ki,16Ki,128Ki,1Mi,8Mi")
    add_format(parser)
    add_repeats(parser, 9)
    parser.add_argument("--json", action="store_true", help="print JSON rather than text")


def run(args: argparse.Namespace) -> int:
    with launch.joined() as device:
        check_memory(args.sizes, device)
        report: dict[str, Any] = {
            "facts": installation.facts(device),
            "problems": installation.problems(device),
            "recommended_format": Recipe().format,
        }
        if (launch.launched_ranks() or 1) > 1:
            report["problems"] = _problems_of_all_ranks(report["problems"])
            if not report["problems"]:
                report |= _measure(device, sorted(set(args.sizes)), args.repeats, args.format)
        if launch.is_first_rank():
            print(json.dumps(report, indent=2)) if args.json else _print(report)
    return 1 if report["problems"] else 0


def sure_speedup(result: dict[str, Any], peer: str, repeats: int) -> float:
    """Return the speed-up over `peer`, or at most 1 if noise could explain it."""
    is_sure = repeats >= _FEWEST_REPEATS and result["spread"][peer][0] > 1
    return float(result["speedup"][peer] if is_sure else min(result["speedup"][peer], 1))


def wins_from(results: Sequence[dict[str, Any]], peer: str, repeats: int) -> int | None:
    """Return the smallest size from which msamp beats `peer` at every size tried, if any."""
    least = None
    for result in sorted(results, key=lambda result: -result["numel"]):
        if sure_speedup(result, peer, repeats) < advice.CLEAR_WIN:
            break
        least = result["numel"]
    return least


def _gathered(value: object) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _problems_of_all_ranks(own: list[str]) -> list[str]:
    each = _gathered(own)
    return [
        f"On ranks {[rank for rank, found in enumerate(each) if problem in found]}: {problem}"
        for problem in dict.fromkeys(problem for found in each for problem in found)
    ]


def _measure(
    device: torch.device, numels: Sequence[int], repeats: int, format: str
) -> dict[str, Any]:
    nodes = _gathered(node_name())
    assert dist.group.WORLD is not None
    channel = channel_for(dist.group.WORLD, device)
    topology = channel.topology()
    peers = {
        ("inside a node" if node == nodes[0] else "between nodes"): rank
        for rank, node in enumerate(nodes)
        if rank
    }
    speeds = {f"link {name}": _link(peer, device, repeats) for name, peer in peers.items()}
    for race in races.codec(numels[-1], device, format) if launch.is_first_rank() else ():
        speeds[race.name] = {
            "values_per_second": race.numel / measure(race, device, repeats)["seconds"][OURS]
        }
    verdicts = {}
    for name in races.COLLECTIVES:
        results = [
            measure(race, device, repeats)
            for numel in numels
            for race in races.collective(name, numel, device, format)
        ]
        verdicts[name] = {
            peer: {
                "wins_from": wins_from(results, peer, repeats),
                "speedup": results[-1]["speedup"][peer],
                "spread": results[-1]["spread"][peer],
            }
            for peer in _PEERS
        }
    formats = {
        each: measure(race, device, repeats)
        for each in (Recipe().format, *advice.WORTH_LEAVING_THE_DEFAULT)
        for race in races.collective("all_reduce", numels[-1], device, each)
    }
    sure = {each: sure_speedup(result, "bf16", repeats) for each, result in formats.items()}
    ring_bytes = 8 * numels[-1] * (1 - 1 / len(nodes))
    seconds = formats[Recipe().format]["seconds"]["fp32"]
    return {
        "format": format,
        "repeats": repeats,
        "all_reduce_against_bf16": {f: each["speedup"]["bf16"] for f, each in formats.items()},
        "spread_against_bf16": {f: each["spread"]["bf16"] for f, each in formats.items()},
        "bus_bytes_per_second": ring_bytes / seconds,
        "recommended_format": None if channel.why_off() else advice.recommend(sure),
        "ranks_in_each_node": [nodes.count(node) for node in dict.fromkeys(nodes)],
        "ranks_in_each_domain": np.bincount(topology.real_domain_of).tolist(),
        "exchange": "two-level" if topology.two_level else "flat",
        "uncompressed_because": channel.why_off(),
        "speeds": speeds,
        "largest_size": numels[-1],
        "collectives": verdicts,
    }


def _link(peer: int, device: torch.device, repeats: int) -> dict[str, float]:
    """Time a small and a large message from rank 0 to `peer` and back."""

    def one_way_seconds(nbytes: int) -> float:
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)

        def round_trip() -> None:
            for src, dst in ((0, peer), (peer, 0)):
                if dist.get_rank() == src:
                    dist.send(buffer, dst)
                elif dist.get_rank() == dst:
                    dist.recv(buffer, src)

        return float(
            measure(Race("link", nbytes, {OURS: round_trip}), device, repeats)["seconds"][OURS] / 2
        )

    large = (256 if device.type == "cuda" else 16) << 20
    return {
        "latency_seconds": one_way_seconds(16),
        "bits_per_second": 8 * large / one_way_seconds(large),
    }


def _print(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    facts = Table.grid(padding=(0, 2))
    for name, value in report["facts"].items():
        facts.add_row(name, value)
    if "collectives" in report:
        facts.add_row("ranks in each node", str(report["ranks_in_each_node"]))
        domains = f", in domains of {report['ranks_in_each_domain']}"
        facts.add_row("exchange", report["exchange"] + domains * (report["exchange"] != "flat"))
        if because := report["uncompressed_because"]:
            facts.add_row("compression", f"off ({because}). MSAMP_COMPRESS=1 measures it anyway")
        for name, speed in report["speeds"].items():
            facts.add_row(name, _speed_text(speed))
        at = f"measured at {size_text(report['largest_size'])} values, and too low at a small size"
        busbw = f"--busbw {report['bus_bytes_per_second'] / 1e9:.3g}GB/s"
        facts.add_row("for msamp plan", f"{busbw} ({at})")
    console.print(facts)
    for problem in report["problems"]:
        console.print(f"Problem: {problem}", soft_wrap=True)
    if "collectives" in report:
        table = Table("", *(f"against {peer}" for peer in _PEERS), box=None, pad_edge=False)
        for name, verdicts in report["collectives"].items():
            table.add_row(name, *(_verdict_text(verdicts[peer], report) for peer in _PEERS))
        console.print(table)
        verdicts = [each[peer] for each in report["collectives"].values() for peer in _PEERS]
        if any(each["wins_from"] for each in verdicts):
            console.print(
                "DDP, FSDP and the adapters apply min_numel to each parameter and send them in "
                "buckets: keep its default there, and make the buckets at least this large."
            )
        console.print(_advice(report), soft_wrap=True)
    elif not report["problems"]:
        console.print(
            "No problems found. To see which format pays on your links, start this as you start "
            "your training, for example: torchrun --nproc-per-node 2 -m msamp doctor"
        )


def _speed_text(speed: dict[str, float]) -> str:
    if "values_per_second" in speed:
        return f"{speed['values_per_second'] / 1e9:.2f} G values/s"
    return f"{speed['bits_per_second'] / 1e9:.2f} Gbit/s, {speed['latency_seconds'] * 1e6:.0f} us"


def _with_spread(speedup: float, spread: Sequence[float]) -> str:
    return f"{speedup:.2f}x ({spread[0]:.2f} to {spread[1]:.2f})"


def _verdict_text(verdict: dict[str, Any], report: dict[str, Any]) -> str:
    speedup = _with_spread(verdict["speedup"], verdict["spread"])
    name, at = report["format"], f"{speedup} at {size_text(report['largest_size'])}"
    if (least := verdict["wins_from"]) is None:
        return f"{name} has no clear win\n{at}"
    return f"{name} wins from {size_text(least)}\n{at}\nmin_numel={least}"


def _advice(report: dict[str, Any]) -> str:
    speeds = ", ".join(
        f"{format} {_with_spread(speedup, report['spread_against_bf16'][format])}"
        for format, speedup in report["all_reduce_against_bf16"].items()
    )
    choice = "stock bf16, since no format is faster by more than the noise."
    if format := report["recommended_format"]:
        choice = advice.words_for(format)
    elif report["repeats"] < _FEWEST_REPEATS and not report["uncompressed_because"]:
        choice = f"nothing, since it takes --repeats {_FEWEST_REPEATS} to tell a gain from noise."
    size = size_text(report["largest_size"])
    return f"An all-reduce of {size} values against bf16: {speeds}.\nRecommended: {choice}"
