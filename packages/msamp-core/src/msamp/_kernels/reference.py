"""The `torch` back end: the kernels' definition, which the others match bit for bit.

It runs on any device and never reads a value back to the host.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import Format, block_count
from msamp._kernels import moments
from msamp._kernels.coded import DECODED_CEILING, NAN_CODE, SCALE_FLOOR, Coded, for_each_value
from msamp._kernels.moments import Factors, Moment
from msamp._kernels.seeds import MASK


def scale_for(amax: Tensor, format: Format) -> Tensor:
    """Return the scale that maps `amax` to the format's largest value: NaN if it is not finite."""
    # Dividing by a Python number would be a multiplication by its reciprocal on a GPU.
    scale = amax.clamp(max=DECODED_CEILING) / torch.full_like(amax, format.max)
    return scale.clamp(min=SCALE_FLOOR).where(amax.isfinite(), torch.nan)


def random_bits(seed: int, count: int, device: torch.device) -> Tensor:
    """Return 32 random bits, as int64, for each of `count` values (the lowbias32 hash)."""
    bits = (torch.arange(count, device=device) + seed) & MASK
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & MASK
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & MASK
    return bits ^ (bits >> 16)


def encode(
    values: Tensor, minus: Tensor | None, target: Coded, seed: int | None, keep_scales: bool
) -> None:
    real = values.float() if minus is None else values.float() - minus.float()
    if not keep_scales:
        blocks = F.pad(real, (0, -len(real) % target.span)).view(-1, target.span)
        target.scales.copy_(scale_for(blocks.abs().amax(dim=1), target.format))
    scaled = real * for_each_value(target.scales.reciprocal(), target.span, len(real))
    magnitude = scaled.abs().nan_to_num(0.0).clamp(max=target.format.max)
    if seed is not None:
        magnitude = _round_stochastically(magnitude, target.format, seed)
    codes = magnitude.to(target.format.dtype).view(torch.uint8)
    codes = codes.masked_fill(real.isinf(), target.format.max_code + 1)
    codes |= scaled.signbit().to(torch.uint8) << 7
    target.codes.copy_(codes.masked_fill(scaled.isnan(), NAN_CODE))


def decode(source: Coded, weight: float, target: Tensor, add: bool) -> None:
    total = _sum_rows(source, weight)
    target.copy_(target.float() + total if add else total)


def recode(source: Coded, weight: float, target: Coded, seed: int | None) -> None:
    encode(_sum_rows(source, weight), None, target, seed, keep_scales=False)


def adam_step(
    parameter: Tensor, gradient: Tensor, exp_avg: Moment, exp_avg_sq: Moment, by: Factors, seed: int
) -> None:
    p, g = parameter.float(), gradient.float()
    if by.l2:
        g = g + p * by.l2
    m = moments.read_first(exp_avg, by.beta1) + g * by.gain1
    v = moments.read_second(exp_avg_sq, by.beta2) + g * by.gain2 * g
    p = p * by.decay - m * by.step_size / (moments.exact_sqrt(v) + by.eps)

    # One hash for each block is enough: adding a constant leaves each value's bits uniform. They
    # serve all three roundings, each of which takes its leading bits from a different place.
    hashes = random_bits(seed, block_count(len(p), moments.BLOCK_SIZE), p.device)
    offsets = torch.arange(moments.BLOCK_SIZE, device=p.device) * 0x9E3779B9
    random = ((hashes[:, None] + offsets) & MASK).view(-1)[: len(p)]
    if parameter.dtype == torch.bfloat16:
        p = moments.dither(p, random & 0xFFFF, dropped_bits=16).where(~p.isnan(), p)
    parameter.copy_(p)
    moments.write_first(exp_avg, m, random)
    moments.write_second(exp_avg_sq, v, random)


def _sum_rows(source: Coded, weight: float) -> Tensor:
    # The weight goes on the scales, ahead of the sum, so that an average that fits never overflows.
    codes, scales = torch.atleast_2d(source.codes, source.scales * weight)
    rows = (
        row.view(source.format.dtype).float() * for_each_value(row_scales, source.span, len(row))
        for row, row_scales in zip(codes, scales, strict=True)
    )
    total: Tensor = sum(rows, start=next(rows))
    return total


def _round_stochastically(magnitude: Tensor, format: Format, seed: int) -> Tensor:
    """Round up to the format's next value with the probability that makes the mean exact."""
    binade = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = binade.clamp(min=2.0 ** (1 - format.bias)) * 2.0**-format.mantissa_bits
    fraction_bits = 23 - format.mantissa_bits
    fixed_point = (magnitude / spacing * 2.0**fraction_bits).long()
    noise = random_bits(seed, len(magnitude), magnitude.device) >> (32 - fraction_bits)
    return ((fixed_point + noise) >> fraction_bits) * spacing
