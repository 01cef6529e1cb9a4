"""Encoding and decoding one tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msamp._formats import Format
from msamp._kernels import reference
from msamp._kernels.coded import Coded
from msamp._kernels.gpu.blocks import codes_for, sum_rows, with_new_scales
from msamp._kernels.gpu.launch import TILE, launch, memory, signed
from msamp._kernels.gpu.numerics import bits_of, load, load_real, random_bits, store_real


def encode(values: Tensor, target: Coded, seed: int | None, keep_scales: bool) -> None:
    if not fits_a_tile(target.block_size):
        return reference.encode(values, target, seed, keep_scales)
    seed = None if seed is None else signed(seed)
    return _launch(target, len(values), values=memory(values), seed=seed, KEEP_SCALES=keep_scales)


def decode(source: Coded, weight: float, target: Tensor) -> None:
    if not fits_a_tile(source.block_size):
        return reference.decode(source, weight, target)
    rows = {}
    if source.codes.dim() == 2:
        strides = {"codes_stride": source.codes.stride(0), "scales_stride": source.scales.stride(0)}
        rows = {"ROWS": len(source.codes), **strides}
    return _launch(source, len(target), out=memory(target), weight=weight, **rows)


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
        "KEEPS_SMALL": format.keeps_small,
        "BIAS": format.bias,
        "MAX_BITS": bits_of(format.max),
        "IN_A_BYTE": 8 // format.code_bits,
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


def _launch(coded: Coded, numel: int, **arguments: Any) -> None:
    constants = tiling(coded.format, coded.block_size)
    launch(
        _encode_or_decode,
        triton.cdiv(numel, constants["BLOCKS"] * constants["BLOCK"]),
        coded.codes.device,
        **_UNUSED | arguments | constants,
        codes=coded.codes,
        scales=memory(coded.scales),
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
    KEEPS_SMALL: tl.constexpr,
    BIAS: tl.constexpr,
    MAX_BITS: tl.constexpr,
    IN_A_BYTE: tl.constexpr,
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
    byte_columns = tl.arange(0, WIDTH // IN_A_BYTE)[None, :]
    code_at = blocks * (BLOCK // IN_A_BYTE) + byte_columns
    scale_at = blocks * 0 if ONE_SCALE else blocks
    whole = ((first + BLOCKS) * BLOCK <= numel) & (WIDTH == BLOCK)
    # The body is compiled twice: without masks, and with them for a tile that is not whole.
    for MASKED in tl.static_range(2):
        if whole != (MASKED == 1):
            mask = (at < numel) & (columns < BLOCK) if MASKED else None
            in_bounds = (code_at * IN_A_BYTE < numel) & (byte_columns < BLOCK // IN_A_BYTE)
            code_mask = in_bounds if MASKED else None
            scale_mask = blocks * BLOCK < numel if MASKED else None
            if out is not None:
                real, _rotated, _all_rotated = sum_rows(
                    codes + code_at,
                    scales + scale_at,
                    ROWS,
                    codes_stride,
                    scales_stride,
                    weight,
                    code_mask,
                    scale_mask,
                    MANTISSA_BITS,
                    KEEPS_SMALL,
                )
                store_real(out + at, real, mask)
            else:
                real = load_real(values + at, mask)
                if KEEP_SCALES:
                    scale = load(scales + scale_at, scale_mask)
                else:
                    float16 = 1 if values.dtype.element_ty == tl.float16 else 0
                    real, scale = with_new_scales(
                        real, None, None, float16, 0, MANTISSA_BITS, KEEPS_SMALL, MAX_BITS
                    )
                    store_real(scales + scale_at, scale, scale_mask)
                random = None if seed is None else random_bits(seed, at)
                rounded = codes_for(real, scale, random, MANTISSA_BITS, KEEPS_SMALL, BIAS, MAX_BITS)
                tl.store(codes + code_at, rounded, code_mask)
