"""The options with which `msamp plan` is told of a job."""

import argparse
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msamp._bench.usage import UsageError
from msamp._cli.arguments import Joined, Mistake, count, flops, memory, percentage, rate
from msamp._cli.forecast import cluster, model
from msamp._cli.forecast.cluster import Cluster
from msamp._cli.forecast.model import Model
from msamp._cli.forecast.step import STRATEGIES, Job

MOST_PARAMETERS, MOST_GPUS, MOST_CONFIG_BYTES = 100 * 10**12, 1 << 17, 4 << 20


def add_to(parser: argparse.ArgumentParser) -> None:
    def add(name: str, read: Any, example: str, help: str, **more: Any) -> None:
        help += f"; default: {example}" * ("default" in more)
        parser.add_argument(name, action=Joined, read=read, metavar=example, help=help, **more)

    add("--parameters", count(MOST_PARAMETERS, least=10**4), "7B", "the model's size")
    add("--config", _config, "config.json", "or its Hugging Face config, or the folder of that")
    add("--embeddings", count(MOST_PARAMETERS, least=0), "1B", "parameters in them and the head")
    add("--layers", count(10**4), "32", "default: a usual number for the size")
    add("--trainable", _part, "0.5%", "with LoRA: a percentage or a number; default: all")
    add("--active", _part, "13B", "with experts: the parameters that a token uses; default: all")
    add("--nodes", _nodes, "4x8", "nodes, times the GPUs in each", required=True)
    add("--link", rate, "100gbit", "what one node can send to the others, over all its cards")
    add("--node-link", rate, "300GB/s", "from a GPU inside its node; below 70GB/s it is PCIe")
    add("--busbw", rate, "11GB/s", "measured, for either: a large all-reduce's bus bandwidth")
    add("--nvlink", count(MOST_GPUS, least=0), "72", "GPUs that NVLink joins; default: a node's")
    add("--gpu-speed", flops, "400TFLOPS", "what a GPU sustains", default=400e12)
    add("--gpu-memory", memory, "80GB", "what a GPU holds", default=80 * 2**30)
    add("--strategy", _strategy, "ddp", ", ".join(STRATEGIES), default="ddp")
    add("--tokens", count(10**10), "8192", "on one GPU in one micro-batch", default=8192)
    add("--micro-batches", count(10**6), "1", "in one step", default=1)
    parser.add_argument("--recompute", action="store_true", help="with activation checkpointing")


def job_of(args: argparse.Namespace) -> Job:
    step = args.strategy, args.tokens, args.gpu_speed, args.micro_batches, args.recompute
    return Job(_model(args), _cluster(args), *step)


def _model(args: argparse.Namespace) -> Model:
    if not (args.parameters or args.config):
        raise UsageError("describe the model with --parameters or --config")
    total = args.parameters or args.config.parameters
    base = args.config or Model(total, 0, total, total, model.usual_layers(total))
    found = Model(
        total,
        base.embeddings if args.embeddings is None else args.embeddings,
        args.active(total) if args.active else base.active * total // base.parameters,
        args.trainable(total) if args.trainable else total,
        args.layers or base.layers,
    )
    if found.embeddings >= total:
        raise UsageError("--embeddings are part of --parameters, so they must be fewer")
    for name in ("active", "trainable"):
        if getattr(found, name) > total:
            raise UsageError(f"--{name} is part of the {total:,} parameters, so it cannot be more")
    return found


def _cluster(args: argparse.Namespace) -> Cluster:
    (nodes, per_node), link, inside = args.nodes, args.link, args.node_link
    if args.busbw:  # In a ring, that is the speed of the slowest link.
        if link if nodes > 1 else inside:
            given = "--link" if nodes > 1 else "--node-link"
            raise UsageError(f"--busbw and {given} describe the same link: give one of them")
        joined = max(args.nvlink or 1, 1)  # They share it.
        if nodes > 1:
            link = args.busbw / max(joined // per_node, 1)
        else:
            inside = args.busbw / (joined if joined < per_node else 1)
    nvlink = 1 if inside and inside < cluster.FASTEST_PCIE else per_node
    nvlink = nvlink if args.nvlink is None else min(max(args.nvlink, 1), nodes * per_node)
    if max(nvlink, per_node) % min(nvlink, per_node) or nodes * per_node % nvlink:
        raise UsageError(
            f"--nvlink {nvlink} must be an even share of a node of {per_node} GPUs, or whole nodes "
            f"that are an even share of all {nodes}"
        )
    if not link and max(nvlink, per_node) < nodes * per_node:
        raise UsageError("describe the network with --link or --busbw")
    usual = cluster.NVLINK_BITS_A_SECOND if nvlink >= per_node else cluster.PCIE_BITS_A_SECOND
    return Cluster(nodes, per_node, nvlink, link or cluster.NVLINK_BITS_A_SECOND, inside or usual)


def _nodes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*[x*\u00d7]\s*(\d{1,9})\s*", text.lower())
    if found is None:
        raise Mistake(f"expected nodes times the GPUs in each, like 4x8, but got {text!r}")
    if not 1 <= int(found[1]) * int(found[2]) <= MOST_GPUS:
        raise Mistake(f"expected from 1 to {MOST_GPUS:,} GPUs in all, but got {text!r}")
    return int(found[1]), int(found[2])


def _strategy(text: str) -> str:
    name = re.sub(r"[\s_-]|stage|(?<=fsdp)[12]", "", text.lower())
    if name not in STRATEGIES:
        raise Mistake(f"expected one of {', '.join(STRATEGIES)}, but got {text!r}")
    return name


def _part(text: str) -> Callable[[int], int]:
    """Read some of a model's parameters. Return what counts them, given all."""
    if text.strip().endswith("%"):
        share = percentage(text)
        return lambda total: math.ceil(share * total)
    if re.fullmatch(r"\s*(\d{0,3}\.\d+|\d{1,3})\s*", text):
        raise Mistake(f"{text!r} could be a share or a percentage: write it like 0.5% or 40M")
    number = count(MOST_PARAMETERS)(text)
    return lambda total: number


def _config(text: str) -> Model:
    path = Path(text).expanduser()
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            content = file.read(MOST_CONFIG_BYTES + 1)
        if len(content) > MOST_CONFIG_BYTES:
            raise ValueError(f"it has over {MOST_CONFIG_BYTES >> 20} MiB")
        found = model.of_config(json.loads(content))
        if found.parameters > MOST_PARAMETERS:
            raise ValueError(f"it has over {MOST_PARAMETERS:,} parameters")
    except (OSError, ValueError, RecursionError) as error:
        raise Mistake(f"cannot size a model from {text!r}: {error}. Use --parameters") from error
    return found
