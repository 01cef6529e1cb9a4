"""Trains a small mixture of experts or a pipeline with DeepSpeed, and compresses its activations.

torchrun --nproc-per-node 2 examples/deepspeed_parallel.py experts
torchrun --nproc-per-node 2 examples/deepspeed_parallel.py pipeline
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from small_model import STEPS, WIDTH, batches, layers, loss_of, mlp, report, start

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
    "msamp": {
        "enabled": True,
        "format": "int8",
        "expert_parallel": True,
        "pipeline_parallel": True,
    },
}


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, *_, self.head = layers()
        self.moe = MoE(WIDTH, mlp(), num_experts=4, ep_size=dist.get_world_size())

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.moe(x)[0])


def train_experts(device):
    model = Mixture()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=CONFIG
    )
    for tokens, labels in batches(device, dist.get_rank()):
        engine.backward(loss := loss_of(engine(tokens), labels))
        engine.step()
        yield loss.item()


def train_pipeline(device):
    model = deepspeed.PipelineModule(layers(), num_stages=2, loss_fn=loss_of)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=CONFIG
    )
    data = batches(device, engine.grid.get_data_parallel_id())
    for _ in range(STEPS):
        yield engine.train_batch(data).item()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("kind", choices=["experts", "pipeline"])
train = train_experts if parser.parse_args().kind == "experts" else train_pipeline

# Only for a CPU, where DeepSpeed would first spend minutes compiling this operator.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
device = start()
deepspeed.init_distributed()
losses = list(train(device))
if dist.get_rank() == 0:
    report(losses)
dist.destroy_process_group()
