import argparse
from pathlib import Path

import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, largest
from deepspeed_runs import build, config, flat, train

FIXTURE = Path(__file__).with_name("adam_state_v1.pt")


def _moments(engine, name):
    read = runs.deepspeed().utils.safe_get_full_optimizer_state
    return {key: read(parameter, name) for key, parameter in runs.trained(engine).items()}


def _resume(folder, stage, level, options):
    settings = config(stage, level, **options)
    unbroken, first, second = build(settings), build(settings), build(settings, seed=1)
    train(unbroken, 5), train(first, 3)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    if stage and "data_types" not in options:  # zero_to_fp32 reads no BF16_Optimizer's checkpoint.
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        saved = get_fp32_state_dict_from_zero_checkpoint(folder)
        for name, master in runs.masters(first).items():
            assert_same_bits(saved[name].detach(), master.cpu())
    train(second, 2)
    assert_same_bits(flat(runs.masters(second)), flat(runs.masters(unbroken)))
    assert_same_bits(flat(runs.weights(second)), flat(runs.weights(unbroken)))
    assert runs.has_low_bit_state(second) == (level != "O1")


STOCHASTIC = {"section": {"rounding": "stochastic"}}


@pytest.mark.parametrize(
    "case",
    [
        (0, "O2", {}),
        (0, "O2", {"dtype": "fp32", **STOCHASTIC}),
        (1, "O3", {"data_types": {"grad_accum_dtype": "fp32"}}),
        (2, "O1", {}),
        (2, "O3", {"dtype": "fp16"}),
        (2, "O3", STOCHASTIC),
        (2, "O2", {"section": {"exp_avg_sq_dtype": "float32"}}),
        (3, "O3", {}),
        (3, "O3", STOCHASTIC),
    ],
    ids=str,
)
def test_resuming_equals_an_unbroken_run_and_saves_exact_masters(ranks, tmp_path, case):
    ranks(2).run(_resume, str(tmp_path), *case)


def _there_and_back(folder, stage):
    stock, ours = build(config(stage)), build(config(stage, "O3" if stage else "O2"), seed=1)
    for tag, saver, loader in (("stock", stock, ours), ("fp8", ours, stock)):
        train(saver, 3)
        saver.save_checkpoint(folder, tag)
        dist.barrier()
        loader.load_checkpoint(folder, tag)
        start = flat(runs.masters(saver))
        assert_same_bits(flat(runs.masters(loader)), start)
        train(saver), train(loader)
        assert error(flat(runs.masters(ours)) - start, flat(runs.masters(stock)) - start) < 0.15
        assert runs.has_low_bit_state(ours)
        assert not runs.has_low_bit_state(stock)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_checkpoints_load_both_ways_between_stock_and_fp8(ranks, tmp_path, stage):
    ranks(2).run(_there_and_back, str(tmp_path), stage)


def _accessors(stage, options):
    stock, ours = build(config(stage, **options)), build(config(stage, "O2", **options))
    train(stock, 2), train(ours, 2)
    for name in ("exp_avg", "exp_avg_sq"):
        assert error(flat(_moments(ours, name)), flat(_moments(stock, name))) < 0.08
    weight = ours.module.up.weight
    value = torch.full((257, runs.WIDTH), 2.0**-10)
    runs.deepspeed().utils.safe_set_full_optimizer_state(weight, value, "exp_avg")
    assert_same_bits(_moments(ours, "exp_avg")["up.weight"], value)
    assert runs.has_low_bit_state(ours)
    if stage == 3:
        with pytest.raises(ValueError, match="cannot move the low-bit moments"):
            ours.offload_states()


@pytest.mark.parametrize(
    "case", [(1, {"data_types": {"grad_accum_dtype": "fp32"}}), (2, {}), (3, {})]
)
def test_deepspeeds_accessors_read_and_write_real_moments(ranks, case):
    ranks(2).run(_accessors, *case)


def _universal(folder, stage, section):
    saver = build(config(stage, "O3", section=section))
    from deepspeed.checkpoint import ds_to_universal

    train(saver, 2)
    saver.save_checkpoint(
        folder, "zero", {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
    )
    dist.barrier()
    if dist.get_rank() == 0:
        paths = {"input_folder": f"{folder}/zero", "output_folder": f"{folder}/universal"}
        workers = {"num_extract_workers": 1, "num_merge_workers": 1}
        flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
        ds_to_universal.main(argparse.Namespace(**paths, **workers, **flags))
    dist.barrier()
    loader = build(
        config(stage, "O3", section=section, checkpoint={"load_universal": True}), seed=1
    )
    loader.load_checkpoint(folder, "universal")
    assert_same_bits(flat(runs.masters(loader)), flat(runs.masters(saver)))
    for name in ("exp_avg", "exp_avg_sq"):
        assert_same_bits(flat(_moments(loader, name)), flat(_moments(saver, name)))
    train(loader)
    assert runs.has_low_bit_state(loader)


@pytest.mark.parametrize(("stage", "section"), [(2, {}), (3, {"exp_avg_sq_dtype": "float32"})])
def test_a_universal_checkpoint_carries_real_moments(ranks, tmp_path, stage, section):
    ranks(2).run(_universal, str(tmp_path), stage, section)


def _edit_between_forward_and_backward():
    engine = build(config(3, "O3"))
    train(engine, 2)
    exact = runs.weights(engine)["up.weight"]
    weight = engine.module.up.weight
    loss = engine(runs.batch(0))
    assert 0.01 < error(weight, exact) < 0.03  # It is kept for backward, as FP8 left it.
    with runs.deepspeed().zero.GatheredParameters([weight], modifier_rank=0):
        assert_same_bits(weight.detach(), exact)
    engine.backward(loss)
    assert_same_bits(runs.weights(engine)["up.weight"], exact)


def test_stage_3_never_shows_or_writes_back_a_rounded_weight(ranks):
    ranks(2).run(_edit_between_forward_and_backward)


def _small_engine():
    return build(config(2, "O2"), lambda: torch.nn.Linear(8, 4))


def _load_fixture():
    saved, adam = torch.load(FIXTURE), _small_engine().basic_optimizer
    assert saved["param_groups"][0]["msamp_version"] == 1
    adam.load_state_dict(saved)
    again = adam.state_dict()["state"][0]
    assert again["step"] == 2
    for name in ("exp_avg", "exp_avg_sq"):
        assert largest(again[name].flatten()) > 0
        assert_same_bits(again[name], saved["state"][0][name])


def test_adam_state_of_format_1_still_loads(ranks):
    ranks(2).run(_load_fixture)
