"""Measurements and assertions that many tests share."""

import io
import math

import torch
import torch.distributed as dist

from msamp._formats import Codec, Recipe
from msamp._kernels import codec

ONE_ROUNDING = 0.03
"""The relative L2 error of E4M3 in blocks of 128, on normally distributed values, is 2.6%."""

TWO_ROUNDINGS = 0.04


def largest(numbers):
    """`max`, which fails on inf or NaN. Python's own `max([0.02, nan])` is 0.02."""
    numbers = list(map(float, numbers))
    assert all(map(math.isfinite, numbers)), f"not all are finite: {numbers}"
    return max(numbers)


def error(got, expected):
    """The relative L2 error. It fails on inf or NaN, so no comparison can pass by one."""
    got, expected = got.detach().double(), expected.detach().double()
    return largest([(got - expected).norm() / expected.norm().clamp(min=1e-300)])


def on_the_wire(x, recipe=Recipe()):
    """What one rounding makes of a tensor that travels. test_small_values.py checks this one."""
    wire, values = Codec.of(recipe, 1), x.detach().contiguous().view(-1)
    codec.encode(values, coded := codec.empty(len(values), wire.format, wire.block_size, x.device))
    codec.decode(coded, result := torch.empty_like(values))
    return result.view(x.shape)


def without_tables(traffic, nbytes):
    """One kind's `stats()`, less the embeddings and heads that went exact at `nbytes` a value."""
    tables = nbytes * sum(traffic["exact"].get(why, 0) for why in ("embedding", "output head"))
    return traffic | {key: traffic[key] - tables for key in ("bytes_sent", "bytes_if_exact")}


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def heavy_tailed(*shape, seed=0):
    """More like real gradients."""
    return normal(*shape, seed=seed) * normal(*shape, seed=seed + 1000).exp()


def of_each_rank(*shape, dtype=torch.float32, ranks=None):
    """Every rank's input, so that each can work out the right result by itself."""
    return [
        normal(*shape, seed=rank, dtype=dtype) for rank in ranks or range(dist.get_world_size())
    ]


def assert_same_bits(got, expected, *, finite=True):
    """Equal to the bit, the sign of zero included. Without `finite`, all NaNs count as one."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.is_floating_point():
        assert not finite or got.float().isfinite().all(), "both sides could be NaN"
        assert torch.equal(got.isnan(), expected.isnan())
        got, expected = (
            t.detach().masked_fill(t.isnan(), 0).flatten().view(torch.uint8)
            for t in (got, expected)
        )
    assert torch.equal(got, expected), f"{int((got != expected).sum())} of {got.numel()} differ"


def assert_replicated(tensor, group=None, *, finite=True):
    """On a rank: all ranks of the group hold the same bits."""
    # As bytes, since Megatron changes how torch unpickles a tensor.
    torch.save(tensor.detach().cpu().clone(), saved := io.BytesIO())
    copies = [None] * dist.get_world_size(group)
    dist.all_gather_object(copies, saved.getvalue(), group)
    first, *others = (torch.load(io.BytesIO(copy)) for copy in copies)
    for other in others:
        assert_same_bits(other, first, finite=finite)
