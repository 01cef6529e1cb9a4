"""Seeds for stochastic rounding.

Value i of a kernel's run takes its random bits from a hash of `seed + i` (modulo 2**32). So a run
that is cut at `start` gives the same result if its second half gets `seed + start`.
"""

import hashlib

import torch
from torch import Tensor

from msamp._formats import Recipe

MASK = 0xFFFFFFFF


def random_bits(seed: int, count: int, device: torch.device) -> Tensor:
    """Return 32 random bits, as int64, for each of `count` values (the lowbias32 hash)."""
    bits = (torch.arange(count, device=device) + seed) & MASK
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & MASK
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & MASK
    return bits ^ (bits >> 16)


def draw(recipe: Recipe) -> int | None:
    """Return a seed from torch's CPU generator, or None, and draw nothing, for nearest rounding."""
    if recipe.rounding == "nearest":
        return None
    return int(torch.randint(MASK + 1, (), device="cpu"))


def derive(seed: int | None, *labels: int | str) -> int | None:
    """Return the seed of an unrelated stream for each list of labels. None stays None."""
    if seed is None:
        return None
    digest = hashlib.blake2s(repr((seed, *labels)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def advance(seed: int | None, count: int) -> int | None:
    """Return the seed for the values from index `count` on. None stays None."""
    return None if seed is None else (seed + count) & MASK
