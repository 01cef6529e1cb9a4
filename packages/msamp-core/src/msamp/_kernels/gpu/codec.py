"""Encoding and decoding one tensor, and the steps that the kernel for tables shares."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msamp._formats import Format
from msamp._kernels import reference
from msamp._kernels.coded import DECODED_CEILING, SCALE_FLOOR, Coded
from msamp._kernels.gpu.launch import TILE, launch, memory, signed
from msamp._kernels.gpu.numerics import (
    INFINITY_BITS,
    MAGNITUDE_BITS,
    NAN_BITS,
    NAN_CODE,
    bits,
    bits_of,
    floats,
    load,
    load_real,
    magnitude_code,
    random_bits,
    store_real,
    widen,
)

CEILING_BITS = tl.constexpr(bits_of(DECODED_CEILING))
FLOOR_BITS = tl.constexpr(bits_of(SCALE_FLOOR))


def encode(values: Tensor, target: Coded, seed: int | None, keep_scales: bool) -> None:
    if not fits_a_tile(target.block_size):
        return reference.encode(values, target, seed, keep_scales)
    seed = None if seed is None else signed(seed)
    return _launch(target, values=memory(values), seed=seed, KEEP_SCALES=keep_scales)


def decode(source: Coded, weight: float, target: Tensor) -> None:
    if not fits_a_tile(source.block_size):
        return reference.decode(source, weight, target)
    rows = {}
    if source.codes.dim() == 2:
        strides = {"codes_stride": source.codes.stride(0), "scales_stride": source.scales.stride(0)}
        rows = {"ROWS": len(source.codes), **strides}
    return _launch(source, out=memory(target), weight=weight, **rows)


def try_a_launch(device: torch.device) -> None:
    """Raise if Triton cannot build and start a kernel here."""
    launch(_write_zero, 1, device, out=torch.empty(1, device=device))


@triton.jit
def _write_zero(out: tl.tensor) -> None:
    tl.store(out, 0.0)


def fits_a_tile(block_size: int | None) -> bool:
    return block_size is None or block_size <= TILE


def tiling(format: Format, block_size: int | None) -> dict[str, Any]:
    """Return a kernel's constants for a format.

    A tile has a row for each block. With one scale for the tensor, any row length will do.
    """
    block = block_size or 128
    width = triton.next_power_of_2(block)
    return {
        "MANTISSA_BITS": format.mantissa_bits,
        "BIAS": format.bias,
        "MAX_BITS": bits_of(format.max),
        "BLOCKS": TILE // width,
        "WIDTH": width,
        "BLOCK": block,
        "ONE_SCALE": block_size is None,
    }


_UNUSED = dict.fromkeys(["values", "out", "seed"]) | {
    "ROWS": 1,
    "codes_stride": 0,
    "scales_stride": 0,
    "weight": 1.0,
    "KEEP_SCALES": False,
}


def _launch(coded: Coded, **arguments: Any) -> None:
    numel, constants = coded.codes.shape[-1], tiling(coded.format, coded.block_size)
    launch(
        _encode_or_decode,
        triton.cdiv(numel, constants["BLOCKS"] * constants["BLOCK"]),
        coded.codes.device,
        **_UNUSED | arguments | constants,
        codes=coded.codes,
        scales=coded.scales,
        numel=numel,
    )


@triton.jit(do_not_specialize=["seed", "numel"])
def _encode_or_decode(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    numel: tl.tensor,
    KEEP_SCALES: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> None:
    """Encode `values`, or decode to `out`: whichever is not None when it is compiled."""
    first = tl.program_id(0).to(tl.int64) * BLOCKS
    blocks = first + tl.arange(0, BLOCKS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    at = blocks * BLOCK + columns
    scale_at = blocks * 0 if ONE_SCALE else blocks
    whole = ((first + BLOCKS) * BLOCK <= numel) & (WIDTH == BLOCK)
    # The body is compiled twice: without masks, and with them for a tile that is not whole.
    for MASKED in tl.static_range(2):
        if whole != (MASKED == 1):
            mask = (at < numel) & (columns < BLOCK) if MASKED else None
            scale_mask = blocks * BLOCK < numel if MASKED else None
            if out is not None:
                real = sum_rows(
                    codes + at,
                    scales + scale_at,
                    ROWS,
                    codes_stride,
                    scales_stride,
                    weight,
                    mask,
                    scale_mask,
                    MANTISSA_BITS,
                )
                store_real(out + at, real, mask)
            else:
                real = load_real(values + at, mask)
                if KEEP_SCALES:
                    scale = load(scales + scale_at, scale_mask)
                else:
                    scale = scale_for(block_amaxes(real), MAX_BITS)
                    tl.store(scales + scale_at, scale, scale_mask)
                random = None if seed is None else random_bits(seed, at)
                tl.store(
                    codes + at, codes_for(real, scale, random, MANTISSA_BITS, BIAS, MAX_BITS), mask
                )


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
    MANTISSA_BITS: tl.constexpr,
) -> tl.tensor:
    total = widen(load(codes, mask), MANTISSA_BITS) * (load(scales, scale_mask) * weight)
    for index in range(1, ROWS):
        row = tl.full((), index, tl.int64)
        scale = load(scales + row * scales_stride, scale_mask) * weight
        total += widen(load(codes + row * codes_stride, mask), MANTISSA_BITS) * scale
    return total


@triton.jit
def block_amaxes(real: tl.tensor) -> tl.tensor:
    """Return bits: compared as integers, NaN beats infinity."""
    return tl.max(bits(real) & MAGNITUDE_BITS, axis=1, keep_dims=True)


@triton.jit
def scale_for(amax: tl.tensor, MAX_BITS: tl.constexpr) -> tl.tensor:
    largest = floats(tl.full(amax.shape, MAX_BITS, tl.int32))
    scale = tl.div_rn(floats(tl.minimum(amax, CEILING_BITS)), largest)
    return floats(tl.where(amax < INFINITY_BITS, tl.maximum(bits(scale), FLOOR_BITS), NAN_BITS))


@triton.jit
def codes_for(
    real: tl.tensor,
    scale: tl.tensor,
    random: tl.tensor,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
) -> tl.tensor:
    scaled = real * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    code = magnitude_code(
        tl.minimum(bits(scaled) & MAGNITUDE_BITS, MAX_BITS), random, MANTISSA_BITS, BIAS
    )
    # The code after the largest finite one, which only saturation can have led to.
    code += ((bits(real) & MAGNITUDE_BITS) == INFINITY_BITS).to(tl.int32)
    return tl.where(scaled == scaled, code | ((bits(scaled) >> 24) & 0x80), NAN_CODE).to(tl.uint8)
