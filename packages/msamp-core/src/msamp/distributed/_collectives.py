"""The six collectives, with torch.distributed's signatures and a keyword `recipe`.

float32, bfloat16 and float16 travel as FP8 in copies, SUM and AVG. Other dtypes and operators, and
calls below `recipe.min_numel`, travel exact and show in `msamp.stats()`.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import Recipe
from msamp._kernels import seeds
from msamp.distributed import _algorithms
from msamp.distributed._call import Call, is_outsider
from msamp.distributed._parts import Part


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
    return launch_reduce(Call("all_reduce", group, recipe), tensor, op, None, async_op)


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
    call = Call("reduce", group, recipe)
    return launch_reduce(call, tensor, op, call.root("dst", dst, group_dst), async_op)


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
    call = Call("broadcast", group, recipe)
    root = call.root("src", src, group_src)
    parts = [_in_place(call, call.writes(tensor, "tensor"))]
    return call.launch(partial(_algorithms.broadcast, parts, root), parts, [tensor], async_op)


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
    call = Call("all_gather_into_tensor", group, recipe)
    return launch_all_gather(call, output_tensor, input_tensor, async_op)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Reduce the inputs, and give rank r the r-th share. Values are rounded to FP8 once."""
    if is_outsider(group, "reduce_scatter_tensor"):
        return None
    call = Call("reduce_scatter_tensor", group, recipe)
    return launch_reduce_scatter(call, output, input, op, async_op)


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
    call = Call("all_to_all_single", group, recipe)
    return launch_all_to_all_single(
        call, output, input, output_split_sizes, input_split_sizes, async_op
    )


def launch_reduce(
    call: Call, tensor: Tensor, op: Any, dst: int | None, async_op: bool
) -> Work | None:
    flat = (
        call.writes(tensor, "tensor") if dst in (None, call.rank) else call.reads(tensor, "tensor")
    )
    name = call.reduce_with(op, [flat.dtype])
    parts = [_in_place(call, flat)]
    return call.launch(partial(_algorithms.all_reduce, parts, name, dst), parts, [tensor], async_op)


def launch_all_gather(call: Call, output: Tensor, input: Tensor, async_op: bool) -> Work | None:
    source, target = call.reads(input, "input_tensor"), call.writes(output, "output_tensor")
    shares = _shares(call, target, "output_tensor", source, "input_tensor")
    because, seed = call.why_exact(target.dtype, len(target)), call.draw_seed()
    owned = [[call.part(source, share, because, seed)] for share in shares]
    return call.launch(partial(_algorithms.all_gather, owned), owned[call.rank], [output], async_op)


def launch_reduce_scatter(
    call: Call, output: Tensor, input: Tensor, op: Any, async_op: bool
) -> Work | None:
    source, target = call.reads(input, "input"), call.writes(output, "output")
    shares = _shares(call, source, "input", target, "output")
    name = call.reduce_with(op, [source.dtype])
    parts = _parts(call, shares, [target] * call.size)
    algorithm = partial(_algorithms.reduce_scatter, [[part] for part in parts], name)
    return call.launch(algorithm, parts, [output], async_op)


def launch_all_to_all_single(
    call: Call,
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    async_op: bool,
) -> Work | None:
    source, target = call.reads(input, "input"), call.writes(output, "output")
    sources = source.split_with_sizes(_split_counts(call, input, input_split_sizes, "input"))
    targets = target.split_with_sizes(_split_counts(call, output, output_split_sizes, "output"))
    return launch_all_to_all(call, targets, sources, [output], async_op)


def launch_all_to_all(
    call: Call,
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
    results: list[Tensor],
    async_op: bool,
) -> Work | None:
    out, back = [len(flat) for flat in sources], [len(flat) for flat in targets]
    if not len(out) == len(back) == call.size or out[call.rank] != back[call.rank]:
        raise ValueError(
            f"{call.name} expects a size for each of {call.size} ranks, and this rank to receive "
            f"from itself what it sends, but it sends {out} values and receives {back}"
        )
    for flat in (*sources, *targets):
        _check_same_dtype(call, targets[0], flat)
    sent, received = _parts(call, sources, sources), _parts(call, targets, targets)
    algorithm = partial(_algorithms.all_to_all, sent, received)
    return call.launch(algorithm, sent, results, async_op, splits=(out, back))


def _in_place(call: Call, flat: Tensor) -> Part:
    call.facts |= {"size": len(flat), "dtype": flat.dtype}
    return call.part(flat, flat, call.why_exact(flat.dtype, len(flat)), call.draw_seed())


def _parts(call: Call, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Part]:
    """Return a part for each rank."""
    seed = call.draw_seed()
    return [
        call.part(
            source,
            target,
            call.why_exact(source.dtype, len(source) * call.size),
            seeds.derive(seed, rank),
        )
        for rank, (source, target) in enumerate(zip(sources, targets, strict=True))
    ]


def _check_same_dtype(call: Call, first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype:
        raise TypeError(f"{call.name} expects one dtype, but got {first.dtype} and {second.dtype}")
    call.facts["dtype"] = first.dtype


def _shares(call: Call, whole: Tensor, whole_role: str, one: Tensor, one_role: str) -> list[Tensor]:
    """Split `whole` into a share for each rank, as long as `one`."""
    _check_same_dtype(call, whole, one)
    if len(whole) != call.size * len(one):
        raise ValueError(
            f"{call.name} expects {whole_role} to have {call.size * len(one)} values ({call.size} "
            f"ranks times the {len(one)} of {one_role}), but it has {len(whole)}"
        )
    call.facts["size"] = len(one)
    return list(whole.split_with_sizes([len(one)] * call.size))


def _split_counts(call: Call, tensor: Tensor, sizes: Sequence[int] | None, role: str) -> list[int]:
    """Turn split sizes along the first dimension into numbers of values."""
    if tensor.dim() == 0:
        raise ValueError(f"{call.name} expects {role} to have a first dimension, but got a scalar")
    length = len(tensor)
    if sizes is None or not len(sizes):
        if length % call.size:
            raise ValueError(
                f"{call.name} expects the first dimension of {role} to divide among {call.size} "
                f"ranks, but it is {length}"
            )
        sizes = [length // call.size] * call.size
    sizes = [operator.index(size) for size in sizes]
    if len(sizes) != call.size or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(
            f"{call.name} expects {role}_split_sizes to be {call.size} sizes that add up to "
            f"{length}, but got {sizes}"
        )
    return [size * math.prod(tensor.shape[1:]) for size in sizes]
