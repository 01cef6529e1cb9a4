"""Calculate whether compression would make a training job faster, with no cluster at hand."""

import argparse
import json
import re
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from msamp._bench.usage import UsageError
from msamp._cli import advice, installation
from msamp._cli.arguments import Joined, Mistake, count, flops, rate
from msamp._forecast import step
from msamp._forecast.calls import Group
from msamp._forecast.step import FORMATS, IDEAL, STOCK, Forecast, Job

MOST_PARAMETERS, MOST_GPUS = 100 * 10**12, 1 << 17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, read: Any, example: str, help: str, default: object = ...) -> None:
        given: Any = {"required": True} if default is ... else {"default": default}
        parser.add_argument(name, action=Joined, read=read, metavar=example, help=help, **given)

    add("--parameters", count(MOST_PARAMETERS, least=10**4), "7B", "the model's size")
    add("--nodes", _cluster, "4x8", "nodes, times the GPUs in each")
    add("--link", rate, "100gbit", "what one node can send to the others, over all its cards")
    add("--strategy", _strategy, "fsdp", ", ".join(step.STRATEGIES) + "; default: ddp", "ddp")
    add("--tokens", count(10**10), "8192", "on one GPU between two reductions; default: 8192", 8192)
    add("--gpu-speed", flops, "400TFLOPS", "what a GPU sustains; default: 400TFLOPS", 400e12)
    add("--node-link", rate, "300GB/s", "from a GPU inside its node; default: 300GB/s", 2400e9)
    add("--embeddings", count(MOST_PARAMETERS, least=0), "0", "parameters in them and the head", 0)
    add("--layers", count(10**4), "32", "default: a usual number for the size", None)
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")


def run(args: argparse.Namespace) -> None:
    installation.check(None)
    if args.embeddings >= args.parameters:
        raise UsageError("--embeddings are part of --parameters, so they must be fewer")
    job = Job(
        args.parameters,
        args.embeddings,
        args.layers or step.usual_layers(args.parameters),
        args.nodes,
        args.strategy,
        args.tokens,
        args.link,
        args.node_link,
        args.gpu_speed,
    )
    rows = step.forecast(job)
    best_stock = rows.get(IDEAL, rows[STOCK]).step_seconds
    format = advice.recommend({each: best_stock / rows[each].step_seconds for each in FORMATS})
    report = {
        "note": "This is a calculation, not a measurement.",
        "job": vars(job) | {"cluster": job.cluster._asdict()},
        "forecasts": {name: row._asdict() for name, row in rows.items()},
        "assumptions": _assumptions(job),
        "recommended_format": format,
        "recommendation": _recommendation(job, rows, format),
    }
    print(json.dumps(report, indent=2)) if args.json else _print(job, rows, report)


def _cluster(text: str) -> Group:
    found = re.fullmatch(r"\s*(\d{1,9})\s*[x*\u00d7]\s*(\d{1,9})\s*", text.lower())
    if found is None:
        raise Mistake(f"expected nodes times the GPUs in each, like 4x8, but got {text!r}")
    group = Group(int(found[1]), int(found[2]))
    if not 1 <= group.size <= MOST_GPUS:
        raise Mistake(f"expected from 1 to {MOST_GPUS:,} GPUs in all, but got {text!r}")
    return group


def _strategy(text: str) -> str:
    name = re.sub(r"[\s_-]|stage|(?<=fsdp)[12]", "", text.lower())
    if name not in step.STRATEGIES:
        raise Mistake(f"expected one of {', '.join(step.STRATEGIES)}, but got {text!r}")
    return name


def _assumptions(job: Job) -> list[str]:
    return [
        f"A dense Transformer of {job.layers} layers in bf16, with {job.embeddings:,} parameters "
        "in embeddings and head, which are gathered exactly (--layers, --embeddings).",
        f"A GPU sustains {job.flops / 1e12:g} TFLOPS, and a token takes 6 operations a parameter "
        "(--gpu-speed). The optimizer's step and recomputation are left out.",
        f"A node is one NVLink domain, at {job.node_bits_a_second / 8e9:g} GB/s a GPU "
        "(--node-link). Links run at their full speed, with no latency.",
        f'"{STOCK}" sends in one ring. "{IDEAL}" sends in two levels, as msamp does: NCCL can '
        "come close to that. The formats' bytes and launches come from msamp's own plans.",
        f"Encoding moves {step.MEMORY_BYTES_A_SECOND / 1e12:g} TB/s, and counts as computation. "
        f"The host takes {step.LAUNCH_SECONDS * 1e6:.0f} us a launch, and "
        f"{step.COLLECTIVE_SECONDS * 1e6:.0f} us a collective. No GPU has confirmed these.",
        "Forward and backward each last as long as their slowest part. ZeRO 1's traffic and "
        "ZeRO 2's gather overlap nothing. Buckets have their default sizes.",
        "The state is bf16 weights and gradients, a float32 master, Adam's moments and msamp's "
        "scratch. Activations come on top.",
    ]


def _recommendation(job: Job, rows: dict[str, Forecast], format: str | None) -> str:
    stock = rows[STOCK]
    if format is not None:
        gains = (
            f"{rows[name].step_seconds / rows[format].step_seconds:.2f}x as fast as {name}"
            for name in (STOCK, IDEAL)
            if name in rows
        )
        caution = " With Muon, or to be careful, use int8." * (format == "e2m1")
        speed = f"Its step would be {', and '.join(gains)}."
        return f'Use Recipe(format="{format}"). {speed}{caution}'
    if job.cluster.nodes == 1:
        reason = "inside one NVLink domain, compression stays off"
    else:
        reason = (
            f"a step computes for {_time(stock.compute_seconds)} and sends for "
            f"{_time(stock.link_seconds)}, and no format shortens it by 5%"
        )
    if IDEAL in rows and stock.step_seconds > advice.CLEAR_WIN * rows["int8"].step_seconds:
        return (
            f"This will help you only if NCCL sends in one ring, and not in two levels: {reason}."
        )
    return f"This will not help you to train faster: {reason}. Low-bit Adam still saves memory."


def _print(job: Job, rows: dict[str, Forecast], report: dict[str, Any]) -> None:
    table = Table("a step", *rows, box=None, pad_edge=False)
    labels = (
        "bytes that leave a node",
        "time on the link",
        "time inside a node",
        "the host's time",
        "computation",
        "step, with overlap",
        "training state a GPU",
        "  with low-bit Adam",
    )
    for label, field in zip(labels, Forecast._fields, strict=True):
        show = _time if field.endswith("seconds") else decimal
        values = (getattr(row, field) for row in rows.values())
        table.add_row(label, *("-" if value is None else show(value) for value in values))
    console = Console(markup=False, highlight=False)
    console.print(
        f"{job.parameters:,} parameters under {job.strategy}, on {job.cluster.nodes} x "
        f"{job.cluster.per_node} GPUs with {job.tokens:,} tokens each, and "
        f"{job.link_bits_a_second / 1e9:g} Gbit/s a node.\n"
    )
    console.print(table)
    console.print(f"\n{report['note']} It assumes:")
    assumptions = Table.grid(padding=(0, 1))
    for assumption in report["assumptions"]:
        assumptions.add_row("-", assumption)
    console.print(assumptions)
    console.print(f"\n{report['recommendation']}", soft_wrap=True)


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
