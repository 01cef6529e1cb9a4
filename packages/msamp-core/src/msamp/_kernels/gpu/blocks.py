"""From real values to codes and back, on a tile with a row for each block.

`msamp._kernels.blocks` has the definition.
"""

from typing import Any

import triton
import triton.language as tl

from msamp._formats import FORMATS
from msamp._kernels import coded
from msamp._kernels.gpu import two_bits
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_CODE,
    bits,
    bits_of,
    block_amaxes,
    floats,
    is_moderate,
    load,
    load_real,
    magnitude_code,
    reciprocal,
    scale_for,
    widen,
)
from msamp._kernels.gpu.rotation import rotate, unrotate

INT8 = tl.constexpr(FORMATS["int8"].mantissa_bits)
E2M1 = tl.constexpr(FORMATS["e2m1"].mantissa_bits)
INT2 = tl.constexpr(FORMATS["int2"].mantissa_bits)
_E5M2_MAX_BITS = tl.constexpr(bits_of(FORMATS["e5m2"].max))
_E4M3_SPAN, _ROTATED_SPAN = tl.constexpr(coded.E4M3_SPAN), tl.constexpr(coded.ROTATED_SPAN)
_TAPERED_MAX_BITS = tl.constexpr(bits_of(coded.TAPERED_MAX))
_TAPERED_SHIFT = tl.constexpr(coded.TAPERED_SHIFT)


@triton.jit
def sum_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    scale_mask: tl.tensor,
    T: tl.constexpr,
) -> Any:
    """Return the real sum. For int8 also the rotated rows' sum, and where there are no others."""
    scale = load_real(scales, scale_mask)
    total = _term(load(codes, mask), scale, weight, T)
    rotated, rotated_rows = total, (scale < 0).to(tl.int32)
    if T.MANTISSA_BITS == INT8:
        nothing = floats(tl.full(total.shape, -(1 << 31), tl.int32))  # Adding -0.0 changes no bit.
        rotated, total = tl.where(scale < 0, total, nothing), tl.where(scale < 0, nothing, total)
    for index in range(1, ROWS):
        row = tl.full((), index, tl.int64)
        scale = load_real(scales + row * scales_stride, scale_mask)
        term = _term(load(codes + row * codes_stride, mask), scale, weight, T)
        if T.MANTISSA_BITS == INT8:
            rotated = tl.where(scale < 0, rotated + term, rotated)
            total = tl.where(scale < 0, total, total + term)
            rotated_rows += (scale < 0).to(tl.int32)
        else:
            total += term
    if T.MANTISSA_BITS == INT8:
        total = tl.where(rotated_rows > 0, unrotate(rotated) + total, total)
    return total, rotated, rotated_rows == ROWS


@triton.jit
def decoded(codes: tl.tensor, scale: tl.tensor, T: tl.constexpr) -> tl.tensor:
    real = _term(codes, scale, 1.0, T)
    if T.MANTISSA_BITS == INT8:
        real = tl.where(scale < 0, unrotate(real), real)
    return real


@triton.jit
def with_new_scales(
    real: tl.tensor,
    rotated: tl.tensor,
    all_rotated: tl.tensor,
    float16: tl.tensor,
    power_of_two: tl.tensor,
    T: tl.constexpr,
) -> Any:
    """Return the numbers to round, and their scales. `rotated` is that of `sum_rows`, or None."""
    amax = block_amaxes(real)
    moderate = is_moderate(amax, float16)
    if T.MANTISSA_BITS == INT8:
        least = tl.min(bits(real) & MAGNITUDE_BITS, axis=1, keep_dims=True)
        rotates = moderate & (least > 0)
        if T.KEEPS_SMALL:
            rotates &= floats(amax) <= floats(least) * _ROTATED_SPAN
        plain_scale = scale_for(amax, _TAPERED_MAX_BITS if T.KEEPS_SMALL else T.MAX_BITS)
        real = tl.where(rotates, rotate(real), real)
        if rotated is not None:
            real, rotates = tl.where(all_rotated, rotated, real), rotates | all_rotated
        scale = tl.where(rotates, -scale_for(block_amaxes(real), T.MAX_BITS), plain_scale)
    elif T.MANTISSA_BITS == E2M1:
        scale = floats(
            (bits(scale_for(amax, T.MAX_BITS)) + tl.where(moderate, 0xFFFF, 0)) & ~0xFFFF
        )
    elif T.KEEPS_SMALL:
        # Less one, a zero is the largest of unsigned numbers.
        below = ((bits(real) & MAGNITUDE_BITS) - 1).to(tl.uint32, bitcast=True)
        least = tl.min(below, axis=1, keep_dims=True).to(tl.int32, bitcast=True) + 1
        wide = (floats(amax) > floats(least) * _E4M3_SPAN) & (power_of_two == 0)
        scale = scale_for(amax, tl.where(wide, _E5M2_MAX_BITS, T.MAX_BITS))
        scale = tl.where(wide, -scale, scale)
    else:
        scale = scale_for(amax, T.MAX_BITS)
    return real, scale


@triton.jit
def codes_for(real: tl.tensor, scale: tl.tensor, random: tl.tensor, T: tl.constexpr) -> tl.tensor:
    scaled = real * reciprocal(scale)
    magnitude = bits(scaled) & MAGNITUDE_BITS
    if T.KEEPS_SMALL and T.MANTISSA_BITS == INT8:
        magnitude = tl.where(scale < 0, magnitude, (magnitude >> 2) + _TAPERED_SHIFT)
    code = magnitude_code(tl.minimum(magnitude, T.MAX_BITS), random, T.MANTISSA_BITS, T.BIAS)
    if T.KEEPS_SMALL and T.MANTISSA_BITS != INT8:
        e5m2 = magnitude_code(tl.minimum(magnitude, _E5M2_MAX_BITS), random, 2, 15)
        code = tl.where(scale < 0, e5m2, code)
    if T.MANTISSA_BITS == INT8:
        code = tl.where(scaled == scaled, tl.where(scaled < 0, -code, code), 0)
    elif T.MANTISSA_BITS == E2M1:
        code = tl.where(scaled == scaled, code | ((bits(scaled) >> 28) & 8), 0)
        low, high = tl.split(tl.reshape(code, (code.shape[0], code.shape[1] // 2, 2)))
        code = low | (high << 4)
    else:
        # The code after the largest finite one, which only saturation can have led to.
        code += ((bits(real) & MAGNITUDE_BITS) == INFINITY_BITS).to(tl.int32)
        code = tl.where(scaled == scaled, code | ((bits(scaled) >> 24) & 0x80), NAN_CODE)
    return code.to(tl.uint8)


@triton.jit
def _term(codes: tl.tensor, scale: tl.tensor, weight: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if T.MANTISSA_BITS == INT2:
        term = two_bits.decode(codes, scale, weight)
    else:
        term = _numbers(codes, scale, T) * (scale * weight)
    return term


@triton.jit
def _numbers(codes: tl.tensor, scale: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return what bytes of codes stand for, before their scales."""
    if T.MANTISSA_BITS == INT8:
        numbers = codes.to(tl.int8, bitcast=True).to(tl.float32)
        if T.KEEPS_SMALL:
            power = (bits(numbers) - _TAPERED_SHIFT) << 2 | (bits(numbers) & ~MAGNITUDE_BITS)
            numbers = tl.where((scale < 0) | (numbers == 0), numbers, floats(power))
    elif T.MANTISSA_BITS == E2M1:
        halves = tl.interleave(codes & 0xF, codes >> 4).to(tl.int32)
        # In float16's layout these bits stand for their value / 2**14.
        narrow = (((halves & 8) << 12) | ((halves & 7) << 9)).to(tl.int16)
        numbers = narrow.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        numbers = widen(codes, T.MANTISSA_BITS)
        if T.KEEPS_SMALL:
            numbers = tl.where(scale < 0, widen(codes, 2), numbers)
    return numbers
