"""Held-out loss against wall time, for each way to send less, in one run.

    benchmarks/slow-link 200mbit 2 python benchmarks/race.py --model distilgpt2 --plot docs/race.png
    torchrun --nproc-per-node 4 benchmarks/race.py --seeds 3 --only stock local alone

Each rank is an island. The clock stops for evaluations, and islands sync only before the last.
A run may be named like "local warm_up=600 outer_lr=0.8", with options of `msamp.local_steps`.
"""

import argparse
import ast
import dataclasses
import gc
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from convergence_tasks import TASKS, Task, batch_order, held_out_loss
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench import hooks, launch
from msamp._bench.timing import link_bytes

RUNS = "stock", "PowerSGD", "post-local SGD", "default", "int2", "local", "alone"
Point = tuple[float, float]
"""Seconds, and the held-out loss."""


def nothing() -> None:
    pass


def prepared(name: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer):
    """Return the wrapped model, what follows each step, and what makes the replicas equal."""
    if name == "alone":
        return model, nothing, nothing
    if name == "post-local SGD":
        averager, at_once = PeriodicModelAverager(30), PeriodicModelAverager(1)
        averager.step = 1
        return model, *(
            lambda a=a: a.average_parameters(model.parameters()) for a in (averager, at_once)
        )
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if name.startswith("local"):
        pairs = (word.split("=") for word in name.split()[1:])
        options = {key: ast.literal_eval(value) for key, value in pairs}
        return wrapped, nothing, msamp.local_steps(wrapped, optimizer, **options).sync
    if name == "stock":
        wrapped.register_comm_hook(None, hooks.bf16)
    elif name == "PowerSGD":
        wrapped.register_comm_hook(*hooks.power_sgd(4))
    else:
        msamp.enable(wrapped, msamp.Recipe("int2") if name == "int2" else msamp.Recipe())
    return wrapped, nothing, nothing


def train(task: Task, name: str, seed: int, points: int) -> tuple[list[Point], float]:
    """Return the curve, and the bytes that left this node in a step."""
    torch.manual_seed(seed)
    model, order = task.model(), batch_order(seed)
    optimizer = torch.optim.AdamW(model.parameters(), task.lr, betas=(0.9, 0.95), fused=True)
    wrapped, after_step, sync = prepared(name, model, optimizer)
    curve, seconds = [], 0.0
    dist.barrier()
    before = link_bytes()
    for index in range(task.steps):
        start = time.perf_counter()
        optimizer.param_groups[0]["lr"] = task.learning_rate(index, task.steps)
        optimizer.zero_grad()
        wrapped(task.batch(order)).backward()
        optimizer.step()
        after_step()
        if index + 1 == task.steps:
            sent = link_bytes() - before
            sync()
        seconds += time.perf_counter() - start
        if (index + 1) * points % task.steps < points:
            curve.append((seconds, held_out_loss(task, model)))
    return curve, sent / task.steps


def plot(curves: dict[str, list[Point]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), ".-", label=name)
    axes.set(xlabel="seconds", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=TASKS, default="gpt")
    parser.add_argument("--only", nargs="+", default=RUNS, metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--windows", type=int, help="in a rank's batch")
    parser.add_argument("--points", type=int, default=1, help="how often to evaluate")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=100, help="0 to 2 are for designing")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    with launch.joined() as device:
        task, curves = TASKS[args.model](device), {}
        batch = partial(task.batch, size=args.windows) if args.windows else task.batch
        task = dataclasses.replace(task, steps=args.steps, lr=args.rate or task.lr, batch=batch)
        for name in args.only:
            runs = []
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                runs.append(train(task, name, seed, args.points))
                gc.collect()
            curves[name], ends = runs[0][0], [curve[-1] for curve, _ in runs]
            seconds, loss = map(statistics.mean, zip(*ends, strict=True))
            if launch.is_first_rank():
                each = ", ".join(f"{loss:.4f}" for _, loss in ends)
                way = ", ".join(f"{loss:.4f} at {at:.0f} s" for at, loss in curves[name][:-1])
                megabytes = runs[0][1] / 1e6
                print(
                    f"| {name} | {each} | {loss:.4f} | {seconds:.1f} s | {megabytes:.3f} MB |",
                    way,
                    flush=True,
                )
        if args.plot and launch.is_first_rank():
            plot(curves, args.plot)


if __name__ == "__main__":
    main()
