"""The operands of the Adam kernel, and the definition of how its moments are stored.

A low-bit moment has one power-of-two scale for each `BLOCK_SIZE` values. So reading is exact,
and writing what was read changes no value, so a checkpoint of real values resumes to the bit.

Both moments are rounded stochastically: rounded to nearest, a decay of less than half a step would
be undone every time. Where a block's range runs out, both err towards a smaller update:

- The first moment is E4M3 or float16, and its subnormals are rounded toward zero. It is stored
  divided by its *unit*: the power of two just below the stored root of its own second moment. That
  ratio is about the size of the weight's update, however large its neighbours' gradients are.
- The second is stored as its square root, which doubles the range that float16 covers. A root that
  is not zero is at least the smallest normal number.
- In one byte, that root has no sign and no subnormals: EEEE.MMMM stands for 2**E * (1 + M / 16),
  except that the code 0 stands for zero.

In four bits, two codes share a byte of the dtype `NIBBLES`, with the first in its low half:

- The first moment's ratio is a whole number from -7 to 7. Its scale is no power of two, which would
  waste a bit: it has 16 bits, and makes the block's largest ratio 7, so rewriting is still exact.
- The second is zero, or a power of two up to 2**14 times its scale. It is not a root, since so
  coarse a rounding is unbiased only in what it rounds. The scale is a power of four, so that a new
  one changes all units alike.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import FORMATS, block_count
from msamp._kernels.coded import for_each_value

BLOCK_SIZE, NIBBLES = 128, torch.int8
FIRST_DTYPES = (torch.uint8, torch.float16, torch.float32, NIBBLES)
SECOND_DTYPES = (torch.float16, torch.float32, torch.uint8, NIBBLES)

# The smallest scales. They keep a decoded value, and a root's square, among float32's normals.
FIRST_SCALE_FLOOR = 2.0**-100
ROOT_SCALE_FLOOR = 2.0**-46

_REAL_DTYPES = {torch.uint8: FORMATS["e4m3"].dtype, torch.float16: torch.float16}
_DROPPED_BITS = {torch.uint8: 20, torch.float16: 13}  # Of float32's mantissa.

BYTE_ROOT_MIN, BYTE_ROOT_MAX, BYTE_ROOT_DROPPED_BITS = 1.0625, 63488.0, 19
_ONE_BITS, _EXPONENT_BITS = 0x3F800000, 0x7F800000
TOP_UNIT, TOP_POWER, TOP_RATIO = 2.0**15, 2.0**14, 7.0


class Moment(NamedTuple):
    """Flat codes with a float32 scale for each block, or float32 values with no scales."""

    codes: Tensor
    scales: Tensor | None


class Factors(NamedTuple):
    """The numbers of one step. The kernels round each to float32, and compute:

    g += p * l2                       (only if l2 is not zero)
    m = m * beta1 + g * gain1
    v = v * beta2 + g * gain2 * g
    p = p * decay - m * step_size / (sqrt(v) + eps)

    With AMSGrad that root is of the largest v so far, which is kept in bfloat16, rounded up.
    """

    l2: Any
    beta1: Any
    gain1: Any
    beta2: Any
    gain2: Any
    step_size: Any
    eps: Any
    decay: Any


def code_count(numel: int, dtype: torch.dtype) -> int:
    return (numel + 1) // 2 if dtype == NIBBLES else numel


def zeros(numel: int, dtype: torch.dtype, device: torch.device) -> Moment:
    """Allocate a moment that is zero."""
    codes = torch.zeros(code_count(numel, dtype), dtype=dtype, device=device)
    if dtype == torch.float32:
        return Moment(codes, None)
    return Moment(codes, codes.new_ones(block_count(numel, BLOCK_SIZE), dtype=torch.float32))


def read_first(moment: Moment, second: Moment | None, numel: int, factor: Any = 1.0) -> Tensor:
    """Return the first moment, as `read_second` does `second`. None: it was stored with no unit."""
    codes, scales = moment
    if scales is None:
        return codes * factor  # type: ignore[no-any-return]
    if codes.dtype == NIBBLES:
        stored = ((_unpacked(codes, numel) ^ 8) - 8).float()
    else:
        stored = codes.view(_REAL_DTYPES[codes.dtype]).float()
    if second is not None:
        stored = stored * _units(second, numel)
    return stored * for_each_value(scales * factor, BLOCK_SIZE, numel)


def read_second(moment: Moment, numel: int, factor: Any = 1.0) -> Tensor:
    """Return the second moment times `factor`, as a new float32 tensor."""
    codes, scales = moment
    if scales is None:
        return codes * factor  # type: ignore[no-any-return]
    if codes.dtype == NIBBLES:
        return _powers(codes, numel) * for_each_value(scales * factor, BLOCK_SIZE, numel)
    root = _roots(codes)
    return root * root * for_each_value(scales * scales * factor, BLOCK_SIZE, numel)


def write_first(moment: Moment, second: Moment, real: Tensor, random: Tensor | None = None) -> None:
    """Store the first moment, as `write_second` has stored `second`."""
    codes, scales = moment
    if scales is None:
        codes.copy_(real)
        return
    ratios = real / _units(second, len(real))
    if codes.dtype == NIBBLES:
        amax = _amaxes(ratios)
        least = dither(amax / torch.full_like(amax, TOP_RATIO), 0, 8).clamp(min=FIRST_SCALE_FLOOR)
        scales.copy_(least.where(amax.isfinite(), torch.nan))
        factors = for_each_value(torch.full_like(scales, 256) / scales, BLOCK_SIZE, len(real))
        fixed = (ratios * factors).nan_to_num(0.0).round().int()
        _pack(fixed + (128 if random is None else random & 0xFF) >> 8, codes)
        return
    dtype, dropped = _REAL_DTYPES[codes.dtype], _DROPPED_BITS[codes.dtype]
    scaled = _rescale(ratios, scales, torch.finfo(dtype).max, FIRST_SCALE_FLOOR)
    noise = 1 << (dropped - 1) if random is None else random & ((1 << dropped) - 1)
    spacing = torch.finfo(dtype).smallest_normal * 2.0 ** (dropped - 23)  # Of the subnormals.
    rounded = (dither(scaled, noise, dropped) / spacing).trunc() * spacing
    codes.copy_(rounded.to(dtype).view(codes.dtype))


def write_second(moment: Moment, real: Tensor, random: Tensor | None = None) -> None:
    """Store float32 values, with 32 random bits for each, or to nearest without."""
    codes, scales = moment
    if scales is None:
        codes.copy_(real)
        return
    if codes.dtype == NIBBLES:
        scaled = _rescale(real, scales, TOP_POWER, FIRST_SCALE_FLOOR, even=True)
        power = dither(scaled.clamp(min=1), 1 << 22 if random is None else random >> 9, 23)
        _pack(((power.view(torch.int32) >> 23) - 126) * (scaled != 0), codes)
        return
    in_a_byte, half = codes.dtype == torch.uint8, torch.finfo(torch.float16)
    least, top = (BYTE_ROOT_MIN, BYTE_ROOT_MAX) if in_a_byte else (half.smallest_normal, half.max)
    dropped = BYTE_ROOT_DROPPED_BITS if in_a_byte else _DROPPED_BITS[torch.float16]
    # No root is so small beside its block's largest that scaling makes it zero.
    scaled = _rescale(exact_sqrt(real), scales, top, ROOT_SCALE_FLOOR)
    noise = 1 << (dropped - 1) if random is None else random >> (32 - dropped)
    rounded = dither(scaled.clamp(min=least), noise, dropped)
    if in_a_byte:
        rounded = (rounded.view(torch.int32) - _ONE_BITS) >> dropped
    codes.copy_(rounded.where(scaled != 0, scaled))


def dither(values: Tensor, noise: Tensor | int, dropped_bits: int) -> Tensor:
    """Add `noise` to the lowest bits of float32 values, then clear those bits."""
    bits = (values.view(torch.int32) + noise) & -(1 << dropped_bits)
    return bits.to(torch.int32).view(torch.float32)


def raise_peak(most: Tensor, root: Tensor) -> Tensor:
    """Raise AMSGrad's largest second moment to `root` squared, and return the root of that."""
    peak = torch.maximum(most.float().abs(), root * root)
    most.copy_(dither(peak, 0xFFFF, 16).where(~peak.isnan(), peak))
    return exact_sqrt(peak)


def dither_weights(values: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    """Round float32 values stochastically to those that `dtype` has."""
    if dtype == torch.float32:
        return values
    if dtype == torch.bfloat16:
        return dither(values, random & 0xFFFF, 16).where(~values.isnan(), values)
    # Subnormals have the spacing of the lowest normal numbers, so they are rounded among those.
    normal = torch.finfo(dtype).smallest_normal
    lift = (values.abs() < normal) * normal
    rounded = dither(values.abs() + lift, random & 0x1FFF, 13) - lift
    return rounded.copysign(values).where(~values.isnan(), values)


def exact_sqrt(values: Tensor) -> Tensor:
    """Return correctly rounded square roots, which torch's float32 kernels do not promise."""
    return values.double().sqrt().float()


def _roots(codes: Tensor) -> Tensor:
    if codes.dtype != torch.uint8:
        return codes.float()
    bits = (codes.int() << BYTE_ROOT_DROPPED_BITS) + _ONE_BITS
    return bits.view(torch.float32).where(codes != 0, 0.0)


def _unpacked(codes: Tensor, numel: int) -> Tensor:
    return torch.stack([codes & 15, codes >> 4 & 15], dim=1).flatten()[:numel].int()


def _pack(numbers: Tensor, codes: Tensor) -> None:
    low, high = F.pad(numbers & 15, (0, len(numbers) % 2)).view(-1, 2).unbind(1)
    codes.view(torch.uint8).copy_(low | high << 4)


def _powers(codes: Tensor, numel: int) -> Tensor:
    exponents = _unpacked(codes, numel)
    return ((exponents + 126 << 23) * (exponents != 0)).view(torch.float32)


def _amaxes(real: Tensor) -> Tensor:
    return F.pad(real, (0, -len(real) % BLOCK_SIZE)).view(-1, BLOCK_SIZE).abs().amax(dim=1)


def _units(second: Moment, numel: int) -> Tensor:
    """The scales of the roots are left out, since a block's first moments have a scale too.

    Where the second moment is zero, as after a reset, the unit is that of the block's top.
    """
    codes, scales = second
    if scales is None:  # Halving the bits halves the exponent.
        own = codes.abs().view(torch.int32)
        top = F.pad(own, (0, -len(own) % BLOCK_SIZE)).view(-1, BLOCK_SIZE).amax(dim=1)
        top = for_each_value(top.masked_fill(top == 0, _ONE_BITS), BLOCK_SIZE, len(own))
        bits = (own.where(own != 0, top) >> 1) + (_ONE_BITS >> 1)
    elif codes.dtype == NIBBLES:
        own = _powers(codes, numel)
        bits = (own.where(own != 0, TOP_POWER).view(torch.int32) >> 1) + (_ONE_BITS >> 1)
    else:
        bits = _roots(codes).masked_fill(codes == 0, TOP_UNIT).view(torch.int32)
    return (bits & _EXPONENT_BITS).view(torch.float32)


def _rescale(real: Tensor, scales: Tensor, top: float, floor: float, even: bool = False) -> Tensor:
    """Give each block the smallest scale under which it is within `top`, and return real / scale.

    A block with inf or NaN gets a NaN scale, and zeros.
    """
    numel, amax = len(real), _amaxes(real)
    mantissa, exponent = torch.frexp(amax.clamp(min=top * floor))
    top_mantissa, top_exponent = math.frexp(top)
    exponent = exponent - top_exponent + (mantissa > top_mantissa)
    scales.copy_(
        ((exponent + 127 | even) << 23).view(torch.float32).where(amax.isfinite(), torch.nan)
    )
    return (real / for_each_value(scales, BLOCK_SIZE, numel)).nan_to_num(0.0)
