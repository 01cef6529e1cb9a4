"""Times a DeepSpeed training step, stock bf16 against msamp, and counts its bytes.

    benchmarks/slow-link 1gbit 2 python benchmarks/deepspeed_step.py

Two engines take steps in turn. The model is a few wide linear layers and the batch is one row,
so that communication bounds the step. Stage 0 runs at O1, and the others at O3. The bytes are those
that leave one node.
"""

import argparse
import json
import logging
import os
import warnings

import deepspeed
import torch
import torch.distributed as dist
from counting import audited_bytes, counted_bytes
from torch import nn

import msamp_deepspeed
from msamp._bench.timing import OURS, Race, measure


class Branches(nn.Module):
    """Layers side by side need no input gradients, which are slow in bf16 on most CPUs."""

    def __init__(self, width, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        return sum(layer(x).tanh() for layer in self.layers)


def make_step(args, stage, level):
    torch.manual_seed(0)
    model = Branches(args.width, args.layers)
    config = {
        "train_micro_batch_size_per_gpu": args.batch_size,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2 * args.width**2},
        "msamp": {"enabled": level is not None, "opt_level": level or "O1"},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    engine, *_ = msamp_deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(dist.get_rank())
    batch = torch.randn(args.batch_size, args.width, device=engine.device).bfloat16()

    def step():
        engine.backward((engine(batch) - batch).float().square().mean())
        engine.step()

    return step


def compare(args, stage):
    level = "O3" if stage else "O1"
    steps = {"stock": make_step(args, stage, None), OURS: make_step(args, stage, level)}
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    race = Race(f"stage {stage}", args.layers * args.width**2, steps)
    result = measure(race, device, args.steps, args.warm_up)
    seconds, sent = result["seconds"], result["link_bytes"]
    return {
        "stage": stage,
        "level": level,
        "stock_seconds": round(seconds["stock"], 4),
        "fp8_seconds": round(seconds[OURS], 4),
        "speed_up": round(result["speedup"]["stock"], 2),
        "stock_bytes": int(sent["stock"]),
        "fp8_bytes": int(sent[OURS]),
        "fp8_bytes_by_stats": counted_bytes(steps[OURS], device)[0],
        "bytes_by_audit": [audited_bytes(step, device) for step in steps.values()],
        "share_of_bytes": round(sent[OURS] / sent["stock"], 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", type=int, nargs="+", choices=range(4), default=[2, 3])
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=2)
    args = parser.parse_args()
    if "LINK_DEV" not in os.environ:
        parser.error("run it under benchmarks/slow-link, or name the network interface in LINK_DEV")

    # On a CPU DeepSpeed would compile a shared-memory all-reduce, which goes round the link.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    deepspeed.init_distributed()
    for stage in args.stages:
        result = compare(args, stage)
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
