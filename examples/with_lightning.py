"""Trains a small model with Lightning, and compresses its gradients.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from small_model import LanguageModel, batches, loss_of, report

from msamp.integrations.lightning import FP8Callback


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = LanguageModel(), []

    def train_dataloader(self):
        rows = list(batches(torch.device("cpu"), self.global_rank))
        return torch.utils.data.DataLoader(rows, batch_size=None)

    def training_step(self, batch):
        loss = loss_of(self.model(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    callbacks=[FP8Callback()],
    use_distributed_sampler=False,
    max_epochs=1,
    barebones=True,
)
trainer.fit(module := Module())
if trainer.is_global_zero:
    report(module.losses)
