"""Times a training step and counts its bytes under stock FSDP and with msamp, side by side.

    benchmarks/slow-link 1gbit 2 python benchmarks/fsdp_step.py

"fp32" is stock FSDP as it comes, and "bf16" is stock FSDP with bfloat16 mixed precision. "msamp"
has the settings of "bf16", plus msamp. All have the same layers and torch's fused AdamW.
Under FSDP1, "decoded" is msamp with its gathered weights decoded as they arrive.
"""

import argparse
import json
from collections.abc import Callable

import torch
import torch.distributed as dist
from counting import counted_bytes
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import msamp
from msamp._bench.gpt import GPT, VOCABULARY, Block
from msamp._bench.timing import OURS, Race, measure

CPU = torch.device("cpu")


def with_float32_matmuls(model: GPT) -> GPT:
    """Most CPUs emulate bfloat16 matmuls, so slowly that they would bound the step."""
    msamp.fsdp.FsdpReplacer.replace(model, gemm=False, include_head=True)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            layer.register_forward_hook(lambda layer, _, output: output.to(layer.weight.dtype))
    return model


DECODED = "decoded"


def sharded(model: GPT, generation: int, contender: str) -> nn.Module:
    dtype = None if contender == "fp32" else torch.bfloat16
    if generation == 1:
        ours = msamp.fsdp.FP8FullyShardedDataParallel
        wrapped = (ours if contender in (OURS, DECODED) else fsdp.FullyShardedDataParallel)(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            mixed_precision=fsdp.MixedPrecision(dtype, dtype),
            use_orig_params=True,
            device_id=CPU,
        )
        for handle in wrapped.fp8_handles if contender == DECODED else ():
            handle._coded = None
        return wrapped
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype, dtype))
    return msamp.fsdp.enable_fp8(model) if contender == OURS else model


def stepper(model: nn.Module, windows: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step() -> None:
        model(windows).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(generation: int, options: argparse.Namespace) -> dict:
    windows = torch.randint(VOCABULARY, (1, options.tokens + 1))
    steps = {}
    for contender in ("fp32", "bf16", *[DECODED] * (generation == 1), OURS):
        torch.manual_seed(0)
        model = with_float32_matmuls(GPT(options.width, options.depth, options.tokens))
        numel = sum(p.numel() for p in model.parameters())
        root = numel - sum(p.numel() for p in model.blocks.parameters())
        steps[contender] = stepper(sharded(model, generation, contender), windows)
    result = measure(Race(f"FSDP{generation}", numel, steps), CPU, options.repeats)
    counted, _ = counted_bytes(steps[OURS], CPU)
    # Two gathers and one reduce-scatter, but the root is gathered once.
    ideal = 2 * (3 * numel - root) * (1 - 1 / dist.get_world_size())
    return result | {"stats_bytes": counted, "ideal_bf16_bytes": ideal}


def report(result: dict) -> None:
    print(f"{result['name']}, {result['numel']:,} parameters")
    sent = result.get("link_bytes")
    for name, seconds in result["seconds"].items():
        line = f"  {name:8}{seconds * 1e3:7.0f} ms"
        line += f"{sent[name] / 1e6:8.2f} MB" if sent else ""
        if name != OURS:
            line += f"   msamp is {result['speedup'][name]:.2f}x as fast"
            line += f", with {sent[OURS] / sent[name]:.3f} of the bytes" if sent else ""
        print(line)
    counted = result["stats_bytes"]
    share = counted / max(result["ideal_bf16_bytes"], 1)
    print(f"  stats() counts {counted / 1e6:.2f} MB: {share:.3f} of what bf16 needs at least")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2, help="a rank; few keep compute small")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    for generation in (1, 2):
        result = race(generation, options)
        if dist.get_rank() == 0:
            print(json.dumps(result)) if options.json else report(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
