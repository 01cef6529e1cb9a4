"""A unit's collectives, each as one call of core's algorithms.

A *piece* is the part of one parameter that lies in one rank's shard. Blocks start anew in each
piece, so that no two parameters share a scale, and padding never sets one.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._formats import Recipe
from msamp.distributed._call import Call
from msamp.distributed._pieces import Pieces

WEIGHTS, GRADIENTS, REPLICAS = "fsdp_weights", "fsdp_gradients", "fsdp_replicas"
"""The kinds of traffic in `stats()`."""


class Piece(NamedTuple):
    span: slice
    """Where it lies in its shard."""
    exact_because: str | None


Layout = Sequence[Sequence[Piece]]
"""The pieces of each rank's shard."""


class Gather(Pieces):
    """One all-gather of weights, to which each rank's pieces are added in order."""

    def __init__(self, group: ProcessGroup, recipe: Recipe) -> None:
        # Forward, recomputation and backward gather apart, and must all get the same weights.
        nearest = dataclasses.replace(recipe, rounding="nearest")
        super().__init__(Call("fsdp.all_gather", group, nearest, WEIGHTS))

    def add_weights(
        self, owner: int, source: Tensor, target: Tensor, exact_because: str | None
    ) -> None:
        """Add a piece. Only its owner reads `source`."""
        target = self.call.writes(target, "weights")
        source = self.call.reads(source, "shard") if owner == self.call.rank else target
        self.add(owner, source, target, _why_exact(self.call, source, exact_because))


def all_gather(
    full: Tensor, shard: Tensor, layout: Layout, group: ProcessGroup, recipe: Recipe
) -> None:
    """Fill the pieces of `full`, which is every rank's shard end to end."""
    gather = Gather(group, recipe)
    for owner, (row, pieces) in enumerate(zip(full.view(len(layout), -1), layout, strict=True)):
        for span, exact_because in pieces:
            gather.add_weights(owner, shard[span], row[span], exact_because)
    gather.all_gather([], async_op=False)


def reduce_scatter(
    shard: Tensor, full: Tensor, layout: Layout, op: object, group: ProcessGroup, recipe: Recipe
) -> None:
    """Reduce the pieces of `full` into their owners' `shard`."""
    call = Call("fsdp.reduce_scatter", group, recipe, GRADIENTS)
    rows = call.reads(full, "gradients").view(len(layout), -1)
    shard = call.writes(shard, "shard")
    name, exchange = call.reduce_with(op, [full.dtype]), Pieces(call)
    for owner, (row, pieces) in enumerate(zip(rows, layout, strict=True)):
        target = shard if owner == call.rank else row
        for span, exact_because in pieces:
            exchange.add(owner, row[span], target[span], _why_exact(call, row, exact_because))
    exchange.reduce_scatter(name, [], async_op=False)


def all_reduce(
    shard: Tensor, pieces: Sequence[Piece], op: object, group: ProcessGroup, recipe: Recipe
) -> None:
    """Reduce the pieces of `shard` in place, among the ranks that hold the same shard."""
    call = Call("fsdp.all_reduce", group, recipe, REPLICAS)
    shard = call.writes(shard, "gradients")
    name, exchange = call.reduce_with(op, [shard.dtype]), Pieces(call)
    for span, exact_because in pieces:
        exchange.add(0, shard[span], shard[span], _why_exact(call, shard, exact_because))
    exchange.all_reduce(name, [], async_op=False)


def _why_exact(call: Call, source: Tensor, exact_because: str | None) -> str | None:
    # The whole parameter has been held against min_numel, so a piece's own size does not count.
    return exact_because or call.why_exact(source.dtype, call.recipe.min_numel)
