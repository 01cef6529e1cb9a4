"""Encoding and decoding one tensor. It checks the operands, which the back ends then trust.

Real values are one-dimensional contiguous tensors of `FLOAT_DTYPES`, and all arithmetic is float32.
A `seed` asks for stochastic rounding (see `seeds`), and None for nearest-even.
"""

import torch
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, Format, block_count, code_bytes
from msamp._kernels.backends import backend, refuse_capture
from msamp._kernels.blocks import scale_for
from msamp._kernels.coded import Coded


def empty(numel: int, format: Format, block_size: int | None, device: torch.device) -> Coded:
    """Allocate one row."""
    codes = torch.empty(code_bytes(numel, format), dtype=torch.uint8, device=device)
    scales = torch.empty(block_count(numel, block_size), dtype=format.scale_dtype, device=device)
    return Coded(codes, scales, format, block_size)


def amax(values: Tensor) -> Tensor:
    """Return the largest magnitude as a float32 scalar: NaN if there is one, zero if empty."""
    if not values.numel():
        return values.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(values)
    return torch.maximum(low.abs(), high.abs()).float()


def encode(
    values: Tensor,
    target: Coded,
    *,
    seed: int | None = None,
    keep_scales: bool = False,
) -> None:
    """Write `values` to `target`, in one pass (two to find a scale for the whole tensor).

    A block with inf or NaN gets a NaN scale. With `keep_scales`, for plain FP8, the target's
    scales are used as they are: finite values then saturate, and others get non-finite codes.
    """
    check_coded(target, values, single_row=True)
    check_values(values, values)
    if seed is not None:
        refuse_capture("stochastic rounding", values.device, "its seed")
    if target.block_size is None and not keep_scales:
        target.scales.copy_(scale_for(amax(values), target.format))
        keep_scales = True
    if values.numel():
        backend(values.device).encode(values, target, seed, keep_scales)


def decode(source: Coded, target: Tensor, *, weight: float = 1.0) -> None:
    """Write `weight` times the sum of the source's rows, taken in order, to `target`."""
    check_coded(source, target)
    check_values(target, target)
    if target.numel():
        backend(target.device).decode(source, weight, target)


def decoded(source: Coded, *, weight: float = 1.0, numel: int | None = None) -> Tensor:
    """Return what `decode` gives, as a new float32 tensor. By default each byte is one code."""
    length = source.codes.shape[-1] if numel is None else numel
    total = source.scales.new_empty(length, dtype=torch.float32)
    decode(source, total, weight=weight)
    return total


def check_values(values: Tensor, like: Tensor) -> None:
    """Raise unless `values` are real values on the device of `like`, as many as one of its rows."""
    if values.dtype not in FLOAT_DTYPES:
        raise TypeError(f"expected float32, bfloat16 or float16 values, but got {values.dtype}")
    if (
        values.shape != like.shape[-1:]
        or values.dim() != 1
        or not values.is_contiguous()
        or values.device != like.device
    ):
        raise ValueError(
            f"expected {like.numel()} contiguous values on {like.device}, but got shape "
            f"{tuple(values.shape)} with strides {values.stride()} on {values.device}"
        )


def check_coded(coded: Coded, like: Tensor, single_row: bool = False) -> None:
    """Raise unless each row of `coded` is contiguous, and has the length and device of `like`."""
    numel = like.numel()
    rows = () if single_row else coded.codes.shape[:-1][:1]
    for name, tensor, dtype, length in (
        ("codes", coded.codes, torch.uint8, code_bytes(numel, coded.format)),
        ("scales", coded.scales, coded.format.scale_dtype, block_count(numel, coded.block_size)),
    ):
        if (
            tensor.dtype != dtype
            or tensor.shape != (*rows, length)
            or (length > 1 and tensor.stride(-1) != 1)
            or tensor.device != like.device
            or 0 in rows
        ):
            raise ValueError(
                f"expected {name} as contiguous rows of {length} {dtype} on {like.device}, but got "
                f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
