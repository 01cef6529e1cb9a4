import argparse
import inspect
import json
import logging.handlers

import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist
from deepspeed_runs import build, config

import msamp
from msamp_deepspeed._config import read


def test_the_defaults_are_o1_and_the_default_recipe():
    section = read({"msamp": {"enabled": True}})
    assert (section.level, section.recipe, section.gemm) == (1, msamp.Recipe(), "auto")


def test_values_are_read_as_people_type_them():
    typed = {"enabled": "True", "opt_level": " o2", "gemm": "false", "exclude": "head"}
    section = read({"msamp": typed | {"format": "E5M2", "block_size": "64", "min_numel": 1e4}})
    assert (section.level, section.gemm, section.exclude) == (2, False, ("head",))
    assert section.recipe == msamp.Recipe("e5m2", 64, min_numel=10_000)


@pytest.mark.parametrize("off", [None, {}, False, {"enabled": "false", "opt_level": "O3"}])
def test_fp8_is_off_unless_enabled(off):
    assert read({"msamp": off}) is None


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"enabled": True, "optlevel": "O2"}, "'optlevel' is unknown: did you mean \"opt_level\""),
        ({"enabled": True, "zzz": 1}, "'zzz' is unknown: the keys are enabled, opt_level"),
        ({"enabled": True, "opt_level": "02"}, "opt_level.*with the letter O, but got '02'"),
        ({"opt_level": "O2"}, '"enabled" is missing: add "enabled": true'),
        ({"enabled": "auto"}, '"enabled" must be true or false'),
        ({"enabled": True, "block_size": 0}, '"block_size" must be a positive'),
        ({"enabled": True, "block_size": True}, '"block_size" must be a positive'),
        ({"enabled": True, "format": "int4"}, '"format" must be .*"e2m1" or "int2"'),
        (True, '"msamp" must be a section like'),
    ],
)
def test_a_bad_section_names_the_key_and_the_fix(section, message):
    with pytest.raises(ValueError, match=message):
        read({"msamp": section})


@pytest.mark.parametrize("key", ["MSAMP", "ms-amp", "ms_amp"])
def test_a_misspelt_section_is_not_ignored(key):
    with pytest.raises(ValueError, match='spell it "msamp"'):
        read({key: {"enabled": True}})


def _refused(settings, message, optimizer=None):
    model = runs.Model()
    with pytest.raises(ValueError, match=message):
        build(settings, lambda: model, optimizer)
    assert type(model.up) is torch.nn.Linear
    assert (model.up.weight.dtype, model.up.weight.shape) == (torch.float32, (257, runs.WIDTH))


@pytest.mark.parametrize(
    "case",
    [
        (config(0, "O3"), 'ZeRO stage 0.*"opt_level" to "O2"'),
        (config(3, "O1", zero={"zero_quantized_gradients": True}), r"ZeRO\+\+"),
        (config(3, "O3", zero={"zero_hpz_partition_size": 2}), "zero_hpz_partition_size"),
        (config(3, "O2", zero={"offload_optimizer": {"device": "nvme"}}), "NVMe"),
        (config(2, "O2", optimizer={"type": "Lamb"}), 'got Lamb: set "optimizer" to false'),
        (config(2, "O2"), "got SGD", torch.optim.SGD),
        (config(3, "O1", section={"exclude": ["nowhere"]}), "'nowhere', which names no module"),
    ],
    ids=lambda case: case[1],
)
def test_what_cannot_work_is_refused_before_the_model_changes(ranks, case):
    ranks(2).run(_refused, *case)


def _another_deepspeed():
    owner = runs.deepspeed().runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, "allreduce_and_copy_with_multiple_ranks")
        with pytest.raises(RuntimeError, match=r"multiple_ranks.*tested with deepspeed 0\.19"):
            build(config(2, "O1"))


def test_a_missing_private_name_is_reported_with_the_tested_version(ranks):
    ranks(2).run(_another_deepspeed)


def _explicit(path):
    stock = runs.deepspeed()
    import msamp_deepspeed
    from msamp import deepspeed

    assert deepspeed.initialize is msamp_deepspeed.initialize
    assert deepspeed.add_config_arguments is stock.add_config_arguments
    assert inspect.signature(deepspeed.initialize) == inspect.signature(stock.initialize)
    log, logger = logging.handlers.BufferingHandler(10), logging.getLogger("msamp.deepspeed")
    logger.addHandler(log)
    engine, *_ = deepspeed.initialize(argparse.Namespace(deepspeed_config=path), runs.Model())
    logger.removeHandler(log)
    runs.train(engine)
    assert runs.share_sent("weights") < 0.55
    assert len(log.buffer) == (dist.get_rank() == 0)
    return [record.getMessage() for record in log.buffer]


def test_the_explicit_way_reads_a_file_saved_on_windows_and_logs_one_line(ranks, tmp_path):
    path = tmp_path / "ds_config.json"
    text = json.dumps(config(2, "o3"), indent=2).replace('"msamp"', '// FP8\n"msamp"')
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (line,), _ = ranks(2).run(_explicit, str(path))
    assert line.startswith("msamp O3, ZeRO stage 2: gradients as e4m3; low-bit Adam state; weights")


def _reference_model():
    settings = config(0, "O3")
    del settings["optimizer"]
    engine, optimizer, *_ = runs.deepspeed().initialize(model=runs.Model(), config=settings)
    assert optimizer is None or engine.basic_optimizer is None
    assert engine(runs.batch(0)).isfinite()


def test_a_frozen_model_takes_the_training_config_at_stage_0(ranks):
    """TRL makes its reference model so."""
    ranks(2).run(_reference_model)


def _uncompiled_adam(how):
    settings = config(2, "O2", optimizer={"type": "Adam", "params": {"lr": 1e-3}})
    flags = argparse.Namespace(deepspeed_config=settings)
    given = {"args": flags} if how == "args" else {how: settings}
    engine, *_ = runs.deepspeed().initialize(model=runs.Model(), **given)
    assert engine.config["optimizer"]["params"]["torch_adam"]
    assert flags.deepspeed_config is settings
    assert "torch_adam" not in settings["optimizer"]["params"]


@pytest.mark.parametrize("how", ["config_params", "args"])
def test_no_adam_is_compiled_however_the_config_is_given(ranks, how):
    ranks(2).run(_uncompiled_adam, how)
