"""The one way into the engine: it checks a call, runs it, and has it counted."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._formats import Recipe
from msamp._kernels import backends, seeds
from msamp._wire import agreement
from msamp._wire.guards import labelled
from msamp._wire.planning.draft import Site
from msamp._wire.planning.layout import Context
from msamp._wire.planning.plan import Plan, Request
from msamp._wire.running import settings
from msamp._wire.running.channel import NVLINKED, channel_for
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
    """For stochastic rounding. None: one from torch's generator."""
    of_activations: bool = False
    finishes_at_wait: bool = False
    """The caller waits for it, at the same point on every rank."""
    exact_because: str | None = None
    """Why it is not compressed, whatever its group."""
    if_uncompressed: Callable[[str], None] | None = None
    """Is told why, if its group is not compressed."""
    before: Callable[[], object] | None = None
    """Is called before any value is read, on a GPU in stream order. It may wait for other ranks."""
    width: int = 0
    """The length of a row, which no block crosses. Zero: the tensors are flat."""


def run(
    call: Call,
    request: Request,
    tensors: Sequence[Tensor],
    results: list[Tensor],
    after: Callable[[], object] | None = None,
    held: Sequence[Tensor] = (),
) -> Work | None:
    """Run a collective on `tensors`, which its layout numbers from `FIRST_TENSOR`.

    Args:
        results: What the work's future holds.
        after: Called once the results are in place, on a GPU in stream order.
        held: Tensors to keep until the device is done, since they are from a third stream.
    """
    with labelled(call.name):
        work = Work(call.name, results)
        if tensors:
            _submit(call, request, tensors, work, after, held)
        else:  # No rank has any, and there is no telling which device the group serves.
            work.finish()
        if call.async_op:
            return work
        work.wait()
    return None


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


def _submit(
    call: Call,
    request: Request,
    tensors: Sequence[Tensor],
    work: Work,
    after: Callable[[], object] | None,
    held: Sequence[Tensor],
) -> None:
    group, recipe, device = call.group, call.recipe, tensors[0].device
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(
            f"{call.name} expects its tensors on one device, but got {sorted(map(str, devices))}"
        )
    channel, captured = channel_for(group, device), backends.is_capturing(device)
    kernels = channel.kernels or backends.backend(device)  # Reports a missing library in time.
    signature = tuple([(tensor.dtype, tensor.numel()) for tensor in tensors])
    context = Context(signature, recipe, request.op, group.rank(), group.size(), call.width)
    if settings.checks_calls() and not captured:
        agreement.check(call.name, group, request, context)
    because = call.exact_because or channel.why_uncompressed()
    if because and call.if_uncompressed and not call.exact_because:
        call.if_uncompressed(f"its group is left exact ({because})")
    key: Any = request, context, because, kernels
    if not request.recurs or (plan := channel.plans.get(key)) is None:
        plan = Plan(request, context, because)
        if request.recurs:
            channel.plans.put(key, plan)
    if captured:
        _check_capture(call, plan, device)
        channel.topology()
    if call.of_activations and because is NVLINKED and plan.spares_values:
        _warn_of_exact_activations()

    def locate() -> Site:
        return Site(channel.topology(), channel.tuning, kernels, device)

    seed = call.seed
    if seed is None or recipe.rounding == "nearest":
        seed = seeds.draw(recipe)
    job = Job(group, plan, tensors, work, locate, call.kind, seed, call.before, after, captured)
    for index, tensor in job.originals.items():
        if index in plan.written:
            check_writable(call.name, tensor)
    job.temporaries += held
    channel.scheduler.submit(job, call.async_op, call.finishes_at_wait)


def _check_capture(call: Call, plan: Plan, device: torch.device) -> None:
    """A graph can hold a call whose tables are on the device already, and which draws no seed."""
    if call.recipe.rounding == "stochastic" and plan.layout.pieces.are_rounded.any():
        backends.refuse_capture(call.name, device, "the seed of its stochastic rounding")
    if plan.chunks is None and not plan.is_dense:
        remedy = "Make the same call once before the capture"
        raise RuntimeError(
            f"{call.name} cannot be planned while a CUDA graph is captured. "
            + (remedy if plan.request.recurs else "With uneven splits, call it outside the graph")
        )


@functools.cache
def _warn_of_exact_activations() -> None:
    warnings.warn(
        "msamp leaves these activations exact: their group lies inside one NVLink domain, where "
        "encoding them would cost more time than it saves. MSAMP_COMPRESS=1 compresses them anyway",
        stacklevel=1,
    )
