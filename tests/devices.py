"""Where the ranks of a test train. `TEST_DEVICE=cuda` moves them to GPUs and NCCL."""

import os

import torch
from gpus import gpu_of

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type == "cuda"
BACKEND = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"


def take_a_gpu(rank):
    """Ranks share one if they must. Call it after the launcher's variables are set."""

    index = gpu_of(rank).index
    os.environ.update(LOCAL_RANK=str(index), MSAMP_COMPRESS="1")
