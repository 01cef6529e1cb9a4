"""Trains a small language model under `fully_shard`, with compressed traffic and low-bit Adam.

torchrun --nproc-per-node 2 examples/fsdp2_gpt.py
"""

import torch.distributed as dist
from small_model import LanguageModel, start, train
from torch.distributed.fsdp import fully_shard

import msamp

device = start()
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

model = msamp.fsdp.FsdpReplacer.replace(LanguageModel())  # So gathered weights stay FP8.
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
msamp.enable(model)
train(model, msamp.optim.LBAdamW(model.parameters(), lr=3e-3), device)

dist.destroy_process_group()
