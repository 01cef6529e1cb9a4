"""Where each parameter lies in the shards of a flat group."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from msamp_deepspeed._internals import FlatGroup


class Piece(NamedTuple):
    """The values of one parameter that one rank owns. Blocks start anew in each piece."""

    parameter: Tensor
    owner: int
    in_parameter: slice
    in_group: slice
    in_shard: slice


def pieces(group: FlatGroup) -> Iterator[Piece]:
    """Yield the group's pieces. Padding belongs to none, so it is never sent."""
    shard = group.weights.numel() // group.process_group.size()
    for parameter in group.parameters:
        first = int(parameter.storage_offset() - group.weights.storage_offset())
        start, end = first, first + parameter.numel()
        while start < end:
            owner = start // shard
            stop = min(end, (owner + 1) * shard)
            spans = (slice(start - origin, stop - origin) for origin in (first, 0, owner * shard))
            yield Piece(parameter, owner, *spans)
            start = stop


def shards(tensor: Tensor, ranks: int) -> list[Tensor]:
    """Cut a tensor as stage 3 does, without its padding: the last shards are short or empty."""
    length = -(-tensor.numel() // ranks)
    flat = tensor.reshape(-1)
    return [flat[rank * length : (rank + 1) * length] for rank in range(ranks)]


def why_exact(shape: Sequence[int]) -> str | None:
    """Norms and biases are never rounded: FP8 would give a norm's gains all the same value."""
    return "one-dimensional" if sum(length > 1 for length in shape) < 2 else None
