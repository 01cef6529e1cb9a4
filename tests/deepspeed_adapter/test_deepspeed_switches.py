"""The keys for each part, and core's `enable`, `exact` and `audit` with an engine."""

import deepspeed_runs as runs
import pytest
import torch
from checks import assert_same_bits
from deepspeed_runs import build, config, flat, train

import msamp


def _parts(stage, level, section):
    engine = build(config(stage, level, section=section))
    train(engine, 2)
    stats = msamp.stats()
    rounded = {kind for kind in stats if stats[kind]["bytes_sent"] < stats[kind]["bytes_if_exact"]}
    found = {kind.removeprefix("deepspeed_") for kind in rounded}
    if not found | (adam := {"optimizer"} if runs.has_low_bit_state(engine) else set()):
        train(stock := build(config(stage)), 2)
        assert_same_bits(flat(runs.masters(engine)), flat(runs.masters(stock)))
    decision = msamp.decisions(engine.module)["up.weight"]
    assert (not decision.gradient, not decision.weight) == (
        "gradients" in found,
        "weights" in found,
    )
    return found | adam


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("level", "section", "expected"),
    [
        ("O3", {"optimizer": False}, {"gradients", "weights"}),
        ("O3", {"weights": "False"}, {"gradients", "optimizer"}),
        ("O1", {"gradients": False, "weights": True}, {"weights"}),
        ("O1", {"gradients": False, "optimizer": True}, {"optimizer"}),
        ("O1", {"gradients": False}, set()),
    ],
    ids=str,
)
def test_each_key_overrides_the_level(ranks, stage, level, section, expected):
    assert ranks(2).run(_parts, stage, level, section)[0] == expected


def _exact_block():
    keep = {"stage3_max_reuse_distance": 10**9}
    stock, engine = (build(config(3, level, zero=keep)) for level in (None, "O3"))
    for each in (stock, engine):  # A first step records what to keep gathered.
        train(each, loss_factor=0.0)

    def evaluate(engine):
        with torch.no_grad():
            return engine(runs.batch(5))

    rounded = evaluate(engine)
    with msamp.exact(engine):
        assert evaluate(engine) == evaluate(stock) != rounded
    assert evaluate(engine) == rounded
    with msamp.exact(engine.module), msamp.audit() as report:
        train(engine)
    assert report.as_dict()["compressed_bytes"] == 0
    with pytest.raises(TypeError, match=r'"msamp": \{"enabled": true'):
        msamp.enable(stock)
    with msamp.audit() as report:
        train(stock, 2)
    assert '"weights": true} in the DeepSpeed config' in str(report)
    assert '"gradients": true} in the DeepSpeed config' in str(report)


def test_exact_works_in_stage_3_and_the_others_name_the_config(ranks):
    ranks(2).run(_exact_block)


def _two_byte_moments(stage, folder):
    settings = config(stage, "O2", section={"exp_avg_sq_dtype": "UINT8"})
    train(unbroken := build(settings), 2)
    unbroken.save_checkpoint(folder)
    (resumed := build(settings, seed=1)).load_checkpoint(folder)
    for engine in (unbroken, resumed):
        train(engine)
        states = engine.basic_optimizer.state.values()
        assert {state["exp_avg_sq_codes"].dtype for state in states} == {torch.uint8}
    assert_same_bits(flat(runs.masters(resumed)), flat(runs.masters(unbroken)))
    with pytest.raises(ValueError, match="needs low-bit Adam"):
        build(config(stage, "O1", section={"exp_avg_sq_dtype": "uint8"}))


@pytest.mark.parametrize("stage", [2, 3])
def test_two_byte_moments_resume_to_the_bit(ranks, stage, tmp_path):
    ranks(2).run(_two_byte_moments, stage, str(tmp_path))


def _fused_adam():
    runs.deepspeed()
    from deepspeed.ops.adam import FusedAdam

    model = torch.nn.Linear(8, 8)
    optimizer = FusedAdam.__new__(FusedAdam)  # Without the minutes that its kernel compiles.
    settings = {"lr": 0.5, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    torch.optim.Optimizer.__init__(optimizer, model.parameters(), settings | {"weight_decay": 1.0})
    optimizer.adam_w_mode, optimizer.set_grad_none = 1, False
    assert type(msamp.initialize(model, optimizer, "O2")[1]) is msamp.optim.DSAdam
    before = model.bias.detach().clone()
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(model.bias.detach(), before / 2 - 0.5)
    assert not model.bias.grad.any()


def test_initialize_takes_fused_adam(ranks):
    ranks(2).run(_fused_adam)
