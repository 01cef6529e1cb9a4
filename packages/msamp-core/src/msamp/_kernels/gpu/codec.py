"""Encoding and decoding one tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msamp._kernels import reference
from msamp._kernels.coded import Coded
from msamp._kernels.gpu import two_bits
from msamp._kernels.gpu.blocks import INT2, codes_for, sum_rows, with_new_scales
from msamp._kernels.gpu.launch import launch, memory, signed
from msamp._kernels.gpu.numerics import load, load_real, random_bits, store_real
from msamp._kernels.gpu.tiles import fits_a_tile, tile_for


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


_UNUSED = dict.fromkeys(["values", "out", "seed"]) | {
    "ROWS": 1,
    "codes_stride": 0,
    "scales_stride": 0,
    "weight": 1.0,
    "KEEP_SCALES": False,
}


def _launch(coded: Coded, numel: int, **arguments: Any) -> None:
    tile = tile_for(coded.format, coded.block_size)
    launch(
        _encode_or_decode,
        triton.cdiv(numel, tile.BLOCKS * tile.BLOCK),
        coded.codes.device,
        **_UNUSED | arguments,
        T=tile,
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
    T: tl.constexpr,
) -> None:
    """Encode `values`, or decode to `out`: whichever is not None when it is compiled."""
    first = tl.program_id(0).to(tl.int64) * T.BLOCKS
    blocks = first + tl.arange(0, T.BLOCKS)[:, None]
    columns = tl.arange(0, T.WIDTH)[None, :]
    at = blocks * T.BLOCK + columns
    byte_columns = tl.arange(0, T.WIDTH // T.IN_A_BYTE)[None, :]
    code_at = blocks * (T.BLOCK // T.IN_A_BYTE) + byte_columns
    scale_at = blocks * 0 if T.ONE_SCALE else blocks
    whole = ((first + T.BLOCKS) * T.BLOCK <= numel) & (T.WIDTH == T.BLOCK)
    # The body is compiled twice: without masks, and with them for a tile that is not whole.
    for MASKED in tl.static_range(2):
        if whole != (MASKED == 1):
            mask = (at < numel) & (columns < T.BLOCK) if MASKED else None
            first_value = code_at // 32 * 128 if T.MANTISSA_BITS == INT2 else code_at * T.IN_A_BYTE
            in_bounds = (first_value < numel) & (byte_columns < T.BLOCK // T.IN_A_BYTE)
            code_mask = in_bounds if MASKED else None
            scale_mask = blocks * T.BLOCK < numel if MASKED else None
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
                    T,
                )
                store_real(out + at, real, mask)
            else:
                real = load_real(values + at, mask)
                float16 = 1 if values.dtype.element_ty == tl.float16 else 0
                if T.MANTISSA_BITS == INT2:
                    rounded, scale = two_bits.encode(real, at, seed, float16, False)
                else:
                    if KEEP_SCALES:
                        scale = load(scales + scale_at, scale_mask)
                    else:
                        real, scale = with_new_scales(real, None, None, float16, 0, T)
                    rounded = codes_for(
                        real, scale, None if seed is None else random_bits(seed, at), T
                    )
                if not KEEP_SCALES:
                    store_real(scales + scale_at, scale, scale_mask)
                tl.store(codes + code_at, rounded, code_mask)
