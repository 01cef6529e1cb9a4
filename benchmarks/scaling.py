"""Shows how an all-reduce's time and extra memory grow with the tensor. It needs Linux.

benchmarks/slow-link 1gbit 2x2 python benchmarks/scaling.py
"""

import re
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import msamp
from msamp._bench import launch
from msamp._bench.timing import OURS, Race, measure


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def main() -> None:
    with launch.joined() as device:
        values = torch.randn(160 << 20, device=device)
        msamp.distributed.all_reduce(values[:4096])  # Loads the code.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident("VmRSS")
        for mebi in (16, 48, 160):
            call = partial(msamp.distributed.all_reduce, values[: mebi << 20], dist.ReduceOp.AVG)
            race = Race("all_reduce", mebi << 20, {OURS: call})
            seconds = measure(race, device, 3)["seconds"][OURS]
            if launch.is_first_rank():
                extra = (resident("VmHWM") - before) / 2**20
                print(
                    f"{mebi:4} Mi values: {seconds * 1e3 / mebi:.1f} ms a Mi, {extra:.0f} MiB extra"
                )


if __name__ == "__main__":
    main()
