"""Times FP8 linear layers and low-bit Adam on a GPU, beside torch's own.

    python benchmarks/gpu_training.py

The sizes are Llama-8B's. Without a GPU it runs on the CPU, eagerly and on small sizes.
"""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn

import msamp
from msamp._bench.timing import OURS, Race, measure

CALLS = 5


def linear(device: torch.device, tokens: int, width: int, hidden: int) -> Iterator[Race]:
    """Forward and backward of an MLP in bfloat16."""
    options = {"bias": False, "device": device, "dtype": torch.bfloat16}
    stock = nn.Sequential(
        nn.Linear(width, hidden, **options), nn.SiLU(), nn.Linear(hidden, width, **options)
    )
    ours = msamp.nn.LinearReplacer.replace(copy.deepcopy(stock), gemm=True, include_head=True)
    x, gradient = torch.randn(2, tokens, width, device=device, dtype=torch.bfloat16)
    x.requires_grad_()

    def passes(model: nn.Module, compiled: bool) -> Callable[[], object]:
        run = torch.compile(model, dynamic=False) if compiled else model
        return lambda: torch.autograd.grad(run(x), [x, *model.parameters()], gradient)

    for name in ["eager", "compiled"] if device.type == "cuda" else ["eager"]:
        both = {"bf16": passes(stock, name == "compiled"), OURS: passes(ours, name == "compiled")}
        yield Race(f"MLP, {name}", tokens, both, collective=False)


def adam(device: torch.device, width: int, hidden: int, layers: int, ranks: int) -> Race:
    """A step on one rank's float32 shards of a transformer's layers."""
    sizes = [width * rows for rows in (1, 1, width, width, width // 4, width // 4, *[hidden] * 3)]

    def shards() -> list[torch.Tensor]:
        made = [torch.randn(-(-size // ranks), device=device) for size in sizes * layers]
        for shard in made:
            shard.grad = torch.randn_like(shard)
        return made

    both = {
        "fused AdamW": torch.optim.AdamW(shards(), fused=True).step,
        OURS: msamp.optim.LBAdamW(shards()).step,
    }
    return Race(f"Adam, one of {ranks} ranks", sum(sizes) * layers // ranks, both, collective=False)


def races(device: torch.device) -> Iterator[Race]:
    on_gpu = device.type == "cuda"
    tokens, width, hidden, layers = (8192, 4096, 14336, 32) if on_gpu else (16, 32, 64, 2)
    yield from linear(device, tokens, width, hidden)
    for ranks in (16, 512):
        yield adam(device, width, hidden, layers, ranks)


def back_to_back(call: Callable[[], object]) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(CALLS):
            call()

    return calls


def main() -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    print(f"{'':26}{'peer':>12}{'ms':>8}{OURS:>8}{'speed-up':>10}")
    for race in races(device):
        race.contenders = {name: back_to_back(call) for name, call in race.contenders.items()}
        result = measure(race, device, repeats=7)
        ((peer, speedup),) = result["speedup"].items()
        theirs, ours = (result["seconds"][who] / CALLS * 1e3 for who in (peer, OURS))
        print(f"{race.name:26}{peer:>12}{theirs:8.2f}{ours:8.2f}{speedup:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
