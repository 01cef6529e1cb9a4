"""Under DeepSpeed: which parameters stay exact, and gradients summed over many micro-batches."""

import deepspeed_runs as runs
import pytest
from checks import assert_same_bits, error, largest
from deepspeed_runs import build, config, train
from torch import nn

import msamp
from msamp.distributed.policy import Decision


class _Untied(runs.Model):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(self.embed.weight.detach().clone())


def _gathered(stage):
    section = {"exclude_traffic": "down", "gemm": False}
    engine, seen = build(config(stage, "O3", section=section), _Untied), {}
    train(engine)
    masters = runs.masters(engine)
    for name in ("up", "down", "head"):
        engine.module.get_submodule(name).register_forward_pre_hook(
            lambda layer, _, name=name: seen.update({name: layer.weight.detach().clone()})
        )
    engine(runs.batch(1))
    decisions = msamp.decisions(engine.module)
    assert decisions["head.weight"] == Decision("output head", None)
    assert decisions["down.weight"] == Decision("excluded", "excluded")
    assert decisions["up.weight"] == Decision(None, None)
    return [name for name in seen if error(seen[name], masters[f"{name}.weight"].bfloat16())]


@pytest.mark.parametrize("stage", [2, 3])
def test_an_untied_head_and_what_is_excluded_are_gathered_exactly(ranks, stage):
    assert ranks(2).run(_gathered, stage) == [["up"]] * 2


def _excluded(stage, **settings):
    def gradients(level):
        section = {"exclude_traffic": ["down.w*"]}
        return runs.first_gradients(build(config(stage, level, section=section, **settings)))

    expected, got = gradients(None), gradients("O1")
    assert_same_bits(got["down.weight"], expected["down.weight"])
    assert error(got["up.weight"], expected["up.weight"]) > 0.005


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        *((stage, {"dtype": "fp32"}) for stage in range(4)),
        (2, {"dtype": "fp32", "zero": {"contiguous_gradients": False}}),
        (1, {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}),
    ],
)
def test_an_excluded_gradient_is_exact_on_every_path(ranks, stage, settings):
    ranks(2).run(_excluded, stage, **settings)


def _misspelt():
    with pytest.raises(ValueError, match="'dwon', which names no module or parameter"):
        build(config(2, "O1", section={"exclude_traffic": "dwon"}))


def test_a_misspelt_name_is_refused(ranks):
    ranks(2).run(_misspelt)


def _accumulated(stage):
    expected, got = (
        runs.first_gradients(build(config(stage, level, "fp32", gradient_accumulation_steps=64)))
        for level in (None, "O1")
    )
    return largest(error(got[name], expected[name]) for name in got)


@pytest.mark.parametrize("stage", range(4))
def test_64_micro_batches_are_within_5_percent(ranks, stage):
    assert 0 < largest(ranks(2).run(_accumulated, stage)) < 0.05


def _without_a_step(stage):
    found = []
    for level in (None, "O1"):
        engine = build(config(stage, level, "fp32"))
        for micro in range(63):
            engine.backward(engine(runs.batch(0, micro)))
        found.append(runs.flat(runs.first_gradients(engine)))
    assert runs.share_sent("gradients") < 0.98  # The first few of the 64 were rounded.
    return error(found[1], found[0])


@pytest.mark.parametrize("stage", [0, 1])
def test_a_running_sum_is_not_rounded_again_and_again(ranks, stage):
    # It is 0 in stage 1 of deepspeed 0.19, which gives stock's gradients to the bit.
    assert largest(ranks(2).run(_without_a_step, stage)) < 0.05
