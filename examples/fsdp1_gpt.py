"""Trains a small language model under FSDP1, with compressed traffic and low-bit Adam.

torchrun --nproc-per-node 2 examples/fsdp1_gpt.py
"""

import torch
import torch.distributed as dist
from small_model import LanguageModel, start, train
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from msamp.fsdp import FP8FullyShardedDataParallel, FsdpReplacer
from msamp.optim import FSDPAdamW

device = start()
policy = ModuleWrapPolicy([torch.nn.TransformerEncoderLayer])

model = FsdpReplacer.replace(LanguageModel())
model = FP8FullyShardedDataParallel(
    model, use_orig_params=True, auto_wrap_policy=policy, device_id=device
)
train(model, FSDPAdamW(model.parameters(), lr=3e-3), device)

dist.destroy_process_group()
