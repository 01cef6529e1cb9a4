"""Times an optimizer's step beside torch's fused AdamW, and torchao's and bitsandbytes' if present.

python benchmarks/optimizers.py
"""

import importlib.util
from functools import partial

import torch

from msamp._bench import launch
from msamp._bench.timing import OURS, Race, measure
from msamp.optim import LBAdamW

CASES = {"2,000 tensors of 4,096": [(64, 64)] * 2000, "16 Mi values": [(4096, 4096)]}


def makers():
    found = {
        "fused AdamW": partial(torch.optim.AdamW, fused=True),
        OURS: LBAdamW,
        "msamp, two bytes": partial(LBAdamW, exp_avg_sq_dtype=torch.uint8),
        "msamp, 4 bits": partial(LBAdamW, exp_avg_dtype=torch.uint4, exp_avg_sq_dtype=torch.uint4),
    }
    if importlib.util.find_spec("torchao"):
        from torchao.optim import AdamW4bit, AdamW8bit

        found |= {"torchao, 8 bits": AdamW8bit, "torchao, 4 bits": AdamW4bit}
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        found["bitsandbytes, 8 bits"] = AdamW8bit
    return found


def main() -> None:
    device = launch.device_of_this_rank()
    for case, shapes in CASES.items():
        steps = {}
        for name, make in makers().items():
            parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            steps[name] = make(parameters).step
        seconds = measure(Race(case, 0, steps, collective=False), device, repeats=9)["seconds"]
        for name, taken in seconds.items():
            print(f"{case}, {name}: {taken * 1e3:.1f} ms, {seconds['fused AdamW'] / taken:.2f}x")


if __name__ == "__main__":
    main()
