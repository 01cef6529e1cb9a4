"""Trains a small model with Accelerate, and compresses its gradients.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from small_model import LanguageModel, batches, loss_of, report

import msamp

accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = LanguageModel()
msamp.enable(model)  # Before `prepare` or after it.
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

losses = []
for tokens, labels in batches(accelerator.device, accelerator.process_index):
    loss = loss_of(model(tokens), labels)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
if accelerator.is_main_process:
    report(losses)
accelerator.end_training()
