"""The rotation of the int8 format: fixed random signs, then a Hadamard transform.

It spreads a block's outliers over all its values, so that one step size suits them. It is linear,
so rotated blocks can be summed as they are. A rotated block has a negative scale, and the others
are *plain*. Each function takes a row for each block.
"""

import torch
from torch import Tensor

from msamp._kernels.seeds import random_bits

SIGNS_SEED = 0x5EED
"""Part of the stored format."""


def rotate(blocks: Tensor) -> Tensor:
    """Each result is an average of the values, with signs, so nothing can overflow."""
    return hadamard(blocks * (_signs(blocks) / blocks.shape[1]))


def unrotate(blocks: Tensor) -> Tensor:
    return hadamard(blocks) * _signs(blocks)


def _signs(blocks: Tensor) -> Tensor:
    negative = random_bits(SIGNS_SEED, blocks.shape[1], blocks.device) >> 31
    return (1 - 2 * negative).float()


def hadamard(blocks: Tensor) -> Tensor:
    """Neighbours first. The order of the steps decides the last bits."""
    for step in range(blocks.shape[1].bit_length() - 1):
        low, high = blocks.unflatten(1, (-1, 2, 1 << step)).unbind(2)
        blocks = torch.stack([low + high, low - high], dim=2).flatten(1)
    return blocks
