"""The mappings between the regions of a tensor- or sequence-parallel model.

Each is exact by default, and with `recipe` sends its forward format in both directions. A group of
one, or None, communicates nothing. The four that have a backward never write to their input or to
the incoming gradient, and work under activation checkpointing and `torch.compile`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from msamp._formats import Recipe, check_recipe
from msamp._policy import exact
from msamp._wire import calls
from msamp._wire.guards import outside_compiler
from msamp.distributed import _collectives, _stock
from msamp.distributed._call import by_rows, make_call
from msamp.distributed._group import FP8Group

__all__ = [
    "all_reduce",
    "copy_to_model_parallel_region",
    "gather_along_first_dim",
    "gather_along_first_dim_async",
    "gather_from_sequence_parallel_region",
    "reduce_from_model_parallel_region",
    "reduce_scatter_along_first_dim",
    "reduce_scatter_along_first_dim_async",
    "scatter_to_sequence_parallel_region",
]

_COMPILED = "compiled"


def all_reduce(
    x: Tensor, *, process_group: ProcessGroup | None, recipe: Recipe | None = None
) -> None:
    """Sum `x` over the group, in place."""
    if _size(process_group, recipe) > 1:
        with torch.no_grad():
            _all_reduce_(x, *_op_arguments(process_group, recipe))


def gather_along_first_dim(
    input_: Tensor, *, process_group: ProcessGroup | None, recipe: Recipe | None = None
) -> Tensor:
    """Return the ranks' inputs, joined along the first dimension."""
    return _map(input_.detach(), "gather", "identity", process_group, recipe, alone=input_)


def reduce_scatter_along_first_dim(
    input_: Tensor, *, process_group: ProcessGroup | None, recipe: Recipe | None = None
) -> Tensor:
    """Return this rank's share, along the first dimension, of the sum of the inputs."""
    return _map(input_.detach(), "reduce_scatter", "identity", process_group, recipe, alone=input_)


def gather_along_first_dim_async(
    input_: Tensor, *, process_group: ProcessGroup | None, recipe: Recipe | None = None
) -> tuple[Tensor, Work | None]:
    """Start `gather_along_first_dim`. Wait for the work, if any, before reading the output."""
    if _size(process_group, recipe) == 1:
        return input_, None
    return _start(input_, "gather", process_group, recipe, _off(process_group), async_op=True)


def reduce_scatter_along_first_dim_async(
    input_: Tensor, *, process_group: ProcessGroup | None, recipe: Recipe | None = None
) -> tuple[Tensor, Work | None]:
    """Start `reduce_scatter_along_first_dim`, like `gather_along_first_dim_async`."""
    if _size(process_group, recipe) == 1:
        return input_, None
    return _start(
        input_, "reduce_scatter", process_group, recipe, _off(process_group), async_op=True
    )


def copy_to_model_parallel_region(
    x: Tensor, process_group: ProcessGroup | None, *, recipe: Recipe | None = None
) -> Tensor:
    """Forward: identity. Backward: all-reduce."""
    return _map(x, "identity", "all_reduce", process_group, recipe, alone=x)


def reduce_from_model_parallel_region(
    x: Tensor, process_group: ProcessGroup | None, *, recipe: Recipe | None = None
) -> Tensor:
    """Forward: all-reduce. Backward: identity."""
    return _map(x, "all_reduce", "identity", process_group, recipe, alone=x)


def gather_from_sequence_parallel_region(
    x: Tensor, process_group: ProcessGroup | None, *, recipe: Recipe | None = None
) -> Tensor:
    """Forward: all-gather along the first dimension. Backward: reduce-scatter."""
    return _map(x, "gather", "reduce_scatter", process_group, recipe, alone=x)


def scatter_to_sequence_parallel_region(
    x: Tensor, process_group: ProcessGroup | None, *, recipe: Recipe | None = None
) -> Tensor:
    """Forward: reduce-scatter along the first dimension. Backward: all-gather."""
    return _map(x, "reduce_scatter", "gather", process_group, recipe, alone=x)


def _size(group: Any, recipe: Recipe | None) -> int:
    if recipe is not None:
        check_recipe(recipe)
    return 1 if group is None else int(group.size())


def _map(
    x: Tensor, forward: str, backward: str, group: Any, recipe: Recipe | None, alone: Tensor
) -> Tensor:
    size = _size(group, recipe)
    if size == 1:
        return alone
    _output_shape(x, forward, size)
    output: Tensor = _Mapping.apply(x, forward, backward, size, _op_arguments(group, recipe))
    return output


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: str, backward: str, size: int, arguments: Any
    ) -> Tensor:
        ctx.back = backward, size, arguments
        output: Tensor = (
            x.view_as(x) if forward == "identity" else _collective(x, forward, size, *arguments)
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward, size, arguments = ctx.back
        if backward != "identity":
            grad = _collective(grad, backward, size, *arguments)
        return grad, None, None, None, None


def _output_shape(x: Tensor, step: str, size: int) -> tuple[int, ...]:
    if step in ("identity", "all_reduce"):
        return tuple(x.shape)
    if x.dim() == 0:
        raise ValueError(f"{step} works along the first dimension, but got a scalar")
    if step == "gather":
        return (x.shape[0] * size, *x.shape[1:])
    if x.shape[0] % size:
        raise ValueError(
            f"reduce-scatter expects the first dimension to divide among {size} ranks, "
            f"but it is {x.shape[0]}"
        )
    return (x.shape[0] // size, *x.shape[1:])


def _start(
    x: Tensor, step: str, group: Any, recipe: Recipe | None, off: str | None, async_op: bool
) -> tuple[Tensor, Work | None]:
    x = x.detach().contiguous()
    output = x.new_empty(_output_shape(x, step, group.size()))
    if (recipe := _recipe_of(group, recipe)) is None:
        stock = _stock.all_gather if step == "gather" else _stock.reduce_scatter
        return output, stock(output, x, group=group, async_op=async_op)
    return output, _compressed(step, output, x, group, recipe, off, async_op)


@outside_compiler
def _compressed(
    step: str,
    output: Tensor,
    x: Tensor,
    group: Any,
    recipe: Recipe,
    off: str | None,
    async_op: bool = False,
) -> Work | None:
    name = {"gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    kind = group._kind if isinstance(group, FP8Group) else None
    call = make_call(
        name.get(step, step), group, recipe.for_forward(), async_op, kind, of_activations=True
    )
    call = call._replace(
        off=exact.of_caller(is_compiled=True) if off == _COMPILED else off or call.off
    )
    if step == "gather":
        return _collectives.gather_one(call, output, x)
    if step == "reduce_scatter":
        return _collectives.reduce_scatter_one(call, output, x, dist.ReduceOp.SUM)
    return calls.all_reduce(by_rows(call, [x]), [x], dist.ReduceOp.SUM)


def _sum_in_place(x: Tensor, group: ProcessGroup, recipe: Recipe | None, off: str | None) -> None:
    if recipe is not None:
        _compressed("all_reduce", x, x, group, recipe, off)
        return
    dense = x.contiguous()  # Gloo would overwrite the neighbours of a strided tensor.
    dist.all_reduce(dense, group=group)
    if dense is not x:
        x.copy_(dense)


def _recipe_of(group: Any, recipe: Recipe | None) -> Recipe | None:
    return group.recipe if recipe is None and isinstance(group, FP8Group) else recipe


def _off(group: Any) -> str | None:
    """Ask in forward, which knows its model. Compiled code has to ask when it runs."""
    return _COMPILED if torch.compiler.is_compiling() else exact.of_caller(group)


# torch.compile treats a custom operator as one opaque node. Its arguments must be plain, so the
# group goes by its name and the recipe by its fields, with no formats for an exact mapping.
def _op_arguments(group: Any, recipe: Recipe | None) -> tuple[str, str, list[int], str | None]:
    if (recipe := _recipe_of(group, recipe)) is None:
        return group.group_name, "", [0, 0], None
    formats = recipe.format + " " + (recipe.forward_format or "")
    return group.group_name, formats, [recipe.block_size or 0, recipe.min_numel], _off(group)


def _resolved(group: Any, formats: str, sizes: list[int]) -> tuple[ProcessGroup, Recipe | None]:
    format, _, forward = formats.partition(" ")
    fields: Any = format, sizes[0] or None, "nearest", sizes[1], forward or None
    return dist.distributed_c10d._resolve_process_group(group), Recipe(*fields) if format else None


@torch.library.custom_op("msamp::all_reduce_", mutates_args=["x"])
def _all_reduce_(x: Tensor, group: str, formats: str, sizes: list[int], off: str | None) -> None:
    _sum_in_place(x, *_resolved(group, formats, sizes), off)


@torch.library.custom_op("msamp::collective", mutates_args=())
def _collective(
    x: Tensor, step: str, size: int, group: str, formats: str, sizes: list[int], off: str | None
) -> Tensor:
    process_group, recipe = _resolved(group, formats, sizes)
    if step != "all_reduce":
        return _start(x, step, process_group, recipe, off, async_op=False)[0]
    output = x.clone(memory_format=torch.contiguous_format)
    _sum_in_place(output, process_group, recipe, off)
    return output


@_collective.register_fake
def _(x: Tensor, step: str, size: int, *arguments: Any) -> Tensor:
    return x.new_empty(_output_shape(x, step, size))
