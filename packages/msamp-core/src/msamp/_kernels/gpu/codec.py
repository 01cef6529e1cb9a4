"""Encode, decode and decode-sum-encode.

One kernel serves all three. It reads a tile from real values or from rows of codes, and writes it
as real values or as codes. Arguments that are None say which, when it is compiled.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from msamp._kernels import reference
from msamp._kernels.coded import DECODED_CEILING, SCALE_FLOOR, Coded
from msamp._kernels.gpu.launch import TILE, launch, memory, signed
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_BITS,
    NAN_CODE,
    bits,
    bits_of,
    floats,
    load,
    load_real,
    magnitude_code,
    random_bits,
    store_real,
    widen,
)

_CEILING_BITS = tl.constexpr(bits_of(DECODED_CEILING))
_FLOOR_BITS = tl.constexpr(bits_of(SCALE_FLOOR))


def encode(
    values: Tensor, minus: Tensor | None, target: Coded, seed: int | None, keep_scales: bool
) -> None:
    if not _fits_a_tile(target):
        return reference.encode(values, minus, target, seed, keep_scales)
    return _launch(
        target,
        values=memory(values),
        minus=memory(minus),
        KEEP_SCALES=keep_scales,
        **_to(target, seed),
    )


def decode(source: Coded, weight: float, target: Tensor, add: bool) -> None:
    if not _fits_a_tile(source):
        return reference.decode(source, weight, target, add)
    return _launch(source, out=memory(target), ADD=add, **_from(source, weight))


def recode(source: Coded, weight: float, target: Coded, seed: int | None) -> None:
    if not _fits_a_tile(target):
        return reference.recode(source, weight, target, seed)
    return _launch(target, **_from(source, weight), **_to(target, seed))


def _fits_a_tile(coded: Coded) -> bool:
    return coded.block_size is None or coded.block_size <= TILE


def _from(source: Coded, weight: float) -> dict[str, Any]:
    codes, scales = source.codes, source.scales
    arguments = {"row_codes": codes, "row_scales": scales, "weight": weight}
    if codes.dim() == 2:
        arguments |= {
            "ROWS": len(codes),
            "codes_stride": codes.stride(0),
            "scales_stride": scales.stride(0),
        }
    return arguments


def _to(target: Coded, seed: int | None) -> dict[str, Any]:
    return {
        "codes": target.codes,
        "scales": target.scales,
        "seed": None if seed is None else signed(seed),
    }


_UNUSED = dict.fromkeys(
    ["values", "minus", "row_codes", "row_scales", "codes", "scales", "out", "seed"]
) | {
    "ROWS": 1,
    "codes_stride": 0,
    "scales_stride": 0,
    "weight": 1.0,
    "KEEP_SCALES": False,
    "ADD": False,
}


def _launch(like: Coded, **arguments: Any) -> None:
    """A tile has a row for each block. With one scale for the tensor, any row length will do."""
    numel, block = like.codes.shape[-1], like.block_size or 128
    width = triton.next_power_of_2(block)
    launch(
        _transcode,
        triton.cdiv(numel, TILE // width * block),
        like.codes.device,
        **_UNUSED | arguments,
        numel=numel,
        MANTISSA_BITS=like.format.mantissa_bits,
        BIAS=like.format.bias,
        MAX_BITS=bits_of(like.format.max),
        BLOCKS=TILE // width,
        WIDTH=width,
        BLOCK=block,
        ONE_SCALE=like.block_size is None,
    )


@triton.jit(do_not_specialize=["seed", "numel"])
def _transcode(
    values: tl.tensor,
    minus: tl.tensor,
    row_codes: tl.tensor,
    row_scales: tl.tensor,
    ROWS: tl.constexpr,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    numel: tl.tensor,
    KEEP_SCALES: tl.constexpr,
    ADD: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCKS
    blocks = first + tl.arange(0, BLOCKS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    at = blocks * BLOCK + columns
    scale_at = blocks * 0 if ONE_SCALE else blocks
    whole = ((first + BLOCKS) * BLOCK <= numel) & (WIDTH == BLOCK)
    # The body is compiled twice: without masks, and with them for a tile that is not whole.
    for MASKED in tl.static_range(2):
        if whole != (MASKED == 1):
            mask = (at < numel) & (columns < BLOCK) if MASKED else None
            scale_mask = blocks * BLOCK < numel if MASKED else None
            if values is not None:
                real = load_real(values + at, mask)
                if minus is not None:
                    real -= load_real(minus + at, mask)
            else:
                real = _sum_rows(
                    row_codes + at,
                    row_scales + scale_at,
                    ROWS,
                    codes_stride,
                    scales_stride,
                    weight,
                    mask,
                    scale_mask,
                    MANTISSA_BITS,
                )
            if out is not None:
                if ADD:
                    real = load_real(out + at, mask) + real
                store_real(out + at, real, mask)
            else:
                if KEEP_SCALES:
                    scale = load(scales + scale_at, scale_mask)
                else:
                    scale = _block_scales(real, MAX_BITS)
                    tl.store(scales + scale_at, scale, scale_mask)
                random = None if seed is None else random_bits(seed, at)
                tl.store(
                    codes + at, _codes(real, scale, random, MANTISSA_BITS, BIAS, MAX_BITS), mask
                )


@triton.jit
def _sum_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    scale_mask: tl.tensor,
    MANTISSA_BITS: tl.constexpr,
) -> tl.tensor:
    total = widen(load(codes, mask), MANTISSA_BITS) * (load(scales, scale_mask) * weight)
    for index in range(1, ROWS):
        row = tl.full((), index, tl.int64)
        scale = load(scales + row * scales_stride, scale_mask) * weight
        total += widen(load(codes + row * codes_stride, mask), MANTISSA_BITS) * scale
    return total


@triton.jit
def _block_scales(real: tl.tensor, MAX_BITS: tl.constexpr) -> tl.tensor:
    amax = tl.max(bits(real) & MAGNITUDE_BITS, axis=1, keep_dims=True)
    largest = floats(tl.full(amax.shape, MAX_BITS, tl.int32))
    scale = tl.div_rn(floats(tl.minimum(amax, _CEILING_BITS)), largest)
    return floats(tl.where(amax < INFINITY_BITS, tl.maximum(bits(scale), _FLOOR_BITS), NAN_BITS))


@triton.jit
def _codes(
    real: tl.tensor,
    scale: tl.tensor,
    random: tl.tensor,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
) -> tl.tensor:
    scaled = real * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    code = magnitude_code(
        tl.minimum(bits(scaled) & MAGNITUDE_BITS, MAX_BITS), random, MANTISSA_BITS, BIAS
    )
    # The code after the largest finite one, which only saturation can have led to.
    code += ((bits(real) & MAGNITUDE_BITS) == INFINITY_BITS).to(tl.int32)
    return tl.where(scaled == scaled, code | ((bits(scaled) >> 24) & 0x80), NAN_CODE).to(tl.uint8)
