"""Real expert layers and pipelines, with rounded activations."""

import megatron_workloads as workloads
import pytest
import torch
from activation_checks import (
    INT8,
    assert_exact_inside_nvlink,
    assert_half_the_bytes_on_the_link,
    assert_mostly_compressed,
    assert_tracks_stock,
)
from checks import assert_same_bits
from megatron_runs import Run, layout
from megatron_workloads import MIXTURE

import msamp
import msamp_megatron

STAGES = {"num_layers": 2, "pipeline_model_parallel_size": 2}
INTERLEAVED = STAGES | {"num_layers": 4, "virtual_pipeline_model_parallel_size": 2}
ALL_TO_ALL = MIXTURE | {"moe_token_dispatcher_type": "alltoall"}
CASES = {
    "all-to-all": (2, ALL_TO_ALL),
    "all-gather": (2, MIXTURE | {"moe_token_dispatcher_type": "allgather"}),
    "1F1B": (2, STAGES),
    "variable lengths": (
        2,
        STAGES | {"variable_seq_lengths": True} | {"moe_token_dispatcher_type": "alltoall"},
    ),
    "interleaved": (2, INTERLEAVED | {"overlap_p2p_comm": True, "batch_p2p_comm": False}),
    "replicated experts": (4, ALL_TO_ALL),
}


def _meets_the_bounds(settings):
    kind = "megatron_experts" if "num_moe_experts" in settings else "megatron_pipeline"
    assert_tracks_stock(workloads.gpt(**settings), kind, steps=6)
    assert_mostly_compressed(workloads.gpt(**settings), kind)


@pytest.mark.parametrize("case", CASES)
def test_training_tracks_stock_with_most_bytes_compressed(ranks, case):
    ranks(CASES[case][0]).run(_meets_the_bounds, CASES[case][1])


def _inside_nvlink(settings):
    assert_exact_inside_nvlink(workloads.gpt(**settings), "megatron_pipeline")


@pytest.mark.parametrize(
    ("size", "settings"),
    [CASES["interleaved"], (3, {"num_layers": 3, "pipeline_model_parallel_size": 3})],
)
def test_stages_that_nvlink_joins_exchange_exact_values(ranks, size, settings):
    ranks(size).run(_inside_nvlink, settings)


def test_the_link_carries_half_the_bytes():
    assert_half_the_bytes_on_the_link("megatron", 2)


def _beside_a_stock_model():
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    before = vars(P2PCommunicator)["_communicate"]
    with layout(pp=2):
        expected = Run().train([0])
        ours = Run({"pipeline_parallel": True})
        assert Run().train([0]) == expected
        assert not msamp.stats()
        with pytest.raises(ValueError, match="already on"):
            ours.enable({"pipeline_parallel": True})
        with msamp.exact(ours.model):
            assert ours.train([0]) == expected
        ours.handle.disable()
        assert vars(P2PCommunicator)["_communicate"] is before
        recipe = INT8 if torch.distributed.get_rank() else msamp.Recipe()
        with pytest.raises(ValueError, match="same recipe"):
            Run({"pipeline_parallel": True, "recipe": recipe})
        assert vars(P2PCommunicator)["_communicate"] is before


def test_a_pipeline_changes_only_its_model_and_needs_one_recipe(ranks):
    ranks(2).run(_beside_a_stock_model)


def _refusals():
    with workloads.model_parallel(expert_model_parallel_size=2):
        (model,) = workloads.chunks_of(torch.float32, ALL_TO_ALL)
        with pytest.raises(TypeError, match=r"msamp_megatron\.enable_fp8"):
            msamp.enable(model)
        dispatcher = model.module.decoder.layers[0].mlp.token_dispatcher
        dispatcher.__class__ = type("MoEFlexTokenDispatcher", (type(dispatcher),), {})
        with pytest.raises(ValueError, match=r"MoEFlexTokenDispatcher.*DeepEP"):
            msamp_megatron.enable_fp8(model, expert_parallel=True)


def test_an_unreachable_dispatcher_and_the_wrong_switch_are_refused_by_name(ranks):
    ranks(2).run(_refusals)


def _exact_block():
    with layout(tp=2):
        stock, ours = Run(), Run({})
        with msamp.exact(ours.model):
            assert ours.backward() == stock.backward()
        for got, expected in zip(ours.gradients(), stock.gradients(), strict=True):
            assert_same_bits(got, expected)
        assert ours.backward() != stock.backward()


def test_exact_covers_tensor_parallelism(ranks):
    ranks(2).run(_exact_block)
