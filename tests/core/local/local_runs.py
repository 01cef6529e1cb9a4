"""A small model under local steps."""

import pytest
import torch
import torch.distributed as dist
from checks import normal
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.parallel import DistributedDataParallel

import msamp

SETUPS = [
    ("plain", (0, 0)),
    ("plain", (0, 0, 1, 1)),
    ("ddp", (0, 0, 0)),
    ("ddp", (0, 0, 1, 1)),
    ("ddp", (0, 0, 0, 1, 1)),
    ("hsdp", (0, 0, 1, 1)),
]
each_setup = pytest.mark.parametrize(("wrapper", "nodes"), SETUPS, ids=str)
OUTER = {"outer_lr": 0.8, "outer_momentum": 0.6}


def new_model(seed=0, norm=False):
    """It has tied, frozen and unevenly sharded weights."""
    torch.manual_seed(seed)
    layers = [nn.Linear(67, 67) for _ in range(3)]
    layers[1].weight = layers[0].weight
    layers[2].bias.requires_grad_(False)
    middle = nn.BatchNorm1d(67) if norm else nn.Tanh()
    return nn.Sequential(layers[0], middle, layers[1], nn.Tanh(), layers[2])


def wrapped(model, wrapper):
    if wrapper == "hsdp":
        _clear_sharding_prop_cache()  # It may name the groups of an earlier test.
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
    return DistributedDataParallel(model) if wrapper == "ddp" else model


def loss_of(model, step, rank=None):
    x = normal(16, 67, seed=100 * step + (dist.get_rank() if rank is None else rank))
    return (model(x) - x.flip(1)).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def started(wrapper, every=6, seed=0, norm=False, kind=torch.optim.SGD, **options):
    model = wrapped(new_model(seed, norm), wrapper)
    optimizer = kind(model.parameters(), 0.5 if kind is torch.optim.SGD else 0.01)
    return model, optimizer, msamp.local_steps(model, optimizer, every, **options)
