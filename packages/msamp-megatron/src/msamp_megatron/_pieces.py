"""Cuts a flat bucket where its parameters end.

A block of values must not straddle two parameters. A norm is replicated across the
tensor-parallel ranks and its neighbour is not. If they shared a scale, each rank would round the
norm's gradient differently, and its copies would drift apart.
"""

from collections.abc import Callable

from torch import Tensor, nn

from msamp.distributed.sharded import Shards
from msamp_megatron._internals import Bucket


def shard(bucket: Bucket, rank: int, ranks: int) -> slice:
    length = len(bucket.grads) // ranks
    return slice(rank * length, (rank + 1) * length)


def shards(bucket: Bucket, ranks: int, why_exact: Callable[[nn.Parameter], str | None]) -> Shards:
    params = sorted(bucket.spans, key=lambda param: (bucket.spans[param].start, param.numel()))
    spans = [bucket.spans[param] for param in params]
    return Shards(len(bucket.grads) // ranks, spans, map(why_exact, params))


def within(bucket: Bucket, flat: Tensor, part: slice) -> dict[nn.Parameter, Tensor]:
    """Return each parameter's values that lie in one part of a bucket's buffer."""
    return {
        param: flat[max(span.start, part.start) : min(span.stop, part.stop)]
        for param, span in bucket.spans.items()
        if span.start < part.stop and part.start < span.stop
    }
