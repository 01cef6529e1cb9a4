"""Times a Megatron-Core GPT's training step, stock bf16 against msamp, and counts its bytes.

    benchmarks/slow-link 20mbit 2 python benchmarks/megatron_step.py --link 20mbit

Two copies of the model take steps in turn. All ranks are tensor and sequence parallel in "tp", and
data parallel with the distributed optimizer in "dp".
"""

import argparse
import json
import os
import warnings

import torch
import torch.distributed as dist
from counting import audited_bytes, counted_bytes

from msamp._bench.timing import OURS, Race, measure

with warnings.catch_warnings(action="ignore"):  # It names each accelerator library that is missing.
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    import msamp_megatron

VOCABULARY = 512
CPU = torch.device("cpu")


def make_step(args, batch, fp8):
    torch.manual_seed(0)
    tp = parallel_state.get_tensor_model_parallel_world_size()
    config = TransformerConfig(
        num_layers=args.layers,
        hidden_size=args.hidden,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, args.sequence).bfloat16()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, gpt)
    optimizer_config = OptimizerConfig(
        lr=1e-4, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(optimizer_config, [model])
    if fp8:
        msamp_megatron.enable_fp8(model)
    torch.manual_seed(parallel_state.get_data_parallel_rank())
    tokens, labels = torch.randint(VOCABULARY, (2, batch, args.sequence))
    positions = torch.arange(args.sequence).expand(batch, -1)

    def step():
        model.zero_grad_buffer()
        optimizer.zero_grad()
        model(tokens, positions, None, labels=labels).float().mean().backward()
        finalize_model_grads([model])
        optimizer.step()

    return step


def compare(args, mode):
    parallel_state.initialize_model_parallel(dist.get_world_size() if mode == "tp" else 1)
    batch = args.batch or (16 if mode == "tp" else 1)
    steps = {"stock": make_step(args, batch, fp8=False), OURS: make_step(args, batch, fp8=True)}
    timed = measure(Race(mode, batch * args.sequence, steps), CPU, args.steps, warm_ups=1)
    counted, least_exact = counted_bytes(steps[OURS], CPU)
    timed["audit_bytes"] = {name: audited_bytes(step, CPU) for name, step in steps.items()}
    parallel_state.destroy_model_parallel()
    stock, fp8 = (
        {key: timed[key][name] for key in ("seconds", "link_bytes", "audit_bytes")}
        for name in steps
    )
    fp8 |= {"stats_bytes": counted, "least_exact_bytes": least_exact}
    return {"mode": mode, "batch": batch, "stock": stock, "fp8": fp8}


def describe(args, result):
    stock, fp8 = result["stock"], result["fp8"]
    return (
        f"{result['mode']}: {dist.get_world_size()} ranks, link {args.link}, bf16 GPT with "
        f"{args.layers} layers of width {args.hidden}, {result['batch']} x {args.sequence} tokens\n"
        f"  step   stock {stock['seconds']:.3f} s, msamp {fp8['seconds']:.3f} s: "
        f"{stock['seconds'] / fp8['seconds']:.2f}x faster\n"
        f"  bytes  stock {stock['link_bytes']:,.0f}, msamp {fp8['link_bytes']:,.0f}: "
        f"{fp8['link_bytes'] / stock['link_bytes']:.3f} of stock\n"
        f"  stats  exact {fp8['least_exact_bytes']:,.0f}, msamp {fp8['stats_bytes']:,.0f}: "
        f"the link carried {fp8['link_bytes'] / fp8['least_exact_bytes']:.3f} of exact"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--link", required=True, help="the rate given to slow-link, for the report")
    parser.add_argument("--modes", nargs="+", choices=["tp", "dp"], default=["tp", "dp"])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--sequence", type=int, default=32)
    parser.add_argument("--batch", type=int, help="default: 16 in tp, 1 in dp")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each mode")
    args = parser.parse_args()
    if "LINK_DEV" not in os.environ:
        parser.error("start it with benchmarks/slow-link")

    dist.init_process_group("gloo")
    with msamp_megatron.testing.cpu_mode(), warnings.catch_warnings(action="ignore"):
        for mode in args.modes:
            result = compare(args, mode)
            if dist.get_rank() == 0:
                print(json.dumps(result) if args.json else describe(args, result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
