"""The `torch` back end: the kernels' definition, which the others match bit for bit.

It runs on any device and never reads a value back to the host.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, INT2, Codec, block_count
from msamp._kernels import blocks, moments, residuals, segments, two_bits
from msamp._kernels.adam import Kind, Launch, Slot
from msamp._kernels.blocks import Sum, power_of_two_above, scale_for
from msamp._kernels.coded import DECODED_CEILING, SCALE_FLOOR, Coded
from msamp._kernels.moments import Factors
from msamp._kernels.seeds import MASK, advance, hashed, random_bits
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


def encode(values: Tensor, target: Coded, seed: int | None, keep_scales: bool) -> None:
    numbers = values.float()
    if target.format is INT2:
        two_bits.encode(numbers, target, seed, values.dtype == torch.float16, fits=False)
        return
    if not keep_scales:
        numbers, scales = blocks.with_new_scales(
            Sum(numbers), target, values.dtype == torch.float16
        )
        target.scales.copy_(scales)
    blocks.write_codes(numbers, target, seed)


def decode(source: Coded, weight: float, target: Tensor) -> None:
    target.copy_(blocks.sum_rows(source, weight, len(target)).real)


def bind(tensors: Sequence[Tensor | None], device: torch.device) -> list[Tensor | None]:
    return [None if tensor is None else segments.bytes_of(tensor) for tensor in tensors]


def load_table(table: Column, stage: Stage, device: torch.device) -> Kernel:
    def transcode(tensors: Sequence[Any], scratch: Tensor, seed: int | None) -> None:
        memory = [scratch, *tensors[1:]]
        for segment in table.tolist():
            for row in _rows(segment, stage.codec):
                _transcode(row, stage, memory, seed)

    return transcode


def load_adam(table: Column, kind: Kind) -> Launch:
    def step(slots: Sequence[Slot], due: Tensor) -> None:
        for slot, row in zip(slots, due, strict=True):
            seed = hashed(hashed(row[1]) + slot[0].numel())
            _adam_step(slot, Factors(*row[2:].view(torch.float32)), seed)

    return step


def _adam_step(slot: Slot, by: Factors, seed: Any) -> None:
    parameter, gradient, exp_avg, exp_avg_sq, most = slot
    parameter = parameter.detach().view(-1)
    p, g = parameter.float(), gradient.detach().view(-1).float()
    g = (g + p * by.l2).where(by.l2 != 0, g)
    m = moments.read_first(exp_avg, exp_avg_sq, len(p), by.beta1) + g * by.gain1
    v = moments.read_second(exp_avg_sq, len(p), by.beta2) + g * by.gain2 * g
    root = moments.exact_sqrt(v)
    root = root if most is None else moments.raise_peak(most.view(-1), root)
    p = p * by.decay - m * by.step_size / (root + by.eps)

    # One hash for each block is enough: adding a constant leaves each value's bits uniform. They
    # serve all three roundings, each of which takes its leading bits from a different place.
    hashes = random_bits(seed, block_count(len(p), moments.BLOCK_SIZE), p.device)
    offsets = torch.arange(moments.BLOCK_SIZE, device=p.device) * 0x9E3779B9
    random = ((hashes[:, None] + offsets) & MASK).view(-1)[: len(p)]
    parameter.copy_(moments.dither_weights(p, parameter.dtype, random))
    moments.write_second(exp_avg_sq, v, random)
    moments.write_first(exp_avg, exp_avg_sq, m, random)


def _rows(segment: list[int], codec: Codec) -> Iterator[list[int]]:
    """Yield a segment for each row, or the segment itself."""
    numel, noise, *flags = segment[:SOURCE]
    operands = [Operand(*segment[at : at + 4]) for at in (SOURCE, TARGET, OTHER)]
    width = codec.width if codec.width and operands[0].type != BYTES else max(numel, 1)
    for first in range(0, numel, width):
        row = [min(width, numel - first), noise + first, *flags]
        for tensor, at, type, scales_at in operands:
            nbytes = first * FLOAT_DTYPES[type].itemsize if type >= 0 else codec.codes_nbytes(first)
            row += tensor, at + nbytes, type, scales_at + codec.scales_before(first)
        yield row


def _transcode(segment: list[int], stage: Stage, memory: list[Tensor], seed: int | None) -> None:
    numel, noise, amax_at, power_of_two, float16, feeds = segment[:SOURCE]
    source, target, other = (Operand(*segment[at : at + 4]) for at in (SOURCE, TARGET, OTHER))
    format, block_size = stage.codec.format, stage.codec.block_size

    def view(tensor: int, at: int, length: int, dtype: torch.dtype, rows: int = 1) -> Tensor:
        nbytes = length * dtype.itemsize
        strides = stage.row_bytes if rows > 1 else nbytes, 1
        return memory[tensor][at:].as_strided((rows, nbytes), strides).view(dtype)

    def values(of: Operand, rows: int = 1) -> Tensor:
        dtype = torch.uint8 if of.type < 0 else FLOAT_DTYPES[of.type]
        return view(of.tensor, of.at, numel, dtype, rows)

    def payloads(of: Operand, rows: int = 1) -> tuple[Tensor, Tensor]:
        codes = view(of.tensor, of.at, stage.codec.codes_nbytes(numel), torch.uint8, rows)
        count = block_count(numel, block_size)
        return codes, view(of.tensor, of.scales_at, count, format.scale_dtype, rows)

    if source.type == BYTES:
        values(target).copy_(values(source))
        return
    if source.type == CODED:
        rows = Coded(*payloads(source, stage.rows), format, block_size)
        summed = blocks.sum_rows(rows, stage.weight, numel)
        real = summed.real
        if stage.differences:
            real = values(target)[0].float() + real
    else:
        real = _average(values(source, stage.rows), stage)
        if stage.differences and other.type != NONE:
            real = real - values(other)[0].float()
        summed = Sum(real)

    def encode(summed: Sum, fits: bool) -> Coded:
        codes, scales = payloads(target)
        coded, numbers = Coded(codes[0], scales[0], format, block_size), summed.real
        if format is INT2:
            two_bits.encode(numbers, coded, advance(seed or 0, noise), bool(float16), fits)
            return coded
        if block_size is not None:
            numbers, new = blocks.with_new_scales(summed, coded, bool(float16), bool(power_of_two))
        elif source.type == CODED:  # The rows' scales bound their sum, alike on every owner.
            new = _average(rows.scales, stage).clamp(SCALE_FLOOR, DECODED_CEILING / format.max)
        else:
            new = scale_for(view(AMAXES, amax_at, 1, torch.float32)[0], format)
        if power_of_two:
            new = power_of_two_above(new * format.max / torch.full_like(new, format.max))
        coded.scales.copy_(new)
        blocks.write_codes(numbers, coded, advance(seed, noise))
        return coded

    if target.type == AMAX:
        amax = view(AMAXES, amax_at, 1, torch.int32)
        torch.maximum(amax, real.abs().view(torch.int32).max(), out=amax)
    elif target.type != CODED:
        values(target).copy_(real)
    elif other.type != CODED:
        encode(summed, stage.differences)
    else:
        block = block_size or 128
        scales = view(other.tensor, other.scales_at, block_count(numel, block), torch.float32)
        residual = values(other)[0], scales[0], block
        owed = residuals.owed(real, *residual, residuals.most_owed(format) * feeds)
        fed = (real + owed).where(real != 0, real) if feeds else real
        lost = fed - blocks.sum_rows(encode(Sum(fed), fits=True), 1.0, numel).real
        residuals.store(
            lost.where(real != 0, owed) if feeds else owed + lost * stage.feedback, *residual
        )


def _average(rows: Tensor, stage: Stage) -> Tensor:
    terms = (row.float() * stage.shrink for row in rows)
    total: Tensor = sum(terms, start=next(terms))
    return total / total.new_full((), stage.divisor)


def decoded_rows(source: Coded) -> Tensor:
    """Return the float32 values of each row of FP8."""
    scales = source.scales.repeat_interleave(source.span, dim=1)[:, : source.codes.shape[1]]
    return source.codes.view(source.format.dtype).float() * scales
