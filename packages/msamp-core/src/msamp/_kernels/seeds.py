"""Seeds for stochastic rounding.

Value i of a kernel's run takes its random bits from a hash of `seed + i` (modulo 2**32). So a run
that is cut at `start` gives the same result if its second half gets `seed + start`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from msamp._formats import Recipe

MASK = 0xFFFFFFFF
FORMAT_VERSION = 1


def random_bits(seed: int | Tensor, count: int, device: torch.device) -> Tensor:
    """Return 32 random bits, as int64, for each of `count` values."""
    return hashed(torch.arange(count, device=device) + seed)


def random_bits_of(values: Tensor) -> Tensor:
    """Return random bits whose seed is the float32 values themselves, and so needs no saving."""
    seed = hashed(values.view(torch.int32).long()).sum()
    return random_bits(seed, values.numel(), values.device)


def hashed(numbers: Tensor) -> Tensor:
    """The lowbias32 hash."""
    bits = numbers & MASK
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & MASK
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & MASK
    return bits ^ (bits >> 16)


@dataclass
class Seeds:
    """The one source of seeds: a count, which is alike on all ranks and can be saved.

    Drawing from torch's generator would change the user's dropout and shuffling.
    """

    __module__ = "msamp.distributed.policy"

    draws: int = 0

    def next(self, recipe: Recipe) -> int | None:
        """Return a new seed, or None if the recipe takes none."""
        if not recipe._is_random:
            return None
        self.draws += 1
        return derive(self.draws, "switch")

    def state_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("version")) != FORMAT_VERSION:
            raise ValueError(f"a handle reads format {FORMAT_VERSION}, but got {version!r}")
        self.draws = int(state["draws"])


def derive(seed: int | None, *labels: int | str) -> int | None:
    """Return the seed of an unrelated stream for each list of labels. None stays None."""
    if seed is None:
        return None
    digest = hashlib.blake2s(repr((seed, *labels)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def advance(seed: int | None, count: int) -> int | None:
    """Return the seed for the values from index `count` on. None stays None."""
    return None if seed is None else (seed + count) & MASK
