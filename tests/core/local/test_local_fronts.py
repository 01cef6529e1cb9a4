"""Local steps through the callbacks and `msamp run`."""

import json
import re

import pytest
import torch
import trainer_runs
from checks import assert_replicated, assert_same_bits, normal
from commands import script
from local_runs import OUTER, new_model, weights_of

import msamp


def _under_a_trainer(name, folder):
    train = getattr(trainer_runs, f"with_{name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer_runs, "OPTIONS", {"local_steps": {"every": 2, **OUTER}})
        weights = train(folder, False, False, compress=True, resume=False)[1]
        assert msamp.stats()["local_steps"]["calls"]
        assert_replicated(weights)
        assert_same_bits(train(folder, False, False, compress=True, resume=True)[1], weights)


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_the_callbacks_sync_and_resume(ranks, tmp_path, name):
    ranks(2).run(_under_a_trainer, name, str(tmp_path))


def _a_gan(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from msamp.integrations.lightning import FP8Callback

    class GAN(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic, self.automatic_optimization = new_model(0), new_model(1), False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.critic)]

        def training_step(self, x):
            made = self.maker(x)  # Its graph outlives the critic's step.
            for optimizer, y in zip(self.optimizers()[::-1], (made.detach(), made), strict=True):
                optimizer.zero_grad()
                self.manual_backward(self.critic(y).square().mean())
                optimizer.step()

    quiet = ("logger", "enable_progress_bar", "enable_model_summary")
    found = []
    for resumed in (None, folder / "0.ckpt"):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp_find_unused_parameters_true",
            max_epochs=2,
            callbacks=[FP8Callback(local_steps=4), saver],
            **dict.fromkeys(quiet, False),
        )
        rows = torch.utils.data.DataLoader(normal(24, 67), 2)
        trainer.fit(gan := GAN(), rows, ckpt_path=resumed)
        found.append(weights_of(gan))
    assert msamp.stats()["local_steps"]["calls"] > 20
    assert_replicated(found[0])
    assert_same_bits(*found)


def test_lightning_may_have_two_optimizers_and_a_graph_that_outlives_a_step(ranks, tmp_path):
    ranks(2).run(_a_gan, tmp_path)


@pytest.mark.parametrize("kind", ["saving", "pickling", "checkpoint"])
def test_run_syncs_for_a_rank_that_saves_alone(kind):
    options = "--local-steps", "4", "--warm-up", "6"
    words = "-m", "msamp", "run", *options, "tests/core/stock_script.py", kind, 10
    found = json.loads(re.search(r'{"loss.*}', script(*words))[0])
    assert found["saved"] == found["sums"][0] == found["sums"][1]


EXITS = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train():
    for _ in range(3):
        model.train()(torch.randn(8)).backward()
        optimizer.step()
train()
dist.all_gather_object(outputs := [0, 0], model.module.eval()(torch.ones(8)).item())
assert outputs[0] == outputs[1]
train()
if dist.get_rank() == 0:
    model.module.load_state_dict(torch.nn.Linear(8, 1).state_dict())
    model.module.state_dict()
sys.exit()
"""


def test_run_syncs_for_the_inner_module_and_at_an_exit(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(EXITS)
    monkeypatch.setenv("PYTHONWARNINGS", "error:msamp: this rank saves")
    script("-m", "msamp", "run", "--local-steps", "30", tmp_path / "train.py")


COPIES_LATE = """
import copy, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(rank := dist.get_rank())
for step in range(4):
    model(torch.randn(8)).backward()
    optimizer.step()
    if rank == 0 and step in (1, 2):
        best = copy.deepcopy(model.module)
dist.destroy_process_group()
print(f"<{model.module.weight.sum().item()}>")
"""


def test_a_rank_that_has_ended_stays_for_one_that_saves_and_trains_on(tmp_path):
    (tmp_path / "train.py").write_text(COPIES_LATE)
    printed = script("-m", "msamp", "run", "--local-steps", "300", tmp_path / "train.py")
    first, second = re.findall("<(.*?)>", printed)
    assert first == second


def test_a_rank_that_fails_does_not_stay(tmp_path):
    ending = """
import time
time.sleep(300 * rank)
try:
    raise ValueError("its own error")
finally:
    dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(COPIES_LATE.partition("    if rank == 0")[0] + ending)
    with pytest.raises(AssertionError, match="its own error"):
        script("-m", "msamp", "run", "--local-steps", "300", tmp_path / "train.py")
