"""The kernel for a table of segments. Each program takes one tile of one segment."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from msamp._formats import ALIGNMENT
from msamp._kernels import backends, reference, residuals, segments
from msamp._kernels.backends import addresses_of
from msamp._kernels.gpu import two_bits
from msamp._kernels.gpu.blocks import E2M1, INT2, codes_for, decoded, sum_rows, with_new_scales
from msamp._kernels.gpu.launch import launch, signed, upload
from msamp._kernels.gpu.numerics import (
    CEILING_BITS,
    FLOOR_BITS,
    INFINITY_BITS,
    bits,
    bits_of,
    block_amaxes,
    floats,
    load,
    load_real,
    nearest_whole,
    random_bits,
    reciprocal,
    scale_for,
    store_real,
    times,
)
from msamp._kernels.gpu.tiles import fits_a_tile, tile_for
from msamp._kernels.segments import Column, Kernel, Stage

_NUMEL, _NOISE = tl.constexpr(segments.NUMEL), tl.constexpr(segments.NOISE)
_AMAX_AT, _POWER_OF_TWO = tl.constexpr(segments.AMAX_AT), tl.constexpr(segments.POWER_OF_TWO)
_FLOAT16, _FEEDS = tl.constexpr(segments.FLOAT16), tl.constexpr(segments.FEEDS)
_RESIDUAL_UNIT = tl.constexpr(bits_of(1 / residuals.TOP))
_SOURCE, _TARGET = tl.constexpr(segments.SOURCE), tl.constexpr(segments.TARGET)
_OTHER, _COLUMNS = tl.constexpr(segments.OTHER), tl.constexpr(segments.COLUMNS)
_CODED, _BYTES = tl.constexpr(segments.CODED), tl.constexpr(segments.BYTES)
_AMAX, _NONE = tl.constexpr(segments.AMAX), tl.constexpr(segments.NONE)
_SCRATCH, _AMAXES = tl.constexpr(segments.SCRATCH), tl.constexpr(segments.AMAXES)
_ALIGNMENT = tl.constexpr(ALIGNMENT)
_TENSOR, _AT, _TYPE, _SCALES_AT = map(tl.constexpr, range(4))


class Bound(NamedTuple):
    tensors: Sequence[Tensor | None]
    addresses: Tensor


def bind(tensors: Sequence[Tensor | None], device: torch.device) -> Bound:
    addresses = addresses_of(tensors)
    # A captured copy would read the host's memory at each replay.
    if backends.is_capturing(device):
        filled = [torch.full((), each, dtype=torch.int64, device=device) for each in addresses]
        return Bound(tensors, torch.stack(filled))
    return Bound(tensors, upload(np.array(addresses, np.int64), device))


def load_table(table: Column, stage: Stage, device: torch.device) -> Kernel:
    if not fits_a_tile(stage.codec.block_size):
        slow = reference.load_table(table, stage, device)
        return lambda bound, *rest: slow(reference.bind(bound.tensors, device), *rest)
    tile = tile_for(stage.codec.format, stage.codec.block_size)
    # Each program looks up its segment and its place in that, rather than search the table.
    codec, numel = stage.codec, table[:, segments.NUMEL]
    blocks = -(-numel // tile.BLOCK)
    if codec.width:
        by_rows = codec.scales_nbytes(numel) // codec.scale_bytes
        blocks = np.where(table[:, segments.SOURCE + 2] == segments.BYTES, blocks, by_rows)
    counts = -(-blocks // tile.BLOCKS)
    tiles = np.empty((counts.sum(), 2), np.int32)
    tiles[:, 0] = np.repeat(np.arange(len(table)), counts)
    tiles[:, 1] = np.arange(len(tiles)) - np.repeat(np.cumsum(counts) - counts, counts)
    types = table[:, [segments.SOURCE + 2, segments.TARGET + 2, segments.OTHER + 2]]
    start = functools.partial(
        launch,
        _transcode,
        len(tiles),
        device,
        table=upload(table, device),
        tiles=upload(tiles, device),
        row_bytes=stage.row_bytes,
        weight=stage.weight,
        shrink=stage.shrink,
        divisor=None if stage.divisor == 1 else stage.divisor,
        feedback=stage.feedback,
        ROWS=stage.rows,
        ROW_LENGTH=codec.width,
        DIFFERENCES=stage.differences,
        KINDS=tuple(map(int, np.unique((types - segments.NONE) @ [64, 8, 1]))),
        T=tile,
        MOST_OWED=bits_of(residuals.most_owed(codec.format)),
    )

    def transcode(bound: Bound, scratch: Tensor, seed: int | None) -> None:
        seed = None if seed is None else signed(seed)
        start(addresses=bound.addresses, scratch=scratch, seed=seed)

    return transcode


@triton.jit(do_not_specialize=["seed"])
def _transcode(
    table: tl.tensor,
    tiles: tl.tensor,
    addresses: tl.tensor,
    scratch: tl.tensor,
    seed: tl.tensor,
    row_bytes: tl.tensor,
    weight: tl.tensor,
    shrink: tl.tensor,
    divisor: tl.tensor,
    feedback: tl.tensor,
    ROWS: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
    DIFFERENCES: tl.constexpr,
    KINDS: tl.constexpr,
    MOST_OWED: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`KINDS` has each combination of the three operands' types in the table, as octal digits."""
    tile = tiles + 2 * tl.program_id(0).to(tl.int64)
    segment = table + tl.load(tile).to(tl.int64) * _COLUMNS
    first = tl.load(tile + 1).to(tl.int64) * T.BLOCKS
    numel = tl.load(segment + _NUMEL)
    source = _base(segment + _SOURCE, addresses, scratch)
    target = _base(segment + _TARGET, addresses, scratch)
    source_at = source + tl.load(segment + _SOURCE + _AT)
    target_at = target + tl.load(segment + _TARGET + _AT)
    other = _base(segment + _OTHER, addresses, scratch)
    other_at = other + tl.load(segment + _OTHER + _AT)
    kind = (
        (tl.load(segment + _SOURCE + _TYPE) - _NONE) * 64
        + (tl.load(segment + _TARGET + _TYPE) - _NONE) * 8
        + (tl.load(segment + _OTHER + _TYPE) - _NONE)
    )
    aligned = (source_at | target_at | other_at) % _ALIGNMENT == 0
    wide = aligned & ((first + T.BLOCKS) * T.BLOCK <= numel) & (T.WIDTH == T.BLOCK)
    # The body is compiled twice for each kind: with wide loads and stores, and with masks.
    for CASE in tl.static_range(2 * len(KINDS)):
        if (kind == KINDS[CASE // 2]) & (wide == (CASE % 2 == 1)):
            _transcode_tile(
                segment,
                addresses,
                source_at,
                source + tl.load(segment + _SOURCE + _SCALES_AT),
                target_at,
                target + tl.load(segment + _TARGET + _SCALES_AT),
                other_at,
                other + tl.load(segment + _OTHER + _SCALES_AT),
                first,
                numel,
                seed,
                row_bytes,
                weight,
                shrink,
                divisor,
                feedback,
                ROWS,
                0 if KINDS[CASE // 2] // 64 + _NONE == _BYTES else ROW_LENGTH,
                DIFFERENCES,
                KINDS[CASE // 2] // 64 + _NONE,
                KINDS[CASE // 2] // 8 % 8 + _NONE,
                KINDS[CASE // 2] % 8 + _NONE,
                CASE % 2 == 1,
                MOST_OWED,
                T,
            )


@triton.jit
def _base(operand: tl.tensor, addresses: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    tensor = tl.load(operand + _TENSOR)
    return tl.where(tensor == _SCRATCH, scratch.to(tl.int64), tl.load(addresses + tensor))


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> Any:
    """bfloat16 is reached as int16, as in the other kernels."""
    if TYPE == 0:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif TYPE == 1:
        pointer = address.to(tl.pointer_type(tl.int16))
    elif TYPE == 2:
        pointer = address.to(tl.pointer_type(tl.float16))
    elif TYPE == _AMAX:
        pointer = address.to(tl.pointer_type(tl.int32))
    else:
        pointer = address.to(tl.pointer_type(tl.uint8))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, _ALIGNMENT)
    return pointer


@triton.jit
def _transcode_tile(
    segment: tl.tensor,
    addresses: tl.tensor,
    source_at: tl.tensor,
    source_scales_at: tl.tensor,
    target_at: tl.tensor,
    target_scales_at: tl.tensor,
    other_at: tl.tensor,
    other_scales_at: tl.tensor,
    first: tl.tensor,
    numel: tl.tensor,
    seed: tl.tensor,
    row_bytes: tl.tensor,
    weight: tl.tensor,
    shrink: tl.tensor,
    divisor: tl.tensor,
    feedback: tl.tensor,
    ROWS: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
    DIFFERENCES: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    OTHER: tl.constexpr,
    WIDE: tl.constexpr,
    MOST_OWED: tl.constexpr,
    T: tl.constexpr,
) -> None:
    blocks = first + tl.arange(0, T.BLOCKS)[:, None]
    columns = tl.arange(0, T.WIDTH)[None, :]
    starts = blocks * T.BLOCK
    if ROW_LENGTH:
        IN_A_ROW: tl.constexpr = (ROW_LENGTH + T.BLOCK - 1) // T.BLOCK
        in_row = blocks % IN_A_ROW * T.BLOCK
        starts = blocks // IN_A_ROW * ROW_LENGTH + in_row
    at = starts + columns
    scale_at = blocks * 0 if T.ONE_SCALE else blocks
    mask = None if WIDE else (at < numel) & (columns < T.BLOCK)
    scale_mask = None if WIDE else starts < numel
    byte_columns = tl.arange(0, T.WIDTH // T.IN_A_BYTE)[None, :]
    code_at = blocks * (T.BLOCK // T.IN_A_BYTE) + byte_columns
    if ROW_LENGTH:
        code_in_row = blocks % IN_A_ROW * (T.BLOCK // T.IN_A_BYTE) + byte_columns
        code_at = blocks // IN_A_ROW * (ROW_LENGTH // T.IN_A_BYTE) + code_in_row
    first_value = code_at // 32 * 128 if T.MANTISSA_BITS == INT2 else code_at * T.IN_A_BYTE
    in_bounds = (first_value < numel) & (byte_columns < T.BLOCK // T.IN_A_BYTE)
    code_mask = None if WIDE else in_bounds
    if ROW_LENGTH:  # Masks that the compiler can see through keep the loads wide.
        inside = in_row + columns < ROW_LENGTH
        code_inside = code_in_row < ROW_LENGTH // T.IN_A_BYTE
        mask = inside if WIDE else inside & mask
        code_mask = code_inside if WIDE else code_inside & code_mask
    SCALE: tl.constexpr = 1 if T.MANTISSA_BITS == E2M1 else 0
    source = _pointer(source_at, SOURCE, WIDE) + (code_at if SOURCE == _CODED else at)
    target = _pointer(target_at, TARGET, WIDE) + (code_at if TARGET == _CODED else at)
    other = _pointer(other_at, OTHER, WIDE) + at
    source_scales = _pointer(source_scales_at, SCALE, False) + scale_at
    amax = _pointer(tl.load(addresses + _AMAXES) + tl.load(segment + _AMAX_AT), _AMAX, False)
    if SOURCE == _BYTES:
        tl.store(target, load(source, mask), mask)
    else:
        if SOURCE == _CODED:
            real, rotated, all_rotated = sum_rows(
                source,
                source_scales,
                ROWS,
                row_bytes,
                row_bytes // (2 if SCALE else 4),
                weight,
                code_mask,
                scale_mask,
                T,
            )
            if DIFFERENCES:
                real = load_real(target, mask) + real
        else:
            stride = row_bytes // (4 if SOURCE == 0 else 2)
            real = _average(source, mask, stride, shrink, divisor, ROWS)
            if DIFFERENCES and OTHER != _NONE:
                real -= load_real(other, mask)
        if TARGET == _AMAX:
            tl.atomic_max(amax, tl.max(block_amaxes(real)))
        elif TARGET != _CODED:
            store_real(target, real, mask)
        else:
            fed, feeds = real, tl.load(segment + _FEEDS) != 0
            if OTHER == _CODED:
                owed_scales = _pointer(other_scales_at, 0, False) + blocks
                owed = _owed(
                    real, load(other, mask), load(owed_scales, scale_mask), feeds, MOST_OWED
                )
                fed = tl.where(feeds & (real != 0), real + owed, real)
            float16, place = (
                tl.load(segment + _FLOAT16).to(tl.int32),
                at + tl.load(segment + _NOISE),
            )
            if T.MANTISSA_BITS == INT2:
                codes, scale = two_bits.encode(
                    fed, place, seed, float16, OTHER == _CODED or DIFFERENCES
                )
            else:
                numbers, power_of_two = fed, tl.load(segment + _POWER_OF_TWO)
                if not T.ONE_SCALE:
                    SUMS: tl.constexpr = SOURCE == _CODED and OTHER != _CODED
                    numbers, scale = with_new_scales(
                        fed,
                        rotated if SUMS else None,
                        all_rotated if SUMS else None,
                        float16,
                        power_of_two,
                        T,
                    )
                elif SOURCE == _CODED:
                    bound = _average(
                        source_scales, scale_mask, row_bytes // 4, shrink, divisor, ROWS
                    )
                    scale = _within_limits(bound, T.MAX_BITS)
                else:
                    scale = scale_for(tl.load(amax + scale_at), T.MAX_BITS)
                if power_of_two != 0:
                    scale = _power_of_two_above(scale, T.MAX_BITS)
                codes = codes_for(
                    numbers, scale, None if seed is None else random_bits(seed, place), T
                )
            store_real(_pointer(target_scales_at, SCALE, False) + scale_at, scale, scale_mask)
            tl.store(target, codes, code_mask)
            if OTHER == _CODED:
                lost = fed - decoded(codes, scale, T)
                owed = tl.where(feeds, tl.where(real != 0, lost, owed), owed + lost * feedback)
                _store_owed(owed, other, owed_scales, mask, scale_mask)


@triton.jit
def _owed(
    real: tl.tensor, codes: tl.tensor, scale: tl.tensor, feeds: tl.tensor, MOST: tl.constexpr
) -> tl.tensor:
    amax = block_amaxes(real)
    is_stale = feeds & (amax > 0) & (scale > times(floats(amax), MOST))
    return codes.to(tl.int8, bitcast=True).to(tl.float32) * tl.where(is_stale, 0.0, scale)


@triton.jit
def _store_owed(
    owed: tl.tensor, codes: tl.tensor, scales: tl.tensor, mask: tl.tensor, scale_mask: tl.tensor
) -> None:
    amax = block_amaxes(owed if mask is None else tl.where(mask, owed, 0.0))
    scale = floats(tl.maximum(bits(times(floats(amax), _RESIDUAL_UNIT)), FLOOR_BITS))
    rounded, finite = nearest_whole(owed * reciprocal(scale)).to(tl.uint8), amax < INFINITY_BITS
    tl.store(codes, rounded, finite if mask is None else mask & finite)
    tl.store(scales, scale, finite if mask is None else scale_mask & finite)


@triton.jit
def _average(
    first: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    shrink: tl.tensor,
    divisor: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    total = load_real(first, mask) * shrink
    for row in range(1, ROWS):
        total += load_real(first + tl.full((), row, tl.int64) * stride, mask) * shrink
    if divisor is not None:
        total = tl.div_rn(total, tl.full(total.shape, divisor, tl.float32))
    return total


@triton.jit
def _within_limits(scale: tl.tensor, MAX_BITS: tl.constexpr) -> tl.tensor:
    ceiling = bits(scale_for(tl.full(scale.shape, CEILING_BITS, tl.int32), MAX_BITS))
    limited = floats(tl.minimum(tl.maximum(bits(scale), FLOOR_BITS), ceiling))
    return tl.where(scale == scale, limited, scale)


@triton.jit
def _power_of_two_above(scale: tl.tensor, MAX_BITS: tl.constexpr) -> tl.tensor:
    largest = floats(tl.full(scale.shape, MAX_BITS, tl.int32))
    least = tl.maximum(bits(tl.div_rn(scale * largest, largest)), FLOOR_BITS)
    return tl.where(scale == scale, floats((least + 0x007FFFFF) & INFINITY_BITS), scale)
