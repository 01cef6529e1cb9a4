"""Cuts a flat bucket where its parameters end.

A block of FP8 values must not straddle two parameters. A norm is replicated across the
tensor-parallel ranks and its neighbour is not. If they shared a scale, each rank would round the
norm's gradient differently, and its copies would drift apart.
"""

from typing import NamedTuple

from torch import Tensor, nn

from msamp_megatron._internals import Bucket


class Piece(NamedTuple):
    """The part of one parameter that lies in one shard."""

    param: nn.Parameter
    span: slice


def shard(bucket: Bucket, rank: int, ranks: int) -> slice:
    length = len(bucket.grads) // ranks
    return slice(rank * length, (rank + 1) * length)


def pieces(bucket: Bucket, within: slice) -> list[Piece]:
    clipped = (
        Piece(param, slice(max(span.start, within.start), min(span.stop, within.stop)))
        for param, span in bucket.spans.items()
    )
    return [piece for piece in clipped if piece.span.start < piece.span.stop]


def views(flat: Tensor, pieces: list[Piece]) -> list[Tensor]:
    return [flat[piece.span] for piece in pieces]
