"""With no option set: what is evaluated and saved is exact, and no setting is dropped."""

import warnings
from unittest import mock

import deepspeed_runs as runs
import magnitudes
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error
from deepspeed_runs import batch, build, config, flat, train

import msamp
from msamp._policy import meeting as _meeting

FLAT = [(1, {"data_types": {"grad_accum_dtype": "fp32"}}), (2, {}), (2, {"dtype": "fp32"})]


def _columns(stage):
    def start(model):
        adam = {"type": "AdamW", "params": magnitudes.ADAM | {"torch_adam": True}}
        settings = config(stage, "O3" if stage else "O2", "fp32", optimizer=adam)
        engine = build(settings | {"gradient_clipping": 0}, lambda: model)

        def step(gradient):
            engine.backward(engine(gradient))
            engine.step()

        return step, lambda: runs.masters(engine)["layer.weight"]

    magnitudes.assert_all_columns_move(start)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_no_column_freezes_beside_a_larger_one(ranks, stage):
    ranks(2).run(_columns, stage)


def _exact_copy(engine):
    dtype = next(engine.module.parameters()).dtype
    torch.manual_seed(0)
    model = runs.Model().to(engine.device, dtype)
    model.load_state_dict(runs.masters(engine), strict=False)
    return model


def _evaluation(stage, options):
    engine, unbroken = (build(config(stage, "O3", **options)) for _ in range(2))
    train(unbroken, 4)
    for call in (engine, engine.module.forward):
        train(engine, 2)
        with torch.no_grad():
            rounded, exact = engine(batch(9)), _exact_copy(engine)(batch(9))
            assert rounded != exact
            for trains, expected in ((False, exact), (True, rounded)):
                engine.train(trains)
                assert_same_bits((engine if stage == 3 else call)(batch(9)), expected)
    assert_same_bits(flat(runs.masters(engine)), flat(runs.masters(unbroken)))


@pytest.mark.parametrize("case", [*FLAT, (3, {})], ids=str)
def test_evaluation_is_exact_and_leaves_the_run_as_it_was(ranks, case):
    ranks(2).run(_evaluation, *case)


def _frozen_part():
    engine = build(config(3, "O3"))
    engine.module.frozen.eval()
    train(engine, 2)
    assert "eval mode" not in msamp.stats()["deepspeed_weights"]["exact"]
    with runs.deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        assert_same_bits(engine.module.up.weight, runs.masters(engine)["up.weight"].bfloat16())


def test_a_frozen_part_in_eval_mode_keeps_its_compression(ranks):
    ranks(2).run(_frozen_part)


def _saved(folder, stage, options):
    engine, unbroken = (build(config(stage, "O3", **options)) for _ in range(2))
    train(unbroken, 4), train(engine, 2)
    exact = _exact_copy(engine).state_dict()
    assert not torch.equal(engine.module.up.weight, exact["up.weight"])
    with mock.patch.object(_meeting, "PATIENCE", 0.2):
        if dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="takes a state dict alone"):
                assert error(engine.module.state_dict()["up.weight"], exact["up.weight"]) < 0.003
    dist.barrier()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "msamp")
        engine.save_16bit_model(folder)
        dist.barrier()
        for saved in (torch.load(f"{folder}/pytorch_model.bin"), engine.module.state_dict()):
            assert_same_bits(flat(saved), flat(exact))
        engine.save_checkpoint(folder)
        train(engine, 2)
        assert_same_bits(flat(runs.masters(engine)), flat(runs.masters(unbroken)))
        before = engine.module.up.weight.detach().clone()
        engine.module.up.weight.data.fill_(0.5)  # As when an average is swapped in.
        assert (engine.module.state_dict()["up.weight"] == 0.5).all()
        engine.module.up.weight.data.copy_(before)
        exact = _exact_copy(engine)
        for part in ("up", "down"):
            saved, expected = (m.get_submodule(part).state_dict() for m in (engine.module, exact))
            assert_same_bits(flat(saved), flat(expected))


@pytest.mark.parametrize("case", FLAT, ids=str)
def test_what_is_saved_is_exact_and_one_rank_alone_does_not_hang(ranks, tmp_path, case):
    ranks(2).run(_saved, str(tmp_path), *case)


def _excluded(stage):
    engines = [
        build(config(stage, level, "fp32", section={"exclude": ["up", "down", "frozen", "embed"]}))
        for level in (None, "O3")
    ]
    assert msamp.decisions(engines[1].module)["up.weight"] == ("excluded", "excluded")
    stock, ours = map(runs.first_gradients, engines)
    assert error(flat(ours), flat(stock)) < 1e-6


@pytest.mark.parametrize("stage", [2, 3])
def test_exclude_keeps_the_traffic_exact_too(ranks, stage):
    ranks(2).run(_excluded, stage)


def _other_moments(folder, stage):
    saver = build(config(stage, "O3"))
    train(saver, 2)
    saver.save_checkpoint(folder)
    loader = build(config(stage, "O3", section={"exp_avg_sq_dtype": "uint8"}))
    loader.load_checkpoint(folder)
    train(loader), train(saver)
    assert {s["exp_avg_sq"].element_size() for s in loader.basic_optimizer.state.values()} == {1}
    assert error(flat(runs.masters(loader)), flat(runs.masters(saver))) < 0.001


@pytest.mark.parametrize("stage", [2, 3])
def test_the_config_decides_the_moments_dtype_at_a_resume(ranks, tmp_path, stage):
    ranks(2).run(_other_moments, str(tmp_path), stage)


def _callback():
    from msamp.integrations.transformers import FP8Callback

    engine = build(config(2, "O1"))
    FP8Callback()._switch_on(engine, None)
    with pytest.raises(ValueError, match=r'recipe and exclude.*"msamp" section'):
        FP8Callback(msamp.Recipe("e2m1"), exclude="up")._switch_on(engine, None)


def test_a_callbacks_arguments_are_refused(ranks):
    ranks(2).run(_callback)


def _lora(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def model():
        sizes = {"vocab_size": 101, "hidden_size": 128, "intermediate_size": 256}
        llama = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))
        return get_peft_model(llama, LoraConfig(r=16, target_modules=["q_proj", "up_proj"]))

    def steps(engine, count):
        for _ in range(count):
            tokens = batch(engine.global_steps)[None]
            engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
            engine.step()

    unbroken, saver, loader = (build(config(3, "O3"), model) for _ in range(3))
    steps(unbroken, 5), steps(saver, 3)
    saver.save_checkpoint(folder)
    loader.load_checkpoint(folder)
    for engine in (saver, loader):
        steps(engine, 2)
        assert_same_bits(flat(runs.masters(engine)), flat(runs.masters(unbroken)))


def test_lora_resumes_to_the_bit_in_stage_3(ranks, tmp_path):
    ranks(2).run(_lora, str(tmp_path))
