"""Loads, stores and roundings inside a kernel. csrc/formats.h explains the arithmetic.

A tile's `mask` is None where all of it is in bounds, which lets the compiler use wide loads.
"""

import struct

import triton
import triton.language as tl

from msamp._kernels import coded

INFINITY_BITS = tl.constexpr(0x7F800000)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
NAN_BITS = tl.constexpr(0x7FC00000)
NAN_CODE = tl.constexpr(coded.NAN_CODE)


def bits_of(number: float) -> int:
    """Return a float32's bits. As a literal in a kernel, a float could become a float64."""
    return int.from_bytes(struct.pack("<f", number), "little")


CEILING_BITS = tl.constexpr(bits_of(coded.DECODED_CEILING))
FLOOR_BITS = tl.constexpr(bits_of(coded.SCALE_FLOOR))
_LARGE = tl.constexpr(bits_of(coded.LARGE))
_LARGE_FLOAT16 = tl.constexpr(bits_of(coded.LARGE_FLOAT16))


@triton.jit
def bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def floats(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32, bitcast=True)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load, with zeros outside the mask."""
    return tl.load(pointers, mask, other=None if mask is None else 0)


@triton.jit
def load_real(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load float32, float16, or bfloat16 that was passed as int16, as float32."""
    loaded = load(pointers, mask)
    if pointers.dtype.element_ty == tl.int16:
        real = floats(loaded.to(tl.int32) << 16)
    else:
        real = loaded.to(tl.float32)
    return real


@triton.jit
def store_real(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, rounded to nearest even."""
    if pointers.dtype.element_ty == tl.int16:
        rounded = bits(values) + 0x7FFF + ((bits(values) >> 16) & 1)
        tl.store(pointers, (tl.where(values == values, rounded, NAN_BITS) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def random_bits(seed: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the lowbias32 hash of `seed + indices`, as uint32."""
    x = (seed + indices).to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def block_amaxes(real: tl.tensor) -> tl.tensor:
    """Return bits: compared as integers, NaN beats infinity."""
    return tl.max(bits(real) & MAGNITUDE_BITS, axis=1, keep_dims=True)


@triton.jit
def scale_for(amax: tl.tensor, max_bits: tl.tensor) -> tl.tensor:
    largest = floats(tl.zeros(amax.shape, tl.int32) + max_bits)
    scale = tl.div_rn(floats(tl.minimum(amax, CEILING_BITS)), largest)
    return floats(tl.where(amax < INFINITY_BITS, tl.maximum(bits(scale), FLOOR_BITS), NAN_BITS))


@triton.jit
def is_moderate(amax: tl.tensor, float16: tl.tensor) -> tl.tensor:
    # The tensor comes first: Triton 3.8's interpreter fails on a constexpr minus a tensor.
    return amax <= float16 * (_LARGE_FLOAT16 - _LARGE) + _LARGE


@triton.jit
def nearest_whole(values: tl.tensor) -> tl.tensor:
    """Round small numbers to even, by adding 1.5 * 2**23."""
    return bits(values + floats(tl.full(values.shape, 0x4B400000, tl.int32))) - 0x4B400000


@triton.jit
def times(values: tl.tensor, FACTOR_BITS: tl.constexpr) -> tl.tensor:
    return values * floats(tl.full(values.shape, FACTOR_BITS, tl.int32))


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values)


@triton.jit
def widen(codes: tl.tensor, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """Return the float32 values of uint8 codes, by way of float16, which holds both formats."""
    wide = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if MANTISSA_BITS == 2:
        values = (wide << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # The highest exponent bit has a copy of the sign. It must be clear, except in NaN.
        shifted = wide << 7
        halves = shifted ^ ((shifted + 0x80) & 0x4000)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def magnitude_code(
    magnitude: tl.tensor, random: tl.tensor, MANTISSA_BITS: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """Round the bits of an in-range magnitude: to nearest if `random` is None, else by it."""
    DROPPED: tl.constexpr = 23 - MANTISSA_BITS
    MIN_NORMAL: tl.constexpr = (128 - BIAS) << 23
    binade = tl.maximum(magnitude & INFINITY_BITS, MIN_NORMAL)
    if random is None:
        anchor = binade + (DROPPED << 23)
        steps = bits(floats(magnitude) + floats(anchor)) - anchor
    else:
        to_fixed_point = floats(((254 << 23) - binade) + (23 << 23))
        noise = (random >> (32 - DROPPED)).to(tl.int32)
        steps = ((floats(magnitude) * to_fixed_point).to(tl.int32) + noise) >> DROPPED
    return steps + ((binade - MIN_NORMAL) >> DROPPED)
