"""Builds and trains one small model under either FSDP, stock or with FP8. It runs on the ranks."""

import contextlib

import torch
import torch.distributed as dist
from checks import error, largest
from devices import DEVICE
from torch import nn
from torch.distributed import fsdp as stock
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import msamp
from msamp._bench.gpt import GPT, Block
from msamp.fsdp import FP8FullyShardedDataParallel, FsdpReplacer, enable_fp8

CONTEXT = 8
EXACT = msamp.Recipe(min_numel=1 << 40)

UPDATE_BOUND = 0.08
"""On the relative L2 error of an update: rounded weights change the gradient, which is rounded."""


def gpt(width=64, depth=2, context=CONTEXT):
    torch.manual_seed(0)
    return GPT(width, depth, context)


def lossless_gpt():
    """Its linear weights are ±7/64 and ±7/128, which FP8 holds exactly in blocks of any extent.

    So an update differs from stock FSDP's only by the rounding of the gradients.
    """
    model = gpt()
    for weight in (m.weight.data for m in model.modules() if isinstance(m, nn.Linear)):
        weight.copy_(weight.sign() * torch.randint(1, 3, weight.shape) * 7 / 128)
    return model


def shard(model, generation, recipe=msamp.Recipe(), *, units=Block, replace=True, **options):
    """Make a unit of each of `units`, and one of the rest. With no recipe it is stock FSDP."""
    if recipe and replace:
        FsdpReplacer.replace(model)
    if generation == 1:
        options = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy([units])} | options
        if recipe is None:
            return stock.FullyShardedDataParallel(model, device_id=DEVICE, **options)
        return FP8FullyShardedDataParallel(model, device_id=DEVICE, recipe=recipe, **options)
    if "mesh" not in options:
        options["mesh"] = dist.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in [m for m in model.modules() if isinstance(m, units)] + [model]:
        stock.fully_shard(module, **options)
    return enable_fp8(model, recipe) if recipe else model


def batch(step, context=CONTEXT):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randint(256, (2, context + 1), generator=generator).to(DEVICE)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).backward()
        optimizer.step()


@contextlib.contextmanager
def no_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def masters(model):
    options = states.StateDictOptions(full_state_dict=True)
    return {
        k: v.to("cpu", copy=True)
        for k, v in states.get_model_state_dict(model, options=options).items()
    }


def update(model, backward=lambda model: model(batch(0)).backward()):
    """Return what one step of SGD adds to each parameter, and that step's `stats()`."""
    before = masters(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    msamp.reset_stats()
    backward(model)
    traffic = msamp.stats()
    optimizer.step()
    return {name: value - before[name] for name, value in masters(model).items()}, traffic


def worst_error(got, expected):
    """The largest relative L2 error of any one parameter."""
    assert got.keys() == expected.keys()
    return largest(error(got[name], expected[name]) for name in expected)


def share_sent(traffic, kind):
    return traffic[kind]["bytes_sent"] / traffic[kind]["bytes_if_exact"]
