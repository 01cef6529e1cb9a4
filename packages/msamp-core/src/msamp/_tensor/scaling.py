"""Storing real values under one power-of-two scale, which loses nothing but range."""

import math

import torch
from torch import Tensor

from msamp._formats import FP8_FORMATS, QType
from msamp._kernels import codec
from msamp._kernels.blocks import power_of_two_above
from msamp._kernels.coded import Coded


def power_of_two_scale(amax: Tensor, qtype: QType) -> Tensor:
    """Return the smallest `scale_inv` under which `amax` fits `qtype`, or NaN if it is not finite.

    It is 1 for zero, and for the types that have float32's range anyway.
    """
    scale = torch.ones_like(amax)
    if qtype not in (QType.kbfloat16, QType.kfloat32):
        rounded_up = power_of_two_above(amax / torch.full_like(amax, _limits(qtype).max))
        scale = rounded_up.where(amax > 0, scale)
    return scale.where(amax.isfinite(), torch.nan)


def store(real: Tensor, scale_inv: Tensor, qtype: QType, value: Tensor) -> None:
    """Round flat `real / scale_inv` into `value`."""
    # Rounding up from the top of the input's range would give a power of two that it cannot hold.
    top = torch.finfo(real.dtype).max
    limit = min(top, 2.0 ** math.floor(math.log2(top)) * (2 - _limits(qtype).eps))
    real = real.clamp(-limit, limit)  # An inf has made the scale NaN already.
    if qtype.value in FP8_FORMATS:
        codec.encode(real, one_scale(value, scale_inv, qtype), keep_scales=True)
    else:
        value.copy_(real.float() / scale_inv)


def one_scale(codes: Tensor, scale_inv: Tensor, qtype: QType) -> Coded:
    """Return flat FP8 codes, or rows of them, with their one scale each."""
    return Coded(codes, scale_inv.reshape(*codes.shape[:-1], 1), FP8_FORMATS[qtype.value], None)


def _limits(qtype: QType) -> torch.finfo:
    fp8 = FP8_FORMATS.get(qtype.value)
    return torch.finfo(fp8.dtype if fp8 else getattr(torch, qtype.value))
