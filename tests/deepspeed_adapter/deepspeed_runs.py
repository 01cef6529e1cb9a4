"""Small DeepSpeed runs, for the ranks of the pool. Only they import deepspeed."""

import functools
import logging
import os

import torch
import torch.distributed as dist
from checks import assert_replicated, normal, without_tables
from devices import DEVICE
from torch import nn

import msamp

WIDTH = 96


@functools.cache
def _imported():
    os.environ.setdefault("DS_ACCELERATOR", DEVICE.type)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It compiles for minutes.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def deepspeed():
    """Return deepspeed, without what it remembers from an earlier layout of the pool."""
    module = _imported()
    groups = module.utils.groups
    if vars(groups).get("_pool") is not dist.group.WORLD:
        groups._pool, groups._WORLD_GROUP = dist.group.WORLD, None
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()
    groups.mpu = None
    module.init_distributed()
    return module


class Model(nn.Module):
    """It has a tied, a frozen and an unused weight, a norm, and sizes that need padding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(101, WIDTH)
        self.up = nn.Linear(WIDTH, 257)
        self.down = nn.Linear(257, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.unused = nn.Linear(WIDTH, 31)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 101, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)
        nn.init.normal_(self.norm.weight, mean=1, std=0.02)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.down(torch.tanh(self.up(x)))
        logits = self.head(self.norm(x + self.frozen(x)))
        return nn.functional.cross_entropy(logits.float(), (tokens * 7 + 1) % 101)


def config(stage, level=None, dtype="bf16", zero=None, section=None, **more):
    result = {
        "train_micro_batch_size_per_gpu": 32,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 30_000,
            "stage3_param_persistence_threshold": 100,
            # Or stage 3 replaces torch's linear for good, in a process that other tests share.
            "memory_efficient_linear": False,
            **(zero or {}),
        },
    }
    if dtype != "fp32":
        result[dtype] = {"enabled": True}
    if dtype == "fp16":
        result[dtype] |= {"initial_scale_power": 8, "hysteresis": 1}
    if level:
        result["msamp"] = {"enabled": True, "opt_level": level, **(section or {})}
    return result | more


def build(settings, model=Model, optimizer=None, seed=0):
    """Build an engine through stock `deepspeed.initialize`, so through the start-up hook."""
    module = deepspeed()
    torch.manual_seed(seed)
    model = model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer and optimizer(trained)
    return module.initialize(
        model=model, model_parameters=trained, optimizer=optimizer, config=settings
    )[0]


def batch(step, micro=0):
    seed = 1000 * step + 10 * micro + dist.get_rank()
    return (normal(32, seed=seed).abs() * 1000).long().to(DEVICE) % 101


def train(engine, steps=1, before_step=None, loss_factor=1.0):
    losses = []
    for _ in range(steps):
        accumulation = engine.gradient_accumulation_steps()
        for micro in range(accumulation):
            loss = engine(batch(engine.global_steps, micro))
            engine.backward(loss * loss_factor)
            if before_step and micro == accumulation - 1:
                before_step()
            engine.step()
        losses.append(loss.item())
    return losses


def trained(engine):
    return {name: p for name, p in engine.module.named_parameters() if p.requires_grad}


def first_gradients(engine):
    """Take a step, and return the gradient of each parameter that had one."""
    found = {}

    def read():
        for name, parameter in trained(engine).items():
            if not name.startswith("unused"):
                found[name] = deepspeed().utils.safe_get_full_grad(parameter).float().clone()

    train(engine, before_step=read)
    return found


def weights(engine):
    """What the model computes with, or in stage 3 the shards' exact values."""
    parameters = trained(engine)
    with deepspeed().zero.GatheredParameters(list(parameters.values())):
        return {name: parameter.detach().clone() for name, parameter in parameters.items()}


def masters(engine):
    read = deepspeed().utils.safe_get_full_fp32_param
    found = {name: read(parameter) for name, parameter in trained(engine).items()}
    return weights(engine) if any(value is None for value in found.values()) else found


def flat(tensors):
    return torch.cat([tensor.flatten().float().cpu() for tensor in tensors.values()])


def assert_replicas_agree(engine):
    assert_replicated(flat(weights(engine)))


def share_sent(kind, itemsize=2):
    """The bytes sent, as a share of what the tensors' own dtype would have taken.

    The embeddings that are gathered exactly, at `itemsize` bytes a value, count on neither side.
    """
    nbytes = itemsize * (dist.get_world_size() - 1)
    traffic = without_tables(msamp.stats()[f"deepspeed_{kind}"], nbytes)
    return traffic["bytes_sent"] / traffic["bytes_if_exact"]


def has_low_bit_state(engine):
    states = list(engine.basic_optimizer.state.values())
    return bool(states) and all(state["exp_avg"].element_size() == 1 for state in states)
