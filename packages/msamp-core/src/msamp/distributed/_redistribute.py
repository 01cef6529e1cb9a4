"""`DTensor.redistribute` on one mesh dimension, with its gathers and sums rounded row by row."""

import dataclasses
import functools
import json
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from msamp._formats import FLOAT_DTYPES, Recipe
from msamp._policy.evaluation import Strangers
from msamp.distributed._group import RowGroup

KIND = "tensor_parallel"


def as_text(recipe: Recipe) -> str:
    """A compiled graph can hold text, but not a `Recipe`."""
    return json.dumps(dataclasses.asdict(recipe))


def redistribute(x: DTensor, target: Placement, recipe: str, mode: int) -> DTensor:
    if not isinstance(target, (Shard, Replicate)) or x.device_mesh.ndim > 1:
        return x.redistribute(placements=(target,))
    moved: DTensor = _in_graph(x, target.dim if isinstance(target, Shard) else None, recipe, mode)
    return moved


# Backward depends on the gradient's placement, which Dynamo would only guess. The tracer after it
# sees the real one.
@torch.compiler.allow_in_graph
def _in_graph(x: DTensor, shard_dim: int | None, recipe: str, mode: int) -> Any:
    return _Redistribute.apply(
        x, Replicate() if shard_dim is None else Shard(shard_dim), recipe, mode
    )


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, target: Placement, recipe: str, mode: int) -> DTensor:
        (source,) = x.placements
        ctx.back = Replicate() if source.is_partial() else source, recipe, mode
        return _move(x, target, recipe, mode)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None, None]:
        return _move(grad, *ctx.back), None, None, None


def _move(x: DTensor, target: Placement, recipe: str, mode: int) -> DTensor:
    source: Any = x.placements[0]
    group, local = x.device_mesh.get_group(), x.to_local()
    size, masked = group.size(), getattr(source, "mask_buffer", None)
    sums = source == Partial() or masked is not None
    cut = target if sums else source
    dim = cut.dim % x.dim() if type(cut) is Shard else None
    gathers = dim is not None and not sums and target.is_replicate()
    by_rows = x.dim() > 1 and dim != x.dim() - 1 and x.dtype in FLOAT_DTYPES and size > 1
    if not (by_rows and (gathers or (sums and (dim is not None or target.is_replicate())))):
        stock: Any = x.view_as(x) if source == target else x.redistribute(placements=(target,))
        return stock  # type: ignore[no-any-return]
    if masked is not None:  # A row-wise embedding has yet to zero the rows of other ranks' tokens.
        masked.apply_mask(local)
        masked.release_mask()
    if dim is None:
        result = _collective(local, "all_reduce", size, group.group_name, recipe, mode)
    else:
        length = x.shape[dim]
        share = -(-length // size)  # As `torch.chunk` cuts.
        rows = local.movedim(dim, 0)
        # With `len(rows)`, torch.compile would make a graph for each length.
        if missing := (share if gathers else share * size) - rows.shape[0]:
            rows = F.pad(rows, [0] * (2 * rows.dim() - 1) + [missing])
        step = "gather" if gathers else "reduce_scatter"
        kept = length if gathers else max(length - share * group.rank(), 0)
        rows = _collective(rows, step, size, group.group_name, recipe, mode)[:kept]
        result = rows.movedim(0, dim).contiguous()
    stride = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(result, x.device_mesh, (target,), shape=x.shape, stride=stride)


@torch.library.custom_op("msamp::rows_collective", mutates_args=())
def _collective(x: Tensor, step: str, size: int, group: str, recipe: str, mode: int) -> Tensor:
    real = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    rows, output = (
        RowGroup(real, _parsed(recipe), kind=KIND),
        _output(x, step, size, group, recipe, mode),
    )
    rows.exact_if = functools.partial(Strangers.on(real).why_exact, mode)
    if step == "all_reduce":
        work = rows.allreduce(output.copy_(x))
    elif step == "gather":
        work = rows.all_gather_single(output, x.contiguous())
    else:
        work = rows.reduce_scatter_single(output, x.contiguous())
    assert work is not None
    work.wait()
    return output


def _output(x: Tensor, step: str, size: int, group: str, recipe: str, mode: int) -> Tensor:
    length = x.shape[0]
    lengths = {"all_reduce": length, "gather": length * size, "reduce_scatter": length // size}
    return x.new_empty(lengths[step], *x.shape[1:])


_collective.register_fake(_output)


@functools.cache
def _parsed(recipe: str) -> Recipe:
    return Recipe(**json.loads(recipe))
