"""Trains a small model with Hugging Face's Trainer, and compresses its gradients.

torchrun --nproc-per-node 2 examples/with_trainer.py
"""

import tempfile

import torch
from small_model import STEPS, LanguageModel, batches, loss_of, report
from transformers import Trainer, TrainingArguments

from msamp.integrations.transformers import FP8Callback


class WithLoss(LanguageModel):
    def forward(self, tokens, labels):
        return {"loss": loss_of(super().forward(tokens), labels)}


rows = [{"tokens": x[0], "labels": y[0]} for x, y in batches(torch.device("cpu"), 0)] * 16
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        max_steps=STEPS,
        learning_rate=5e-3,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(WithLoss(), settings, train_dataset=rows, callbacks=[FP8Callback()])
    trainer.train()
if trainer.is_world_process_zero():
    report([entry["loss"] for entry in trainer.state.log_history[:STEPS]])
trainer.accelerator.end_training()
