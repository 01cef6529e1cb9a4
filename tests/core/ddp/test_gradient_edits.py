"""Whatever a user does to `.grad`, on whichever rank, the next gradient is stock's."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, assert_same_bits, error, largest, normal
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

import msamp

MASK = normal(4096, seed=5) > -0.5


class Weights(nn.Module):
    """Its input is the gradient of each weight."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.ones(4096, dtype=dtype)) for _ in "ab")

    def forward(self, x):
        return (self.first * x).sum() + (self.second * x.flip(0)).sum()


def _unsharded(model, **options):
    strategy = ShardingStrategy.NO_SHARD
    return FullyShardedDataParallel(model, sharding_strategy=strategy, device_id="cpu", **options)


WRAPPERS = {
    "ddp": lambda model: DistributedDataParallel(model, bucket_cap_mb=0.01),
    "ddp with views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "fsdp1": _unsharded,
    "fsdp1 with original parameters": lambda model: _unsharded(model, use_orig_params=True),
}
EDITS = {
    "drop": lambda p: setattr(p, "grad", None),
    "zero": lambda p: p.grad.zero_(),
    "zero data": lambda p: p.grad.data.zero_(),
    "scale": lambda p: p.grad.mul_(1e-3),
    "scale data": lambda p: p.grad.data.mul_(0.25),
    "scale by rank": lambda p: p.grad.data.mul_(0.1 + dist.get_rank()),
    "zero on one rank": lambda p: p.grad.data.mul_(dist.get_rank()).nan_to_num_(0, 0, 0),
    "mask": lambda p: p.grad.data.view(-1, 4096).masked_fill_(~MASK, 0),
    "replace": lambda p: setattr(p, "grad", p.grad / 8),
}


def _follow(wrapper, seed, compressed):
    """Return the gradients after each reduction in a random sequence of actions."""
    rng, model, found = random.Random(seed), WRAPPERS[wrapper](Weights()), []
    handle = msamp.enable(model) if compressed else None

    def backward(factor=1.0, mask=True):
        x = normal(4096, seed=rng.randrange(10**6) + dist.get_rank()) + normal(4096)
        model(x * factor * mask).backward()

    def record():
        found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))

    for _ in range(14):
        action = rng.choice(["reduce"] * 4 + ["no_sync", "edit"] * 3 + ["spike", "join", "switch"])
        if action == "reduce":
            backward(mask=MASK if rng.random() < 0.3 else True), record()
        elif action == "no_sync":
            with model.no_sync():
                backward()
        elif action == "edit":
            edit = EDITS[rng.choice([*EDITS])]
            for parameter in model.parameters():
                edit(parameter) if parameter.grad is not None else None
        elif action == "spike":
            backward(rng.choice([1e4, torch.inf]))
            with model.no_sync() if rng.random() < 0.7 else contextlib.nullcontext():
                backward()
            edit = EDITS[rng.choice(["drop", "zero", "zero data"])]
            list(map(edit, model.parameters()))
        elif action == "join" and wrapper.startswith("ddp"):
            state = rng.getstate()
            with model.join():
                for _ in range(1 + 2 * dist.get_rank()):
                    backward()
            rng.setstate(state)
            backward(), record()
        elif action == "switch" and compressed:
            handle = handle.disable() if handle else msamp.enable(model)
    return found


def _compared(wrapper, seeds):
    errors = []
    for seed in seeds:
        both = (_follow(wrapper, seed, compressed) for compressed in (True, False))
        for got, expected in zip(*both, strict=True):
            assert_replicated(got)
            assert not got[expected == 0].any(), seed
            errors.append(error(got, expected))
    return largest(errors)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_any_sequence_gives_stocks_gradients(ranks, wrapper):
    assert all(0.01 < found < 0.07 for found in ranks(2).run(_compared, wrapper, range(30)))


def _after_a_failure():
    model = DistributedDataParallel(Weights())
    msamp.enable(model)
    model(normal(4096) * 1e4).backward()
    model.module.first.register_post_accumulate_grad_hook(lambda _: 1 / fails.pop() and None)
    fails = [1, 0]
    with model.no_sync(), pytest.raises(ZeroDivisionError):
        model(normal(4096)).backward()
    model.zero_grad(set_to_none=False)
    model(normal(4096, seed=1)).backward()
    return error(model.module.first.grad, normal(4096, seed=1))


def test_a_backward_pass_that_failed_leaves_nothing_behind(ranks):
    assert largest(ranks(2).run(_after_a_failure)) < 0.04


def _complex():
    found = []
    for compressed in (True, False):
        model = DistributedDataParallel(Weights(torch.complex64))
        if compressed:
            with pytest.warns(UserWarning, match="compresses nothing.*complex64"):
                msamp.enable(model)
        model(normal(4096, seed=dist.get_rank())).abs().backward()
        found.append(torch.view_as_real(model.module.first.grad))
    assert_same_bits(*found)


def test_complex_gradients_stay_exact(ranks):
    ranks(2).run(_complex)
