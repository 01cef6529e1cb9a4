"""The Adam step. `msamp._kernels.moments` defines how the moments are stored."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl

from msamp._kernels import moments
from msamp._kernels.adam import Kind, Launch
from msamp._kernels.gpu.launch import launch, upload
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_BITS,
    bits,
    bits_of,
    block_amaxes,
    floats,
    load,
    load_real,
    nearest_whole,
    random_bits,
    store_real,
    widen,
)
from msamp._kernels.segments import Column

_BLOCK = tl.constexpr(moments.BLOCK_SIZE)
_BLOCKS = tl.constexpr(8)  # Four arrays are live at once, so a tile is half the codec's.
_FIRST_FLOOR_BITS = tl.constexpr(bits_of(moments.FIRST_SCALE_FLOOR))
_ROOT_FLOOR_BITS = tl.constexpr(bits_of(moments.ROOT_SCALE_FLOOR))
_E4M3_MAX_BITS = tl.constexpr(bits_of(448.0))
_FLOAT16_MAX_BITS = tl.constexpr(bits_of(65504.0))
_FLOAT16_NORMAL_BITS = tl.constexpr(bits_of(2.0**-14))
_TOP_UNIT_BITS = tl.constexpr(bits_of(moments.TOP_UNIT))
_TOP_POWER_BITS = tl.constexpr(bits_of(moments.TOP_POWER))
_ONE_BITS = tl.constexpr(bits_of(1.0))
_BYTE_ROOT_MIN_BITS = tl.constexpr(bits_of(moments.BYTE_ROOT_MIN))
_BYTE_ROOT_MAX_BITS = tl.constexpr(bits_of(moments.BYTE_ROOT_MAX))
_BYTE_ROOT_DROPPED = tl.constexpr(moments.BYTE_ROOT_DROPPED_BITS)


_ELEMENTS = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.int16,
    torch.float16: tl.float16,
    torch.uint8: tl.uint8,
    moments.NIBBLES: tl.int8,
}


def load_adam(table: Column, kind: Kind) -> Launch:
    device, *dtypes, has_peak = kind
    tiles = -(-table[:, 0] // (_BLOCKS.value * _BLOCK.value))
    start = functools.partial(
        launch,
        _step,
        int(tiles.sum()),
        device,
        table=upload(np.column_stack([table, np.cumsum(tiles) - tiles]), device),
        tensors=len(table),
        HALVINGS=len(table).bit_length(),
        HAS_PEAK=has_peak,
        **{name: _ELEMENTS[dtype] for name, dtype in zip("PGMS", dtypes, strict=True)},
    )
    return lambda slots, due: start(due=due)


@triton.jit(do_not_specialize=["tensors"])
def _step(
    table: tl.tensor,
    due: tl.tensor,
    tensors: tl.tensor,
    HALVINGS: tl.constexpr,
    HAS_PEAK: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    M: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The table's last column has each tensor's first tile, and each program searches that."""
    tile, index = tl.program_id(0).to(tl.int64), tl.zeros((), tl.int64)
    for HALVING in tl.static_range(HALVINGS):
        later = tl.minimum(index + 2 ** (HALVINGS - 1 - HALVING), tensors - 1)
        index = tl.where(tl.load(table + 8 * later + 7) <= tile, later, index)
    row, now = table + 8 * index, due + 6 * index
    start = (tile - tl.load(row + 7)) * _BLOCKS
    addresses = tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 4) | tl.load(row + 6)
    wide = ((start + _BLOCKS) * _BLOCK <= tl.load(row)) & ((addresses | tl.load(now)) % 16 == 0)
    for WIDE in tl.static_range(2):  # As in the codec.
        if wide == (WIDE == 1):
            _step_tile(row, now, start, WIDE, HAS_PEAK, P, G, M, S)


@triton.jit
def _pointer(address: tl.tensor, ELEMENT: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(ELEMENT))
    return tl.multiple_of(pointer, 16) if ALIGNED else pointer


@triton.jit
def _step_tile(
    row: tl.tensor,
    now: tl.tensor,
    start: tl.tensor,
    WIDE: tl.constexpr,
    HAS_PEAK: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    M: tl.constexpr,
    S: tl.constexpr,
) -> None:
    numel, by = tl.load(row), (now + 2).to(tl.pointer_type(tl.float32))
    blocks, columns = start + tl.arange(0, _BLOCKS)[:, None], tl.arange(0, _BLOCK)[None, :]
    at, pair_at = blocks * _BLOCK + columns, blocks * 64 + tl.arange(0, 64)[None, :]
    mask = None if WIDE else at < numel
    pair_mask = None if WIDE else 2 * pair_at < numel
    scale_mask = None if WIDE else blocks * _BLOCK < numel
    first_mask = pair_mask if tl.int8 == M else mask
    second_mask = pair_mask if tl.int8 == S else mask
    parameter = _pointer(row + 1, P, WIDE) + at
    first = _pointer(row + 2, M, WIDE) + (pair_at if tl.int8 == M else at)
    second = _pointer(row + 4, S, WIDE) + (pair_at if tl.int8 == S else at)
    first_scales = _pointer(row + 3, tl.float32, False) + blocks
    second_scales = _pointer(row + 5, tl.float32, False) + blocks

    p, g = load_real(parameter, mask), load_real(_pointer(now, G, WIDE) + at, mask)
    l2, beta1, beta2 = tl.load(by), tl.load(by + 1), tl.load(by + 3)
    g = tl.where(l2 != 0, g + p * l2, g)
    stored = _stored_second(second, second_mask)
    if tl.float32 == S:
        v = stored * beta2
    elif tl.int8 == S:
        v = stored * (load(second_scales, scale_mask) * beta2)
    else:
        scale = load(second_scales, scale_mask)
        v = stored * stored * (scale * scale * beta2)
    v += g * tl.load(by + 4) * g
    if tl.float32 == M:
        m = load(first, mask) * beta1
    else:
        m = _stored_first(first, first_mask) * floats(_unit(stored, S))
        m *= load(first_scales, scale_mask) * beta1
    m += g * tl.load(by + 2)
    if not WIDE:  # A NaN scale reaches the lanes past the end too.
        m, v = tl.where(mask, m, 0.0), tl.where(mask, v, 0.0)
    root = tl.sqrt_rn(v)
    divisor = root
    if HAS_PEAK:
        most = _pointer(row + 6, tl.int16, WIDE) + at
        peak = tl.maximum(
            bits(root * root) & MAGNITUDE_BITS, bits(load_real(most, mask)) & MAGNITUDE_BITS
        )
        peak = tl.minimum(peak, NAN_BITS)
        tl.store(most, (peak + 0xFFFF >> 16).to(tl.int16), mask)
        divisor = tl.sqrt_rn(floats(peak))
    p = p * tl.load(by + 7) - tl.div_rn(m * tl.load(by + 5), divisor + tl.load(by + 6))

    seed = random_bits(random_bits(0, tl.load(now + 1)).to(tl.int64), numel).to(tl.int64)
    random = random_bits(seed, blocks) + columns.to(tl.uint32) * 0x9E3779B9
    store_real(parameter, _dither_weights(p, random, parameter), mask)
    if tl.float32 == S:
        tl.store(second, v, mask)
        stored = v
    elif tl.int8 == S:
        scaled = _rescale(v, second_scales, scale_mask, _TOP_POWER_BITS, _FIRST_FLOOR_BITS, 1)
        power = tl.where(scaled != 0, _dither(tl.maximum(scaled, _ONE_BITS), random >> 9, 23), 0)
        _store_nibbles(second, tl.maximum((power >> 23) - 126, 0), pair_mask)
        stored = floats(power)
    else:
        stored = _write_root(second, second_scales, root, random, mask, scale_mask)
    if tl.float32 == M:
        tl.store(first, m, mask)
    else:
        ratio = m * floats(-_unit(stored, S) + (254 << 23))
        if tl.int8 == M:
            _write_sevenths(first, first_scales, ratio, random, pair_mask, scale_mask)
        else:
            _write_first(first, first_scales, ratio, random, mask, scale_mask)


@triton.jit
def _load_nibbles(codes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pairs = load(codes, mask).to(tl.int32)
    return tl.interleave(pairs & 15, pairs >> 4 & 15)


@triton.jit
def _store_nibbles(codes: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> None:
    low, high = tl.split(tl.reshape(numbers & 15, (_BLOCKS, 64, 2)))
    tl.store(codes, (low | high << 4).to(tl.int8), mask)


@triton.jit
def _write_sevenths(
    codes: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    random: tl.tensor,
    mask: tl.tensor,
    scale_mask: tl.tensor,
) -> None:
    amax = block_amaxes(real)
    least = bits(tl.div_rn(floats(amax), tl.full(amax.shape, 7.0, tl.float32))) & ~0xFF
    scale = floats(tl.where(amax < INFINITY_BITS, tl.maximum(least, _FIRST_FLOOR_BITS), NAN_BITS))
    tl.store(scales, scale, scale_mask)
    fixed = nearest_whole(real * tl.div_rn(tl.full(amax.shape, 256.0, tl.float32), scale))
    whole = fixed + (random & 0xFF).to(tl.int32) >> 8
    _store_nibbles(codes, tl.where(amax < INFINITY_BITS, whole, 0), mask)


@triton.jit
def _stored_first(codes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if codes.dtype.element_ty == tl.uint8:
        stored = widen(load(codes, mask), 3)
    elif codes.dtype.element_ty == tl.int8:
        stored = ((_load_nibbles(codes, mask) ^ 8) - 8).to(tl.float32)
    else:
        stored = load_real(codes, mask)
    return stored


@triton.jit
def _stored_second(codes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if codes.dtype.element_ty == tl.uint8:
        code = load(codes, mask).to(tl.int32)
        stored = floats(tl.where(code != 0, (code << _BYTE_ROOT_DROPPED) + _ONE_BITS, 0))
    elif codes.dtype.element_ty == tl.int8:
        code = _load_nibbles(codes, mask)
        stored = floats(tl.where(code != 0, code + 126 << 23, 0))
    else:
        stored = load_real(codes, mask)
    return stored


@triton.jit
def _unit(second: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return the bits of the first moment's unit, from the second as it is stored."""
    if tl.float32 == S or tl.int8 == S:
        own = bits(second) & MAGNITUDE_BITS
        top = tl.max(own, axis=1, keep_dims=True)
        own = tl.where(
            own != 0, own, _TOP_POWER_BITS if tl.int8 == S else tl.where(top != 0, top, _ONE_BITS)
        )
        unit = ((own >> 1) + (_ONE_BITS >> 1)) & INFINITY_BITS
    else:
        unit = tl.where(second == 0, _TOP_UNIT_BITS, bits(second) & INFINITY_BITS)
    return unit


@triton.jit
def _dither_weights(values: tl.tensor, random: tl.tensor, to: tl.tensor) -> tl.tensor:
    rounded = values
    if to.dtype.element_ty == tl.int16:
        rounded = floats(_dither(bits(values), random & 0xFFFF, 16))
    elif to.dtype.element_ty == tl.float16:
        magnitude = bits(values) & MAGNITUDE_BITS
        lift = floats(tl.where(magnitude < _FLOAT16_NORMAL_BITS, _FLOAT16_NORMAL_BITS, 0))
        rounded = floats(_dither(bits(floats(magnitude) + lift), random & 0x1FFF, 13)) - lift
        rounded = floats(bits(rounded) | (bits(values) ^ magnitude))
    return tl.where(values == values, rounded, values)


@triton.jit
def _write_first(
    codes: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    random: tl.tensor,
    mask: tl.tensor,
    scale_mask: tl.tensor,
) -> None:
    FP8: tl.constexpr = codes.dtype.element_ty == tl.uint8
    DROPPED: tl.constexpr = 20 if FP8 else 13
    BIAS: tl.constexpr = 7 if FP8 else 15
    TOP_BITS: tl.constexpr = _E4M3_MAX_BITS if FP8 else _FLOAT16_MAX_BITS
    scaled = _rescale(real, scales, scale_mask, TOP_BITS, _FIRST_FLOOR_BITS)
    magnitude = _dither(scaled & MAGNITUDE_BITS, random & ((1 << DROPPED) - 1), DROPPED)
    # Converting to an integer rounds toward zero, as subnormals must be.
    subnormal = (floats(magnitude) * (1.0 * (1 << (22 - DROPPED + BIAS)))).to(tl.int32)
    normal = (magnitude - ((127 - BIAS) << 23)) >> DROPPED
    code = tl.where(magnitude < (128 - BIAS) << 23, subnormal, normal)
    if FP8:
        tl.store(codes, (code | ((scaled >> 24) & 0x80)).to(tl.uint8), mask)
    else:
        halves = (code | ((scaled >> 16) & 0x8000)).to(tl.uint16)
        tl.store(codes, halves.to(tl.float16, bitcast=True), mask)


@triton.jit
def _write_root(
    codes: tl.tensor,
    scales: tl.tensor,
    root: tl.tensor,
    random: tl.tensor,
    mask: tl.tensor,
    scale_mask: tl.tensor,
) -> tl.tensor:
    """Return the roots as they are stored."""
    BYTE: tl.constexpr = codes.dtype.element_ty == tl.uint8
    DROPPED: tl.constexpr = _BYTE_ROOT_DROPPED if BYTE else 13
    LEAST_BITS: tl.constexpr = _BYTE_ROOT_MIN_BITS if BYTE else _FLOAT16_NORMAL_BITS
    TOP_BITS: tl.constexpr = _BYTE_ROOT_MAX_BITS if BYTE else _FLOAT16_MAX_BITS
    scaled = _rescale(root, scales, scale_mask, TOP_BITS, _ROOT_FLOOR_BITS)
    rounded = _dither(tl.maximum(scaled, LEAST_BITS), random >> (32 - DROPPED), DROPPED)
    stored = tl.where(floats(scaled) != 0, rounded, 0)
    if BYTE:
        tl.store(codes, (tl.maximum(stored - _ONE_BITS, 0) >> DROPPED).to(tl.uint8), mask)
    else:
        tl.store(codes, floats(stored).to(tl.float16), mask)
    return floats(stored)


@triton.jit
def _rescale(
    real: tl.tensor,
    scales: tl.tensor,
    scale_mask: tl.tensor,
    TOP_BITS: tl.constexpr,
    FLOOR_BITS: tl.constexpr,
    EVEN: tl.constexpr = 0,
) -> tl.tensor:
    """Store each block's power-of-two scale, and return the bits of real / scale."""
    amax = block_amaxes(real)
    finite = amax < INFINITY_BITS
    # Subtracting bit patterns divides, and adding a full mantissa rounds the exponent up.
    exponent = (amax - TOP_BITS + 0x7FFFFF) >> 23
    scale = (tl.maximum(exponent + 127, FLOOR_BITS >> 23) | EVEN) << 23
    tl.store(scales, floats(tl.where(finite, scale, NAN_BITS)), scale_mask)
    return tl.where(finite, bits(real * floats((254 << 23) - scale)), 0)


@triton.jit
def _dither(values: tl.tensor, noise: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    return (values + noise.to(tl.int32)) >> DROPPED << DROPPED
