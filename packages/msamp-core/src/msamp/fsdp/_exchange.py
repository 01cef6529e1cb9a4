"""A unit's collectives, each as one call of core's algorithms.

A *piece* is the part of one parameter that lies in one rank's shard. Blocks start anew in each
piece, so that no two parameters share a scale, and padding never sets one.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup, Work

from msamp._formats import Recipe
from msamp._kernels import seeds
from msamp.distributed import _algorithms
from msamp.distributed._call import Call
from msamp.distributed._parts import Part

WEIGHTS, GRADIENTS, REPLICAS = "fsdp_weights", "fsdp_gradients", "fsdp_replicas"
"""The kinds of traffic in `stats()`."""


class Piece(NamedTuple):
    span: slice
    """Where it lies in its shard."""
    exact_because: str | None


Layout = Sequence[Sequence[Piece]]
"""The pieces of each rank's shard."""


class Gather:
    """One all-gather of weights, to which each rank's pieces are added in order."""

    def __init__(self, group: ProcessGroup, recipe: Recipe) -> None:
        # Forward, recomputation and backward gather apart, and must all get the same weights.
        nearest = dataclasses.replace(recipe, rounding="nearest")
        self.call = Call("fsdp.all_gather", group, nearest, WEIGHTS)
        self.owned: list[list[Part]] = [[] for _ in range(self.call.size)]

    def add(self, owner: int, source: Tensor, target: Tensor, exact_because: str | None) -> None:
        """Add a piece. Only its owner reads `source`."""
        target = self.call.writes(target, "weights")
        source = self.call.reads(source, "shard") if owner == self.call.rank else target
        self.owned[owner].append(_part(self.call, source, target, exact_because, None))

    def launch(self, async_op: bool = False) -> Work | None:
        _describe(self.call, self.owned)
        algorithm = partial(_algorithms.all_gather, self.owned)
        return self.call.launch(algorithm, self.owned[self.call.rank], [], async_op)


def all_gather(
    full: Tensor, shard: Tensor, layout: Layout, group: ProcessGroup, recipe: Recipe
) -> None:
    """Fill the pieces of `full`, which is every rank's shard end to end."""
    gather = Gather(group, recipe)
    for owner, (row, pieces) in enumerate(zip(full.view(len(layout), -1), layout, strict=True)):
        for span, exact_because in pieces:
            gather.add(owner, shard[span], row[span], exact_because)
    gather.launch()


def reduce_scatter(
    shard: Tensor, full: Tensor, layout: Layout, op: object, group: ProcessGroup, recipe: Recipe
) -> None:
    """Reduce the pieces of `full` into their owners' `shard`."""
    call = Call("fsdp.reduce_scatter", group, recipe, GRADIENTS)
    rows = call.reads(full, "gradients").view(len(layout), -1)
    shard = call.writes(shard, "shard")
    name, seed = call.reduce_with(op, [full.dtype]), call.draw_seed()
    owned = [
        [
            _part(
                call,
                row[span],
                (shard if owner == call.rank else row)[span],
                exact_because,
                seeds.derive(seed, owner, span.start),
            )
            for span, exact_because in pieces
        ]
        for owner, (row, pieces) in enumerate(zip(rows, layout, strict=True))
    ]
    _describe(call, owned)
    parts = [part for parts in owned for part in parts]
    call.launch(partial(_algorithms.reduce_scatter, owned, name), parts, [], async_op=False)


def all_reduce(
    shard: Tensor, pieces: Sequence[Piece], op: object, group: ProcessGroup, recipe: Recipe
) -> None:
    """Reduce the pieces of `shard` in place, among the ranks that hold the same shard."""
    call = Call("fsdp.all_reduce", group, recipe, REPLICAS)
    shard = call.writes(shard, "gradients")
    name, seed = call.reduce_with(op, [shard.dtype]), call.draw_seed()
    parts = [
        _part(call, shard[span], shard[span], exact_because, seeds.derive(seed, span.start))
        for span, exact_because in pieces
    ]
    _describe(call, [parts])
    call.launch(partial(_algorithms.all_reduce, parts, name, None), parts, [], async_op=False)


def _part(
    call: Call, source: Tensor, target: Tensor, exact_because: str | None, seed: int | None
) -> Part:
    # The whole parameter has been held against min_numel, so a piece's own size does not count.
    reason = exact_because or call.why_exact(source.dtype, call.recipe.min_numel)
    return call.part(source, target, reason, seed)


def _describe(call: Call, owned: Sequence[Sequence[Part]]) -> None:
    call.facts["pieces"] = [[(p.numel, p.exact_because) for p in parts] for parts in owned]
