"""Splits a small model's MLPs with DTensor, and compresses the activations between the ranks.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from small_model import layers, start, train
from torch.distributed.tensor.parallel import parallelize_module

import msamp
from msamp.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel

device = start()
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
model, recipe = torch.nn.Sequential(*layers()).to(device), msamp.Recipe("int8")
for mlp in model[1:-1]:
    plan = {"0": ColwiseParallel(recipe=recipe), "2": RowwiseParallel(recipe=recipe)}
    parallelize_module(mlp, mesh, plan)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
train(model, optimizer, device, seed=0)  # The ranks work on the same batches.
dist.destroy_process_group()
