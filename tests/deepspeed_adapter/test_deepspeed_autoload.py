"""The installed start-up hook, in new interpreters, and under an unchanged Trainer."""

import os
import subprocess
import sys

import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist

import msamp

PROBE = """
import importlib.util, sys
print(any(name.startswith(("msamp", "torch", "deepspeed")) for name in sys.modules))
print("exec_module" in vars(importlib.util.find_spec("deepspeed").loader))
print("torch" in sys.modules)
"""


@pytest.mark.parametrize(("setting", "hooked"), [("", "True"), ("0", "False")])
def test_the_hook_loads_nothing_at_start_up_and_can_be_turned_off(setting, hooked):
    environment = os.environ | {"MSAMP_DEEPSPEED_AUTOLOAD": setting}
    printed = subprocess.check_output([sys.executable, "-c", PROBE], env=environment, timeout=60)
    assert printed.decode().split() == ["False", hooked, "False"]


def _without_the_adapter():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "msamp_deepspeed", None)
        patch.delitem(sys.modules, "msamp.deepspeed", raising=False)
        with pytest.raises(ImportError, match=r"msamp_deepspeed is missing.*pip install \./"):
            __import__("msamp.deepspeed")


def test_the_re_export_says_what_to_install(ranks):
    ranks(2).run(_without_the_adapter)


def _trainer(folder, stage):
    runs.deepspeed()
    import accelerate
    import transformers

    settings = runs.config(stage, "O3", train_micro_batch_size_per_gpu="auto")
    del settings["optimizer"]  # The Trainer brings its own.
    environment = dict(os.environ)
    try:
        arguments = transformers.TrainingArguments(
            folder,
            deepspeed=settings,
            bf16=True,
            use_cpu=True,
            max_steps=8,
            learning_rate=3e-3,
            logging_steps=1,
            per_device_train_batch_size=2,
            disable_tqdm=True,
        )
        shape = transformers.GPT2Config(
            vocab_size=64, n_positions=16, n_embd=64, n_layer=1, n_head=2
        )
        rows = [torch.arange(16) + start % 4 for start in range(32)]
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(shape),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        )
        trainer.train()
    finally:  # Other tests share this process.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    assert runs.has_low_bit_state(trainer.model_wrapped)
    assert runs.share_sent("gradients") < 0.55
    assert runs.share_sent("weights") < 0.55
    assert msamp.stats()["deepspeed_gradients"]["calls"] >= 8
    dist.barrier()


@pytest.mark.parametrize("stage", [2, 3])
def test_an_unchanged_trainer_needs_only_the_flag(ranks, tmp_path, stage):
    ranks(2).run(_trainer, str(tmp_path), stage)
