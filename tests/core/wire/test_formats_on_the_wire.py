"""The int8 and E2M1 formats in the collectives, DDP, FSDP and the mappings."""

import dataclasses
import pickle

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import (
    assert_replicated,
    assert_same_bits,
    error,
    heavy_tailed,
    largest,
    normal,
    on_the_wire,
)
from schedules import SCHEDULES, schedule
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workloads import all_six

import msamp
import msamp.distributed as md
from msamp import Recipe
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.distributed import mappings
from msamp.fsdp import FsdpReplacer

TWO_ROUNDINGS = {"int8": 0.016, "e2m1": 0.16}
BYTES = {"int8": 0.52, "e2m1": 0.29}
each_format = pytest.mark.parametrize("format", TWO_ROUNDINGS)
each_layout = pytest.mark.parametrize(
    "nodes", [(0, 1), (0, 1, 2), (0, 0, 1, 1)], ids=["2", "3", "2x2"]
)


def _six(format):
    rank, size, share = dist.get_rank(), dist.get_world_size(), 20_001
    inputs = torch.stack([heavy_tailed(size * share, seed=each) for each in range(size)])
    total, mine = inputs.sum(0), slice(rank * share, (rank + 1) * share)
    expected = {
        "all_reduce": total,
        "reduce": total if rank == size - 1 else inputs[rank],
        "broadcast": inputs[-1],
        "all_to_all": inputs[:, mine].flatten(),
        "gather": inputs.flatten(),
        "scatter": total[mine],
    }
    got = all_six(inputs[rank], Recipe(format))
    assert largest(error(got[name], expected[name]) for name in got) < TWO_ROUNDINGS[format]
    assert_same_bits(got["broadcast"], on_the_wire(inputs[-1], Recipe(format)))
    for rounding in ("nearest", "stochastic"):
        results = []
        for name, lane_bytes in [("sends", None), *((name, 40_000) for name in SCHEDULES)]:
            torch.manual_seed(0)
            with schedule(name, lane_bytes):
                results.append(all_six(inputs[rank], Recipe(format, rounding=rounding)))
        for name, result in results[0].items():
            assert error(result, expected[name]) < 1.6 * TWO_ROUNDINGS[format]
            assert_same_bits(results[1][name], result), assert_same_bits(results[2][name], result)
        assert_replicated(results[0]["all_reduce"])


@each_format
@each_layout
def test_every_collective_is_right_whatever_its_chunks(ranks, format, nodes):
    ranks(nodes=nodes).run(_six, format)


def _error_and_bytes(format):
    inputs = [heavy_tailed(1 << 18, seed=rank) for rank in range(4)]
    md.all_reduce(total := inputs[dist.get_rank()].clone(), recipe=Recipe(format))
    traffic = msamp.stats()["all_reduce"]
    return error(total, sum(inputs)), 2 * traffic["bytes_sent"] / traffic["bytes_if_exact"]


@each_format
def test_an_all_reduce_on_four_ranks_has_the_stated_error_and_bytes(ranks, format):
    for found, share in ranks(4).run(_error_and_bytes, format):
        assert 0.7 * TWO_ROUNDINGS[format] < found < TWO_ROUNDINGS[format]
        assert share < BYTES[format]


def _special_values(format):
    rank, size, share = dist.get_rank(), dist.get_world_size(), 4099
    zeros = torch.arange(size * share) % 161 < 32
    for edge in range(share, size * share, share):  # One zero of these is on another rank.
        zeros[edge - 1 : edge + 31] = True
    got = all_six(normal(size * share, seed=rank).masked_fill(zeros, 0), Recipe(format))
    assert not got["all_reduce"][zeros].any()
    assert not got["scatter"][zeros.view(size, -1)[rank]].any()
    assert not got["gather"][zeros.repeat(size)].any()

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        large = (normal(4099).tanh().double() * torch.finfo(dtype).max).to(dtype)
        large[::7] = torch.finfo(dtype).max
        md.all_reduce(average := large.clone(), dist.ReduceOp.AVG, recipe=Recipe(format))
        assert error(average, large) < TWO_ROUNDINGS[format]
        md.all_reduce(large, recipe=Recipe(format))
        assert not large[::7].isfinite().any()
    x = normal(4099)
    x[[5, -1]] = torch.tensor([torch.inf, torch.nan]) if rank == 1 else torch.ones(2)
    md.all_reduce(x, recipe=Recipe(format))
    assert x[[5, 200, -1]].isfinite().tolist() == [False, True, False]


@each_format
@each_layout
def test_zero_runs_and_overflows_survive_and_large_averages_fit(ranks, format, nodes):
    ranks(nodes=nodes).run(_special_values, format)


def _sampled(format):
    msamp.sample_stats(1)
    try:
        md.all_reduce(normal(1 << 16), recipe=Recipe(format))
    finally:
        msamp.sample_stats(None)
    return msamp.stats()["all_reduce"]


def test_sampled_statistics_are_those_of_the_format(ranks):
    int8, e2m1 = (ranks(2).run(_sampled, format)[0] for format in ("int8", "e2m1"))
    assert int8["error"] == pytest.approx(0.0085, rel=0.1)
    assert e2m1["error"] == pytest.approx(0.1, rel=0.1)
    assert int8["flushed"] < 0.001 < 0.05 < e2m1["flushed"] < 0.1


def _ddp(format):
    def gradients(state, steps):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Embedding(300, 40), nn.Linear(40, 131), nn.Linear(131, 97))
        model, found = DistributedDataParallel(layers), []
        if state:
            model.register_comm_hook(state, fp8_compress_hook)
        for _ in range(steps):
            model.zero_grad()
            model(torch.arange(dist.get_rank(), 40) * 7).square().mean().backward()
            found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
            assert not layers[0].weight.grad[torch.arange(300) % 7 > 0].any()
        return torch.stack(found)

    state = FP8HookState(recipe=Recipe(format, forward_format="e4m3"), error_feedback=True)
    (exact,), got = gradients(None, 1), gradients(state, 30)
    assert_replicated(got)
    assert 0.3 < error(got[0], exact) / TWO_ROUNDINGS[format] < 1
    assert error(got.mean(0), exact) < error(got[0], exact) / 10
    assert pickle.loads(pickle.dumps(state)).recipe == state.recipe


@each_format
@each_layout
def test_ddp_keeps_unused_rows_at_zero_and_feeds_back_its_error(ranks, format, nodes):
    ranks(nodes=nodes).run(_ddp, format)


def _fsdp(generation, recipe, replace):
    expected, _ = runs.update(runs.shard(runs.gpt(), generation, None))
    model, seen = runs.shard(runs.gpt(), generation, recipe, replace=replace), []
    layer = next(m for name, m in model.named_modules() if name.endswith(".up"))
    layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.detach() * 1))
    got, traffic = runs.update(model)
    master = runs.gpt().blocks[0].up.weight
    if generation == 1:
        handle = model.fp8_handles[1]
        assert handle.members["up.weight"].format == recipe.for_forward().format
        assert len(handle.scales("up.weight", unsharded=True)) >= master.numel() // 128
    share = 2 * runs.share_sent(traffic, "fsdp_gradients")
    return error(seen[0], master), runs.worst_error(got, expected), share


@pytest.mark.parametrize(("generation", "replace"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize(
    ("recipe", "weights", "update", "share"),
    [
        (Recipe("int8"), 0.0075, 0.024, 0.55),
        (Recipe("e2m1"), 0.0075, 0.12, 0.32),
        (Recipe("e2m1", forward_format="e4m3"), 0.024, 0.14, 0.32),
        (Recipe("e2m1", forward_format="e2m1"), 0.11, 0.35, 0.32),
    ],
    ids=["int8", "e2m1", "e2m1 with e4m3", "e2m1 alone"],
)
def test_fsdp_gathers_in_the_forward_format(
    ranks, generation, replace, recipe, weights, update, share
):
    for found in ranks(2).run(_fsdp, generation, recipe, replace):
        assert found[0] == pytest.approx(weights, rel=0.15)
        assert found[1] < update
        assert found[2] < share


def _fp8_matmuls():
    losses = []
    for recipe in (None, Recipe("int8")):
        model = runs.shard(FsdpReplacer.replace(runs.gpt(), gemm=True), 2, recipe, replace=False)
        losses.append(model(runs.batch(0)))
        losses[-1].backward()
    return error(*losses)


def test_an_fp8_matmul_takes_weights_that_were_gathered_as_int8(ranks):
    assert all(0 < found < 0.005 for found in ranks(2).run(_fp8_matmuls))


def _mapped():
    x, group = normal(64, 128), dist.group.WORLD

    def gathered(recipe, function=mappings.gather_from_sequence_parallel_region):
        return function(x, group, recipe=recipe)[:64]

    compiled = torch.compile(
        mappings.gather_from_sequence_parallel_region, fullgraph=True, backend="eager"
    )
    for recipe in (Recipe("e2m1"), Recipe(forward_format="int8")):
        assert_same_bits(gathered(recipe), on_the_wire(x, Recipe("int8")))
        assert_same_bits(gathered(recipe, compiled), gathered(recipe))
    alone = dataclasses.replace(Recipe("e2m1"), forward_format="e2m1")
    assert_same_bits(gathered(alone), on_the_wire(x, alone))
    dist.all_reduce(total := x.clone(), group=md.FP8Group(group, Recipe("e2m1")))
    assert 0.08 < error(total, 2 * x) < 0.16


def test_mappings_use_the_forward_format_and_plain_collectives_do_not(ranks):
    ranks(2).run(_mapped)
