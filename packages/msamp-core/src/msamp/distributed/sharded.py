"""Collectives on lists of tensors, for integrations with sharded training frameworks.

Each call is one pipelined exchange, however many tensors it has. Blocks start anew in each tensor,
and each goes exact or rounded by its own size. So a tensor's result does not depend on which others
share its call, and a run resumes to the bit even if the framework groups them differently.

The `_flat` forms take whole tensors and their `Shards`. Prefer them: a list for each rank costs the
host time for every rank and tensor. All ranks must give their shards in the same way: in place, or
in tensors of one dtype.

`exact` has, in each tensor's place, None to round it, or the reason why it travels exact.
`kind` names the traffic in `msamp.stats()`. Stochastic rounding depends on `seed`, by default
the next of the group's own, and on a tensor's place in its list.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import Recipe
from msamp._wire import calls
from msamp._wire.calls import Call, check_tensors
from msamp._wire.guards import outside_compiler
from msamp._wire.planning.cuts import Cut, Piece, Shards, Span
from msamp.distributed._call import make_call

__all__ = [
    "Piece",
    "Shards",
    "all_gather",
    "all_gather_flat",
    "all_reduce",
    "reduce_scatter",
    "reduce_scatter_flat",
    "suits_reduce_scatter",
]

_MOST_UNEVEN = 8


def suits_reduce_scatter(largest_share: float, total: float, ranks: int) -> bool:
    """Return False if one owner has over 8 times an even share: an all-reduce is then faster."""
    return largest_share * ranks <= _MOST_UNEVEN * total


@outside_compiler
def all_reduce(
    tensors: Sequence[Tensor],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "all_reduce",
    seed: int | None = None,
    exact: Sequence[str | None] | None = None,
) -> Work | None:
    """Reduce each of `tensors` in place."""
    call = make_call("sharded.all_reduce", group, recipe, async_op, kind, seed)
    tensors = list(tensors)
    cuts = _owned(call, [tensors], None if exact is None else [exact])
    return calls.all_reduce(call, tensors, op, cuts)


@outside_compiler
def reduce_scatter(
    outputs: Sequence[Tensor],
    inputs: Sequence[Sequence[Tensor]],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "reduce_scatter",
    seed: int | None = None,
    exact: Sequence[Sequence[str | None]] | None = None,
) -> Work | None:
    """Reduce the tensors `inputs[r]` into rank r's `outputs`.

    Ranks may own different numbers and sizes of tensors, or none. An output may be its own input,
    or have another floating dtype.
    """
    call = make_call("sharded.reduce_scatter", group, recipe, async_op, kind, seed)
    return _reduce_scatter(call, outputs, inputs, op, exact)


def _reduce_scatter(
    call: Call,
    outputs: Sequence[Tensor],
    inputs: Sequence[Sequence[Tensor]],
    op: Any,
    exact: Sequence[Sequence[str | None]] | None = None,
) -> Work | None:
    wholes, shards = _flattened(call, inputs, "inputs", outputs, "outputs")
    cuts = _owned(call, inputs, exact)
    return calls.reduce_scatter(call, shards, wholes, cuts, op, results=list(outputs))


@outside_compiler
def all_gather(
    outputs: Sequence[Sequence[Tensor]],
    inputs: Sequence[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "all_gather",
    seed: int | None = None,
    exact: Sequence[Sequence[str | None]] | None = None,
    differences: bool = False,
) -> Work | None:
    """Copy rank r's `inputs` into the tensors `outputs[r]` on every rank, its own included.

    An input may be its own output, or have another floating dtype.

    Args:
        differences: The outputs hold the same earlier values on every rank. Send the inputs'
            difference from them rounded, and add it. What one call loses, the next one sends.
    """
    call = make_call("sharded.all_gather", group, recipe, async_op, kind, seed)
    return _all_gather(call, outputs, inputs, exact, differences)


def _all_gather(
    call: Call,
    outputs: Sequence[Sequence[Tensor]],
    inputs: Sequence[Tensor],
    exact: Sequence[Sequence[str | None]] | None = None,
    differences: bool = False,
) -> Work | None:
    wholes, shards = _flattened(call, outputs, "outputs", inputs, "inputs")
    cuts = _owned(call, outputs, exact)
    return calls.all_gather(call, wholes, shards, cuts, differences=differences)


@outside_compiler
def reduce_scatter_flat(
    outputs: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    shards: Sequence[Shards],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "reduce_scatter",
    seed: int | None = None,
) -> Work | None:
    """Reduce each of `inputs`. This rank's shard of it goes to `outputs`, or in place for None.

    An output may have another floating dtype. Its padding is left as it is, or reduced.
    """
    call = make_call("sharded.reduce_scatter_flat", group, recipe, async_op, kind, seed)
    own, cuts = _paired(call, inputs, outputs, shards)
    return calls.reduce_scatter(call, own, inputs, cuts, op)


@outside_compiler
def all_gather_flat(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor] | None,
    shards: Sequence[Shards],
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "all_gather",
    seed: int | None = None,
    differences: bool = False,
) -> Work | None:
    """Fill each of `outputs` from every rank's shard of it: `inputs`, or in place for None.

    An input may have another floating dtype. An output's padding is left as it is, or gathered.
    `differences` is that of `all_gather`.
    """
    call = make_call("sharded.all_gather_flat", group, recipe, async_op, kind, seed)
    own, cuts = _paired(call, outputs, inputs, shards)
    return calls.all_gather(call, outputs, own, cuts, differences=differences)


def _owned(
    call: Call, lists: Sequence[Sequence[Tensor]], exact: Sequence[Sequence[str | None]] | None
) -> list[Cut]:
    """Return a cut for each tensor in each rank's list."""
    reasons = [[None] * len(own) for own in lists] if exact is None else exact
    if list(map(len, reasons)) != list(map(len, lists)):
        raise ValueError(f"{call.name} expects an entry in exact for each tensor")
    return [
        Cut((Span(exact_because=reason or None),), owner=owner)
        for owner, own in enumerate(reasons)
        for reason in own
    ]


def _paired(
    call: Call, wholes: Sequence[Tensor], own: Sequence[Tensor] | None, shards: Sequence[Shards]
) -> tuple[Sequence[Tensor], list[Cut]]:
    if len(shards) != len(wholes) or (own is not None and len(own) != len(wholes)):
        raise ValueError(f"{call.name} expects outputs, inputs and shards of the same length")
    for each in shards:
        if not isinstance(each, Shards):
            raise TypeError(f"{call.name} expects Shards, but got {type(each).__name__}")
    return () if own is None else own, [each._cut for each in shards]


def _flattened(
    call: Call,
    lists: Sequence[Sequence[Tensor]],
    lists_role: str,
    own: Sequence[Tensor],
    own_role: str,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Return all ranks' tensors in one list, and a list with `own` in this rank's places."""
    size, rank = call.group.size(), call.group.rank()
    if len(lists) != size:
        raise ValueError(
            f"{call.name} expects a list in {lists_role} for each of {size} ranks, "
            f"but got {len(lists)}"
        )
    check_tensors(call.name, [*lists[rank], *own])
    expected, got = ([tensor.numel() for tensor in each] for each in (lists[rank], own))
    if expected != got:
        raise ValueError(f"{call.name} expects {own_role} of sizes {expected}, but got {got}")
    shards: list[Tensor | None] = [None] * sum(map(len, lists[:rank]))
    shards += [None if a is b else b for a, b in zip(lists[rank], own, strict=True)]
    return [tensor for each in lists for tensor in each], shards
