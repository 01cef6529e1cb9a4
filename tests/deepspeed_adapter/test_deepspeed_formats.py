"""The keys "format" and "forward_format"."""

import deepspeed_runs as runs
import pytest
from checks import error
from deepspeed_runs import build, config, flat, train

import msamp
from msamp_deepspeed._config import read


def test_the_block_size_follows_the_format_unless_it_is_given():
    def recipe(**keys):
        return read({"msamp": {"enabled": True, **keys}}).recipe

    assert recipe(format=" E2M1") == msamp.Recipe("e2m1", 32)
    assert recipe(block_size=None, forward_format="INT8") == msamp.Recipe(
        block_size=None, forward_format="int8"
    )
    assert recipe(forward_format=None) == msamp.Recipe()
    with pytest.raises(ValueError, match=r'"msamp" section.*block_size.*rotated.*100'):
        recipe(format="int8", block_size=100)
    with pytest.raises(ValueError, match='"forward_format" must be'):
        recipe(forward_format="int4")


def test_error_feedback_is_refused_by_name():
    with pytest.raises(ValueError, match=r'"error_feedback" must be false.*DeepSpeed'):
        read({"msamp": {"enabled": True, "error_feedback": True}})


def _in_two_bits(stage):
    stock = build(config(stage))
    ours = build(config(stage, "O3" if stage else "O2", section={"format": "int2"}))
    assert 0.1 < error(*(flat(runs.first_gradients(engine)) for engine in (ours, stock))) < 0.55
    for _ in range(8):
        before = flat(runs.masters(ours)).clone()
        train(ours, 1)
        masters, weights = flat(runs.masters(ours)), flat(runs.weights(ours))
        # Weights trail by one rounding of the last update, and no more piles up.
        assert (weights - masters).norm() < 0.5 * (masters - before).norm()
    runs.assert_replicas_agree(ours)
    return runs.share_sent("gradients")


@pytest.mark.parametrize("stage", range(4))
def test_two_bits(ranks, stage):
    # A sixth of this model is embeddings and its head, in 8 bits. One rank may own most of that.
    assert sum(ranks(2).run(_in_two_bits, stage)) / 2 < 0.25


def _against_stock(stage, section):
    stock = build(config(stage))
    ours = build(config(stage, "O3" if stage else "O2", section=section))
    gradients = error(*(flat(runs.first_gradients(engine)) for engine in (ours, stock)))
    train(ours, 4)
    runs.assert_replicas_agree(ours)
    assert error(flat(runs.weights(ours)), flat(runs.masters(ours))) < 0.003
    return gradients, runs.share_sent("gradients"), runs.share_sent("weights") if stage else None


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    ("format", "bound", "share"), [("int8", 0.015, 0.55), ("e2m1", 0.16, 0.32)]
)
def test_differences_take_the_format_and_whole_weights_the_forward_one(
    ranks, stage, format, bound, share
):
    for gradients, sent, weights in ranks(2).run(_against_stock, stage, {"format": format}):
        assert bound / 5 < gradients < bound
        assert share - 0.04 < sent < share
        assert not stage or weights == pytest.approx(0.53 if stage == 3 else share - 0.02, abs=0.02)
