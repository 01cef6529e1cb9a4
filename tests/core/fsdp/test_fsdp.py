"""Updates under both generations of FSDP, against stock FSDP's."""

import functools

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, TWO_ROUNDINGS, assert_replicated, error, normal, without_tables
from devices import DEVICE
from schedules import schedule
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffloadPolicy,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)
from torch.distributed.tensor import Shard

import msamp
from msamp._bench.gpt import Block

BF16 = torch.bfloat16
both = pytest.mark.parametrize("generation", [1, 2])


def _once(model):
    model(runs.batch(0)).backward()


def _compare(generation, backward=_once, build=runs.lossless_gpt, recipe=msamp.Recipe(), **options):
    """Return the worst error of an update, and the FP8 run's traffic."""
    if "mesh_shape" in options:
        names = ("replicate", "shard")
        mesh = dist.init_device_mesh(DEVICE.type, options.pop("mesh_shape"), mesh_dim_names=names)
        options["device_mesh" if generation == 1 else "mesh"] = mesh
    ours = runs.shard(build(), generation, recipe, **options)
    expected, untouched = runs.update(runs.shard(build(), generation, None, **options), backward)
    assert not untouched  # A stock model beside an FP8 one.
    got, traffic = runs.update(ours, backward)
    assert_replicated(torch.cat([value.flatten() for value in got.values()]))
    return runs.worst_error(got, expected), traffic


def _assert_close_and_fp8(
    results, kinds=("fsdp_weights", "fsdp_gradients"), share=0.4, bound=ONE_ROUNDING
):
    for worst, traffic in results:
        assert 0.005 < worst < bound
        assert set(traffic) == set(kinds)
    for kind in kinds:  # Over all ranks: under FSDP1, one rank may own only embeddings.
        sent, exact = (
            sum(t[kind][key] for _, t in results) for key in ("bytes_sent", "bytes_if_exact")
        )
        assert sent < share * exact


@pytest.mark.parametrize(("size", "generation"), [(s, g) for s in (4, 3, 2) for g in (1, 2)])
def test_an_update_is_close_to_stock_fsdps(ranks, size, generation):
    _assert_close_and_fp8(ranks(size).run(_compare, generation))
    results = ranks(size).run(_compare, generation, build=runs.gpt)
    _assert_close_and_fp8(results, bound=runs.UPDATE_BOUND)
    traffic = results[0][1]
    assert traffic["fsdp_gradients"]["calls"] == 3  # One for each unit.
    assert traffic["fsdp_weights"]["calls"] == 5  # The root is not gathered again.


def _by_columns(parameter):
    return Shard(parameter.ndim - 1)


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (1, {"use_orig_params": False}),
        (1, {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
        (1, {"forward_prefetch": True, "backward_prefetch": BackwardPrefetch.BACKWARD_POST}),
        (1, {"recipe": msamp.Recipe(block_size=None)}),
        (2, {"recipe": msamp.Recipe(block_size=None)}),
        (2, {"replace": False}),
        (2, {"reshard_after_forward": False}),
        (2, {"shard_placement_fn": _by_columns}),
        (2, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
    ],
)
def test_fsdps_options_work(ranks, generation, options):
    results = ranks(2).run(_compare, generation, **options)
    for _, traffic in results:
        traffic["fsdp_weights"] = without_tables(traffic["fsdp_weights"], 4)
    _assert_close_and_fp8(results)


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (1, {"mixed_precision": MixedPrecision(BF16, BF16)}),
        (1, {"mixed_precision": MixedPrecision(BF16, torch.float32), "use_orig_params": False}),
        (2, {"mp_policy": MixedPrecisionPolicy(BF16, torch.float32)}),
    ],
)
def test_mixed_precision_works(ranks, generation, options):
    _assert_close_and_fp8(ranks(2).run(_compare, generation, **options), share=0.65)


@both
def test_gradients_can_be_rounded_stochastically(ranks, generation):
    results = ranks(2).run(_compare, generation, recipe=msamp.Recipe(rounding="stochastic"))
    _assert_close_and_fp8(results, bound=2**0.5 * ONE_ROUNDING)  # Twice the variance.
    assert results[0][0] > ONE_ROUNDING


def test_no_shard_reduces_as_fp8_and_gathers_nothing(ranks):
    results = ranks(2).run(_compare, 1, sharding_strategy=ShardingStrategy.NO_SHARD)
    _assert_close_and_fp8(results, kinds=["fsdp_replicas"], bound=TWO_ROUNDINGS)


def _accumulate(model):
    for step in range(2):
        model(runs.batch(step)).backward()


def _accumulate_without_sync(model):
    with runs.no_sync(model):
        model(runs.batch(0)).backward()
    model(runs.batch(1)).backward()


@both
@pytest.mark.parametrize(("backward", "calls"), [(_accumulate, 6), (_accumulate_without_sync, 3)])
def test_gradients_accumulate(ranks, generation, backward, calls):
    results = ranks(2).run(_compare, generation, backward)
    _assert_close_and_fp8(results)
    assert results[0][1]["fsdp_gradients"]["calls"] == calls


def _clip(model):
    _once(model)
    if hasattr(model, "clip_grad_norm_"):
        assert model.clip_grad_norm_(0.5) > 0.5
    else:
        assert msamp.nn.clip_grad_norm_(model.parameters(), 0.5).full_tensor() > 0.5


def _divide(model):
    # Gloo has no PREMUL_SUM, so the stock run gets the same factor through its loss.
    ours = any(isinstance(module, msamp.nn.FP8Linear) for module in model.modules())
    for unit in [*model.blocks, model] if ours else []:
        unit.set_gradient_divide_factor(5.0)
    (model(runs.batch(0)) * (1 if ours else dist.get_world_size() / 5)).backward()


def _autocast(model):
    with torch.autocast(DEVICE.type, BF16):
        loss = model(runs.batch(0))
    loss.backward()


@pytest.mark.parametrize(
    ("generation", "backward"), [(1, _clip), (2, _clip), (2, _divide), (2, _autocast)]
)
def test_clipping_a_divide_factor_and_autocast_work(ranks, generation, backward):
    _assert_close_and_fp8(ranks(2).run(_compare, generation, backward))


def _tied_frozen_and_recomputed():
    model = runs.lossless_gpt()
    model.head.weight = model.tokens.weight
    model.blocks[0].qkv.requires_grad_(False)
    model.blocks[1].requires_grad_(False)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


@both
def test_tied_frozen_and_recomputed_layers_work(ranks, generation):
    results = ranks(2).run(_compare, generation, build=_tied_frozen_and_recomputed)
    _assert_close_and_fp8(results)
    exact = sum(traffic["fsdp_weights"]["exact"]["embedding"] for _, traffic in results)
    assert exact == (256 + runs.CONTEXT) * 64  # The head is an embedding too.


def _on_the_gpus_schedule(generation):
    with schedule("collectives", lane_bytes=100_000, device=torch.empty(0, device=DEVICE).device):
        return _compare(generation)


@both
@pytest.mark.parametrize("nodes", [(0, 0), (0, 0, 1, 1)], ids=["2", "2x2"])
def test_the_gpus_schedule_works_over_gloo(ranks, generation, nodes):
    # On two levels, both counts have the float32 sum inside a node: 2.26 of 3 bytes a value.
    share = {2: 0.4, 4: 0.8}[len(nodes)]
    _assert_close_and_fp8(ranks(nodes=nodes).run(_on_the_gpus_schedule, generation), share=share)


def _overflow(generation):
    model = runs.shard(runs.gpt(), generation)
    (model(runs.batch(0)) * (torch.inf if dist.get_rank() else 1)).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [bool((g.to_local() if generation == 2 else g).isfinite().all()) for g in gradients]


@both
def test_overflow_on_one_rank_reaches_every_shard(ranks, generation):
    for finite in ranks(2).run(_overflow, generation):
        assert finite
        assert not any(finite)


class _Odd(nn.Module):
    """Uneven and empty shards, an unused layer, and neighbours of very different size."""

    def __init__(self, frozen_dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Parameter(torch.ones(1, dtype=frozen_dtype), requires_grad=False)
        self.large, self.unused, self.small = (nn.Linear(67, 61, bias=False) for _ in range(3))
        self.row = nn.Linear(67, 1)
        self.wide = nn.Linear(2100, 2, bias=False)
        self.last = nn.Linear(1, 1)

    def forward(self, seed):
        # Linear in the weights, so the gradients do not depend on how those are rounded.
        layers = {self.large: 1e6, self.small: 1e-2, self.row: 1, self.wide: 1, self.last: 1}
        outputs = [f * m(normal(3, m.in_features, seed=seed).to(DEVICE)) for m, f in layers.items()]
        return (
            sum((y * normal(*y.shape, seed=seed + 9).to(DEVICE)).sum() for y in outputs)
            * self.frozen[0]
        )


def _odd_backward(model):
    model(dist.get_rank()).backward()


@pytest.mark.parametrize(
    ("generation", "frozen_dtype"), [(1, torch.float32), (2, torch.float32), (2, BF16)]
)
def test_blocks_follow_parameters_in_uneven_and_empty_shards(ranks, generation, frozen_dtype):
    build = functools.partial(_Odd, frozen_dtype)
    for worst, _ in ranks(3).run(_compare, generation, _odd_backward, build):
        assert 0.005 < worst < ONE_ROUNDING


def _forward_error(generation):
    def output(recipe):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(67, 61), nn.LayerNorm(61), nn.Linear(61, 1))
        return runs.shard(model, generation, recipe)(normal(200, 67).to(DEVICE))

    assert torch.equal(output(runs.EXACT), output(None))
    return error(output(msamp.Recipe()), output(None))


@both
def test_forward_is_exact_but_for_the_rounding(ranks, generation):
    assert all(0 < found < ONE_ROUNDING for found in ranks(3).run(_forward_error, generation))


@both
def test_hybrid_sharding_reduces_across_replicas_as_fp8(ranks, generation):
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD} if generation == 1 else {}
    results = ranks(4).run(_compare, generation, mesh_shape=(2, 2), **options)
    kinds = ("fsdp_weights", "fsdp_gradients", "fsdp_replicas")
    _assert_close_and_fp8(results, kinds, bound=3**0.5 * ONE_ROUNDING)


def test_resharding_to_fewer_ranks_does_not_round_twice(ranks):
    for worst, traffic in ranks(4).run(_compare, 2, reshard_after_forward=2):
        assert 0.005 < worst < ONE_ROUNDING
        assert traffic["fsdp_weights"]["exact"]["rounded in forward"] > 0
