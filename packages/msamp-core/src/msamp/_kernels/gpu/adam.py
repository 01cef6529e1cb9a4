"""The Adam step. `msamp._kernels.moments` defines how the moments are stored."""

import triton
import triton.language as tl
from torch import Tensor

from msamp._kernels import moments
from msamp._kernels.gpu.launch import launch, memory, signed
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_BITS,
    bits,
    bits_of,
    floats,
    load,
    load_real,
    random_bits,
    store_real,
    widen,
)
from msamp._kernels.moments import Factors, Moment

_BLOCK = tl.constexpr(moments.BLOCK_SIZE)
_BLOCKS = tl.constexpr(8)  # Four arrays are live at once, so a tile is half the codec's.
_FIRST_FLOOR_BITS = tl.constexpr(bits_of(moments.FIRST_SCALE_FLOOR))
_ROOT_FLOOR_BITS = tl.constexpr(bits_of(moments.ROOT_SCALE_FLOOR))
_E4M3_MAX_BITS = tl.constexpr(bits_of(448.0))
_FLOAT16_MAX_BITS = tl.constexpr(bits_of(65504.0))
_FLOAT16_NORMAL_BITS = tl.constexpr(bits_of(2.0**-14))
_TOP_UNIT_BITS = tl.constexpr(bits_of(moments.TOP_UNIT))
_ONE_BITS = tl.constexpr(bits_of(1.0))
_BYTE_ROOT_MIN_BITS = tl.constexpr(bits_of(moments.BYTE_ROOT_MIN))
_BYTE_ROOT_MAX_BITS = tl.constexpr(bits_of(moments.BYTE_ROOT_MAX))
_BYTE_ROOT_DROPPED = tl.constexpr(moments.BYTE_ROOT_DROPPED_BITS)


def adam_step(
    parameter: Tensor, gradient: Tensor, exp_avg: Moment, exp_avg_sq: Moment, by: Factors, seed: int
) -> None:
    factors = {name: float(value) for name, value in by._asdict().items()}
    launch(
        _step,
        triton.cdiv(len(parameter), _BLOCKS.value * _BLOCK.value),
        parameter.device,
        parameter=memory(parameter),
        gradient=memory(gradient),
        first=exp_avg.codes,
        first_scales=exp_avg.scales,
        second=exp_avg_sq.codes,
        second_scales=exp_avg_sq.scales,
        **factors | {"l2": factors["l2"] or None},
        seed=signed(seed),
        numel=len(parameter),
    )


@triton.jit(do_not_specialize=["seed", "numel"])
def _step(
    parameter: tl.tensor,
    gradient: tl.tensor,
    first: tl.tensor,
    first_scales: tl.tensor,
    second: tl.tensor,
    second_scales: tl.tensor,
    l2: tl.tensor,
    beta1: tl.tensor,
    gain1: tl.tensor,
    beta2: tl.tensor,
    gain2: tl.tensor,
    step_size: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    seed: tl.tensor,
    numel: tl.tensor,
) -> None:
    start = tl.program_id(0).to(tl.int64) * _BLOCKS
    blocks = start + tl.arange(0, _BLOCKS)[:, None]
    columns = tl.arange(0, _BLOCK)[None, :]
    at = blocks * _BLOCK + columns
    whole = (start + _BLOCKS) * _BLOCK <= numel
    for MASKED in tl.static_range(2):  # As in the codec.
        if whole != (MASKED == 1):
            mask = at < numel if MASKED else None
            scale_mask = blocks * _BLOCK < numel if MASKED else None
            p, g = load_real(parameter + at, mask), load_real(gradient + at, mask)
            if l2 is not None:
                g += p * l2
            stored = _stored_second(second + at, mask)
            if second_scales is None:
                v = stored * beta2
            else:
                scale = load(second_scales + blocks, scale_mask)
                v = stored * stored * (scale * scale * beta2)
            v += g * gain2 * g
            if first_scales is None:
                m = load(first + at, mask) * beta1
            else:
                m = _stored_first(first + at, mask) * floats(_unit(stored, second_scales))
                m *= load(first_scales + blocks, scale_mask) * beta1
            m += g * gain1
            if MASKED:  # A NaN scale reaches the lanes past the end too.
                m, v = tl.where(mask, m, 0.0), tl.where(mask, v, 0.0)
            root = tl.sqrt_rn(v)
            p = p * decay - tl.div_rn(m * step_size, root + eps)

            random = random_bits(seed, blocks) + columns.to(tl.uint32) * 0x9E3779B9
            store_real(parameter + at, _dither_weights(p, random, parameter), mask)
            if second_scales is None:
                tl.store(second + at, v, mask)
                stored = v
            else:
                stored = _write_root(
                    second + at, second_scales + blocks, root, random, mask, scale_mask
                )
            if first_scales is None:
                tl.store(first + at, m, mask)
            else:
                ratio = m * floats(-_unit(stored, second_scales) + (254 << 23))
                _write_first(first + at, first_scales + blocks, ratio, random, mask, scale_mask)


@triton.jit
def _stored_first(codes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if codes.dtype.element_ty == tl.uint8:
        stored = widen(load(codes, mask), 3)
    else:
        stored = load_real(codes, mask)
    return stored


@triton.jit
def _stored_second(codes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if codes.dtype.element_ty == tl.uint8:
        code = load(codes, mask).to(tl.int32)
        stored = floats(tl.where(code != 0, (code << _BYTE_ROOT_DROPPED) + _ONE_BITS, 0))
    else:
        stored = load_real(codes, mask)
    return stored


@triton.jit
def _unit(second: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Return the bits of the first moment's unit, from the second as it is stored."""
    if scales is None:
        own = bits(second) & MAGNITUDE_BITS
        top = tl.max(own, axis=1, keep_dims=True)
        own = tl.where(own != 0, own, tl.where(top != 0, top, _ONE_BITS))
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
) -> tl.tensor:
    """Store each block's power-of-two scale, and return the bits of real / scale."""
    amax = tl.max(bits(real) & MAGNITUDE_BITS, axis=1, keep_dims=True)
    finite = amax < INFINITY_BITS
    # Subtracting bit patterns divides, and adding a full mantissa rounds the exponent up.
    exponent = (amax - TOP_BITS + 0x7FFFFF) >> 23
    scale = tl.maximum((exponent + 127), FLOOR_BITS >> 23) << 23
    tl.store(scales, floats(tl.where(finite, scale, NAN_BITS)), scale_mask)
    return tl.where(finite, bits(real * floats((254 << 23) - scale)), 0)


@triton.jit
def _dither(values: tl.tensor, noise: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    return (values + noise.to(tl.int32)) >> DROPPED << DROPPED
