"""The list interface: how DDP, FSDP, the public collectives and the adapters enter the engine.

A call has a few tensors, each with a `Cut` that says where its parameters lie and who owns them.
Nothing here grows with the number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from msamp._wire import entry
from msamp._wire.entry import Call, check_tensors
from msamp._wire.planning import layouts, ops
from msamp._wire.planning.cuts import WHOLE, Cut
from msamp._wire.planning.layout import Context
from msamp._wire.planning.ops import Reducer
from msamp._wire.planning.plan import Request
from msamp._wire.running.channel import channel_for
from msamp._wire.running.work import Work


def all_reduce(
    call: Call,
    tensors: Sequence[Tensor],
    op: Any,
    cuts: Sequence[Cut] | None = None,
    *,
    dst: int | None = None,
    residuals: Mapping[int, Tensor] | None = None,
    after: Callable[[], object] | None = None,
    held: Sequence[Tensor] = (),
    reducer: Reducer | None = None,
    results: list[Tensor] | None = None,
) -> Work | None:
    """Reduce in place: on every rank, or on group rank `dst`.

    Args:
        residuals: By a span's place in the call: where to add what this rank's roundings lose.
        after: Called once the results are in place.
        held: Tensors that `after` reads, to keep until the device is done.
        reducer: What reduces the values, if they are not numbers of their dtype.
    """
    check_tensors(call.name, tensors)
    name, residuals = _operator(op, () if reducer else tensors), residuals or {}
    receives = dst is None or dst == call.group.rank()
    arguments = _or_whole(cuts, tensors), True, receives, tuple(residuals)
    request = Request("all_reduce", layouts.in_place, arguments, name, dst, reducer=reducer)
    results = list(tensors) if results is None else results
    return entry.run(call, request, [*tensors, *residuals.values()], results, after, held)


def broadcast(
    call: Call, tensors: Sequence[Tensor], src: int, cuts: Sequence[Cut] | None = None
) -> Work | None:
    """Copy the tensors of group rank `src` to all ranks, itself included."""
    check_tensors(call.name, tensors)
    arguments = _or_whole(cuts, tensors), src == call.group.rank(), True, ()
    request = Request("broadcast", layouts.in_place, arguments, root=src)
    return entry.run(call, request, tensors, list(tensors))


def reduce_scatter(
    call: Call,
    shards: Sequence[Tensor | None],
    wholes: Sequence[Tensor],
    cuts: Sequence[Cut],
    op: Any,
    *,
    reducer: Reducer | None = None,
    results: list[Tensor] | None = None,
) -> Work | None:
    """Reduce each of `wholes` into its owners' shards: those given, or in place for None."""
    tensors, places = _joined(call, wholes, shards)
    name, arguments = _operator(op, () if reducer else wholes), (tuple(cuts), places, False)
    request = Request("reduce_scatter", layouts.sharded, arguments, name, reducer=reducer)
    results = [tensors[place] for place in places] if results is None else results
    return entry.run(call, request, tensors, results)


def all_gather(
    call: Call,
    wholes: Sequence[Tensor],
    shards: Sequence[Tensor | None],
    cuts: Sequence[Cut],
    *,
    differences: bool = False,
    kept: Sequence[Tensor] = (),
    held: Sequence[Tensor] = (),
) -> Work | None:
    """Fill each of `wholes` from its owners' shards: those given, or in place for None.

    Args:
        differences: Send the shards' difference from `wholes`, and add it.
        kept: The shard of each kept span.
        held: Tensors from another stream than the one that waits, to keep until the device is done.
    """
    tensors, places = _joined(call, wholes, shards)
    arguments = tuple(cuts), places, True
    request = Request("all_gather", layouts.sharded, arguments, differences=differences)
    return entry.run(call, request, [*tensors, *kept], list(wholes), held=held)


def all_gather_apart(
    call: Call,
    shard: Tensor,
    targets: Sequence[Tensor],
    cut: Cut,
    places: Sequence[tuple[int, int]],
) -> Work | None:
    """Gather each of a flat tensor's spans to a place of its own: a target, and a byte offset."""
    shifted = tuple((target + 1, offset) for target, offset in places)
    request = Request("all_gather", layouts.scattered, (cut, shifted))
    return entry.run(call, request, [shard, *targets], list(targets))


def all_to_all(
    call: Call,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    receives: Sequence[int],
    sends: Sequence[int],
    by_rows: bool = False,
) -> Work | None:
    """Exchange that many values with each rank. Each list has one tensor, or one for each rank."""
    size, rank, tensors = call.group.size(), call.group.rank(), [*inputs, *outputs]
    if not len(sends) == len(receives) == size or sends[rank] != receives[rank]:
        raise ValueError(
            f"{call.name} expects a size for each of {size} ranks, and this rank to receive "
            f"from itself what it sends, but it sends {sends} values and receives {receives}"
        )
    check_one_dtype(call, tensors)
    even = len({*sends, *receives}) == 1
    widths = tuple(t.shape[-1] if t.dim() > 1 else 0 for t in tensors if by_rows)
    arguments = tuple(sends), tuple(receives), widths
    request = Request("all_to_all", layouts.all_to_all, arguments, recurs=even)
    return entry.run(call, request, tensors, list(outputs))


def rounds(call: Call, tensor: Tensor) -> bool:
    """Return whether a sum or a copy of such a tensor travels as FP8, if it is large enough."""
    context = Context((), call.recipe, None, call.group.rank(), call.group.size())
    return not (
        layouts.why_all_exact(context, tensor.dtype)
        or channel_for(call.group, tensor.device).why_uncompressed()
    )


def check_one_dtype(call: Call, tensors: Sequence[Tensor]) -> None:
    first, *others = dict.fromkeys([tensor.dtype for tensor in tensors])
    if others:
        raise TypeError(f"{call.name} expects one dtype, but got {first} and {others[0]}")


def _operator(op: Any, tensors: Sequence[Tensor]) -> str:
    name = ops.op_name(op)
    for dtype in {tensor.dtype for tensor in tensors}:
        ops.check_op(name, dtype)
    return name


def _or_whole(cuts: Sequence[Cut] | None, tensors: Sequence[Tensor]) -> tuple[Cut, ...]:
    return (WHOLE,) * len(tensors) if cuts is None else tuple(cuts)


def _joined(
    call: Call, wholes: Sequence[Tensor], shards: Sequence[Tensor | None]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """Return all the tensors, and for each whole the index of its shard."""
    tensors, places = list(wholes), list(range(len(wholes)))
    for index, shard in enumerate(shards):
        if shard is not None:
            places[index] = len(tensors)
            tensors.append(shard)
    check_tensors(call.name, tensors)
    return tensors, tuple(places)
