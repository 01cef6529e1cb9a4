"""Fine-tunes distilgpt2 under DDP in each way, and charts the held-out loss against wall time.

    benchmarks/slow-link 200mbit 2 python benchmarks/finetune.py --plot docs/finetune.png

Every run has the same batches. The clock stops for evaluation. It needs transformers, and
matplotlib for the plot.
"""

import argparse
import time

import torch
import torch.distributed as dist
from convergence_tasks import TASKS, batch_order, held_out_loss
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench import hooks, launch

METHODS = {
    "stock bf16": lambda ddp: ddp.register_comm_hook(None, hooks.bf16),
    "PowerSGD, rank 32": lambda ddp: ddp.register_comm_hook(*hooks.power_sgd(32)),
    **{
        format: lambda ddp, format=format: msamp.enable(ddp, msamp.Recipe(format))
        for format in ("e4m3", "int8", "e2m1")
    },
}


def train(task, method, args):
    """Return the seconds so far and the held-out loss, at every few steps."""
    torch.manual_seed(args.seed)
    METHODS[method](model := DistributedDataParallel(task.model()))
    optimizer = torch.optim.AdamW(model.parameters(), task.lr, betas=(0.9, 0.95), fused=True)
    order, seconds = batch_order(args.seed), 0.0
    curve = [(seconds, held_out_loss(task, model))]
    for index in range(args.steps):
        optimizer.param_groups[0]["lr"] = task.learning_rate(index, args.steps)
        start = time.perf_counter()
        optimizer.zero_grad()
        model(task.batch(order, args.batch)).backward()
        optimizer.step()
        dist.barrier()
        seconds += time.perf_counter() - start
        if (args.steps - index - 1) % 4 == 0:
            curve.append((seconds, held_out_loss(task, model)))
    return curve


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for method, curve in curves.items():
        axes.plot(
            *zip(*curve, strict=True), "--" if method == "int8" else "-", marker=".", label=method
        )
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=TASKS, default="distilgpt2")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8, help="sequences of 64 tokens on each rank")
    parser.add_argument("--seed", type=int, default=100, help="0 to 2 are for designing")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if (launch.launched_ranks() or 1) < 2:
        parser.error("it needs a launcher with 2 ranks or more")
    with launch.joined() as device:
        task, curves = TASKS[args.model](device), {}
        for method in METHODS:
            curves[method] = train(task, method, args)
            (seconds, loss), (stock, _) = curves[method][-1], curves["stock bf16"][-1]
            if launch.is_first_rank():
                print(
                    f"{method}: loss {loss:.4f} in {seconds:.0f} s, {stock / seconds:.2f}x",
                    flush=True,
                )
        if launch.is_first_rank() and args.plot:
            plot(curves, args.plot)


if __name__ == "__main__":
    main()
