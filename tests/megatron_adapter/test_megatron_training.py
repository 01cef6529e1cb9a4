"""A real GPTModel under `enable_fp8`, against a stock run."""

import pytest
import torch
from checks import ONE_ROUNDING, TWO_ROUNDINGS, assert_same_bits, error, largest, without_tables
from megatron_runs import OVERLAPPED, SHARDED, Run, layout

import msamp

THROUGH_THE_MODEL = 0.06
"""Tensor parallelism rounds activations and their gradients in every layer."""

TENSOR, GRADIENTS, PARAMETERS = (
    f"megatron_{kind}" for kind in ("tensor_parallel", "gradients", "parameters")
)
SP = {"sequence_parallel": True}
BF16 = {"dtype": torch.bfloat16}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
INSTANCES = {"num_distributed_optimizer_instances": 2}

# ranks, layout, settings, bound on the gradients' error, kinds of traffic
CASES = {
    "tp2": (2, {"tp": 2}, {}, THROUGH_THE_MODEL, {TENSOR}),
    "tp2-sp": (2, {"tp": 2}, SP, THROUGH_THE_MODEL, {TENSOR}),
    "tp2-sp-bf16-rope-recompute": (
        2,
        {"tp": 2},
        SP | BF16 | RECOMPUTE | {"positions": "rope"},
        THROUGH_THE_MODEL,
        {TENSOR},
    ),
    "dp2": (2, {}, {}, TWO_ROUNDINGS, {GRADIENTS}),
    "dp2-overlap-average": (
        2,
        {},
        {"ddp": {"overlap_grad_reduce": True, "average_in_collective": True}},
        TWO_ROUNDINGS,
        {GRADIENTS},
    ),
    "dp2-sharded-average": (
        2,
        {},
        {"ddp": SHARDED | {"average_in_collective": True}},
        ONE_ROUNDING,
        {GRADIENTS, PARAMETERS},
    ),
    "dp2-sharded-overlap-bf16": (
        2,
        {},
        BF16 | {"ddp": OVERLAPPED | {"grad_reduce_in_fp32": True}},
        ONE_ROUNDING,
        {GRADIENTS, PARAMETERS},
    ),
    "tp4-sp": (4, {"tp": 4}, SP, THROUGH_THE_MODEL, {TENSOR}),
    "tp2-dp2-sharded": (
        4,
        {"tp": 2},
        {"ddp": SHARDED},
        THROUGH_THE_MODEL,
        {TENSOR, GRADIENTS, PARAMETERS},
    ),
    "tp2-pp2": (4, {"tp": 2, "pp": 2}, SP, THROUGH_THE_MODEL, {TENSOR}),
    "pp2-dp2-sharded": (4, {"pp": 2}, {"ddp": SHARDED}, TWO_ROUNDINGS, {GRADIENTS, PARAMETERS}),
    "dp4-two-instances": (
        4,
        INSTANCES,
        {"ddp": SHARDED | INSTANCES},
        ONE_ROUNDING + TWO_ROUNDINGS,
        {GRADIENTS, PARAMETERS},
    ),
}


def _against_stock(parallel, settings):
    with layout(**parallel):
        stock, fp8 = Run(**settings), Run({}, **settings)
        stock.backward()
        assert msamp.stats() == {}
        fp8.backward()
        got, expected = fp8.gradients(), stock.gradients()
        whole = error(*(torch.cat([g.flatten() for g in grads]) for grads in (got, expected)))
        worst = largest(map(error, got, expected))
        fp8.optimizer.step()
        losses = fp8.train([0, 0])
        msamp.reset_stats()
        losses += fp8.train([0])
        traffic = msamp.stats()
        fp8.assert_replicas_identical()
        return whole, worst, losses, traffic


@pytest.mark.parametrize("case", CASES)
def test_gradients_track_stock_and_replicas_stay_identical(ranks, case):
    size, parallel, settings, bound, kinds = CASES[case]
    for whole, worst, losses, traffic in ranks(size).run(_against_stock, parallel, settings):
        print(f"{case}: error {whole:.4f}, and {worst:.4f} in the worst parameter")
        assert 0.005 < whole < bound
        assert worst < 2 * bound
        assert losses[0] is None or losses[-1] < losses[0]
        assert set(traffic) == kinds
        for kind in traffic.values():
            kind = without_tables(kind, settings.get("dtype", torch.float32).itemsize)
            assert 0 < kind["bytes_sent"] <= 0.55 * kind["bytes_if_exact"]


def _norms_next_to_shards():
    with layout(tp=2):
        # With no minimum the norms' gradients are rounded too, and no parameter fills whole blocks.
        recipe = msamp.Recipe(block_size=384, min_numel=0)
        run = Run({"recipe": recipe}, ddp=SHARDED)
        run.train(range(2))
        run.assert_replicas_identical()


def test_replicated_norms_share_no_scale_with_sharded_weights(ranks):
    ranks(4).run(_norms_next_to_shards)


def _overflow():
    with layout():
        run = Run({}, ddp=OVERLAPPED, dtype=torch.float16)
        run.train([0])
        weights, masters = run.weights(), run.masters()
        run.backward(1, factor=float("inf") if torch.distributed.get_rank() else 1.0)
        assert not run.optimizer.step()[0]
        assert_same_bits(run.weights(), weights)
        assert_same_bits(run.masters(), masters)
        run.train([2])
        run.assert_replicas_identical()


def test_overflow_on_one_rank_skips_the_step_on_all(ranks):
    ranks(2).run(_overflow)
