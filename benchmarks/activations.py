"""Times a step whose traffic is activations, stock bf16 against compressed, and counts its bytes.

    benchmarks/slow-link 20mbit 2 python benchmarks/activations.py torch

It runs each workload of one framework: torch, deepspeed or megatron. Everything is switched on.
"""

import argparse
import importlib
import itertools
import json
import os

import torch
import torch.distributed as dist

import msamp
from msamp._bench.timing import OURS, Race, measure


def compare(name, build, args):
    with build() as make:
        runs = {"stock": None, OURS: msamp.Recipe(args.format)}
        steps = {key: make(recipe, torch.bfloat16, args.batch) for key, recipe in runs.items()}
        count = itertools.count()
        contenders = {key: lambda step=step: step(next(count)) for key, step in steps.items()}
        timed = measure(Race(name, 0, contenders), torch.device("cpu"), args.steps, warm_ups=1)
    seconds, sent = timed["seconds"], timed["link_bytes"]
    return {
        "workload": name,
        "stock_seconds": round(seconds["stock"], 3),
        "speed_up": round(timed["speedup"]["stock"], 2),
        "stock_bytes": int(sent["stock"]),
        "share_of_bytes": round(sent[OURS] / sent["stock"], 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["torch", "deepspeed", "megatron"])
    parser.add_argument("--format", default="int8", choices=["e4m3", "e5m2", "int8", "e2m1"])
    parser.add_argument("--batch", type=int, default=128, help="sequences of 32 tokens")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    if "LINK_DEV" not in os.environ:
        parser.error("start it with benchmarks/slow-link")
    workloads = importlib.import_module(f"{args.framework}_workloads").WORKLOADS
    dist.init_process_group("gloo")
    for name, build in workloads.items():
        result = compare(name, build, args)
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
