"""Real runs of Trainer, Accelerate, Lightning and TRL, on two ranks."""

import math
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trainer_runs as runs
from checks import assert_replicated, assert_same_bits
from commands import ROOT

import msamp


def _three_runs(name, folder, sharded, lora):
    warnings.filterwarnings("error", "msamp")
    train = getattr(runs, f"with_{name}")
    with msamp.audit() as stock_report:
        stock, _, _ = train(folder, sharded, lora, compress=False, resume=False)
    with msamp.audit() as report:
        loss, weights, logged = train(folder, sharded, lora, compress=True, resume=False)
    sent, if_exact = (
        sum(kind[key] for kind in msamp.stats().values())
        for key in ("bytes_sent", "bytes_if_exact")
    )
    assert set(msamp.stats()) == ({"fsdp_weights", "fsdp_gradients"} if sharded else {"ddp"})
    assert logged[f"msamp/{'fsdp_gradients' if sharded else 'ddp'}/bytes_sent"] > 0
    assert_replicated(weights)
    assert_same_bits(train(folder, sharded, lora, compress=True, resume=True)[1], weights)
    compressed = report.as_dict()["compressed_bytes"]
    as_float32 = if_exact - (sent - compressed)
    total = report.as_dict()["bytes"] / stock_report.as_dict()["bytes"]
    return loss / stock - 1, compressed / (as_float32 / 2), total


@pytest.mark.parametrize(
    ("sharded", "lora"),
    [
        pytest.param(False, False, id="ddp-whole"),
        pytest.param(False, True, id="ddp-lora", marks=pytest.mark.soak),
        pytest.param(True, False, id="fsdp2-whole", marks=pytest.mark.soak),
        pytest.param(True, True, id="fsdp2-lora"),
    ],
)
@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_it_halves_the_bytes_keeps_the_loss_and_resumes(ranks, tmp_path, name, sharded, lora):
    gap, share, total = ranks(2).run(_three_runs, name, str(tmp_path), sharded, lora)[0]
    print(f"loss {gap:+.3%}, {share:.3f} of bf16's bytes, in all {total:.3f} of the stock run's")
    assert 0 < abs(gap) < 0.0025
    assert 0.5 < share <= 0.55


def _first_dpo_loss(folder, how):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import DPOConfig, DPOTrainer

    from msamp.integrations.transformers import FP8Callback

    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    texts = [" ".join(map(str, row["input_ids"].tolist())) + " " for row in runs.rows(5)]
    pairs = [{"prompt": texts[0], "chosen": texts[1], "rejected": text} for text in texts[2:]] * 2
    policy, reference = runs.llama(), runs.llama()
    for model in {"both and callback": [policy, reference], "callback": []}.get(how, [policy]):
        msamp.enable(model, weights=how != "weights=False")
    with runs.fresh_accelerate(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        settings = DPOConfig(
            **runs.arguments(folder, sharded=True),
            bf16=False,
            max_steps=1,
            gradient_checkpointing=False,
            save_strategy="no",
        )
        trainer = DPOTrainer(
            policy,
            reference,
            settings,
            train_dataset=Dataset.from_list(pairs),
            processing_class=tokenizer,
            callbacks=[FP8Callback()] * ("callback" in how),
        )
        trainer.train()
    said = [str(w.message) for w in caught if "msamp" in str(w.message)]
    assert msamp.stats()["fsdp_gradients"]["calls"]
    return torch.tensor(trainer.state.log_history[0]["loss"]), said


@pytest.mark.parametrize("how", ["callback", "weights=False", "both and callback", "policy"])
def test_dpo_starts_at_ln_2_if_the_policys_weights_are_exact(ranks, tmp_path, how):
    loss, said = ranks(2).run(_first_dpo_loss, str(tmp_path), how)[0]
    gap = abs(loss - math.log(2))
    assert gap > 1e-4 if how == "policy" else gap < 1e-6
    assert ["leaves the gathered weights exact" in each for each in said] == [True] * (
        "callback" in how
    )


def _resumed_with_another_recipe(folder):
    from transformers import Trainer, TrainingArguments

    from msamp.integrations.transformers import FP8Callback

    for format, resume in (("e4m3", None), ("e2m1", f"{folder}/checkpoint-1")):
        msamp.reset_stats()
        with runs.fresh_accelerate():
            options = {
                "max_steps": 2,
                "save_steps": 1,
                "restore_callback_states_from_checkpoint": True,
            }
            settings = TrainingArguments(**runs.arguments(folder, sharded=False), **options)
            trainer = Trainer(runs.llama(), settings, None, runs.TRAINING)
            trainer.add_callback(FP8Callback(msamp.Recipe(format)))
            trainer.train(resume)
        torch.distributed.barrier()
    return msamp.stats()["ddp"]["bytes_sent"] / msamp.stats()["ddp"]["bytes_if_exact"]


def test_the_scripts_recipe_holds_when_the_trainer_restores_its_callbacks(ranks, tmp_path):
    assert all(
        0.14 < share < 0.15 for share in ranks(2).run(_resumed_with_another_recipe, str(tmp_path))
    )


def _after_enable(folder):
    from transformers import Trainer, TrainingArguments

    from msamp.integrations.transformers import FP8Callback

    msamp.enable(model := runs.llama(), msamp.Recipe("int2"), exclude="q_proj")
    with runs.fresh_accelerate():
        settings = TrainingArguments(**runs.arguments(folder, sharded=False), max_steps=1)
        Trainer(model, settings, None, runs.TRAINING, callbacks=[FP8Callback()]).train()
    why = {name.split(".")[-2]: each.gradient for name, each in msamp.decisions(model).items()}
    assert why["q_proj"] == "excluded"
    assert "8 bits" in why["embed_tokens"]


def test_a_callback_with_no_arguments_keeps_what_enable_was_given(ranks, tmp_path):
    ranks(2).run(_after_enable, str(tmp_path))


def _the_manuals_example(folder):
    import peft
    import transformers

    from msamp.integrations.transformers import FP8Callback

    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text())[1]
    with runs.fresh_accelerate():
        names = {
            "get_peft_model": peft.get_peft_model,
            "LoraConfig": peft.LoraConfig,
            "Trainer": transformers.Trainer,
            "FP8Callback": FP8Callback,
            "msamp": msamp,
            "model": runs.llama(),
            "rows": runs.TRAINING,
            "settings": transformers.TrainingArguments(
                **runs.arguments(folder, sharded=False), max_steps=runs.STEPS
            ),
        }
        exec(code, names)
    assert_replicated(runs.weights_of(names["model"]))
    states = names["trainer"].optimizer.state.values()
    assert {state["exp_avg"].element_size() for state in states} == {1}
    adapters = [p for name, p in names["model"].named_parameters() if "lora_B" in name]
    assert min(p.abs().mean().item() for p in adapters) > 1e-3  # They start at zero.
    assert msamp.stats()["ddp"]["bytes_sent"] < 0.27 * msamp.stats()["ddp"]["bytes_if_exact"]


def test_the_manuals_example_trains_adapters_with_low_bit_adam(ranks, tmp_path):
    ranks(2).run(_the_manuals_example, str(tmp_path))


def _resumed_with_feedback(name, folder, sharded):
    train = getattr(runs, f"with_{name}")
    with mock.patch.object(runs, "RECIPE", msamp.Recipe("int2", error_feedback=True)):
        weights = train(folder, sharded, False, compress=True, resume=False)[1]
        assert_same_bits(train(folder, sharded, False, compress=True, resume=True)[1], weights)
        dist.barrier()
        for own in Path(folder).rglob(f"msamp_rank_{dist.get_rank()}_of_2.pt"):
            own.unlink()
        assert not train(folder, sharded, False, compress=True, resume=True)[1].equal(weights)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_residuals_are_in_the_checkpoint_but_need_not_be(ranks, tmp_path, name, sharded):
    ranks(2).run(_resumed_with_feedback, name, str(tmp_path), sharded)
