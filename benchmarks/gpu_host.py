"""Times what a collective costs the host on NCCL, beside torch's own on bfloat16.

    python benchmarks/gpu_host.py

It starts four ranks as two nodes, which share a GPU if they must. Their transfers then go through
sockets, so only the time until a call returns means anything. Without a GPU it runs the same
schedule over Gloo on a small size, where a call returns when it is done.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from gpus import gpu_of

import msamp.distributed as md
from msamp._bench import races
from msamp._bench.timing import OURS
from msamp._wire.running.channel import for_collectives, open_channel

RANKS, PER_NODE = 4, 2


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
        torch.get_device_module(device).synchronize()
    return statistics.median(times[2:])


def unmanaged_mib(device: torch.device) -> int:
    """Return what CUDA's contexts and NCCL hold on the GPU."""
    reserved = torch.zeros(torch.cuda.device_count(), device=device)
    reserved[device.index] = torch.cuda.memory_reserved(device)
    dist.all_reduce(reserved)
    free, total = torch.cuda.mem_get_info(device)
    return (total - free - int(reserved[device.index])) >> 20


def run(rank: int, store: str) -> None:
    os.environ.update(MSAMP_NODE=str(rank // PER_NODE), MSAMP_COMPRESS="1")
    on_gpu = torch.cuda.is_available()
    device = gpu_of(rank) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", store, world_size=RANKS, rank=rank)
    open_channel(dist.group.WORLD, device, tuning=for_collectives())
    lines = [f"{'host microseconds':26}{'values':>10}{'bf16':>8}{OURS:>8}"]
    if on_gpu:
        before = unmanaged_mib(device)
        md.all_reduce(torch.ones(1 << 22, device=device))
        lines.insert(0, f"msamp's groups take {unmanaged_mib(device) - before} MiB of this GPU")
    for name in races.COLLECTIVES:
        for numel in (25 << 18, 64 << 20) if on_gpu else (1 << 14,):
            (race,) = races.collective(name, numel, device, "e4m3")
            stock, ours = (microseconds(race.contenders[who], device) for who in ("bf16", OURS))
            lines.append(f"{name:26}{numel:10}{stock:8.0f}{ours:8.0f}")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ((Path(folder) / "store").as_uri(),), RANKS)
