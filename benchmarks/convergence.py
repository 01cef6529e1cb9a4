"""Trains one small GPT at each level, on three seeds, and compares the held-out losses.

    torchrun --nproc-per-node 2 benchmarks/convergence.py --plot docs/convergence.png

Every run of a seed has the same initial weights and batches. The damaged control shows that the
comparison can fail. It needs msamp-deepspeed, and matplotlib for the plot.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._cli import gpt, launch

WIDTH, DEPTH, CONTEXT, BATCH = 128, 2, 64, 8
LEARNING_RATE = 2e-3
POINTS = 10  # On each curve.

Trainer = tuple[nn.Module, Callable[[Tensor], None]]
"""The wrapped model, and the function that takes a step from its loss."""


def with_ddp(model, optimizer, level=None, gemm=False, damaged=False) -> Trainer:
    if level:
        model, optimizer = msamp.initialize(model, optimizer, level, gemm=gemm)

    def step(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters() if damaged else ():
            # What a scale that is far too large does: all but the largest values become zero.
            magnitude = parameter.grad.abs()
            parameter.grad[magnitude < magnitude.max() / 4] = 0
        optimizer.step()

    return DistributedDataParallel(model), step


def with_deepspeed(model, optimizer, stage) -> Trainer:
    import deepspeed

    from msamp import deepspeed as msamp_deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 0,
        # Stage 3 would otherwise keep every parameter of so small a model, and gather none as FP8.
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "msamp": {"enabled": True, "opt_level": "O3", "gemm": False},
    }
    engine, *_ = msamp_deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return engine, step


METHODS = {
    "exact": with_ddp,
    "O1": partial(with_ddp, level="O1"),
    "O2": partial(with_ddp, level="O2"),
    "O3, ZeRO 2": partial(with_deepspeed, stage=2),
    "O3, ZeRO 3": partial(with_deepspeed, stage=3),
    "O2, FP8 matmuls": partial(with_ddp, level="O2", gemm=True),
    "damaged control": partial(with_ddp, damaged=True),
}
FIRST_SEED_ONLY = {"O2, FP8 matmuls"}  # They are slow on a CPU.


def train(
    method: str, seed: int, steps: int, corpus: gpt.Corpus, device: torch.device
) -> list[float]:
    """Return the held-out loss at `POINTS` evenly spaced steps."""
    torch.manual_seed(seed)
    msamp.reset_stats()
    model = gpt.GPT(WIDTH, DEPTH, CONTEXT).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    wrapped, step = METHODS[method](model, optimizer)
    optimizer = getattr(wrapped, "optimizer", optimizer)
    order, curve = torch.Generator().manual_seed(1000 * seed + dist.get_rank()), []
    for index in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min((index + 1) / 20, 1 - index / steps)
        step(wrapped(corpus.batch(BATCH, order)))
        if (steps - index - 1) % (steps // POINTS) == 0:
            with torch.no_grad():
                loss = wrapped(corpus.held_out[dist.get_rank() :: dist.get_world_size()][:256])
            dist.all_reduce(loss)
            curve.append(loss.item() / dist.get_world_size())
    if method.startswith("O") and not msamp.stats():
        raise RuntimeError(f"{method} sent no FP8")
    return curve[-POINTS:]


def report(curves: dict[str, list[list[float]]]) -> None:
    print("\n| Run | Held-out loss by seed | Mean | Against exact | Spread across seeds |")
    print("| --- | --- | --- | --- | --- |")
    for method, runs in curves.items():
        losses = [run[-1] for run in runs]
        mean = statistics.mean(losses)
        exact = statistics.mean(run[-1] for run in curves["exact"][: len(runs)])
        spread = f"{(max(losses) - min(losses)) / mean:.2%}" if len(runs) > 1 else ""
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {method} | {each} | {mean:.4f} | {mean / exact - 1:+.2%} | {spread} |")


def plot(curves: dict[str, list[list[float]]], steps: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    at = [steps - steps // POINTS * before for before in reversed(range(POINTS))]
    for method, runs in curves.items():
        mean = torch.tensor(runs).mean(dim=0)
        exact = torch.tensor(curves["exact"][: len(runs)]).mean(dim=0)
        losses.plot(at, mean, label=method)
        gaps.plot(at, 100 * (mean / exact - 1))
    gaps.axhspan(-0.25, 0.25, color="0.9", zorder=0)
    gaps.set_yscale("symlog", linthresh=1)
    gaps.yaxis.set_major_formatter("{x:g}")
    losses.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    gaps.set(xlabel="step", ylabel="% above the exact run (grey: 0.25%)")
    losses.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=[*METHODS], metavar="RUN")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if (launch.launched_ranks() or 1) < 2 or args.steps < POINTS or args.seeds < 1:
        parser.error(f"it needs a launcher with 2 ranks or more, {POINTS} steps and a seed")
    with launch.joined() as device:
        corpus = gpt.Corpus(gpt.read_text(None, CONTEXT), CONTEXT, device)
        curves = {}
        for method in dict.fromkeys(["exact", *args.only]):
            seeds = range(1 if method in FIRST_SEED_ONLY else args.seeds)
            curves[method] = [train(method, seed, args.steps, corpus, device) for seed in seeds]
            if launch.is_first_rank():
                print(method, [f"{run[-1]:.4f}" for run in curves[method]], flush=True)
        if launch.is_first_rank():
            report(curves)
            if args.plot:
                plot(curves, args.steps, args.plot)


if __name__ == "__main__":
    main()
