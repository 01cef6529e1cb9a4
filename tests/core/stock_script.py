"""Training scripts that know nothing of msamp. The first argument names one, the second its steps.

Rank 0 prints the last loss, and the bytes that have left its node.
"""

import copy
import json
import math
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

KIND, STEPS = sys.argv[1], int(sys.argv[2])
WIDTH = int(sys.argv[3]) if len(sys.argv) > 3 else 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        wanted = x[:, :4]
        for block in self.blocks:
            x = x + block(x)
        return {"loss": (self.head(x) - wanted).square().mean()}


def link_bytes():
    lines = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    own = (each for name, _, each in lines if name.strip() == os.environ.get("LINK_DEV"))
    return sum(int(counters.split()[8]) for counters in own)


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def sum_of(tensors):
    return math.fsum(each.sum().item() for each in tensors)


def sums_on_each_rank(model):
    dist.all_gather_object(sums := [0] * dist.get_world_size(), sum_of(model.parameters()))
    return sums


def by_hand():
    dist.init_process_group("gloo")
    model, reference = Model(), None
    if KIND.endswith("beside a copy"):
        reference = copy.deepcopy(model)
    if KIND.startswith("fsdp1"):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([nn.Sequential])
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
    elif KIND.startswith(("fsdp2", "reference")):
        model = sharded(model)
        reference = sharded(Model()).eval() if KIND == "reference" else reference
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model = torch.compile(model, backend="eager") if KIND == "compiled" else model
    for step in range(STEPS):
        if step == STEPS // 2:
            half_way = time.perf_counter()
        loss = model(ROWS[dist.get_rank() :: 2])["loss"]
        if reference is not None and not step:
            with torch.no_grad():
                assert reference(ROWS[dist.get_rank() :: 2])["loss"] == loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    found = {
        "loss": loss.item(),
        "seconds": (time.perf_counter() - half_way) / (STEPS - STEPS // 2),
    }
    if KIND in ("saving", "pickling"):
        if dist.get_rank() == 0 and KIND == "saving":
            found["saved"] = sum_of(model.module.state_dict().values())
        elif dist.get_rank() == 0:
            pickled = pickle.dumps(model.module)
            assert b"msamp" not in pickled
            found["saved"] = sum_of(pickle.loads(pickled).parameters())
        dist.barrier()
        found["sums"] = sums_on_each_rank(model)
    return found


def trainer():
    import safetensors.torch
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": STEPS, "save_strategy": "no" if KIND == "trainer" else "steps"}
        settings = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        model, data = Model(), [{"x": row} for row in ROWS]
        found = {"loss": Trainer(model, settings, train_dataset=data).train().training_loss}
        if KIND == "checkpoint" and dist.get_rank() == 0:
            saved = safetensors.torch.load_file(f"{folder}/checkpoint-{STEPS}/model.safetensors")
            found["saved"] = sum_of(saved.values())
    return found | {"sums": sums_on_each_rank(model)}


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    for _ in range(STEPS):
        accelerator.backward(loss := model(ROWS)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": loss.item()}


def lightning():
    from lightning.pytorch import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, x):
            self.loss = self.model(x)["loss"]
            return self.loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, **quiet)
    fitter.fit(module := Module(), torch.utils.data.DataLoader(ROWS, 8))
    return {"loss": module.loss.item()}


ROWS = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(1))
before = link_bytes()
found = {
    "trainer": trainer,
    "checkpoint": trainer,
    "accelerate": accelerate,
    "lightning": lightning,
}.get(KIND, by_hand)()
dist.barrier()
if dist.get_rank() == 0:
    print(json.dumps(found | {"bytes": link_bytes() - before}), flush=True)
dist.barrier()
dist.destroy_process_group()
