"""Collectives on lists of tensors, for integrations with sharded training frameworks.

Each call is one pipelined exchange, however many tensors it has. Blocks start anew in each tensor,
and each goes exact or as FP8 by its own size. So a tensor's result does not depend on which others
share its call, and a run resumes to the bit even if the framework groups them differently.

`kind` names the traffic in `msamp.stats()`. Stochastic rounding depends on `seed`, which by default
comes from torch's CPU generator, and on a tensor's place in its list.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import FLOAT_DTYPES, Recipe
from msamp.distributed._call import Call
from msamp.distributed._pieces import Pieces

__all__ = ["all_gather", "all_reduce", "reduce_scatter"]


def all_reduce(
    tensors: Sequence[Tensor],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
    kind: str = "all_reduce",
    seed: int | None = None,
) -> Work | None:
    """Reduce each of `tensors` in place."""
    call = Call("sharded.all_reduce", group, recipe, kind)
    flats = [call.writes(tensor, "tensors") for tensor in tensors]
    name = call.reduce_with(op, {flat.dtype for flat in flats})
    pieces = Pieces(call, seed)
    for flat in flats:
        pieces.add(0, flat, flat, call.why_exact(flat.dtype, len(flat)))
    return pieces.all_reduce(name, list(tensors), async_op)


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
) -> Work | None:
    """Reduce the tensors `inputs[r]` into rank r's `outputs`.

    Ranks may own different numbers and sizes of tensors, or none. An output may be its own input,
    or have another floating dtype.
    """
    call = Call("sharded.reduce_scatter", group, recipe, kind)
    sources = [[call.reads(tensor, "inputs") for tensor in tensors] for tensors in inputs]
    targets = [call.writes(tensor, "outputs") for tensor in outputs]
    _check_own(call, sources, "inputs", targets, "outputs")
    name = call.reduce_with(op, {flat.dtype for flats in sources for flat in flats})
    pieces = Pieces(call, seed)
    for owner, flats in enumerate(sources):
        for source, target in zip(flats, targets if owner == call.rank else flats, strict=True):
            pieces.add(owner, source, target, call.why_exact(source.dtype, len(source) * call.size))
    return pieces.reduce_scatter(name, list(outputs), async_op)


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
        exact: For each of `outputs`, None for FP8, or the reason why it travels exact.
        differences: The outputs hold the same earlier values on every rank. Send the inputs'
            difference from them as FP8, and add it. What one call loses, the next one sends.
    """
    call = Call("sharded.all_gather", group, recipe, kind)
    sources = [call.reads(tensor, "inputs") for tensor in inputs]
    targets = [[call.writes(tensor, "outputs") for tensor in tensors] for tensors in outputs]
    _check_own(call, targets, "outputs", sources, "inputs")
    reasons = [[None] * len(flats) for flats in targets] if exact is None else exact
    if list(map(len, reasons)) != list(map(len, targets)):
        raise ValueError(f"{call.name} expects an entry in exact for each tensor in outputs")
    call.facts["differences"] = differences
    pieces = Pieces(call, seed)
    for owner, flats in enumerate(targets):
        own = sources if owner == call.rank else flats
        for source, target, reason in zip(own, flats, reasons[owner], strict=True):
            reason = reason or call.why_exact(target.dtype, len(target) * call.size)
            pieces.add(owner, source, target, reason, differences)
    return pieces.all_gather([tensor for tensors in outputs for tensor in tensors], async_op)


def _check_own(
    call: Call,
    lists: Sequence[Sequence[Tensor]],
    lists_role: str,
    own: Sequence[Tensor],
    own_role: str,
) -> None:
    """Raise unless there is a list for each rank, and this rank's matches `own`."""
    if len(lists) != call.size:
        raise ValueError(
            f"{call.name} expects a list in {lists_role} for each of {call.size} ranks, "
            f"but got {len(lists)}"
        )
    expected, got = [len(flat) for flat in lists[call.rank]], [len(flat) for flat in own]
    if expected != got:
        raise ValueError(f"{call.name} expects {own_role} of sizes {expected}, but got {got}")
    for first, second in zip(lists[call.rank], own, strict=True):
        if first.dtype != second.dtype and not {first.dtype, second.dtype} <= set(FLOAT_DTYPES):
            raise TypeError(f"{call.name} cannot convert between {first.dtype} and {second.dtype}")
