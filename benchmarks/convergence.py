"""Trains one model at each level, on three seeds, and compares the held-out losses.

    torchrun --nproc-per-node 2 benchmarks/convergence.py --plot docs/convergence.png
    torchrun --nproc-per-node 2 benchmarks/convergence.py --model distilgpt2

Every run of a seed has the same initial weights and batches. The damaged control shows that the
comparison can fail. It needs msamp-deepspeed, matplotlib for the plot, and transformers for
distilgpt2.
"""

import argparse
import gc
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from convergence_tasks import TASKS, Task
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench import launch

Curves = dict[str, list[dict[int, float]]]
"""For each method and seed, the held-out loss by step."""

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
        "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own data loader reads it.
        "gradient_clipping": 0,
        # Stage 3 would otherwise keep every parameter of so small a model, and gather none as FP8.
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 50_000_000,
        },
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


def train(task: Task, method: str, seed: int, steps: int) -> dict[int, float]:
    """Return the held-out loss at evenly spaced steps, the last one included."""
    torch.manual_seed(seed)
    msamp.reset_stats()
    model = task.model()
    optimizer = torch.optim.AdamW(model.parameters(), task.lr, betas=(0.9, 0.95), fused=True)
    wrapped, step = METHODS[method](model, optimizer)
    optimizer = getattr(wrapped, "optimizer", optimizer)
    order, curve = torch.Generator().manual_seed(1000 * seed + dist.get_rank()), {}
    for index in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = task.lr * min((index + 1) / task.warm_up, 1 - index / steps)
        step(wrapped(task.batch(order)))
        if (index + 1) * task.points % steps < task.points:
            curve[index + 1] = held_out_loss(task, wrapped)
    if method.startswith("O") and not msamp.stats():
        raise RuntimeError(f"{method} sent no FP8")
    if hasattr(wrapped, "destroy"):
        wrapped.destroy()
    return curve


@torch.no_grad()
def held_out_loss(task: Task, model: nn.Module) -> float:
    loss = model(task.held_out[dist.get_rank() :: dist.get_world_size()])
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def report(curves: Curves, steps: int) -> None:
    print("\n| Run | Held-out loss by seed | Mean | Against exact | Spread across seeds |")
    print("| --- | --- | --- | --- | --- |")
    exact = statistics.mean(run[steps] for run in curves["exact"])
    for method, runs in curves.items():
        losses = [run[steps] for run in runs]
        mean = statistics.mean(losses)
        spread = f"{(max(losses) - min(losses)) / mean:.2%}" if len(runs) > 1 else ""
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {method} | {each} | {mean:.4f} | {mean / exact - 1:+.2%} | {spread} |")


def plot(curves: Curves, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    at = list(curves["exact"][0])
    means = {
        method: torch.tensor([list(run.values()) for run in runs]).mean(dim=0)
        for method, runs in curves.items()
    }
    for method, mean in means.items():
        losses.plot(at, mean, label=method)
        gaps.plot(at, 100 * (mean / means["exact"] - 1))
    gaps.axhspan(-0.25, 0.25, color="0.9", zorder=0)
    gaps.set_yscale("symlog", linthresh=1, linscale=2)
    gaps.set_yticks([-0.25, 0, 0.25, 0.5, 1, 10, 40])
    gaps.yaxis.set_major_formatter("{x:g}")
    losses.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    gaps.set(xlabel="step", ylabel="% above the exact run (grey: 0.25%)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=TASKS, default="gpt")
    parser.add_argument("--steps", type=int, help="default: 600, or 40 for distilgpt2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=100, help="0 to 2 are for designing")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=[*METHODS], metavar="RUN")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if (launch.launched_ranks() or 1) < 2:
        parser.error("it needs a launcher with 2 ranks or more")
    if args.seeds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --seeds must be positive")
    with launch.joined() as device:
        task, curves = TASKS[args.model](device), {}
        steps = args.steps or task.steps
        torch.manual_seed(0)
        start = held_out_loss(task, task.model())
        if launch.is_first_rank():
            print(f"before training: {start:.4f}", flush=True)
        for method in dict.fromkeys(["exact", *args.only]):
            curves[method] = []
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                curves[method].append(curve := train(task, method, seed, steps))
                gc.collect()
                if launch.is_first_rank():
                    losses = " ".join(f"{loss:.4f}" for loss in curve.values())
                    print(f"{method}, seed {seed}: {losses}", flush=True)
        if launch.is_first_rank():
            report(curves, steps)
            if args.plot:
                plot(curves, args.plot)


if __name__ == "__main__":
    main()
