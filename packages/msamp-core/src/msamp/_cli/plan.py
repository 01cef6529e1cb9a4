"""Calculate whether compression would make a training job faster, with no cluster at hand."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from msamp._cli import advice, installation, job_options
from msamp._cli.forecast import step
from msamp._cli.forecast.cluster import Cluster
from msamp._cli.forecast.step import FORMATS, IDEAL, LOCAL, STOCK, Forecast, Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_options.add_to(parser)
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")


def run(args: argparse.Namespace) -> None:
    installation.check(None)
    job = job_options.job_of(args)
    rows = step.forecast(job)
    best_stock = rows.get(IDEAL, rows[STOCK]).step_seconds
    format = advice.recommend({each: best_stock / rows[each].step_seconds for each in FORMATS})
    otherwise = best_stock if format is None else rows[format].step_seconds
    is_local = (
        LOCAL in rows
        and otherwise >= advice.WORTH_LOCAL_STEPS * rows[LOCAL].step_seconds
        and rows[LOCAL].state_bytes <= args.gpu_memory
    )
    report = {
        "note": "This is a calculation, not a measurement.",
        "job": job._asdict() | {"model": job.model._asdict(), "cluster": job.cluster._asdict()},
        "forecasts": {name: row._asdict() for name, row in rows.items()},
        "assumptions": _assumptions(job),
        "memory_problem": _memory_problem(job, rows, args.gpu_memory),
        "recommended_format": format,
        "recommends_local_steps": is_local,
        "recommendation": _recommendation(job, rows, format)
        + (_local_steps(rows, otherwise) if is_local else ""),
    }
    print(json.dumps(report, indent=2)) if args.json else _print(job, rows, report)


def _assumptions(job: Job) -> list[str]:
    model = job.model
    return [
        f"A Transformer of {model.layers} layers in bf16, with {model.embeddings:,} parameters "
        "in embeddings and head, which are gathered exactly (--layers, --embeddings). "
        f"{model.trainable:,} are trained, and a token uses {model.active:,} (--trainable, "
        "--active). Experts travel like other weights.",
        f"A GPU sustains {job.flops / 1e12:g} TFLOPS (--gpu-speed). A token takes 4 operations a "
        "parameter, 2 more if that is trained, and 2 more with --recompute.",
        f"{_links(job.cluster)} (--nvlink, --node-link). Links run at their full speed, with no "
        "latency.",
        f'"{STOCK}" sends in one ring. "{IDEAL}" sends in two levels, as msamp does: NCCL can '
        "come close to that. The formats' bytes and launches come from msamp's own plans.",
        f"Encoding and the optimizer's step move {step.MEMORY_BYTES_A_SECOND / 1e12:g} TB/s, and "
        f"count as computation. The host takes {step.LAUNCH_SECONDS * 1e6:.0f} us a launch, and "
        f"{step.COLLECTIVE_SECONDS * 1e6:.0f} us a collective. No GPU has confirmed these.",
        "Forward and backward each last as long as their slowest part. DDP, ZeRO 0 and ZeRO 1 "
        "reduce once a step, and the others in each micro-batch. ZeRO 1's traffic and ZeRO 2's "
        "gather overlap nothing. Buckets have their default sizes.",
        f"Local steps exchange the change of the weights in int2 every {step.EVERY} steps, beside "
        "the steps. Inside a node they are stock DDP or FSDP. ZeRO cannot take them.",
        "The state is bf16 weights and gradients, a float32 master, Adam's moments and msamp's "
        "scratch. Activations come on top.",
    ]


def _links(cluster: Cluster) -> str:
    speed = f"{cluster.node_bits_a_second / 8e9:g} GB/s a GPU"
    if cluster.nvlink >= cluster.per_node:
        return f"NVLink joins each {cluster.nvlink} GPUs, at {speed}"
    bridges = f", and NVLink joins each {cluster.nvlink}" * (cluster.nvlink > 1)
    return f"PCIe joins a node's GPUs, at {speed}{bridges}"


def _memory_problem(job: Job, rows: dict[str, Forecast], gpu_bytes: int) -> str | None:
    ours = rows[FORMATS[0]]
    if ours.state_bytes <= gpu_bytes:
        return None
    problem = (
        f"The training state, {decimal(ours.state_bytes)}, cannot fit a GPU of "
        f"{decimal(gpu_bytes)} (--gpu-memory)."
    )
    if (low_bit := ours.state_bytes_with_low_bit_adam or 0) <= gpu_bytes:
        return f"{problem} With low-bit Adam it leaves {decimal(gpu_bytes - low_bit)} free."
    is_sharded = job.strategy in ("fsdp", "zero3") or job.cluster.size == 1
    remedy = "more GPUs, or fewer trained parameters" if is_sharded else "--strategy fsdp"
    return f"{problem} Nor can it with low-bit Adam. Try {remedy}."


def _recommendation(job: Job, rows: dict[str, Forecast], format: str | None) -> str:
    stock = rows[STOCK]
    if format is not None:
        gains = (
            f"{rows[name].step_seconds / rows[format].step_seconds:.2f}x as fast as {name}"
            for name in (STOCK, IDEAL)
            if name in rows
        )
        return f"A step would be {', and '.join(gains)}: use {advice.words_for(format)}"
    reason = "inside one NVLink domain, compression stays off"
    if step.is_compressed(job):
        reason = (
            f"a step computes for {_time(stock.compute_seconds)} and sends for "
            f"{_time(max(stock.link_seconds, stock.inside_node_seconds))}, and no format "
            "shortens it by 5%"
        )
    if IDEAL in rows and stock.step_seconds > advice.CLEAR_WIN * rows[FORMATS[0]].step_seconds:
        return (
            f"This will help you only if NCCL sends in one ring, and not in two levels: {reason}."
        )
    return f"This will not help you to train faster: {reason}. Low-bit Adam still saves memory."


def _local_steps(rows: dict[str, Forecast], otherwise: float) -> str:
    gain = otherwise / rows[LOCAL].step_seconds
    return f" Local steps would be {gain:.2f}x as fast as that: use {advice.LOCAL_STEPS}"


def _print(job: Job, rows: dict[str, Forecast], report: dict[str, Any]) -> None:
    headers = (name.replace(" ", "\n") for name in rows)
    table = Table("a step", *headers, box=None, pad_edge=False, collapse_padding=True)
    labels = (
        "bytes off a node",
        "time on the link",
        "time in a node",
        "the host's time",
        "computation",
        "all, overlapped",
        "state on a GPU",
        "  low-bit Adam",
        "  feedback adds",
    )
    for label, field in zip(labels, Forecast._fields, strict=True):
        show = _time if field.endswith("seconds") else decimal
        values = (getattr(row, field) for row in rows.values())
        table.add_row(label, *("-" if value is None else show(value) for value in values))
    console = Console(markup=False, highlight=False)
    cluster = job.cluster
    network = f", and {cluster.link_bits_a_second / 1e9:g} Gbit/s a node"
    console.print(
        f"{job.model.parameters:,} parameters under {job.strategy}, on {cluster.nodes} x "
        f"{cluster.per_node} GPUs with {job.micro_batches} x {job.tokens:,} tokens each"
        f"{network * bool(rows[STOCK].link_seconds)}.\n"
    )
    console.print(table)
    console.print(f"\n{report['note']} It assumes:")
    assumptions = Table.grid(padding=(0, 1))
    for assumption in report["assumptions"]:
        assumptions.add_row("-", assumption)
    console.print(assumptions)
    for verdict in filter(None, (report["memory_problem"], report["recommendation"])):
        console.print(f"\n{verdict}", soft_wrap=True)


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
