"""The int2 format, on a tile with a row for each block. `msamp._kernels.two_bits` defines it."""

from typing import Any

import triton
import triton.language as tl

from msamp._kernels import two_bits
from msamp._kernels.gpu.numerics import (
    CEILING_BITS,
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_BITS,
    bits,
    bits_of,
    block_amaxes,
    floats,
    is_moderate,
    nearest_whole,
    random_bits,
    reciprocal,
    scale_for,
    times,
)

_TOP, _CHANCE = tl.constexpr(bits_of(two_bits.TOP)), tl.constexpr(bits_of(two_bits.TOP / 2**16))
_LOW, _HIGH = tl.constexpr(two_bits.LOW), tl.constexpr(two_bits.HIGH)
_SHIFT, _SECOND_SIGNS = tl.constexpr(two_bits.SHIFT), tl.constexpr(two_bits.SECOND_SIGNS)
_HALF = tl.constexpr(2**two_bits.SHIFT // 2)
_GAIN = tl.constexpr(bits_of(2**two_bits.SHIFT / two_bits.BLOCK**2))
_ROTATED_LIMIT = tl.constexpr(bits_of(two_bits.ROTATED_LIMIT))
_PLAIN_LIMIT = tl.constexpr(bits_of(two_bits.PLAIN_LIMIT))


@triton.jit
def encode(
    real: tl.tensor, at: tl.tensor, seed: tl.tensor, float16: tl.tensor, FITS: tl.constexpr
) -> Any:
    """Return bytes of codes, and scales. `at` has each value's place in the random stream."""
    BLOCKS: tl.constexpr = real.shape[0]
    place = tl.arange(0, 128)[None, :]
    random = (random_bits(0 if seed is None else seed, at) >> 16).to(tl.int32)
    amax, magnitude = block_amaxes(real), bits(real) & MAGNITUDE_BITS
    runs = tl.min(tl.max(tl.reshape(magnitude, (BLOCKS, 16, 8)), axis=2), axis=1, keep_dims=True)
    ends = tl.min(tl.where((place == 0) | (place == 127), magnitude, 1), axis=1, keep_dims=True)
    is_rotated = (runs != 0) & (ends != 0) & is_moderate(amax, float16)
    unit, finite = scale_for(amax, _TOP), amax < INFINITY_BITS
    scaled = tl.where(finite, real * reciprocal(unit), 0.0)
    whole, key = nearest_whole(scaled), _sum(tl.where(place == 0, random, 0))

    first, second = _signs(key)
    rotated = _hadamard(((_hadamard(whole * first) + _HALF) >> _SHIFT) * second)
    energy, upper = _upper(rotated, _ROTATED_LIMIT)
    levels = upper * (_HIGH - _LOW) + _LOW
    dot = _sum(tl.abs(rotated) * levels)
    if FITS:
        ratio = _quotient(dot, _sum(levels * levels))
        _energy, kept = _upper(whole, _PLAIN_LIMIT)
        top = _quotient(_sum(tl.abs(whole) * kept), _sum(kept)) * unit
    else:
        ratio = _quotient(energy, dot)
        kept = (tl.abs(scaled) > times(random.to(tl.float32), _CHANCE)).to(tl.int32)
        top = floats(tl.where(finite, tl.minimum(amax, CEILING_BITS), NAN_BITS))
    scale = floats((bits(times(ratio, _GAIN) * unit) + 0x8000) & ~0xFFFF | key | ~MAGNITUDE_BITS)
    negative = (whole if FITS else kept * scaled) < 0
    codes = tl.where(
        is_rotated, upper + tl.where(rotated < 0, 2, 0), kept + tl.where(negative, 2, 0)
    )
    words = tl.sum(tl.reshape(codes << (place >> 4 << 1), (BLOCKS, 8, 16)), axis=1)
    return tl.interleave(words & 0xFF, words >> 8).to(tl.uint8), tl.where(is_rotated, scale, top)


@triton.jit
def decode(codes: tl.tensor, scale: tl.tensor, weight: tl.tensor) -> tl.tensor:
    BLOCKS: tl.constexpr = codes.shape[0]
    low, high = tl.split(tl.reshape(codes.to(tl.int32), (BLOCKS, 16, 2)))
    shifts = 2 * tl.arange(0, 8)[None, :, None]
    two = tl.reshape((low | high << 8)[:, None, :] >> shifts, (BLOCKS, 128))
    upper, signs, is_rotated = two & 1, -(two & 2) + 1, bits(scale) < 0
    first, second = _signs(bits(scale) & 0xFFFF)
    rotated = _hadamard(_hadamard((upper * (_HIGH - _LOW) + _LOW) * signs) * second) * first
    factor = tl.where(is_rotated, floats(bits(scale) & 0x7FFF0000), scale) * weight
    return tl.where(is_rotated, rotated, upper * signs).to(tl.float32) * factor


@triton.jit
def _signs(key: tl.tensor) -> Any:
    place = tl.arange(0, 128)[None, :]
    turned = (place & 7) << 4 | place & 8 | place >> 4
    first = random_bits(key & 1023, place) >> 31
    second = random_bits((key >> 6) + _SECOND_SIGNS, turned) >> 31
    return tl.where(first != 0, -1, 1), tl.where(second != 0, -1, 1)


@triton.jit
def _hadamard(tile: tl.tensor) -> tl.tensor:
    is_high = tl.arange(0, 2)[None, :, None] == 1
    for STEP in tl.static_range(7):
        pairs = tl.reshape(tile, (tile.shape[0] * 64 >> STEP, 2, 1 << STEP))
        mixed = tl.sum(pairs, axis=1, keep_dims=True) - tl.where(is_high, 2 * pairs, 0)
        tile = tl.reshape(mixed, tile.shape)
    return tile


@triton.jit
def _upper(numbers: tl.tensor, LIMIT: tl.constexpr) -> Any:
    energy = _sum(numbers * numbers)
    limit = times(tl.sqrt_rn(energy.to(tl.float32)), LIMIT).to(tl.int32)
    return energy, (tl.abs(numbers) > limit).to(tl.int32)


@triton.jit
def _sum(numbers: tl.tensor) -> tl.tensor:
    return tl.sum(numbers, axis=1, keep_dims=True)


@triton.jit
def _quotient(above: tl.tensor, below: tl.tensor) -> tl.tensor:
    return tl.div_rn(above.to(tl.float32), tl.maximum(below, 1).to(tl.float32))
