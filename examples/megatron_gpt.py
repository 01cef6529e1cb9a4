"""Trains a small Megatron-Core GPT with all its kinds of traffic compressed.

    torchrun --nproc-per-node 4 examples/megatron_gpt.py --tp 2
    torchrun --nproc-per-node 4 examples/megatron_gpt.py --tp 1 --pp 2 --ep 2

Ranks beyond tp x pp are data parallel. It uses a GPU for each rank if CUDA is there, and the CPU
otherwise. The data are made up: each sequence counts upwards from a random token.
"""

import argparse
import contextlib
import os
from importlib.util import find_spec

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import msamp
import msamp_megatron

VOCABULARY, SEQUENCE, BATCH, MICROBATCHES = 256, 32, 4, 2


def build(device, tp, pp, ep):
    on_cpu = device.type == "cpu"
    config = TransformerConfig(
        num_layers=2 * pp,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        num_moe_experts=2 * ep if ep > 1 else None,
        moe_token_dispatcher_type="alltoall",
        add_bias_linear=ep == 1,
        # On a GPU, the local layer spec has sequence-parallel norms only with Apex.
        sequence_parallel=tp > 1 and (on_cpu or find_spec("apex") is not None),
        use_cpu_initialization=on_cpu,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
        VOCABULARY,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).to(device, torch.bfloat16)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, gpt)
    optimizer_config = OptimizerConfig(
        lr=1e-3, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    return model, get_megatron_optimizer(optimizer_config, [model])


def batches(device):
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    positions = torch.arange(SEQUENCE).expand(BATCH, -1)
    while True:
        tokens = torch.randint(VOCABULARY, (BATCH, 1), generator=generator) + positions
        yield [t.to(device) for t in (tokens % VOCABULARY, positions, (tokens + 1) % VOCABULARY)]


def forward_step(data, model):
    tokens, positions, labels = next(data)
    return model(tokens, positions, None, labels=labels), mean_loss


def mean_loss(losses):
    loss = losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def train(args, device):
    parallel_state.initialize_model_parallel(args.tp, args.pp, expert_model_parallel_size=args.ep)
    torch.manual_seed(0)
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    model, optimizer = build(device, args.tp, args.pp, args.ep)
    if not args.exact:
        # The only line that msamp needs.
        msamp_megatron.enable_fp8(model, expert_parallel=True, pipeline_parallel=True)

    data, reports = batches(device), dist.get_rank() == dist.get_world_size() - 1
    for step in range(1, args.steps + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        if reports and (step in (1, args.steps) or step % 10 == 0):
            print(f"step {step}: loss {results[0]['loss']:.3f}", flush=True)
    if reports:
        for kind, traffic in msamp.stats().items():
            print(
                f"{kind}: {traffic['bytes_sent'] / traffic['bytes_if_exact']:.2f} of bf16's bytes"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp", type=int, default=2, help="tensor-parallel size")
    parser.add_argument("--pp", type=int, default=1, help="pipeline-parallel size")
    parser.add_argument("--ep", type=int, default=1, help="expert-parallel size")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--exact", action="store_true", help="leave msamp off, to compare")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    if torch.cuda.is_available():
        device, stand_ins = (
            torch.device("cuda", int(os.environ["LOCAL_RANK"])),
            contextlib.nullcontext(),
        )
        torch.cuda.set_device(device)
    else:
        device, stand_ins = torch.device("cpu"), msamp_megatron.testing.cpu_mode()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with stand_ins:
        train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
