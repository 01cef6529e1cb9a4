"""The six collectives, with torch.distributed's signatures and a keyword `recipe`.

float32, bfloat16 and float16 are rounded in copies, SUM and AVG. Other dtypes and operators, and
calls below `recipe.min_numel`, travel exact and show in `msamp.stats()`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import Recipe
from msamp._wire import calls
from msamp._wire.calls import Call, check_tensors
from msamp._wire.guards import outside_compiler
from msamp._wire.planning.cuts import Cut
from msamp.distributed._call import by_rows, is_outsider, make_call, root_of


@outside_compiler
def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Reduce `tensor` in place. Every rank gets the same bits."""
    if is_outsider(group, "all_reduce"):
        return None
    return calls.all_reduce(make_call("all_reduce", group, recipe, async_op), [tensor], op)


@outside_compiler
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Give `dst` what `all_reduce` would. The other ranks' tensors do not change."""
    if is_outsider(group, "reduce"):
        return None
    call = make_call("reduce", group, recipe, async_op)
    return calls.all_reduce(call, [tensor], op, dst=root_of(call, "dst", dst, group_dst))


@outside_compiler
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Copy `src`'s tensor to every rank. `src`'s own is rounded too, so that all are identical."""
    if is_outsider(group, "broadcast"):
        return None
    call = make_call("broadcast", group, recipe, async_op)
    return calls.broadcast(call, [tensor], root_of(call, "src", src, group_src))


@outside_compiler
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Lay every rank's input end to end in the output. A rank's own share is rounded too."""
    if is_outsider(group, "all_gather_into_tensor"):
        return None
    call = make_call("all_gather_into_tensor", group, recipe, async_op)
    return gather_one(call, output_tensor, input_tensor)


@outside_compiler
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Reduce the inputs, and give rank r the r-th share. Values are rounded once."""
    if is_outsider(group, "reduce_scatter_tensor"):
        return None
    call = make_call("reduce_scatter_tensor", group, recipe, async_op)
    return reduce_scatter_one(call, output, input, op)


@outside_compiler
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Split the input along its first dimension, and send rank r the r-th split.

    A split travels exact if a call with that much for every rank would be below `min_numel`: only
    the two ranks at its ends know its size.
    """
    if is_outsider(group, "all_to_all_single"):
        return None
    call = make_call("all_to_all_single", group, recipe, async_op)
    return all_to_all_one(call, output, input, output_split_sizes, input_split_sizes)


def gather_one(call: Call, output: Tensor, input: Tensor) -> Work | None:
    cut = _equal_shares(call, output, "output_tensor", input, "input_tensor")
    call = _by_shares(call, input, output)
    return calls.all_gather(call, [output], [input], [cut])


def reduce_scatter_one(call: Call, output: Tensor, input: Tensor, op: Any) -> Work | None:
    cut = _equal_shares(call, input, "input", output, "output")
    call = _by_shares(call, output, input)
    return calls.reduce_scatter(call, [output], [input], [cut], op)


def all_to_all_one(
    call: Call,
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
) -> Work | None:
    check_tensors(call.name, [input, output])
    sends = _split_counts(call, input, input_split_sizes, "input")
    receives = _split_counts(call, output, output_split_sizes, "output")
    call = by_rows(call, [input, output]) if call.of_activations else call
    return calls.all_to_all(call, [output], [input], receives, sends)


def _by_shares(call: Call, share: Tensor, whole: Tensor) -> Call:
    """Either may be a flat buffer. The rows of the whole count if each share has whole ones."""
    if not call.of_activations or not share.numel():
        return call
    fits = whole.dim() > 1 and share.numel() % whole.shape[-1] == 0
    return by_rows(call, [whole if share.dim() < 2 and fits else share])


def _equal_shares(call: Call, whole: Tensor, whole_role: str, one: Tensor, one_role: str) -> Cut:
    """Return the cut of `whole` into a share for each rank, as long as `one`."""
    check_tensors(call.name, [whole, one])
    calls.check_one_dtype(call, [whole, one])
    size, share = call.group.size(), one.numel()
    if whole.numel() != size * share:
        raise ValueError(
            f"{call.name} expects {whole_role} to have {size * share} values ({size} ranks times "
            f"the {share} of {one_role}), but it has {whole.numel()}"
        )
    return Cut(shard_numel=share)


def _split_counts(call: Call, tensor: Tensor, sizes: Sequence[int] | None, role: str) -> list[int]:
    """Turn split sizes along the first dimension into numbers of values."""
    if tensor.dim() == 0:
        raise ValueError(f"{call.name} expects {role} to have a first dimension, but got a scalar")
    length, ranks = len(tensor), call.group.size()
    if sizes is None or not len(sizes):
        if length % ranks:
            raise ValueError(
                f"{call.name} expects the first dimension of {role} to divide among {ranks} "
                f"ranks, but it is {length}"
            )
        sizes = [length // ranks] * ranks
    sizes = list(map(operator.index, sizes))
    if len(sizes) != ranks or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(
            f"{call.name} expects {role}_split_sizes to be {ranks} sizes that add up to "
            f"{length}, but got {sizes}"
        )
    row = math.prod(tensor.shape[1:])
    return [size * row for size in sizes]
