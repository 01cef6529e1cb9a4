"""Compares `msamp plan` with real steps that wait for the link.

    benchmarks/slow-link 100mbit 2 python benchmarks/forecast.py --link 100mbit

The model is a few wide linear layers in bfloat16 and the batch is one row. The ZeRO stages need
msamp-deepspeed. On Gloo, stock FSDP and ZeRO 3 send more than the forecast's stock collectives.
"""

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench.timing import OURS, Race, measure
from msamp._cli.arguments import rate
from msamp._cli.forecast.cluster import NVLINK_BITS_A_SECOND, Cluster
from msamp._cli.forecast.model import Model
from msamp._cli.forecast.step import FORMATS, STOCK, STRATEGIES, Job, forecast

WIDTH, LAYERS = 1024, 4


def with_torch(model, strategy, format, cluster):
    if strategy == "ddp":
        model = DistributedDataParallel(model)
    else:
        shape, names = (
            (cluster[:2], ("copy", "shard")) if strategy == "hsdp" else ((cluster.size,), None)
        )
        mesh = dist.init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
    if format != STOCK:
        msamp.enable(model, msamp.Recipe(format))
    return lambda x: (model.zero_grad(), model(x).sum().backward())


def with_deepspeed(model, strategy, format):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It goes round the link.
    # The last two make stage 3 gather a weight again for backward, as in a large model.
    zero = {
        "stage": int(strategy[-1]),
        "stage3_max_live_parameters": 0,
        "stage3_max_reuse_distance": 0,
    }
    section = {"enabled": True, "format": format, "weights": strategy != "zero0"}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero | {"reduce_bucket_size": LAYERS * WIDTH**2},
        "msamp": None if format == STOCK else section,
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return lambda x: (engine.backward(engine(x).sum()), engine.step())


def compare(strategy, format, cluster, args):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS))).bfloat16()
    is_zero, x = strategy.startswith("zero"), torch.randn(1, WIDTH).bfloat16()
    step = (
        with_deepspeed(model, strategy, format)
        if is_zero
        else with_torch(model, strategy, format, cluster)
    )
    race = Race(strategy, 0, {OURS: lambda: step(x)})
    measured = measure(race, torch.device("cpu"), args.repeats)
    numel = LAYERS * WIDTH**2
    job = Job(Model(numel, 0, numel, numel, LAYERS), cluster, strategy, 1, 400e12)
    expected = forecast(job)[format]
    return {
        "strategy": strategy,
        "format": format,
        "bytes_forecast_to_measured": expected.bytes_leaving_node / measured["link_bytes"][OURS],
        "time_forecast_to_measured": expected.step_seconds / measured["seconds"][OURS],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--link", type=rate, required=True, help="the rate given to slow-link")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--formats", nargs="+", choices=[STOCK, *FORMATS], default=["int8", "e2m1"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if "LINK_DEV" not in os.environ:
        parser.error("start it with benchmarks/slow-link")
    dist.init_process_group("gloo")
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = dist.get_world_size() // per_node
    cluster = Cluster(nodes, per_node, per_node, args.link, NVLINK_BITS_A_SECOND)
    for strategy in args.strategies:
        for format in args.formats:
            result = compare(strategy, format, cluster, args)
            if dist.get_rank() == 0:
                print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
