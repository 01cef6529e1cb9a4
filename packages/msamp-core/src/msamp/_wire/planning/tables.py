"""Turns segments into the kernels' tables: where each is read, and where it is written.

Each function also returns, for each row of its table, the index of the segment that it serves.
"""

from typing import NamedTuple

import numpy as np
import torch

from msamp._formats import Codec
from msamp._kernels import segments as kernel
from msamp._kernels.segments import BYTES, CODED, NONE, SCRATCH, Column, Operand
from msamp._wire.planning.layout import ITEMSIZE, TYPE_OF, Pieces


class Table(NamedTuple):
    rows: Column
    segment: Column


def in_scratch(segments: Pieces, at: Column, codec: Codec) -> Operand:
    """Return the segments' payloads, which start at `at`."""
    return Operand(SCRATCH, at, segments.wire, at + codec.scales_at(segments.numel))


def source_of(segments: Pieces, codec: Codec) -> Operand:
    s = segments
    return Operand(s.source, s.source_at + _bytes_before(s, s.source_type, codec), s.source_type)


def target_of(segments: Pieces, codec: Codec) -> Operand:
    s = segments
    return Operand(s.target, s.target_at + _bytes_before(s, s.target_type, codec), s.target_type)


def compute(
    segments: Pieces, source: Operand, target: Operand, codec: Codec, differences: bool = False
) -> Table:
    """Return the table that takes the segments through the kernel's arithmetic."""
    s, other = segments, Operand()
    if differences:
        other = target_of(s, codec)._replace(type=np.where(s.wire == CODED, s.target_type, NONE))
    elif s.residual.any():
        type = np.where((s.residual > 0) & (target.type == CODED), CODED, NONE)
        scales_at = s.residual_scales_at + s.first // (codec.block_size or 128) * 4
        other = Operand(s.residual, s.residual_at + s.first, type, scales_at)
    noise, amax_at = s.noise + s.first, 4 * s.number
    flags = (
        s.power_of_two,
        s.plain == TYPE_OF[torch.float16],
        (s.waits == 0) | (source.type == CODED),
    )
    rows = kernel.table(s.numel, source, target, other, noise, amax_at, *flags)
    return Table(rows, np.arange(len(rows)))


def pack(segments: Pieces, payloads: Operand, codec: Codec, differences: bool = False) -> Table:
    """Return the table that writes the segments' sources to their payloads."""
    table = compute(segments, source_of(segments, codec), payloads, codec, differences)
    stored = segments.source_type == CODED
    scales = Operand(segments.source_scales, codec.scales_before(segments.first))
    return _with_copies(
        table, segments, stored, scales, Operand(SCRATCH, payloads.scales_at), codec
    )


def unpack(segments: Pieces, payloads: Operand, codec: Codec) -> Table:
    """Return the table that writes the segments' payloads to their targets."""
    table = compute(segments, payloads, target_of(segments, codec), codec)
    stored = segments.target_type == CODED
    scales_at = segments.target_scales_at + codec.scales_before(segments.first)
    scales = Operand(segments.target_scales, scales_at)
    return _with_copies(
        table, segments, stored, Operand(SCRATCH, payloads.scales_at), scales, codec
    )


def _with_copies(
    table: Table, segments: Pieces, stored: Column, source: Operand, target: Operand, codec: Codec
) -> Table:
    """Copy bytes where both ends have one type. Stored codes get a second row for their scales."""
    rows, types = table.rows, [kernel.SOURCE + 2, kernel.TARGET + 2]
    same = rows[:, types[0]] == rows[:, types[1]]
    nbytes = _nbytes(segments.numel, rows[:, types[0]], codec)
    rows[:, kernel.NUMEL] = np.where(same, nbytes, segments.numel)
    rows[:, types] = np.where(same[:, None], BYTES, rows[:, types])
    if not stored.any():
        return table
    source, target = source._replace(type=BYTES), target._replace(type=BYTES)
    scales = kernel.table(codec.scales_nbytes(segments.numel), source, target)[stored]
    served = np.concatenate([table.segment, table.segment[stored]])
    order = np.argsort(served, kind="stable")
    return Table(np.concatenate([rows, scales])[order], served[order])


def _bytes_before(segments: Pieces, types: Column, codec: Codec) -> Column:
    return _nbytes(segments.first, types, codec)


def _nbytes(numel: Column, types: Column, codec: Codec) -> Column:
    return np.asarray(np.where(types == CODED, codec.codes_nbytes(numel), numel * ITEMSIZE[types]))
