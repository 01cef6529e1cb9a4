"""The rotation of the int8 format, on a tile with a row for each block.

`msamp._kernels.rotation` defines and explains it.
"""

import triton
import triton.language as tl

from msamp._kernels import rotation
from msamp._kernels.gpu.numerics import bits, floats, random_bits

_SIGNS_SEED = tl.constexpr(rotation.SIGNS_SEED)


@triton.jit
def rotate(tile: tl.tensor) -> tl.tensor:
    return _hadamard(tile * (_signs(tile.shape[1]) * (1 / tile.shape[1])))


@triton.jit
def unrotate(tile: tl.tensor) -> tl.tensor:
    return _hadamard(tile) * _signs(tile.shape[1])


@triton.jit
def _signs(WIDTH: tl.constexpr) -> tl.tensor:
    negative = random_bits(tl.full((), _SIGNS_SEED, tl.int32), tl.arange(0, WIDTH)[None, :]) >> 31
    return tl.where(negative != 0, -1.0, 1.0)


@triton.jit
def _hadamard(tile: tl.tensor) -> tl.tensor:
    """A value's partner is the pair's integer sum less its own bits, so no value has to move."""
    NUMEL: tl.constexpr = tile.shape[0] * tile.shape[1]
    is_high = tl.arange(0, 2)[None, :, None] == 1
    for STEP in tl.static_range(10):
        if tile.shape[1] > (1 << STEP):
            pairs = tl.reshape(tile, (NUMEL >> (STEP + 1), 2, 1 << STEP))
            partner = floats(tl.sum(bits(pairs), axis=1, keep_dims=True) - bits(pairs))
            tile = tl.reshape(partner + pairs * tl.where(is_high, -1.0, 1.0), tile.shape)
    return tile
