"""Calls that run the same on any device and schedule, to compare those by."""

import torch
import torch.distributed as dist
from checks import normal
from torch.nn.parallel import DistributedDataParallel

import msamp
import msamp.distributed as md
from msamp import DistOp, Dtypes, Recipe, TensorDist
from msamp._wire.calls import real_group
from msamp._wire.running.channel import channel_for
from msamp.ddp import FP8HookState, fp8_compress_hook


def all_six(x, recipe=Recipe(), group=None, async_op=False):
    """Return the result of each collective on `x`, whose length the group's size divides."""
    size = dist.get_world_size(group)
    options = {"group": group, "async_op": async_op, "recipe": recipe}
    out = {name: x.clone() for name in ("all_reduce", "reduce", "broadcast", "all_to_all")}
    out |= {"gather": x.new_empty(len(x) * size), "scatter": x.new_empty(len(x) // size)}
    works = [
        md.all_reduce(out["all_reduce"], **options),
        md.reduce(out["reduce"], group_dst=size - 1, **options),
        md.broadcast(out["broadcast"], group_src=size - 1, **options),
        md.all_gather_into_tensor(out["gather"], x, **options),
        md.reduce_scatter_tensor(out["scatter"], x, **options),
        md.all_to_all_single(out["all_to_all"], x, **options),
    ]
    for work in works:
        assert work.wait() if async_op else work is None
    return out


def hot_paths(x, group=None):
    """Return the results of every kind of collective, and of the kernels around them."""
    recipes = [Recipe(), Recipe("e5m2", None, "stochastic"), Recipe(min_numel=10**9)]
    recipes += [Recipe("int8"), Recipe("e2m1")]
    channel_for(real_group(group), x.device).seeds.draws = 0
    results = [out for recipe in recipes for out in all_six(x, recipe, group, True).values()]
    scaled = [msamp.cast(x, Dtypes.kfloat8_e4m3), msamp.quantize(x)]
    TensorDist.all_reduce_avg(scaled, group=group)
    DistOp.all_reduce(scaled[0].value, Dtypes.kfloat8_e4m3, dist.ReduceOp.MAX, group)
    replicas = x.new_ones(dist.get_world_size(group), len(x), dtype=torch.bfloat16)
    md.sharded.all_gather([[row] for row in replicas], [x], group, differences=True)
    return [*results, *(tensor.float() for tensor in scaled), replicas]


def ddp_gradients(device="cpu", group=None):
    """Return three steps' gradients. They are the inputs, so no matmul can round differently."""

    class Weights(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.zeros(n) for n in (2305, 9, 4001))

        def forward(self, x):
            return sum((weight * x[: len(weight)]).sum() for weight in self.weights)

    model = DistributedDataParallel(Weights().to(device), process_group=group, bucket_cap_mb=0.01)
    model.register_comm_hook(FP8HookState(group, error_feedback=True), fp8_compress_hook)
    gradients = []
    for step in range(3):
        model.zero_grad()
        model(normal(4001, seed=10 * step + dist.get_rank()).to(device)).backward()
        gradients += [weight.grad.clone() for weight in model.parameters()]
    return gradients
