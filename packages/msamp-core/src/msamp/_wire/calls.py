"""The one way to the wire: DDP, FSDP, the public collectives and the adapters all enter here.

A call has a few tensors, each with a `Cut` that says where its parameters lie and who owns them.
Nothing here grows with the number of ranks.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from msamp._formats import Recipe
from msamp._kernels import backends
from msamp._wire import agreement, gate
from msamp._wire.carry import Carry
from msamp._wire.feedback import Feedback
from msamp._wire.guards import labelled
from msamp._wire.planning import layouts, reducers
from msamp._wire.planning.cuts import WHOLE, Cut
from msamp._wire.planning.layout import Context
from msamp._wire.planning.plan import Plan, Request
from msamp._wire.running.channel import Channel, channel_for, checks_calls
from msamp._wire.running.job import Job
from msamp._wire.running.work import Work


class Call(NamedTuple):
    """How a collective was called."""

    name: str
    group: ProcessGroup
    recipe: Recipe
    kind: str
    """The name of its traffic in `stats()`."""
    async_op: bool = False
    seed: int | None = None
    """For stochastic rounding. None: the group's next."""
    of_activations: bool = False
    finishes_at_wait: bool = False
    """The caller waits for it, at the same point on every rank."""
    off: str | None = None
    """Why it goes through stock's collective at the moment, whatever its group."""
    width: int = 0
    """The length of a row, which no block crosses. Zero: the tensors are flat."""
    feedback: Feedback | None = None


class GroupProxy:
    """Something that stands for a process group, and can be passed in its place."""

    _group: ProcessGroup
    finishes_at_wait = False
    exact_if: Callable[[], str | None] | None = None


def real_group(group: Any) -> ProcessGroup:
    """Return the process group that `group` stands for: the default one for None."""
    if isinstance(group, GroupProxy):
        return group._group
    if group is None and (group := dist.group.WORLD) is None:
        dist.get_rank()  # Raises torch's own error.
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that this rank belongs to, but got {group!r}"
        )
    return group


def all_reduce(
    call: Call,
    tensors: Sequence[Tensor],
    op: Any,
    cuts: Sequence[Cut] | None = None,
    *,
    dst: int | None = None,
    carry: Carry | None = None,
    reducer: reducers.Reducer | None = None,
    results: list[Tensor] | None = None,
) -> Work | None:
    """Reduce in place: on every rank, or on group rank `dst`.

    Args:
        carry: What the values take along from earlier calls.
        reducer: What reduces the values, if they are not numbers of their dtype.
    """
    check_tensors(call.name, tensors)
    name = operator(op, () if reducer else tensors)
    arguments = _or_whole(cuts, tensors), True, dst in (None, call.group.rank())
    request = Request("all_reduce", layouts.in_place, arguments, name, dst, reducer=reducer)
    results = list(tensors) if results is None else results
    return run(call, request, tensors, results, carry)


def broadcast(
    call: Call, tensors: Sequence[Tensor], src: int, cuts: Sequence[Cut] | None = None
) -> Work | None:
    """Copy the tensors of group rank `src` to all ranks, itself included."""
    check_tensors(call.name, tensors)
    arguments = _or_whole(cuts, tensors), src == call.group.rank(), True
    request = Request("broadcast", layouts.in_place, arguments, root=src)
    return run(call, request, tensors, list(tensors))


def reduce_scatter(
    call: Call,
    shards: Sequence[Tensor | None],
    wholes: Sequence[Tensor],
    cuts: Sequence[Cut],
    op: Any,
    *,
    reducer: reducers.Reducer | None = None,
    results: list[Tensor] | None = None,
) -> Work | None:
    """Reduce each of `wholes` into its owners' shards: those given, or in place for None."""
    tensors, places = _joined(call, wholes, shards)
    name, arguments = operator(op, () if reducer else wholes), (tuple(cuts), places, False)
    request = Request("reduce_scatter", layouts.sharded, arguments, name, reducer=reducer)
    results = [tensors[place] for place in places] if results is None else results
    return run(call, request, tensors, results)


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
    return run(call, request, [*tensors, *kept], list(wholes), held=held)


def all_gather_apart(
    call: Call, shard: Tensor, targets: Sequence[Tensor], cut: Cut, places: Sequence[Any]
) -> Work | None:
    """Gather each of a flat tensor's spans to a place of its own: a target, and a byte offset."""
    shifted = tuple((target + 1, offset) for target, offset in places)
    request = Request("all_gather", layouts.scattered, (cut, shifted))
    return run(call, request, [shard, *targets], list(targets))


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
    widths = tuple(t.shape[-1] if t.dim() > 1 else 0 for t in tensors if by_rows)
    arguments, even = (tuple(sends), tuple(receives), widths), len({*sends, *receives}) == 1
    request = Request("all_to_all", layouts.all_to_all, arguments, recurs=even)
    return run(call, request, tensors, list(outputs))


def run(
    call: Call,
    request: Request,
    tensors: Sequence[Tensor],
    results: list[Tensor],
    carry: Carry | None = None,
    held: Sequence[Tensor] = (),
) -> Work | None:
    """Run a collective on `tensors`, which its layout numbers from `FIRST_TENSOR`.

    Args:
        results: What the work's future holds.
    """
    with labelled(call.name):
        work = Work(call.name, results)
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            got = sorted(map(str, devices))
            raise ValueError(f"{call.name} expects its tensors on one device, but got {got}")
        if devices:
            channel = channel_for(call.group, devices.pop())
            plan = _plan(call, request, tensors, channel)
            seed = None
            if call.recipe._is_random:
                seed = channel.seeds.next(call.recipe) if call.seed is None else call.seed
            job = Job(call.group, channel, plan, tensors, work, call.kind, seed, carry)
            job.feedback = call.feedback
            for index in plan.written.intersection(job.originals):
                check_writable(call.name, job.originals[index])
            job.temporaries += held
            channel.scheduler.submit(job, call.async_op and call.finishes_at_wait)
        else:  # No rank has any, and there is no telling which device the group serves.
            work.finish()
        if call.async_op:
            return work
        work.wait()
    return None


def _plan(call: Call, request: Request, tensors: Sequence[Tensor], channel: Channel) -> Plan:
    group, device = call.group, channel.device
    # This reports a missing library before anything is sent.
    kernels, captured = channel.kernels or backends.backend(device), backends.is_capturing(device)
    signature = tuple([(tensor.dtype, tensor.numel()) for tensor in tensors])
    place = group.rank(), group.size()
    context = Context(signature, call.recipe, request.op, *place, call.width, call.off)
    if checks_calls() and not captured:
        agreement.check(call.name, group, request, context)
    context = context._replace(off=call.off or channel.why_off())
    key: Any = request, context, kernels
    if not request.recurs or (plan := channel.plans.get(key)) is None:
        plan = Plan(request, context, kernels)
        if request.recurs:
            channel.plans.put(key, plan)
    if captured:
        _check_capture(call, plan, device)
        channel.topology()
    spared = call.of_activations and context.off is gate.NVLINKED and plan.spares_values
    if spared and not channel.has_warned:
        channel.has_warned = True
        warnings.warn(
            "msamp leaves these activations exact: their group lies inside one NVLink domain, "
            "where encoding costs more time than it saves. MSAMP_COMPRESS=1 compresses them anyway",
            stacklevel=1,
        )
    return plan


def _check_capture(call: Call, plan: Plan, device: torch.device) -> None:
    """A graph can hold a call whose tables are on the device already, and which takes no seed."""
    if call.recipe._is_random and plan.layout.pieces.are_rounded.any():
        backends.refuse_capture(
            call.name, device, "the seed of its stochastic rounding or rotation"
        )
    if plan.chunks is None and not plan.is_dense:
        remedy = "Make the same call once before the capture"
        raise RuntimeError(
            f"{call.name} cannot be planned while a CUDA graph is captured. "
            + (remedy if plan.request.recurs else "With uneven splits, call it outside the graph")
        )


def check_tensors(name: str, tensors: Sequence[Tensor]) -> None:
    """Raise unless all are plain tensors."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} expects a tensor, but got {type(tensor).__name__}")
        if tensor.layout is not torch.strided or (
            type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__")
        ):
            raise TypeError(
                f"{name} expects a plain dense tensor, but got a {type(tensor).__name__} with "
                f"layout {tensor.layout}"
            )


def check_writable(name: str, tensor: Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if any(length > 1 and not stride for length, stride in steps) and tensor.numel():
        raise ValueError(f"{name} cannot write to an expanded tensor")


def check_one_dtype(call: Call, tensors: Sequence[Tensor]) -> None:
    first, *others = dict.fromkeys([tensor.dtype for tensor in tensors])
    if others:
        raise TypeError(f"{call.name} expects one dtype, but got {first} and {others[0]}")


def operator(op: Any, tensors: Sequence[Tensor] = ()) -> str:
    """Return the name of a `ReduceOp`, which has to be defined for the tensors' dtypes."""
    kind = getattr(op, "op", op)
    if not isinstance(kind, ReduceOp.RedOpType):
        raise TypeError(f"op must be a torch.distributed.ReduceOp, but got {op!r}")
    for dtype in {tensor.dtype for tensor in tensors}:
        if kind.name not in (allowed := reducers.OPERATORS.get(dtype, ())):
            if allowed:
                raise ValueError(f"op must be one of {allowed} for {dtype}, but got {kind.name}")
            is_fp8 = dtype.is_floating_point
            why = "use DistOp for FP8 codes" if is_fp8 else "torch has no arithmetic for it"
            raise TypeError(f"cannot reduce {dtype}: {why}")
    return str(kind.name)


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
