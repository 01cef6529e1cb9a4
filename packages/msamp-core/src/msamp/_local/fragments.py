"""A *fragment*: a part of the weights that is exchanged as one, with its outer state.

Each rank keeps its own share of that, in float32: the *anchor*, which is the weights that all
islands agree on, and the outer momentum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from msamp._formats import Recipe, round_up
from msamp._local.islands import INSIDE, INSIDE_RECIPE, Islands
from msamp._wire import gate
from msamp._wire.planning.cuts import Cut, Span
from msamp.distributed import sharded
from msamp.optim import _shards

_BLOCK = 128


class Piece(NamedTuple):
    """Values of a parameter, in the order of memory. Under FSDP, of this rank's shard of it."""

    parameter: Tensor
    start: int
    stop: int

    def values(self) -> Tensor:
        local = _shards.local(self.parameter)
        flat = local.as_strided((local.numel(),), (1,))[self.start : self.stop]
        return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def cut(parameters: Sequence[Tensor], count: int) -> list[list[Piece]]:
    """Cut parameters into runs of one size. A large embedding would otherwise make a burst."""
    sizes = [_shards.local(parameter).numel() for parameter in parameters]
    length = round_up(max(-(-sum(round_up(size, _BLOCK) for size in sizes) // count), 1), _BLOCK)
    runs, at = [list[Piece]() for _ in range(count)], 0
    for parameter, size in zip(parameters, sizes, strict=True):
        for index in range(at // length, -(-(at + size) // length) if size else 0):
            start, stop = max(index * length - at, 0), min((index + 1) * length - at, size)
            runs[index].append(Piece(parameter, start, stop))
        at += round_up(size, _BLOCK)
    return runs


class Fragment:
    def __init__(self, pieces: list[Piece], islands: Islands, device: torch.device) -> None:
        self._pieces, self._islands, self._device = pieces, islands, device
        self._sizes = [len(piece.values()) for piece in pieces]
        self._shares = [round_up(-(-size // islands.shares), _BLOCK) for size in self._sizes]
        is_wide = any(piece.values().dtype == torch.float64 for piece in pieces)
        self._dtype = torch.float64 if is_wide else torch.float32
        self.anchor = self.momentum = torch.empty(0)

    def read(self) -> Tensor:
        """Return a copy of this rank's share of the weights."""
        empty = torch.empty(0, dtype=self._dtype, device=self._device)
        return torch.cat([empty, *(own.to(self._device) for own in self._own())])

    def write(self, values: Tensor) -> None:
        """Replace this rank's share, and give each rank of the island the others'."""
        owned = self._own()
        for own, new in zip(owned, values.split(list(map(len, owned))), strict=True):
            own.copy_(new)
        if not self._islands.is_sharded and self._islands.own.size() > 1:
            cuts = [
                sharded.Shards(s, [slice(0, n)])
                for s, n in zip(self._shares, self._sizes, strict=True)
            ]
            wholes = [piece.values() for piece in self._pieces]
            sharded.all_gather_flat(
                wholes, None, cuts, self._islands.own, recipe=INSIDE_RECIPE, kind=INSIDE
            )
        self._islands.forget_gathered_weights()

    def spans(self, recipe: Recipe, feeds: bool) -> Cut:
        """Return where the parameters lie in the share. `min_numel` applies to a whole one."""
        spans, start = [], 0
        for piece, own in zip(self._pieces, self._own(), strict=True):
            why = gate.why_exact(recipe, self._dtype, piece.parameter.numel())
            spans.append(Span(start, len(own), why, has_residual=feeds))
            start += len(own)
        return Cut(tuple(spans))

    def change_since_anchor(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return it, and whether the whole island's is finite. If not, the change is zero."""
        change = weights - self.anchor.to(weights.device)
        finite = change.isfinite().all().float()
        if self._islands.own.size() > 1:
            dist.all_reduce(finite, dist.ReduceOp.MIN, self._islands.own)
        return change.masked_fill_(finite == 0, 0), finite

    def outer_step(self, change: Tensor, rate: float, momentum: float) -> Tensor:
        """Move the anchor by the islands' mean change, with Nesterov's momentum, and return it."""
        change = change.to(self.anchor.device)
        if momentum:
            self.momentum = (
                self.momentum.mul_(momentum).add_(change) if len(self.momentum) else change.clone()
            )
            change = change.add(self.momentum, alpha=momentum)
        return self.anchor.add_(change, alpha=rate).to(self._device)

    def _own(self) -> list[Tensor]:
        seat, pairs = self._islands.seat, zip(self._pieces, self._shares, strict=True)
        return [piece.values()[seat * share : (seat + 1) * share] for piece, share in pairs]
