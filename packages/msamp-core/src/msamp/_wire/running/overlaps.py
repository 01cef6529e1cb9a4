"""Finds memory that one call, or two, would read and write in no defined order."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from msamp._kernels.segments import NONE
from msamp._wire.planning.layout import ITEMSIZE, Pieces

Extent = tuple[int, int, bool]
"""A tensor's first address, its end, and whether it is written."""


def span_bytes(tensor: Tensor) -> int:
    """Return the distance from a strided tensor's first byte to the end of its last value."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.element_size()


def collide(first: Sequence[Extent], second: Sequence[Extent] | None = None) -> bool:
    """Return whether a write in one list meets anything in the other, or in its own without one."""
    tagged = [
        (*extent, side) for side, extents in enumerate((first, second or ())) for extent in extents
    ]
    touched, changed = [0, 0], [0, 0]
    for start, end, written, side in sorted(tagged):
        rival = side if second is None else 1 - side
        if start < (touched if written else changed)[rival]:
            return True
        if end > touched[side]:
            touched[side] = end
        if written and end > changed[side]:
            changed[side] = end
    return False


def can_share_memory(pieces: Pieces, addresses: Sequence[int], equal_cuts: bool) -> bool:
    """Return whether inputs and outputs that overlap are safe without a copy.

    They are if each value is read by the chunk that overwrites it. That holds for a piece in place.
    With `equal_cuts` it also holds where each owner has one piece, since those are cut alike.
    """
    base, shares = np.array(addresses), np.bincount(pieces.owner * 2 + (pieces.source_type == NONE))
    twins = equal_cuts and shares.max(initial=0) <= 1
    identity = pieces.wire if twins else pieces.number
    sides = []
    for written, (tensor, at, types) in enumerate(
        [
            (pieces.source, pieces.source_at, pieces.source_type),
            (pieces.target, pieces.target_at, pieces.target_type),
        ]
    ):
        start = base[tensor] + at
        columns = start, start + pieces.numel * ITEMSIZE[types], identity, start * 0 + written
        sides.append(np.stack(columns)[:, types != NONE])
    runs = np.concatenate(sides, axis=1)
    runs = runs[:, np.argsort(runs[0], kind="stable")]
    start, end, _, writes = runs
    joins = start[1:] < np.maximum.accumulate(end)[:-1]
    cluster = np.concatenate([[0], np.cumsum(~joins)])
    writes = np.bincount(cluster, writes)
    unlike = joins & (runs[:3, 1:] != runs[:3, :-1]).any(axis=0)
    return not ((writes > 1).any() or writes[cluster[1:][unlike]].any())
