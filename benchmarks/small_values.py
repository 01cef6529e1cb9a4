"""How far the slowest column of a weight moves, against stock, beside one of another size.

    python benchmarks/small_values.py

Each gradient is a steady direction plus as much noise. One process stands for two ranks.
"""

import functools

import torch
from formats import rounded

import msamp

RATIOS = [10 ** (power / 4) for power in range(-24, 29)]


def moved(ratio: float, recipe=None, adam=torch.optim.AdamW) -> torch.Tensor:
    torch.manual_seed(0)
    weight, drift = torch.zeros(256, 128, requires_grad=True), torch.randn(256, 128).sign()
    optimizer, scales = adam([weight], eps=1e-12, weight_decay=0), torch.ones(128)
    scales[5] = ratio
    wire = functools.partial(rounded, recipe=recipe) if recipe else torch.clone
    for _ in range(40):
        each = ((drift + torch.randn(2, 256, 128)) * scales).flatten(1)
        weight.grad = wire(sum(map(wire, each)) / 2).view_as(weight)
        optimizer.step()
    return (weight.detach() * drift).mean(0)


def main() -> None:
    two_bytes = functools.partial(msamp.LBAdamW, exp_avg_sq_dtype=torch.uint8)
    ways = {name: {"recipe": msamp.Recipe(name)} for name in ("e4m3", "int8", "e2m1")}
    ways |= {"LBAdamW": {"adam": msamp.LBAdamW}, "two-byte moments": {"adam": two_bytes}}
    stock = {ratio: moved(ratio) for ratio in RATIOS}
    for name, way in ways.items():
        shares = torch.stack([(moved(ratio, **way) / stock[ratio]).min() for ratio in RATIOS])
        print(f"{name:18}{shares.min():6.2f} at a ratio of {RATIOS[shares.argmin()]:.1g}")


if __name__ == "__main__":
    main()
