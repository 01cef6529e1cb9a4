"""Train a small GPT under DDP, once exact and once with rounded gradients, and compare the two."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress
from rich.table import Table
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench import gpt, launch
from msamp._bench.usage import UsageError
from msamp._cli import installation
from msamp._cli.arguments import add_format, count
from msamp._kernels import backends
from msamp.ddp import FP8HookState, fp8_compress_hook

WIDTH, DEPTH, CONTEXT = 128, 2, 64
BATCH = 12  # Windows for each rank.
LEARNING_RATE = 4e-3
MOST_LOCAL_RANKS = 128


@dataclass
class Run:
    model: DistributedDataParallel
    held_out_loss: float
    step_seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument(
        "--ranks", type=count(10**6), metavar="N", help="default: 2, or the launcher's"
    )
    parser.add_argument("--steps", type=count(10**9), metavar="N", default=400, help="default: 400")
    add_format(parser)


def run(args: argparse.Namespace) -> None:
    launched = launch.launched_ranks()
    installation.check(launch.device_of_this_rank())
    if launched and args.ranks not in (None, launched):
        raise UsageError(f"--ranks is {args.ranks}, but the launcher started {launched}")
    ranks = launched or args.ranks or 2
    if ranks < 2:
        raise UsageError("one rank exchanges no gradients: use at least 2")
    if not launched and ranks > MOST_LOCAL_RANKS:
        raise UsageError(f"--ranks is {ranks}, but it starts at most {MOST_LOCAL_RANKS} by itself")
    launch.on_ranks(_compare, ranks, gpt.read_text(args.text, CONTEXT), args.steps, args.format)


def _compare(device: torch.device, text: bytes, steps: int, format: str) -> None:
    corpus = gpt.Corpus(text, CONTEXT, device)
    console = Console(quiet=not launch.is_first_rank())
    console.print(f"Training on {decimal(len(text))} of text, with {dist.get_world_size()} ranks.")
    with Progress(console=console) as progress:
        exact, rounded = [
            _train(corpus, device, steps, state, partial(progress.advance, task))
            for state, task in [
                (None, progress.add_task("exact", total=steps)),
                (FP8HookState(recipe=msamp.Recipe(format)), progress.add_task(format, total=steps)),
            ]
        ]
    traffic = msamp.stats()["ddp"]
    error = _gradient_error(rounded.model, corpus.batch(BATCH, _batch_order()))

    table = Table("", "exact", format)
    table.add_row("held-out loss", f"{exact.held_out_loss:.4f}", f"{rounded.held_out_loss:.4f}")
    table.add_row("gradient error", "-", f"{error:.2%}")
    table.add_row(
        "bytes sent by a rank", decimal(traffic["bytes_if_exact"]), decimal(traffic["bytes_sent"])
    )
    table.add_row("step time", *(f"{run.step_seconds * 1e3:.1f} ms" for run in (exact, rounded)))
    table.add_row("kernel back end", "-", backends.describe(device))
    console.print(table)
    console.print(
        "Fewer bytes shorten a step when it waits for the network. Local ranks hardly do."
    )


def _batch_order() -> torch.Generator:
    return torch.Generator().manual_seed(dist.get_rank())


def _train(
    corpus: gpt.Corpus,
    device: torch.device,
    steps: int,
    state: FP8HookState | None,
    tick: Callable[[], None],
) -> Run:
    torch.manual_seed(0)
    model = DistributedDataParallel(gpt.GPT(WIDTH, DEPTH, CONTEXT).to(device))
    if state:
        model.register_comm_hook(state, fp8_compress_hook)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
    )
    order, seconds = _batch_order(), []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(corpus.batch(BATCH, order))
        loss.backward()
        optimizer.step()
        schedule.step()
        loss.item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
        tick()
    with torch.no_grad():
        return Run(model, model.module(corpus.held_out).item(), statistics.median(seconds))


def _gradient_error(model: DistributedDataParallel, batch: Tensor) -> float:
    """Return the relative L2 distance of the hook's average from the exact one, on one batch."""

    def gradient() -> Tensor:
        model.zero_grad()
        model(batch).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    with model.no_sync():
        exact = gradient() / dist.get_world_size()
    dist.all_reduce(exact)
    return float((gradient() - exact).norm() / exact.norm())
