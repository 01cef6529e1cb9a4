"""Trains one model in each way, on three seeds, and compares the held-out losses.

    torchrun --nproc-per-node 2 benchmarks/convergence.py --plot docs/convergence.png
    torchrun --nproc-per-node 2 benchmarks/convergence.py --model distilgpt2

Every run of a seed has the same initial weights and batches. The damaged control shows that the
comparison can fail. `--steps 0` only evaluates. It needs msamp-deepspeed, matplotlib for the plot,
and transformers for distilgpt2.
"""

import argparse
import dataclasses
import gc
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from convergence_tasks import TASKS, Task, batch_order, held_out_loss
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
import msamp.fsdp
from msamp._bench import hooks, launch
from msamp.ddp import FP8HookState, fp8_compress_hook

Curves = dict[str, list[dict[int, float]]]
"""For each method and seed, the held-out loss by step."""

Trainer = tuple[nn.Module, list[torch.optim.Optimizer], Callable[[Tensor], None]]
"""The wrapped model, its optimizers, and the function that takes a step from its loss."""


def adamw(model, lr):
    return [torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), fused=True)]


def muon(model, lr):
    """Muon takes the blocks' matrices, with updates as large as AdamW's."""
    matrices = [p for block in blocks_of(model) for p in block.parameters() if p.dim() == 2]
    others = nn.ParameterList(p for p in model.parameters() if p not in set(matrices))
    options = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}
    return [torch.optim.Muon(matrices, lr, **options), *adamw(others, lr)]


OPTIMIZERS = {"adamw": adamw, "muon": muon}


def blocks_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Block")]


def trainer(model, optimizers, damaged=False) -> Trainer:
    def step(loss: Tensor) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters() if damaged else ():
            # What a scale that is far too large does: all but the largest values become zero.
            magnitude = parameter.grad.abs()
            parameter.grad[magnitude < magnitude.max() / 4] = 0
        for optimizer in optimizers:
            optimizer.step()

    return model, optimizers, step


def with_ddp(model, optimize, level=None, gemm=False, damaged=False) -> Trainer:
    optimizers = optimize(model)
    if level:
        model, optimizers = msamp.initialize(model, optimizers, level, gemm=gemm)
    return trainer(DistributedDataParallel(model), optimizers, damaged)


def with_small_moments(model, optimize, exact=False, **dtypes) -> Trainer:
    (optimizer,) = optimize(model)
    optimizer.param_groups[0].update(dtypes)
    return (
        with_low_bit_state(model, lambda _: [optimizer])
        if exact
        else with_ddp(model, lambda _: [optimizer], "O2")
    )


def with_low_bit_state(model, optimize) -> Trainer:
    """Nothing is rounded on the wire."""
    return with_ddp(model, lambda model: msamp.initialize(nn.Module(), optimize(model), "O2")[1])


def with_hook(model, optimize, format=None, rank=None) -> Trainer:
    wrapped = DistributedDataParallel(model)
    if format:
        wrapped.register_comm_hook(FP8HookState(recipe=msamp.Recipe(format)), fp8_compress_hook)
    else:
        wrapped.register_comm_hook(*hooks.power_sgd(rank))
    return trainer(wrapped, optimize(model))


def with_switch(model, optimize, format, error_feedback=None, two_bits_for=()) -> Trainer:
    """`two_bits_for` has roles that then lose their 8 bits, to see what those are worth."""
    msamp.enable(
        wrapped := DistributedDataParallel(model),
        msamp.Recipe(format, error_feedback=error_feedback),
    )
    ((_, state),) = wrapped._comm_hooks
    state._in_eight_bits = {
        p: why for p, why in state._in_eight_bits.items() if not why.endswith(two_bits_for)
    }
    return trainer(wrapped, optimize(model))


def with_fsdp2(model, optimize, format) -> Trainer:
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for unit in (*blocks_of(model), model):
        fully_shard(unit, mesh=mesh)
    return trainer(msamp.fsdp.enable_fp8(model, msamp.Recipe(format)), optimize(model))


def with_deepspeed(model, optimize, stage) -> Trainer:
    import deepspeed

    from msamp import deepspeed as msamp_deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    config = {
        "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own data loader reads it.
        "gradient_clipping": 0,
        # Stage 3 would otherwise keep every parameter of so small a model, and round none.
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 50_000_000,
        },
        "msamp": {"enabled": True, "opt_level": "O3", "gemm": False},
    }
    (optimizer,) = optimize(model)
    engine, *_ = msamp_deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return engine, [engine.optimizer], step


METHODS = {
    "exact": with_ddp,
    "O1": partial(with_ddp, level="O1"),
    "O2": partial(with_ddp, level="O2"),
    "O3, ZeRO 2": partial(with_deepspeed, stage=2),
    "O3, ZeRO 3": partial(with_deepspeed, stage=3),
    "O2, FP8 matmuls": partial(with_ddp, level="O2", gemm=True),
    "O2, two-byte moments": partial(with_small_moments, exp_avg_sq_dtype=torch.uint8),
    "4-bit Adam": partial(
        with_small_moments, exp_avg_dtype=torch.uint4, exp_avg_sq_dtype=torch.uint4, exact=True
    ),
    "low-bit state": with_low_bit_state,
    "e4m3, DDP": partial(with_hook, format="e4m3"),
    "int8, DDP": partial(with_hook, format="int8"),
    "int8, FSDP2": partial(with_fsdp2, format="int8"),
    "e2m1, DDP": partial(with_switch, format="e2m1"),
    "e2m1, no feedback": partial(with_switch, format="e2m1", error_feedback=False),
    "int2, DDP": partial(with_switch, format="int2"),
    "int2, feedback": partial(with_switch, format="int2", error_feedback=True),
    "int2, no feedback": partial(with_switch, format="int2", error_feedback=False),
    "int2, also tables": partial(with_switch, format="int2", two_bits_for=("embedding", "head")),
    "int2, FSDP2": partial(with_fsdp2, format="int2"),
    "e2m1, FSDP2": partial(with_fsdp2, format="e2m1"),
    "PowerSGD, rank 4": partial(with_hook, rank=4),
    "PowerSGD, rank 9": partial(with_hook, rank=9),  # int2's bytes on the small GPT.
    "PowerSGD, rank 100": partial(with_hook, rank=100),  # The same on distilgpt2.
    "damaged control": partial(with_ddp, damaged=True),
}


def train(task: Task, method: str, optimizer: str, seed: int, steps: int) -> dict[int, float]:
    """Return the held-out loss at evenly spaced steps, the last one included."""
    torch.manual_seed(seed)
    msamp.reset_stats()
    optimize = partial(OPTIMIZERS[optimizer], lr=task.lr)
    wrapped, optimizers, step = METHODS[method](task.model(), optimize)
    order = batch_order(seed)
    curve = {} if steps else {0: held_out_loss(task, wrapped)}
    for index in range(steps):
        for group in (group for each in optimizers for group in each.param_groups):
            group["lr"] = task.learning_rate(index, steps)
        step(wrapped(task.batch(order)))
        if (index + 1) * task.points % steps < task.points:
            curve[index + 1] = held_out_loss(task, wrapped)
    if steps and method.startswith(("O", "e4m3", "int", "e2m1")) and not msamp.stats():
        raise RuntimeError(f"{method} rounded nothing")
    if hasattr(wrapped, "destroy"):
        wrapped.destroy()
    return curve


def tuned(task: Task, rates: list[float], method: str, optimizer: str, steps: int) -> Task:
    tasks = [dataclasses.replace(task, lr=rate) for rate in rates]
    if len(tasks) == 1:
        return tasks[0]
    losses = [train(each, method, optimizer, 0, steps)[steps] for each in tasks]
    if launch.is_first_rank():
        print(f"{method}, by rate: {dict(zip(rates, losses, strict=True))}", flush=True)
    return tasks[losses.index(min(losses))]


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
        style = "--" if len(losses.lines) >= 10 else "-"  # There are ten colours.
        losses.plot(at, mean, style, label=method)
        gaps.plot(at, 100 * (mean / means["exact"] - 1), style)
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
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--steps", type=int, help="default: 600, or 40 for distilgpt2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=100, help="0 to 2 are for designing")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=[*METHODS], metavar="RUN")
    parser.add_argument("--rates", nargs="+", type=float, help="each run takes its best on seed 0")
    parser.add_argument("--windows", type=int, help="in a rank's batch")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if (launch.launched_ranks() or 1) < 2:
        parser.error("it needs a launcher with 2 ranks or more")
    if args.seeds < 1 or (args.steps is not None and args.steps < 0):
        parser.error("--seeds must be positive, and --steps 0 or more")
    if args.optimizer == "muon" and any(run[0] == "O" or "FSDP" in run for run in args.only):
        parser.error("Muon runs under DDP's hooks alone: choose them with --only")
    with launch.joined() as device:
        task, curves = TASKS[args.model](device), {}
        if args.windows:
            task = dataclasses.replace(task, batch=partial(task.batch, size=args.windows))
        steps = task.steps if args.steps is None else args.steps
        torch.manual_seed(0)
        start = held_out_loss(task, task.model())
        if launch.is_first_rank():
            print(f"before training: {start:.4f}", flush=True)
        for method in dict.fromkeys(["exact", *args.only]):
            curves[method] = []
            task = tuned(task, args.rates or [task.lr], method, args.optimizer, steps)
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                curves[method].append(curve := train(task, method, args.optimizer, seed, steps))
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
