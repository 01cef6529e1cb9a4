"""Telling by their values whether tensors have changed, since `.data` leaves no other trace."""

from collections.abc import Iterable

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16}
_PIECE = 1 << 24
"""Summing integers widens them, which takes memory for this many at a time."""


def fingerprint(tensors: Iterable[Tensor]) -> Tensor:
    """Return a sum of the tensors' bits, on their device. Equal values give equal sums."""
    flat = map(in_memory_order, tensors)
    bits = (each.view(_INTEGERS.get(each.element_size(), torch.int32)) for each in flat)
    sums = [piece.sum() for each in bits for piece in each.split(_PIECE)]
    if not sums:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    totals = torch.stack([each.to(sums[0].device) for each in sums])
    return (totals * torch.arange(1, 2 * len(sums), 2, device=totals.device)).sum()


def in_memory_order(tensor: Tensor, copy: bool = False) -> Tensor:
    dense = tensor.detach()
    if copy or not dense.is_contiguous():
        dense = torch.empty_like(dense).copy_(dense)
    return dense.as_strided((dense.numel(),), (1,))
