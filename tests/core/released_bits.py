"""Digests of what every kind of collective gives, to hold against those of a release.

It uses public names only. With that release installed, this writes the fixture:

    PYTHONPATH=tests python tests/core/released_bits.py tests/fixtures/collectives_0.1.1.json
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import Pool
from torch.distributed import ReduceOp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
import msamp.distributed as md
from msamp import DistOp, Dtypes, Recipe, TensorDist
from msamp.ddp import FP8HookState, fp8_compress_hook

SIZES = (2, 3)
RECIPES = [
    Recipe(),
    Recipe("e5m2", 24),
    Recipe(block_size=None),
    Recipe(block_size=5000),
    Recipe(min_numel=10**9),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def values(numel, seed=0, dtype=torch.float32):
    """Made with integer arithmetic, so that they are the same on any machine."""
    bits = (torch.arange(numel) + 1_000_003 * (seed + 17 * dist.get_rank())) * 2654435761 % 2**32
    bits = (bits ^ bits >> 15) * 48271 % 2**32
    return ((bits % 2**20 - 2**19) / (2**19 << (bits >> 20) % 8)).to(dtype)


def _collectives(recipe, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    x = values(size * 7001, dtype=dtype)
    for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.PRODUCT):
        md.all_reduce(total := x.clone(), op, recipe=recipe)
        md.reduce(reduced := x.clone(), 1, op, recipe=recipe)
        md.reduce_scatter_tensor(share := x.new_empty(7001), x, op, recipe=recipe)
        yield from (total, reduced, share)
    md.broadcast(copy := x.clone(), 1, recipe=recipe)
    md.all_gather_into_tensor(joined := x.repeat(size), x, recipe=recipe)
    splits = [[0, 5, 3003, 9000][(rank + peer) % 4] for peer in range(size)]
    mixed = x.new_empty(sum(splits))
    md.all_to_all_single(mixed, x[: len(mixed)], splits, splits, recipe=recipe)
    yield from (copy, joined, mixed)


def _lists(recipe, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    sizes = [[3001, 5, 2049], [], [1500]][:size]
    md.sharded.all_reduce(tensors := [values(n, n, dtype) for n in sizes[0]], recipe=recipe)
    owned = [[values(n, n, dtype) for n in own] for own in sizes]
    outputs = [torch.empty(n) for n in sizes[rank]]
    md.sharded.reduce_scatter(outputs, owned, ReduceOp.AVG, recipe=recipe)
    yield from (*tensors, *outputs)
    replicas = [[torch.ones(n, dtype=dtype) for n in own] for own in sizes]
    for differences in (False, True):
        masters = [values(n, differences) for n in sizes[rank]]
        md.sharded.all_gather(replicas, masters, recipe=recipe, differences=differences)
        yield from (tensor.clone() for own in replicas for tensor in own)


def _other_dtypes():
    for dtype in (torch.float64, torch.complex64, torch.int64, torch.int8):
        md.all_reduce(x := (values(3000) * 50).to(dtype))
        yield torch.view_as_real(x) if x.is_complex() else x


def _stored(op):
    for qtype in (Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2):
        DistOp.all_reduce(codes := msamp.cast(values(5001), qtype).value, qtype, op)
        yield codes
    for make in (
        msamp.quantize,
        lambda x: msamp.cast(x, Dtypes.kfloat8_e4m3),
        lambda x: msamp.cast(x, Dtypes.kfloat16),
    ):
        scaled = [make(values(n) * 3 ** dist.get_rank()) for n in (5001, 300)]
        TensorDist.all_reduce([*scaled, plain := values(77, dtype=torch.bfloat16)], op)
        yield plain
        yield from (t for x in scaled for t in (x.value, x.meta.scale_inv, x.meta.amax))


class _Model(torch.nn.Module):
    """Its gradients are its input, so no matmul can round differently on another machine."""

    def __init__(self):
        super().__init__()
        self.first, self.second = msamp.nn.FP8Linear(51, 70, gemm=True), torch.nn.Linear(45, 99)
        self.head = torch.nn.Identity()  # Or the last linear layer would be taken for it.
        for index, parameter in enumerate(self.parameters()):
            parameter.data.copy_(values(parameter.numel(), index).view_as(parameter))

    def forward(self, x):
        self.seen = [layer.weight.detach() * 1 for layer in (self.first, self.second)]
        return sum((p * x[: p.numel()].view(p.shape)).sum() for p in self.second.parameters())


def _ddp(recipe, error_feedback):
    model = DistributedDataParallel(_Model(), find_unused_parameters=True)
    model.register_comm_hook(FP8HookState(None, recipe, error_feedback), fp8_compress_hook)
    for step in range(3):
        model.zero_grad()
        model(values(5000, step)).backward()
        yield from (p.grad for p in model.module.second.parameters())


def _fsdp(recipe):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = msamp.fsdp.enable_fp8(fully_shard(_Model(), mesh=mesh), recipe)
    model(values(5000)).backward()
    yield from (*model.seen, *(p.grad.to_local() for p in model.second.parameters()))


def digests():
    """On a rank: return a digest of its results for each workload."""
    cases = [
        (run, *both)
        for run in (_collectives, _lists)
        for both in itertools.product(RECIPES, DTYPES)
    ]
    cases += [(_stored, op) for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN)]
    cases += [(_ddp, *both) for both in itertools.product(RECIPES[:3], (False, True))]
    cases += [(_other_dtypes,), *((_fsdp, recipe) for recipe in RECIPES)]
    found = {}
    for index, (run, *arguments) in enumerate(cases):
        if run is _ddp and arguments[1]:  # Residuals have changed their format since.
            continue
        digest = hashlib.blake2s(digest_size=6)
        for result in run(*arguments):
            assert result.float().isfinite().all()
            digest.update(result.detach().flatten().view(torch.uint8).numpy().tobytes())
        found[f"{index}{run.__name__}"] = digest.hexdigest()
    return found


def of_all_ranks(each):
    return {case: " ".join(found[case] for found in each) for case in each[0]}


if __name__ == "__main__":
    import released_bits  # The ranks find a function by its module's name.

    pool = Pool()
    runs = {size: pool(nodes=range(size)).run(released_bits.digests) for size in SIZES}
    pool.close()
    found = {size: of_all_ranks(each) for size, each in runs.items()}
    Path(sys.argv[1]).write_text(json.dumps(found, indent=1) + "\n")
