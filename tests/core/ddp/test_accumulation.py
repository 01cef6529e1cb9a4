"""Gradients that are summed over many backward passes, and error feedback after a spike."""

import contextlib
import warnings

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, error, largest, normal
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import msamp
from msamp._wire.running_sums import RunningSums
from msamp.ddp import FP8HookState, fp8_compress_hook

MICRO_BATCHES = 64


class Model(nn.Module):
    """Its gradients have a steady part, so that their sum grows. A rank may skip a layer."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.conv, self.reentrant = nn.Conv2d(16, 16, 3), reentrant

    def forward(self, seed, skips=False):
        x = normal(32, 64, seed=1000 * dist.get_rank() + seed, dtype=self.first.weight.dtype)
        x.requires_grad_()
        y = checkpoint(self.first, x, use_reentrant=True) if self.reentrant else self.first(x)
        y = y if skips else y + self.second(x)
        return (y - x).square().mean() + self.conv(x.view(2, 16, 8, 8)).square().mean()


def under_ddp(state, reentrant=False, **options):
    model = Model(reentrant).to(memory_format=torch.channels_last)
    model = DistributedDataParallel(model, bucket_cap_mb=0.01, **options)
    if state is not None:
        model.register_comm_hook(state, fp8_compress_hook)
    return model


def accumulate(model, count, syncs=lambda index: True, skips=lambda index: False):
    for index in range(count):
        with contextlib.nullcontext() if syncs(index) else runs.no_sync(model):
            (model(index, skips(index)) / count).backward()


def weights_gradients(model):
    return [p.grad.clone() for p in model.parameters() if p.dim() > 1]


def _ddp(feedback=False, schedule=None, **options):
    found = []
    for state in (None, FP8HookState(error_feedback=feedback)):
        model = under_ddp(state, **options)
        accumulate(model, 3)
        model.zero_grad(set_to_none=False)
        accumulate(model, MICRO_BATCHES, **SCHEDULES.get(schedule, {}))
        found.append(weights_gradients(model))
    assert_replicated(torch.cat([each.flatten() for each in found[1]]))
    return largest(map(error, found[1], found[0]))


SCHEDULES = {
    "mixed": {"syncs": lambda index: index % 4 == 3 or index % 7 == 0},
    "unused": {"skips": lambda index: index % 3 in (dist.get_rank(), 2) and index > 0},
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feedback": True},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"reentrant": True},
        {"schedule": "mixed"},
        {"schedule": "unused", "find_unused_parameters": True},
        {"schedule": "unused", "find_unused_parameters": True, "gradient_as_bucket_view": True},
    ],
    ids=str,
)
def test_ddp_does_not_round_its_running_sum_again(ranks, options):
    assert all(0 < found < 0.05 for found in ranks(2).run(_ddp, **options))


def _with_small_parameters_first(case):
    """A backward pass reaches a bias first, or on one rank nothing else."""
    found, rank = [], dist.get_rank()
    for state in (None, FP8HookState()):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
        layers.forward = lambda x, layers=layers: layers[1](x if len(x) == 1 else layers[0](x))
        model = DistributedDataParallel(
            layers, gradient_as_bucket_view=True, find_unused_parameters=True
        )
        if state:
            model.register_comm_hook(state, fp8_compress_hook)
        with warnings.catch_warnings(action="error"):
            for index in range(MICRO_BATCHES):
                rows = 1 if case == "skips" and (rank, index) == (0, 40) else 32
                x = normal(rows, 64, seed=2 * index + rank)
                (model(x) - x).square().mean().backward()
                if case == "all clip" or (case == "one logs" and rank == 0):
                    nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        found.append(layers[0].weight.grad)
    assert_replicated(found[1])
    assert error(found[1], found[0]) < 0.05


@pytest.mark.parametrize("case", ["", "skips", "one logs", "all clip"])
def test_all_ranks_take_out_the_same_sums(ranks, case):
    ranks(2).run(_with_small_parameters_first, case)


def _joined():
    model = under_ddp(FP8HookState())
    with model.join():
        accumulate(model, 3 + 2 * dist.get_rank())
    model.zero_grad()
    accumulate(model, 8), accumulate(stock := under_ddp(None), 8)
    return largest(map(error, weights_gradients(model), weights_gradients(stock)))


def test_a_rank_may_run_out_of_micro_batches(ranks):
    assert largest(ranks(2).run(_joined)) < 0.05


def _fsdp(generation, **options):
    if options.pop("hybrid", False):
        names = ("replicate", "shard")
        options["mesh"] = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=names)

    def update(recipe):
        exact_weights = {"exclude_traffic": "conv"} if recipe and generation == 1 else {}
        model = runs.shard(Model(), generation, recipe, replace=False, **options, **exact_weights)
        return runs.update(model, lambda model: accumulate(model, MICRO_BATCHES))[0]

    return runs.worst_error(update(msamp.Recipe()), update(None))


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (1, {}),
        (1, {"sharding_strategy": ShardingStrategy.NO_SHARD}),
        (1, {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": False}),
        (2, {}),
        (2, {"hybrid": True}),
    ],
    ids=["1", "1 unsharded", "1 unsharded flat", "2", "2 hybrid"],
)
def test_fsdp_does_not_either(ranks, generation, options):
    assert all(0 < found < 0.05 for found in ranks(2).run(_fsdp, generation, **options))


def _copies(wrapper, set_to_none, **options):
    """Return how many running sums were copied without and with `no_sync`, and without either."""
    counts, take = [], RunningSums.take

    def counted(*arguments):
        counts[-1] += (copy := take(*arguments)) is not None
        return copy

    if wrapper == "ddp":
        model = under_ddp(FP8HookState(), **options)
    else:
        model = runs.shard(Model(), 1, sharding_strategy=ShardingStrategy.NO_SHARD)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunningSums, "take", counted)
        for count, syncs in ((1, lambda i: True), (3, lambda i: i == 2), (3, lambda i: True)):
            counts.append(0)
            for _ in range(3):
                model.zero_grad(set_to_none=set_to_none)
                accumulate(model, count, syncs)
    return counts


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("wrapper", "options"), [("ddp", {}), ("ddp", {"gradient_as_bucket_view": True}), ("fsdp", {})]
)
def test_only_accumulation_without_no_sync_takes_memory(ranks, wrapper, options, set_to_none):
    for plain, no_sync, accumulating in ranks(2).run(_copies, wrapper, set_to_none, **options):
        assert (plain, no_sync) == (0, 0)
        assert accumulating > 0


def _after_a_spike(size, on_all_ranks):
    model = DistributedDataParallel(nn.Linear(64, 64, bias=False))
    model.register_comm_hook(FP8HookState(error_feedback=True), fp8_compress_hook)
    errors = []
    for step in range(5):
        spikes = [size if step == 1 and (on_all_ranks or not rank) else 1 for rank in range(2)]
        each = [normal(64, 64, seed=10 * step + rank) * spikes[rank] for rank in range(2)]
        model.zero_grad()
        (model(torch.eye(64)).t() * each[dist.get_rank()]).sum().backward()
        errors.append(error(model.module.weight.grad, sum(each) / 2))
    return largest(errors)


@pytest.mark.parametrize("on_all_ranks", [True, False])
@pytest.mark.parametrize("size", [1.9, 5, 1e4, 1e25])
def test_error_feedback_does_not_replay_a_spike(ranks, size, on_all_ranks):
    assert largest(ranks(2).run(_after_a_spike, size, on_all_ranks)) < 0.1


def _python_reducer():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        with pytest.raises(ValueError, match="python_reducer"):
            under_ddp(FP8HookState())(0).backward()
        with pytest.warns(UserWarning, match="python_reducer"):
            msamp.initialize(under_ddp(None))


def test_the_python_reducer_is_refused_by_name(ranks):
    ranks(2).run(_python_reducer)
