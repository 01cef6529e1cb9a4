"""The definition of error feedback: what one rounding loses is added before the next.

A *residual* is int8 with a float32 scale for each block. That adds under 1% to a rounding's error.
Each block looks after itself, with nothing for the host to read:

- A zero is not fed, and keeps its residual. So an unused row or parameter stays zero.
- A block with inf or NaN keeps its residual, since the optimizer will skip that step.
- A residual is dropped if it is too large for the new values. It is then from a spike, which
  clipping has dealt with, or from a higher loss scale, and would swamp them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import Format
from msamp._kernels.coded import SCALE_FLOOR, for_each_value

TOP = 127.0
SPIKE = 3
"""The values that left a residual may have been this many times the new ones."""


def most_owed(format: Format) -> float:
    """Return the largest scale of a residual that is fed, for new values whose largest is 1."""
    return SPIKE * format.loses / TOP


def owed(real: Tensor, codes: Tensor, scales: Tensor, block: int, most: float) -> Tensor:
    """Return the residual. Unless `most` is zero, it is about to be fed."""
    if most:
        amax = _amaxes(real, block)
        scales = scales.masked_fill((amax > 0) & (scales > amax * most), 0)
    return codes.view(torch.int8).float() * for_each_value(scales, block, len(real))


def store(lost: Tensor, codes: Tensor, scales: Tensor, block: int) -> None:
    amax = _amaxes(lost, block)
    new, finite = (amax * (1 / TOP)).clamp(min=SCALE_FLOOR), amax.isfinite()
    rounded = (lost * for_each_value(new.reciprocal(), block, len(lost))).nan_to_num(0.0).round()
    is_new = for_each_value(finite, block, len(lost))
    codes.copy_(rounded.to(torch.int8).view(torch.uint8).where(is_new, codes))
    scales.copy_(new.where(finite, scales))


def _amaxes(values: Tensor, block: int) -> Tensor:
    return F.pad(values, (0, -len(values) % block)).view(-1, block).abs().amax(1)
