"""The operand that every back end's kernels share."""

from typing import NamedTuple

from torch import Tensor

from msamp._formats import INT2, Format

NAN_CODE = 0x7F
"""NaN in both FP8 formats."""

SCALE_FLOOR = 2.0**-126
"""The smallest scale. Its reciprocal is still finite."""

DECODED_CEILING = float.fromhex("0x1.ff8p127")
"""The largest decoded value: just under float32's, so that an average cannot round up to inf."""


LARGE, LARGE_FLOAT16 = 2.0**126, 2.0**14
"""A block is *large* if it has a value above a quarter of its dtype's range.

Its values must not grow, or they could overflow. So it is not rotated, and a bfloat16 scale is
rounded down.
"""


E4M3_SPAN, ROTATED_SPAN = 3e5, 1024.0
"""How many times its smallest magnitude a block's largest may be.

Within the first E4M3 rounds no value to zero. Within the second a rotation's noise is at most a few
times the smallest value.
"""

TAPERED_MAX = 124.0
TAPERED_SHIFT = 0x3F800000 - ((127 - 21 << 23) >> 2)
"""The bits of a tapered code, as a float32, are a quarter of its number's bits plus this."""


class Coded(NamedTuple):
    """Codes with their scales: real = code * scale of its block, unless that is rotated.

    `codes` is uint8. A byte with two codes has the first in its low half. Codes and scales are one
    contiguous row each, or [rows, length]. With `block_size` None a row has one scale.
    """

    codes: Tensor
    scales: Tensor
    format: Format
    block_size: int | None

    @property
    def span(self) -> int:
        """How many values share a scale, as a positive number no larger than need be."""
        length = max(self.codes.shape[-1] * 8 // self.format.code_bits, 1)
        block_size = self.block_size or length
        return block_size if self.format.rotates or self.format is INT2 else min(block_size, length)


def for_each_value(per_block: Tensor, block_size: int, numel: int) -> Tensor:
    """Repeat each block's number for each of its values. The last block may be short."""
    return per_block[:, None].expand(-1, block_size).reshape(-1)[:numel]
