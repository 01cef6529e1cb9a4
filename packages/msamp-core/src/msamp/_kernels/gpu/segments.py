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
from msamp._kernels import backends, reference, segments
from msamp._kernels.backends import addresses_of
from msamp._kernels.gpu.blocks import (
    CEILING_BITS,
    E2M1,
    FLOOR_BITS,
    block_amaxes,
    codes_for,
    decoded,
    scale_for,
    sum_rows,
    with_new_scales,
)
from msamp._kernels.gpu.codec import fits_a_tile, tiling
from msamp._kernels.gpu.launch import launch, signed
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    bits,
    floats,
    load,
    load_real,
    random_bits,
    store_real,
)
from msamp._kernels.segments import Column, Kernel, Stage

_NUMEL, _NOISE = tl.constexpr(segments.NUMEL), tl.constexpr(segments.NOISE)
_AMAX_AT, _POWER_OF_TWO = tl.constexpr(segments.AMAX_AT), tl.constexpr(segments.POWER_OF_TWO)
_FLOAT16 = tl.constexpr(segments.FLOAT16)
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
    if backends.is_capturing(
        device
    ):  # A captured copy would read the host's memory at each replay.
        filled = [torch.full((), each, dtype=torch.int64, device=device) for each in addresses]
        return Bound(tensors, torch.stack(filled))
    return Bound(tensors, _upload(np.array(addresses, np.int64), device))


def load_table(table: Column, stage: Stage, device: torch.device) -> Kernel:
    if not fits_a_tile(stage.codec.block_size):
        slow = reference.load_table(table, stage, device)
        return lambda bound, *rest: slow(reference.bind(bound.tensors, device), *rest)
    constants = tiling(stage.codec.format, stage.codec.block_size)
    # Each program looks up its segment and its place in that, rather than search the table.
    codec, numel = stage.codec, table[:, segments.NUMEL]
    blocks = -(-numel // constants["BLOCK"])
    if codec.width:
        by_rows = codec.scales_nbytes(numel) // codec.scale_bytes
        blocks = np.where(table[:, segments.SOURCE + 2] == segments.BYTES, blocks, by_rows)
    counts = -(-blocks // constants["BLOCKS"])
    tiles = np.empty((counts.sum(), 2), np.int32)
    tiles[:, 0] = np.repeat(np.arange(len(table)), counts)
    tiles[:, 1] = np.arange(len(tiles)) - np.repeat(np.cumsum(counts) - counts, counts)
    types = table[:, [segments.SOURCE + 2, segments.TARGET + 2, segments.OTHER + 2]]
    start = functools.partial(
        launch,
        _transcode,
        len(tiles),
        device,
        table=_upload(table, device),
        tiles=_upload(tiles, device),
        row_bytes=stage.row_bytes,
        weight=stage.weight,
        shrink=stage.shrink,
        divisor=None if stage.divisor == 1 else stage.divisor,
        feedback=stage.feedback or None,
        ROWS=stage.rows,
        ROW_LENGTH=codec.width,
        DIFFERENCES=stage.differences,
        KINDS=tuple(map(int, np.unique((types - segments.NONE) @ [64, 8, 1]))),
        **constants,
    )

    def transcode(bound: Bound, scratch: Tensor, seed: int | None) -> None:
        seed = None if seed is None else signed(seed)
        start(addresses=bound.addresses, scratch=scratch, seed=seed)

    return transcode


def _upload(array: Column, device: torch.device) -> Tensor:
    """From pinned memory, or the host would wait for the stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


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
    MANTISSA_BITS: tl.constexpr,
    KEEPS_SMALL: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
    IN_A_BYTE: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> None:
    """`KINDS` has each combination of the three operands' types in the table, as octal digits."""
    tile = tiles + 2 * tl.program_id(0).to(tl.int64)
    segment = table + tl.load(tile).to(tl.int64) * _COLUMNS
    first = tl.load(tile + 1).to(tl.int64) * BLOCKS
    numel = tl.load(segment + _NUMEL)
    source = _base(segment + _SOURCE, addresses, scratch)
    target = _base(segment + _TARGET, addresses, scratch)
    source_at = source + tl.load(segment + _SOURCE + _AT)
    target_at = target + tl.load(segment + _TARGET + _AT)
    other_at = _base(segment + _OTHER, addresses, scratch) + tl.load(segment + _OTHER + _AT)
    kind = (
        (tl.load(segment + _SOURCE + _TYPE) - _NONE) * 64
        + (tl.load(segment + _TARGET + _TYPE) - _NONE) * 8
        + (tl.load(segment + _OTHER + _TYPE) - _NONE)
    )
    aligned = (source_at | target_at | other_at) % _ALIGNMENT == 0
    wide = aligned & ((first + BLOCKS) * BLOCK <= numel) & (WIDTH == BLOCK)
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
                MANTISSA_BITS,
                KEEPS_SMALL,
                BIAS,
                MAX_BITS,
                IN_A_BYTE,
                BLOCKS,
                WIDTH,
                BLOCK,
                ONE_SCALE,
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
    MANTISSA_BITS: tl.constexpr,
    KEEPS_SMALL: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
    IN_A_BYTE: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> None:
    blocks = first + tl.arange(0, BLOCKS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    starts = blocks * BLOCK
    if ROW_LENGTH:
        IN_A_ROW: tl.constexpr = (ROW_LENGTH + BLOCK - 1) // BLOCK
        in_row = blocks % IN_A_ROW * BLOCK
        starts = blocks // IN_A_ROW * ROW_LENGTH + in_row
    at = starts + columns
    scale_at = blocks * 0 if ONE_SCALE else blocks
    mask = None if WIDE else (at < numel) & (columns < BLOCK)
    scale_mask = None if WIDE else starts < numel
    byte_columns = tl.arange(0, WIDTH // IN_A_BYTE)[None, :]
    code_at = blocks * (BLOCK // IN_A_BYTE) + byte_columns
    if ROW_LENGTH:
        code_in_row = blocks % IN_A_ROW * (BLOCK // IN_A_BYTE) + byte_columns
        code_at = blocks // IN_A_ROW * (ROW_LENGTH // IN_A_BYTE) + code_in_row
    in_bounds = (code_at * IN_A_BYTE < numel) & (byte_columns < BLOCK // IN_A_BYTE)
    code_mask = None if WIDE else in_bounds
    if ROW_LENGTH:  # Masks that the compiler can see through keep the loads wide.
        inside = in_row + columns < ROW_LENGTH
        code_inside = code_in_row < ROW_LENGTH // IN_A_BYTE
        mask = inside if WIDE else inside & mask
        code_mask = code_inside if WIDE else code_inside & code_mask
    SCALE: tl.constexpr = 1 if MANTISSA_BITS == E2M1 else 0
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
                MANTISSA_BITS,
                KEEPS_SMALL,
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
            numbers = real
            if not ONE_SCALE:
                numbers, scale = with_new_scales(
                    real,
                    rotated if SOURCE == _CODED else None,
                    all_rotated if SOURCE == _CODED else None,
                    tl.load(segment + _FLOAT16).to(tl.int32),
                    tl.load(segment + _POWER_OF_TWO),
                    MANTISSA_BITS,
                    KEEPS_SMALL,
                    MAX_BITS,
                )
            elif SOURCE == _CODED:
                bound = _average(source_scales, scale_mask, row_bytes // 4, shrink, divisor, ROWS)
                scale = _within_limits(bound, MAX_BITS)
            else:
                scale = scale_for(tl.load(amax + scale_at), MAX_BITS)
            if tl.load(segment + _POWER_OF_TWO) != 0:
                scale = _power_of_two_above(scale, MAX_BITS)
            store_real(_pointer(target_scales_at, SCALE, False) + scale_at, scale, scale_mask)
            random = None if seed is None else random_bits(seed, at + tl.load(segment + _NOISE))
            codes = codes_for(numbers, scale, random, MANTISSA_BITS, KEEPS_SMALL, BIAS, MAX_BITS)
            tl.store(target, codes, code_mask)
            if feedback is not None:
                excess = decoded(codes, scale, MANTISSA_BITS, KEEPS_SMALL) - real
                store_real(other, load_real(other, mask) - excess * feedback, mask)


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
