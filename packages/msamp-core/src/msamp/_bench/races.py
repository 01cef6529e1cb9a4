"""What `msamp bench` and `msamp doctor` time, and against what."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench import gpt, hooks, optimizers
from msamp._bench.timing import OURS, Race
from msamp._formats import Codec, round_up
from msamp._kernels import backends
from msamp._kernels import codec as kernels
from msamp._kernels.segments import CODED, FIRST_TENSOR, SCRATCH, Operand, Stage, table
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.distributed import _stock

COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
)


def codec(numel: int, device: torch.device, format: str) -> Iterator[Race]:
    """Encode and decode float32 as for the wire, each against copying it."""
    values, wire = torch.randn(numel, device=device), Codec.of(msamp.Recipe(format), 1)
    out, coded = (
        torch.zeros_like(values),
        kernels.empty(numel, wire.format, wire.block_size, device),
    )
    for name, ours in {
        "encode": lambda: kernels.encode(values, coded),
        "decode": lambda: kernels.decode(coded, out),
        "encode with feedback": _with_feedback(values, wire),
    }.items():
        yield Race(name, numel, {"copy_": lambda: out.copy_(values), OURS: ours}, collective=False)


def _with_feedback(values: Tensor, wire: Codec) -> Callable[[], None]:
    numel, backend = len(values), backends.backend(values.device)
    payload = values.new_empty(wire.nbytes(numel), dtype=torch.uint8)
    residual = payload.new_zeros(2 * round_up(numel))
    operands = (
        Operand(FIRST_TENSOR, 0, 0),
        Operand(SCRATCH, 0, CODED, wire.scales_at(numel)),
        Operand(FIRST_TENSOR + 1, 0, CODED, round_up(numel)),
    )
    kernel = backend.load_table(
        table(np.array([numel]), *operands, feeds=True), Stage(wire), values.device
    )
    tensors = [None, None, values, residual]
    return lambda: kernel(backend.bind(tensors, values.device), payload, None)


def adam(numel: int, device: torch.device) -> Iterator[Race]:
    """A step of LBAdamW against torch's fused AdamW."""
    for name, dtype in (("adam", torch.float16), ("adam, two bytes", torch.uint8)):
        steps = optimizers.contenders(numel, device, dtype)
        contenders = {"fused AdamW": steps["stock"], OURS: steps["msamp"]}
        yield Race(name, numel, contenders, collective=False)


def collective(name: str, numel: int, device: torch.device, format: str) -> Iterator[Race]:
    """A collective on float32 values, against torch's on float32 and on bfloat16.

    `numel` is the size of its largest tensor, rounded up to a multiple of the number of ranks.
    """
    ranks = dist.get_world_size()
    share = -(-numel // ranks)
    values = torch.randn(
        share * ranks, generator=torch.Generator().manual_seed(dist.get_rank())
    ).to(device)
    wide, narrow = values.clone(), values.bfloat16()

    def arguments(whole: Tensor) -> tuple[Any, ...]:
        if name in ("all_reduce", "reduce", "broadcast"):
            return (whole,) if name == "all_reduce" else (whole, 0)
        if name == "all_gather_into_tensor":
            return whole, whole[:share].clone()
        return torch.zeros_like(whole if name == "all_to_all_single" else whole[:share]), whole

    renamed = {
        "all_gather_into_tensor": _stock.all_gather,
        "reduce_scatter_tensor": _stock.reduce_scatter,
    }
    stock = renamed.get(name) or getattr(dist, name)
    contenders = {
        "fp32": partial(stock, *arguments(wide)),
        "bf16": partial(stock, *arguments(narrow)),
        OURS: partial(
            getattr(msamp.distributed, name),
            *arguments(wide),
            recipe=msamp.Recipe(format, min_numel=0),
        ),
    }
    race = Race(name, numel, contenders, reset=lambda: (wide.copy_(values), narrow.copy_(values)))
    if name == "all_reduce":
        dist.all_reduce(exact := values.double())
        contenders[OURS]()
        race.facts["error"] = float((wide - exact).norm() / exact.norm())
    yield race


def tensor_dist(device: torch.device) -> Iterator[Race]:
    """TensorDist on 1,000 tensors of 4,096 values, against a loop of torch's all-reduce."""
    tensors = [torch.zeros(4096, device=device) for _ in range(1000)]
    contenders: dict[str, Callable[[], object]] = {
        "loop": lambda: [dist.all_reduce(tensor) for tensor in tensors],
        OURS: lambda: msamp.TensorDist.all_reduce_sum(tensors),
    }
    yield Race("tensor_dist", 1000 * 4096, contenders)


def ddp(device: torch.device, format: str) -> Iterator[Race]:
    """Forward, backward and SGD on a GPT of 13 M parameters, with 16 tokens a rank."""
    yield _ddp("ddp", device, format, bucket_cap_mb=None)
    yield _ddp("ddp, 4 MiB buckets", device, format, bucket_cap_mb=4)


def _ddp(name: str, device: torch.device, format: str, bucket_cap_mb: int | None) -> Race:
    windows = torch.randint(gpt.VOCABULARY, (1, 17), device=device)

    def stepper(state: object = None, hook: Any = None) -> Callable[[], object]:
        model = DistributedDataParallel(
            gpt.GPT(width=512, depth=4, context=16).to(device), bucket_cap_mb=bucket_cap_mb
        )
        if hook:
            model.register_comm_hook(state, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        return lambda: (optimizer.zero_grad(), model(windows).backward(), optimizer.step())

    with torch.device("meta"):
        numel = sum(p.numel() for p in gpt.GPT(width=512, depth=4, context=16).parameters())
    contenders = {
        "fp32": stepper(),
        "bf16": stepper(None, hooks.bf16),
        "PowerSGD": stepper(*hooks.power_sgd(rank=4)),
        OURS: stepper(FP8HookState(recipe=msamp.Recipe(format)), fp8_compress_hook),
    }
    return Race(name, numel, contenders)
