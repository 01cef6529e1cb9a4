"""The `torch` back end: the kernels' definition, which the others match bit for bit.

It runs on any device and never reads a value back to the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, Format, block_count
from msamp._kernels import moments, segments
from msamp._kernels.coded import DECODED_CEILING, NAN_CODE, SCALE_FLOOR, Coded, for_each_value
from msamp._kernels.moments import Factors, Moment
from msamp._kernels.seeds import MASK, advance
from msamp._kernels.segments import (
    AMAX,
    AMAXES,
    BYTES,
    CODED,
    NONE,
    OTHER,
    SOURCE,
    TARGET,
    Column,
    Kernel,
    Operand,
    Stage,
)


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


def power_of_two_above(least: Tensor) -> Tensor:
    """Return the smallest scale that is a power of two and not below `least`, or NaN for NaN."""
    bits = least.clamp(min=SCALE_FLOOR).view(torch.int32)
    return ((bits + 0x007FFFFF) & 0x7F800000).view(torch.float32).where(~least.isnan(), least)


def encode(values: Tensor, target: Coded, seed: int | None, keep_scales: bool) -> None:
    real = values.float()
    if not keep_scales:
        target.scales.copy_(_block_scales(real, target))
    scaled = real * for_each_value(target.scales.reciprocal(), target.span, len(real))
    magnitude = scaled.abs().nan_to_num(0.0).clamp(max=target.format.max)
    if seed is not None:
        magnitude = _round_stochastically(magnitude, target.format, seed)
    codes = magnitude.to(target.format.dtype).view(torch.uint8)
    codes = codes.masked_fill(real.isinf(), target.format.max_code + 1)
    codes |= scaled.signbit().to(torch.uint8) << 7
    target.codes.copy_(codes.masked_fill(scaled.isnan(), NAN_CODE))


def decode(source: Coded, weight: float, target: Tensor) -> None:
    target.copy_(_sum_rows(source, weight))


def bind(tensors: Sequence[Tensor | None], device: torch.device) -> list[Tensor | None]:
    return [None if tensor is None else segments.bytes_of(tensor) for tensor in tensors]


def load_table(table: Column, stage: Stage, device: torch.device) -> Kernel:
    def transcode(tensors: Sequence[Any], scratch: Tensor, seed: int | None) -> None:
        memory = [scratch, *tensors[1:]]
        for segment in table.tolist():
            _transcode(segment, stage, memory, seed)

    return transcode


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


def _transcode(segment: list[int], stage: Stage, memory: list[Tensor], seed: int | None) -> None:
    numel, noise, amax_at, power_of_two = segment[:SOURCE]
    source, target, other = (Operand(*segment[at : at + 4]) for at in (SOURCE, TARGET, OTHER))
    format, block_size = stage.codec.format, stage.codec.block_size

    def view(tensor: int, at: int, length: int, dtype: torch.dtype, rows: int = 1) -> Tensor:
        nbytes = length * dtype.itemsize
        strides = stage.row_bytes if rows > 1 else nbytes, 1
        return memory[tensor][at:].as_strided((rows, nbytes), strides).view(dtype)

    def values(of: Operand, rows: int = 1) -> Tensor:
        dtype = torch.uint8 if of.type < 0 else FLOAT_DTYPES[of.type]
        return view(of.tensor, of.at, numel, dtype, rows)

    def scales(of: Operand, rows: int = 1) -> Tensor:
        return view(of.tensor, of.scales_at, block_count(numel, block_size), torch.float32, rows)

    if source.type == BYTES:
        values(target).copy_(values(source))
        return
    if source.type == CODED:
        rows = Coded(values(source, stage.rows), scales(source, stage.rows), format, block_size)
        real = _sum_rows(rows, stage.weight)
        if stage.differences:
            real = values(target)[0].float() + real
    else:
        real = _average(values(source, stage.rows), stage)
        if stage.differences and other.type != NONE:
            real = real - values(other)[0].float()
    if target.type == AMAX:
        amax = view(AMAXES, amax_at, 1, torch.int32)
        torch.maximum(amax, real.abs().view(torch.int32).max(), out=amax)
    elif target.type != CODED:
        values(target).copy_(real)
    else:
        coded = Coded(values(target)[0], scales(target)[0], format, block_size)
        if block_size is not None:
            new = _block_scales(real, coded)
        elif source.type == CODED:  # The rows' scales bound their sum, alike on every owner.
            new = _average(rows.scales, stage).clamp(SCALE_FLOOR, DECODED_CEILING / format.max)
        else:
            new = scale_for(view(AMAXES, amax_at, 1, torch.float32)[0], format)
        if power_of_two:
            new = power_of_two_above(new * format.max / torch.full_like(new, format.max))
        coded.scales.copy_(new)
        encode(real, coded, advance(seed, noise), keep_scales=True)
        if stage.feedback:
            lost = values(other)[0]
            lost.copy_(lost.float() - (_sum_rows(coded, 1.0) - real) * stage.feedback)


def _average(rows: Tensor, stage: Stage) -> Tensor:
    terms = (row.float() * stage.shrink for row in rows)
    total: Tensor = sum(terms, start=next(terms))
    return total / total.new_full((), stage.divisor)


def _block_scales(real: Tensor, like: Coded) -> Tensor:
    blocks = F.pad(real, (0, -len(real) % like.span)).view(-1, like.span)
    return scale_for(blocks.abs().amax(dim=1), like.format)


def decoded_rows(source: Coded) -> Tensor:
    """Return the float32 values of each row."""
    scales = source.scales.repeat_interleave(source.span, dim=1)[:, : source.codes.shape[1]]
    return source.codes.view(source.format.dtype).float() * scales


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
