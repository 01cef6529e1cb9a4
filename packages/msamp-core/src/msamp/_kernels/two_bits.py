"""The definition of the int2 format. A block has 128 values in 32 bytes, and a float32 scale.

A *rotated* block, whose scale is negative, is encoded like this:

1. Its values become integers up to 255. All that follows is integer arithmetic, which gives the
   same bits in any order, and fits 16-bit lanes.
2. Twice, they get random signs and a Hadamard transform. After one round the sums of a few large
   values are far from normal, and rounding them has a bias that no average removes.
3. Each becomes 3 or 10, with its sign: the Lloyd-Max levels of a normal distribution.
4. The scale makes the decoded block's dot product with the original the original's squared norm.
   Over the rotations that is unbiased (EDEN, arXiv 2108.08842).

The scale's lower 16 bits are the *key* that chose the signs, so decoding needs no seed.

A rotation would turn the zeros of an unused row into noise. So a block that starts or ends with a
zero, or has eight in an aligned run, is *plain*: each value becomes zero or the largest magnitude,
with the probability that keeps its mean.

Where what is lost will be sent later, both kinds are *fitted* instead: by least squares, and with
no chance. Their error is then smaller than the values, as feedback needs.

Value `16 * r + j` has bits `2 * r` (upper level) and `2 * r + 1` (negative) of 16-bit word j.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._kernels.coded import DECODED_CEILING, LARGE, LARGE_FLOAT16, SCALE_FLOOR, Coded
from msamp._kernels.moments import exact_sqrt
from msamp._kernels.rotation import hadamard
from msamp._kernels.seeds import hashed, random_bits

BLOCK, TOP, LOW, HIGH = 128, 255.0, 3, 10
SHIFT = 4
"""Between the rounds. It keeps the second from overflowing 16 bits."""
ROTATED_LIMIT, PLAIN_LIMIT = 0.0867919921875, 0.052978515625
"""Times a block's norm, where the upper level begins: 0.98 and 0.6 of its root mean square."""
SECOND_SIGNS = 2048
"""The signs are two windows on one random sequence. The second's lies behind this place."""


def encode(real: Tensor, target: Coded, seed: int | None, float16: bool, fits: bool) -> None:
    values = F.pad(real, (0, -len(real) % BLOCK)).view(-1, BLOCK)
    random = random_bits(seed or 0, values.numel(), values.device).view_as(values)
    amax, zeros = values.abs().amax(1, keepdim=True), values == 0
    plain = zeros[:, :1] | zeros[:, -1:] | zeros.view(-1, 16, 8).all(2).any(1, keepdim=True)
    plain |= ~(amax <= (LARGE_FLOAT16 if float16 else LARGE))
    top = amax.clamp(max=DECODED_CEILING).where(amax.isfinite(), torch.nan)
    unit = (top / torch.full_like(top, TOP)).clamp(min=SCALE_FLOOR)
    scaled = (values * unit.reciprocal()).nan_to_num(0.0)
    whole, key = scaled.round().int(), (random[:, :1] >> 16).int()

    first, second = _signs(key)
    rotated = hadamard(((hadamard(whole * first) + 2**SHIFT // 2) >> SHIFT) * second)
    energy, upper = _upper(rotated, ROTATED_LIMIT)
    levels = LOW + (HIGH - LOW) * upper
    dot = _total(rotated.abs() * levels)
    ratio = dot / _total(levels * levels) if fits else energy / dot.clamp(min=1)
    scale = (ratio * (2**SHIFT / BLOCK**2) * unit).view(torch.int32)
    scale = ((scale + 0x8000) & ~0xFFFF | key | -(1 << 31)).view(torch.float32)

    if fits:
        _, kept = _upper(whole, PLAIN_LIMIT)
        top = _total(whole.abs() * kept) / _total(kept).clamp(min=1) * unit
    else:
        kept = scaled.abs() > (random >> 16).float() * (TOP / 2**16)
    codes = (kept + 2 * ((whole if fits else kept * scaled) < 0)).where(
        plain, upper + 2 * (rotated < 0)
    )
    words = (codes.view(-1, 8, 16) << _places(codes)).sum(1)
    target.codes.copy_(torch.stack([words & 0xFF, words >> 8], dim=2).flatten())
    target.scales.copy_(top.where(plain, scale).flatten())


def decode(codes: Tensor, scales: Tensor, weight: float) -> Tensor:
    """Return the values of one row of whole blocks, times `weight`."""
    low, high = codes.view(-1, 1, 16, 2).int().unbind(3)
    two_bits = ((low | high << 8) >> _places(codes)).flatten(1)
    upper, signs, bits = two_bits & 1, 1 - (two_bits & 2), scales[:, None].view(torch.int32)
    first, second = _signs(bits & 0xFFFF)
    rotated = hadamard(hadamard((LOW + (HIGH - LOW) * upper) * signs) * second) * first
    factor = (bits & 0x7FFF0000).where(bits < 0, bits).view(torch.float32) * weight
    return (rotated.where(bits < 0, upper * signs).float() * factor).flatten()


def _signs(key: Tensor) -> tuple[Tensor, Tensor]:
    """The second go by the order in which a vector unit holds the values after one round."""
    place = torch.arange(BLOCK, device=key.device)
    turned = (place & 7) << 4 | place & 8 | place >> 4
    windows = (key & 1023) + place, SECOND_SIGNS + (key >> 6) + turned
    first, second = (1 - 2 * (hashed(window) >> 31).int() for window in windows)
    return first, second


def _upper(numbers: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    energy = _total(numbers * numbers)
    return energy, numbers.abs() > (exact_sqrt(energy) * limit).int()


def _total(numbers: Tensor) -> Tensor:
    return numbers.sum(1, keepdim=True).float()


def _places(like: Tensor) -> Tensor:
    return 2 * torch.arange(8, dtype=torch.int32, device=like.device)[:, None]
