"""A tile: what one program takes. It has a row for each block."""

from dataclasses import dataclass

import triton

from msamp._formats import Format
from msamp._kernels.gpu.launch import TILE
from msamp._kernels.gpu.numerics import bits_of


@dataclass(frozen=True)
class Tile:
    """A kernel's constants for a format. A format is known by its mantissa's bits."""

    MANTISSA_BITS: int
    KEEPS_SMALL: bool
    BIAS: int
    MAX_BITS: int
    IN_A_BYTE: int
    BLOCKS: int
    WIDTH: int
    BLOCK: int
    ONE_SCALE: bool


def fits_a_tile(block_size: int | None) -> bool:
    return block_size is None or block_size <= TILE


def tile_for(format: Format, block_size: int | None) -> Tile:
    """With one scale for the tensor, a row is a block of its residual."""
    width = triton.next_power_of_2(block := block_size or 128)
    codes = format.mantissa_bits, format.keeps_small, format.bias, bits_of(format.max)
    return Tile(*codes, 8 // format.code_bits, TILE // width, width, block, block_size is None)
