"""DeepSpeed's mixture of experts and its pipeline engine. See workload_parts.py."""

import contextlib
import logging

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from workload_parts import LR, MICRO_BATCHES, WIDTH, GatedMlp, batch_of, flat, layers, loss_of

import msamp_deepspeed

# On a CPU DeepSpeed would compile a shared-memory all-reduce, which goes round the link.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)


def engine_of(model, optimizer, recipe, dtype, key, **config):
    shards = bool(config.get("zero_optimization", {}).get("stage"))
    section = recipe and {"enabled": True, "format": recipe.format, "weights": shards, key: True}
    config |= {"bf16": {"enabled": dtype == torch.bfloat16}, "msamp": section}
    return msamp_deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def gradients_at_each_step(optimizer):
    """Return a list that holds the gradients which the optimizer last used."""
    found = []

    def keep(optimizer, *unused):
        found[:] = [flat(p.grad for group in optimizer.param_groups for p in group["params"])]

    optimizer.register_step_pre_hook(keep)
    return found


class Mixture(nn.Module):
    """The gate comes before anything is rounded, so the first step's routing is the stock one."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = layers(0)
        self.moe = MoE(WIDTH, GatedMlp(), 4, ep_size=2, k=2, top2_2nd_expert_sampling=False)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        return loss_of(self.head(x + self.moe(x)[0]), labels)


@contextlib.contextmanager
def experts(stage=2):
    deepspeed.init_distributed("gloo")

    def make(recipe, dtype, batch):
        model = Mixture()
        groups = {"params": list(model.parameters()), "name": "all"}
        optimizer = torch.optim.AdamW(
            split_params_into_different_moe_groups_for_optimizer(groups), LR
        )
        gradients = gradients_at_each_step(optimizer)
        config = {
            "train_micro_batch_size_per_gpu": batch,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 500_000},
        }
        engine = engine_of(model, optimizer, recipe, dtype, "expert_parallel", **config)

        def step(index):
            engine.backward(loss := engine(*batch_of(index, batch, dist.get_rank())))
            engine.step()
            return loss.item(), gradients[0]

        return step

    with torch.compiler.set_stance("force_eager"):  # DeepSpeed's gate takes a minute to compile.
        yield make


@contextlib.contextmanager
def pipeline():
    deepspeed.init_distributed("gloo")

    def make(recipe, dtype, batch):
        model = deepspeed.PipelineModule(layers(), 2, loss_fn=loss_of, partition_method="uniform")
        optimizer = torch.optim.AdamW(model.parameters(), LR)
        gradients, size = gradients_at_each_step(optimizer), batch // MICRO_BATCHES
        config = {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "steps_per_print": 1 << 30,
        }
        engine = engine_of(model, optimizer, recipe, dtype, "pipeline_parallel", **config)

        def step(index):
            tokens, labels = batch_of(index, batch, engine.grid.get_data_parallel_id())
            loss = engine.train_batch(zip(tokens.split(size), labels.split(size), strict=True))
            return loss.item(), gradients[0]

        return step

    yield make


WORKLOADS = {"experts": experts, "pipeline": pipeline}
