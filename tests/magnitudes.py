"""One input feature of another size than the rest, and weights whose gradient is masked."""

import torch
import torch.distributed as dist
from checks import normal
from torch import nn

import msamp

RATIOS = [10.0**power for power in range(-6, 8)]
STEPS, ADAM = 20, {"lr": 1e-3, "eps": 1e-12, "weight_decay": 0.0}
DRIFT, MASK = normal(256, 128, seed=999).sign(), normal(256, 128, seed=998) < 2


class Columns(nn.Module):
    """Its input is its weight's gradient."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 256, bias=False)
        nn.init.zeros_(self.layer.weight)

    def forward(self, gradient):
        return (self.layer(torch.eye(128, dtype=gradient.dtype)).t() * gradient).sum()

    def values(self):
        weight = self.layer.weight.detach()
        return getattr(weight, "full_tensor", weight.clone)()


def stepper(model, adam):
    optimizer = adam(model.parameters(), **ADAM)

    def step(gradient):
        optimizer.zero_grad()
        model(gradient).backward()
        optimizer.step()

    return step


def assert_all_columns_move(start, ratios=(1e-6, 1e5, 1e7), least=0.95):
    """`start(model)` returns a function that steps on a gradient, and one that gives the weight."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for ratio in ratios:
        scales = torch.ones(128).index_fill(0, torch.tensor(5), ratio) * MASK
        stock = Columns()
        exact, (step, weights) = stepper(stock, torch.optim.AdamW), start(Columns())
        for index in range(STEPS):
            each = (DRIFT + normal(size, 256, 128, seed=index)) * scales
            exact(each.mean(0)), step(each[rank])
        got = weights()
        assert not got[~MASK].any()
        slowest = ((got * DRIFT).mean(0) / (stock.values() * DRIFT).mean(0)).min()
        assert least < slowest < 1.01, f"at {ratio:g} a column moves {slowest:.2f} of stock's way"
    traffic = msamp.stats().values()
    assert size == 1 or any(kind["bytes_sent"] < 0.6 * kind["bytes_if_exact"] for kind in traffic)
