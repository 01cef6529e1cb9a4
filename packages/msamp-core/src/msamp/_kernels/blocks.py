"""The definition of each format, in torch operators: from real values to codes, and back.

Adam gives a weight a full step however small its gradient is, so on the wire a value must survive
beside much larger ones. Where a format `keeps_small`, the sign of a block's scale tells its codes:

| | Positive | Negative |
| --- | --- | --- |
| e4m3 | E4M3 | E5M2, if its nonzero values span over `E4M3_SPAN` |
| int8 | tapered, if it has a zero or spans over `ROTATED_SPAN` | rotated |

A *tapered* code stands for about its fourth power. That is a float whose mantissa has four bits at
the top and loses one with each factor of 16, and whose range is 2**28.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import FORMATS, FP8_FORMATS, INT2, Format
from msamp._kernels import rotation, two_bits
from msamp._kernels.coded import (
    DECODED_CEILING,
    E4M3_SPAN,
    LARGE,
    LARGE_FLOAT16,
    NAN_CODE,
    ROTATED_SPAN,
    SCALE_FLOOR,
    TAPERED_MAX,
    TAPERED_SHIFT,
    Coded,
    for_each_value,
)
from msamp._kernels.seeds import random_bits

_E5M2, _TAPERED = FORMATS["e5m2"], dataclasses.replace(FORMATS["int8"], max=TAPERED_MAX)


class Sum(NamedTuple):
    """Decoded values."""

    real: Tensor
    rotated: Tensor | None = None
    """In a format that rotates: for each block, the sum of its rotated rows."""
    all_rotated: Tensor | None = None
    """The blocks that have no other rows. They are encoded from `rotated`."""


def scale_for(amax: Tensor, format: Format) -> Tensor:
    """Return the scale that maps `amax` to the format's largest value: NaN if it is not finite."""
    # Dividing by a Python number would be a multiplication by its reciprocal on a GPU.
    scale = amax.clamp(max=DECODED_CEILING) / torch.full_like(amax, format.max)
    return scale.clamp(min=SCALE_FLOOR).where(amax.isfinite(), torch.nan)


def power_of_two_above(least: Tensor) -> Tensor:
    """Return the smallest scale that is a power of two and not below `least`, or NaN for NaN."""
    bits = least.clamp(min=SCALE_FLOOR).view(torch.int32)
    return ((bits + 0x007FFFFF) & 0x7F800000).view(torch.float32).where(~least.isnan(), least)


def with_new_scales(
    values: Sum, like: Coded, float16: bool, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the numbers to round, and a float32 scale for each block.

    Args:
        float16: The values will be decoded to that dtype.
        power_of_two: The scales will be rounded to those for an FP8 matmul, which takes E4M3 alone.
    """
    blocks, format = _blocks(values.real, like.span), like.format
    magnitudes = blocks.abs()
    amax = magnitudes.amax(dim=1)
    moderate, scales = amax <= (LARGE_FLOAT16 if float16 else LARGE), scale_for(amax, format)
    if format.rotates:
        least = magnitudes.amin(dim=1)  # The zeros that pad a short last block keep it plain.
        rotates = moderate & (least > 0)
        if format.keeps_small:
            rotates &= amax <= least * ROTATED_SPAN
            scales = scale_for(amax, _TAPERED)
        blocks = rotation.rotate(blocks).where(rotates[:, None], blocks)
        if values.rotated is not None and values.all_rotated is not None:
            blocks = values.rotated.where(values.all_rotated[:, None], blocks)
            rotates |= values.all_rotated
        rotated_scales = scale_for(blocks.abs().amax(dim=1), format)
        return blocks.flatten()[: len(values.real)], _flagged(rotated_scales, rotates, scales)
    if format.keeps_small and not power_of_two:
        least = magnitudes.masked_fill(magnitudes == 0, torch.inf).amin(dim=1)
        scales = _flagged(scale_for(amax, _E5M2), amax > least * E4M3_SPAN, scales)
    if format.scale_dtype == torch.bfloat16:  # Up, so that no value saturates.
        scales = ((scales.view(torch.int32) + moderate.int() * 0xFFFF) & ~0xFFFF).view(
            torch.float32
        )
    return values.real, scales


def write_codes(numbers: Tensor, target: Coded, seed: int | None) -> None:
    """Round with the target's scales. Only FP8 has codes for inf and NaN."""
    format = target.format
    factors = for_each_value(target.scales.float().reciprocal(), target.span, len(numbers))
    scaled = numbers * factors
    magnitude, negative = scaled.abs().nan_to_num(0.0), scaled.signbit() & ~scaled.isnan()
    if format.keeps_small and format.rotates:
        tapered = (magnitude.view(torch.int32) >> 2) + TAPERED_SHIFT
        magnitude = magnitude.where(factors < 0, tapered.view(torch.float32))
    codes = _magnitude_codes(magnitude, format, seed)
    if format.rotates:
        codes = codes.where(~negative, -codes)
    elif format.name in FP8_FORMATS:
        if format.keeps_small:
            codes = _magnitude_codes(magnitude, _E5M2, seed).where(factors < 0, codes)
        codes = codes.masked_fill(numbers.isinf(), format.max_code + 1) | negative * 0x80
        codes = codes.masked_fill(scaled.isnan(), NAN_CODE)
    else:
        pairs = _blocks(codes | negative * 0x8, 2)
        codes = pairs[:, 0] | pairs[:, 1] << 4
    target.codes.copy_(codes & 0xFF)


def sum_rows(source: Coded, weight: float, numel: int) -> Sum:
    """Return `weight` times the sum of the rows, taken in order."""
    codes, scales = torch.atleast_2d(source.codes, source.scales.float())
    if source.format is INT2:
        rows = zip(codes, scales, strict=True)
        return Sum(_total(two_bits.decode(*row, weight)[:numel] for row in rows))
    # The weight goes on the scales, ahead of the sum, so that an average that fits never overflows.
    terms = (
        _numbers(row, source.format, for_each_value(own < 0, source.span, numel))
        * for_each_value(own * weight, source.span, numel)
        for row, own in zip(codes, scales, strict=True)
    )
    if not source.format.rotates:
        return Sum(_total(terms))
    parts, is_rotated = [_blocks(term, source.span) for term in terms], scales[:, :, None] < 0
    # Adding -0.0 changes no bit.
    rotated = _total(row.where(kind, -0.0) for row, kind in zip(parts, is_rotated, strict=True))
    plain = _total(row.where(~kind, -0.0) for row, kind in zip(parts, is_rotated, strict=True))
    real = (rotation.unrotate(rotated) + plain).where(is_rotated.any(0), plain)
    return Sum(real.flatten()[:numel], rotated, is_rotated.all(0)[:, 0])


def _blocks(values: Tensor, length: int) -> Tensor:
    return F.pad(values, (0, -len(values) % length)).view(-1, length)


def _flagged(scales: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """Return the chosen scales with a minus sign, unless they are NaN, and elsewhere `others`."""
    return scales.where(scales.isnan(), -scales).where(chosen, others)


def _total(terms: Iterable[Tensor]) -> Tensor:
    rest = iter(terms)
    total: Tensor = sum(rest, start=next(rest))
    return total


def _numbers(codes: Tensor, format: Format, flagged: Tensor) -> Tensor:
    """Return what a row of codes stands for, before its scales. `flagged`: where those are < 0."""
    if format.code_bits == 8:
        numbers = codes.view(format.dtype).float()
        if not format.keeps_small:
            return numbers
        if not format.rotates:
            return codes.view(_E5M2.dtype).float().where(flagged, numbers)
        powers = (numbers.abs().clamp(min=1).view(torch.int32) - TAPERED_SHIFT) << 2
        return numbers.where(flagged, powers.view(torch.float32) * numbers.sign())
    halves = torch.stack([codes & 0xF, codes >> 4], dim=1).flatten()[: len(flagged)]
    # In E4M3's layout these bits stand for a 64th of their value.
    return ((halves & 8) << 4 | (halves & 7) << 2).view(torch.float8_e4m3fn).float() * 64


def _magnitude_codes(magnitude: Tensor, format: Format, seed: int | None) -> Tensor:
    """Round to nearest even, or up with the probability that makes the mean exact."""
    lowest, fraction_bits = 128 - format.bias, 23 - format.mantissa_bits
    magnitude = magnitude.clamp(max=format.max)
    exponent = (magnitude.view(torch.int32) >> 23).clamp(min=lowest)
    steps = magnitude / ((exponent - format.mantissa_bits) << 23).view(torch.float32)
    if seed is None:
        whole = steps.round().long()
    else:
        noise = random_bits(seed, len(magnitude), magnitude.device) >> (32 - fraction_bits)
        whole = ((steps * 2.0**fraction_bits).long() + noise) >> fraction_bits
    return whole + ((exponent - lowest) << format.mantissa_bits)
