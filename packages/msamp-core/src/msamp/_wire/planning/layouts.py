"""Turns a call's cuts into the engine's layout, and asks the gate for each piece.

These run once for each plan. They loop over parameters, but leave the ranks to NumPy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from msamp._kernels.segments import CODED, FIRST_TENSOR, NONE, Column
from msamp._wire import gate
from msamp._wire.planning.cuts import ALL, Cut, cut_at_shards
from msamp._wire.planning.layout import (
    DTYPES,
    ITEMSIZE,
    TYPE_OF,
    Context,
    Layout,
    Pieces,
    Region,
    expand,
    is_real,
)


def in_place(context: Context, cuts: Sequence[Cut], sends: bool, receives: bool) -> Layout:
    """For all-reduce, reduce and broadcast."""
    found = _find(context, cuts)
    pieces, reasons = _decide(context, found, found.numel)
    pieces = pieces._replace(
        source=found.tensor,
        source_at=found.at,
        source_type=found.type if sends else NONE,
        target=found.tensor,
        target_at=found.at,
        target_type=found.type if receives else NONE,
    )
    whole = _whole(context, 0)
    return _layout(context, pieces, reasons, (whole, whole) if len(cuts) == 1 else None)


def sharded(context: Context, cuts: Sequence[Cut], shards: Sequence[int], gathers: bool) -> Layout:
    """For all-gather and reduce-scatter.

    Args:
        shards: For each cut, the index of the tensor with this rank's shard: its own if in place.
            The shards of kept spans are the last tensors.
    """
    found = _find(context, cuts)
    types = np.array([TYPE_OF[dtype] for dtype, _ in context.signature])
    index, own = np.array(shards)[found.cut], found.owner == context.rank
    apart = index != found.cut
    own_at = np.where(apart, found.in_shard * ITEMSIZE[types[index]], found.at)
    if kept := [span.kept for cut in cuts for span in cut.spans if span.kept]:
        is_kept = np.array([span.kept for cut in cuts for span in cut.spans])
        nth = (np.cumsum(is_kept) - 1)[found.span]
        index = np.where(found.kept, len(types) - len(kept) + nth, index)
        own_at = own_at * ~found.kept
    own_type = np.where(own, np.where(apart, types[index], found.type), NONE)
    _check_shards(context, found, index[own], own_at[own], own_type[own], own)
    pieces, reasons = _decide(context, found, found.numel * context.ranks)
    shard, whole = (FIRST_TENSOR + index, own_at, own_type), (found.tensor, found.at, found.type)
    codec = context.codec
    if kept:
        whole = found.tensor, found.at, np.where(found.kept, CODED, found.type)
        pieces = pieces._replace(
            wire=np.where(found.kept, CODED, pieces.wire),
            reason=pieces.reason * ~found.kept,
            target_scales=found.tensor,
            target_scales_at=found.at + codec.scales_at(found.numel),
        )
    ends = (*shard, *whole) if gathers else (*whole, *shard)
    names = ("source", "source_at", "source_type", "target", "target_at", "target_type")
    dense = None if kept else _dense_shards(context, cuts, shards, found)
    dense = dense if gathers or dense is None else (dense[1], dense[0])
    return _layout(context, pieces._replace(**dict(zip(names, ends, strict=True))), reasons, dense)


def scattered(context: Context, cut: Cut, places: Sequence[tuple[int, int]]) -> Layout:
    """For an all-gather of a flat tensor that never exists whole. The first tensor is the shard.

    Args:
        places: For each span, the index of the tensor that takes it, and its offset there in bytes.
            A kept span's pieces are left as one payload after another.
    """
    dtype = context.signature[0][0]
    found = _find(context._replace(signature=((dtype, cut.shard_numel * context.ranks),)), [cut])
    pieces, reasons = _decide(context, found, found.numel * context.ranks)
    codec, (tensor, start) = context.codec, np.array(places)[found.span].T
    nbytes = np.where(found.kept, codec.nbytes(found.numel), found.numel * dtype.itemsize)
    before = np.cumsum(nbytes) - nbytes
    at = start + before - before[np.searchsorted(found.span, found.span)]
    pieces = pieces._replace(
        source=FIRST_TENSOR,
        source_at=found.in_shard * dtype.itemsize,
        source_type=np.where(found.owner == context.rank, found.type, NONE),
        target=FIRST_TENSOR + tensor,
        target_at=at,
        target_type=np.where(found.kept, CODED, found.type),
        wire=np.where(found.kept, CODED, pieces.wire),
        reason=pieces.reason * ~found.kept,
        target_scales=(FIRST_TENSOR + tensor) * found.kept,
        target_scales_at=at + codec.scales_at(found.numel),
    )
    return _layout(context, pieces, reasons, None)


def all_to_all(
    context: Context, sends: Sequence[int], receives: Sequence[int], widths: Sequence[int]
) -> Layout:
    """The tensors are one input and one output, or an input and then an output for each rank.

    Args:
        widths: For the latter, the length of each tensor's rows or zero, if blocks keep to rows.
    """
    ranks, numel = context.ranks, np.array([*sends, *receives], np.int64)
    type, rows = TYPE_OF[context.signature[0][0]], np.arange(2 * ranks)
    incoming, joined = rows >= ranks, len(context.signature) == 2
    at = (np.cumsum(numel) - numel - incoming * sum(sends)) * ITEMSIZE[type] * joined
    tensor, zeros = FIRST_TENSOR + (incoming if joined else rows), rows * 0
    found = _Found(
        zeros, rows, rows % ranks, numel, at, zeros, zeros + type, zeros, rows, zeros, zeros, [None]
    )
    pieces, reasons = _decide(context, found, numel * ranks)
    pieces = pieces._replace(
        source=tensor,
        source_at=at,
        source_type=np.where(incoming, NONE, type),
        target=tensor,
        target_at=at,
        target_type=np.where(incoming, type, NONE),
    )
    if any(widths):
        pieces = _in_rows(context, pieces.filled(), np.array(widths)[numel > 0], reasons)
    dense = (_whole(context, 0), _whole(context, 1)) if joined else None
    return _layout(context, pieces, reasons, dense)


def _in_rows(context: Context, pieces: Pieces, width: Column, reasons: list[str | None]) -> Pieces:
    """Make a piece of each row. Only a transfer's two ends know its width, so no codec can."""
    codec = context.codec
    ragged = (width > 0) & (width % (codec.block_size or width + 1) > 0) & (pieces.wire == CODED)
    short = ragged & (codec.nbytes(width) >= 2 * width)
    reasons.append(gate.SHORT_ROWS)
    pieces = pieces._replace(
        wire=np.where(short, pieces.plain, pieces.wire),
        reason=np.where(short, len(reasons) - 1, pieces.reason),
    )
    length = np.where(ragged & ~short, width, pieces.numel)
    piece, row = expand(pieces.numel // length)
    rows, first = pieces.take(piece), row * length[piece]
    at = rows.source_at + first * ITEMSIZE[rows.plain]
    return rows._replace(numel=length[piece], source_at=at, target_at=at, noise=rows.noise + first)


class _Found(NamedTuple):
    """Each piece, as it lies in the tensor that was cut."""

    cut: Column
    span: Column
    owner: Column
    numel: Column
    at: Column
    in_shard: Column
    type: Column
    reason: Column
    noise: Column
    kept: Column
    power_of_two: Column
    reasons: list[str | None]
    residual: Any = 0
    """Residuals follow the call's own tensors."""

    @property
    def tensor(self) -> Column:
        return FIRST_TENSOR + self.cut


def _find(context: Context, cuts: Sequence[Cut]) -> _Found:
    reasons: dict[str | None, int] = {None: 0}
    rows = [
        (
            index,
            span.start,
            length if span.numel == ALL else span.numel,
            TYPE_OF[span.dtype or dtype],
            reasons.setdefault(span.exact_because, len(reasons)),
            -1 if span.noise is None else span.noise,
            span.kept,
            span.power_of_two,
            cut.shard_numel,
            cut.owner,
            cut.in_every_shard,
            dtype.itemsize,
            length,
        )
        for index, (cut, (dtype, length)) in enumerate(zip(cuts, context.signature, strict=False))
        for span in cut.spans
    ]
    table = np.array(rows, np.int64).reshape(-1, 13)
    table[:, 5] = np.where(table[:, 5] < 0, np.arange(len(table)), table[:, 5])
    start, numel, width, repeated = table[:, [1, 2, 8, 10]].T
    span, shard = expand(repeated * context.ranks)
    copies = span, shard, start[span] + shard * width[span], numel[span]
    others = cut_at_shards(start, numel * (1 - repeated), np.where(width, width, 1 << 62))
    span, shard, first, count = map(np.concatenate, zip(copies, others, strict=True))
    cut, _, _, type, reason, noise, kept, power, width, owner, _, itemsize, length = table[span].T
    owner, at = owner + shard, first * itemsize
    beyond = (at + count * ITEMSIZE[type] > length * itemsize) & (kept == 0) | (
        owner >= context.ranks
    )
    if beyond.any():
        index = int(cut[beyond][0])
        raise ValueError(
            f"the parameters of tensor {index} do not fit its {context.signature[index][1]} values "
            f"and the shards of {context.ranks} ranks"
        )
    in_shard = first - shard * width
    fed = np.array([each.has_residual for cut in cuts for each in cut.spans], bool)
    residual = (FIRST_TENSOR + len(context.signature) + np.cumsum(fed) - 1) * fed
    return _Found(
        cut,
        span,
        owner,
        count,
        at,
        in_shard,
        type,
        reason,
        noise,
        kept > 0,
        power,
        [*reasons],
        residual[span],
    )


def _decide(context: Context, found: _Found, judged: Column) -> tuple[Pieces, list[str | None]]:
    """Choose each piece's form on the wire. `judged` is the size that `min_numel` applies to."""
    recipe, reasons, reason = context.recipe, list(found.reasons), found.reason
    how = {"ranks": context.ranks, "op": context.op, "width": context.width, "off": context.off}
    rounded = np.array([each is None or gate.is_eight_bits(each) for each in reasons])[reason]
    judged = np.minimum(judged, max(recipe.min_numel, 1))  # All larger sizes have one answer.
    for type, numel in sorted({*zip(found.type.tolist(), judged.tolist(), strict=True)}):
        if because := gate.why_exact(recipe, DTYPES[type], numel, **how):
            reasons += [because] * (because not in reasons)
            asked = rounded & (found.type == type) & (judged == numel)
            reason = np.where(asked, reasons.index(because), reason)
            rounded &= ~asked
    noise = _mixed(found.noise * 65_537 + found.owner)
    pieces = Pieces(
        owner=found.owner,
        numel=found.numel,
        wire=np.where(rounded, CODED, found.type),
        plain=found.type,
        reason=reason,
        noise=noise,
        power_of_two=found.power_of_two,
        residual=found.residual * (reason == 0),
    )
    return pieces, reasons


def _mixed(numbers: Column) -> Column:
    """Spread the pieces' random streams over the hash's 2**32 inputs."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)).astype(np.int64)


def _layout(
    context: Context, pieces: Pieces, reasons: list[str | None], dense: tuple[Region, Region] | None
) -> Layout:
    return Layout(pieces.filled(), reasons, context.codec, dense)


def _check_shards(
    context: Context, found: _Found, index: Column, at: Column, types: Column, own: Column
) -> None:
    """Raise unless this rank's pieces fit the tensors of its shards."""
    unlike = (types != found.type[own]) & ~(is_real(types) & is_real(found.type[own]))
    if unlike.any():
        dtypes = DTYPES[found.type[own][unlike][0]], DTYPES[types[unlike][0]]
        raise TypeError("cannot convert between {} and {}".format(*dtypes))
    nbytes = np.array([dtype.itemsize * numel for dtype, numel in context.signature])
    if (short := at + found.numel[own] * ITEMSIZE[types] > nbytes[index]).any():
        raise ValueError(
            f"the shard of tensor {found.cut[own][short][0]} has "
            f"{context.signature[index[short][0]][1]} values, too few for this rank's pieces"
        )


def _dense_shards(
    context: Context, cuts: Sequence[Cut], shards: Sequence[int], found: _Found
) -> tuple[Region, Region] | None:
    """Return this rank's shard and the whole, if there is one tensor of equal shards.

    All ranks must answer alike, so the length of this rank's own tensor does not count.
    """
    (dtype, numel), length = context.signature[0], cuts[0].shard_numel
    if len(cuts) > 1 or numel != length * context.ranks:
        return None
    nbytes, whole = length * dtype.itemsize, _whole(context, 0)
    if shards[0] == 0:
        return Region(FIRST_TENSOR, nbytes * context.rank, nbytes * (context.rank + 1)), whole
    full = (
        not cuts[0].may_be_short or (found.in_shard + found.numel == length).sum() == context.ranks
    )
    fits = full and context.signature[shards[0]][0] == dtype
    return (Region(FIRST_TENSOR + shards[0], 0, nbytes), whole) if fits else None


def _whole(context: Context, index: int) -> Region:
    dtype, numel = context.signature[index]
    return Region(FIRST_TENSOR + index, 0, numel * dtype.itemsize)
