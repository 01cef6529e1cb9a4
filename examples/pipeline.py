"""Runs a small model as two stages of torch's pipeline, and compresses what they exchange.

torchrun --nproc-per-node 2 examples/pipeline.py
"""

import torch
import torch.distributed as dist
from small_model import batches, layers, loss_of, report, start
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import msamp

device, rank = start(), dist.get_rank()
half = torch.nn.Sequential(*layers()[2 * rank : 2 * rank + 2]).to(device)
stage = PipelineStage(half, rank, 2, device)
msamp.enable(stage, msamp.Recipe("int8"))
schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=loss_of)

optimizer, losses = torch.optim.AdamW(half.parameters(), lr=3e-3), []
for tokens, labels in batches(device, 0):
    if stage.is_first:
        schedule.step(tokens)
    else:
        schedule.step(target=labels, losses=(parts := []))
        losses.append(torch.stack(parts).mean().item())
    optimizer.step()
    optimizer.zero_grad()
if stage.is_last:
    report(losses)
dist.destroy_process_group()
