"""The steps that mappings are made of. A mapping is one step forward and another backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.parallel_state import get_global_memory_buffer
from torch import Tensor

Step = Callable[[Tensor, Any], Tensor]
"""Takes a tensor and a group, real or an `FP8Group`. It never writes to the tensor."""

Sizes = Sequence[int] | None

# torch 2.13 renamed both, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward: Step, backward: Step) -> Tensor:
        ctx.mirrored = group, backward, forward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Mapping.apply(grad, *ctx.mirrored), None, None, None


def identity(x: Tensor, group: Any) -> Tensor:
    return x


def all_reduce(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def split_first(x: Tensor, group: Any, sizes: Sizes = None) -> Tensor:
    return shares(x, group, 0, sizes)[int(group.rank())].clone(
        memory_format=torch.contiguous_format
    )


def split_last(x: Tensor, group: Any) -> Tensor:
    return shares(x, group, -1)[int(group.rank())].clone(memory_format=torch.contiguous_format)


def gather_first(x: Tensor, group: Any, sizes: Sizes = None, reuse: bool = False) -> Tensor:
    if sizes is None:
        whole = _empty_rows(x, _length(x, 0) * group.size(), reuse)
        _all_gather(whole, x.contiguous(), group=group)
        return whole
    if len(sizes) != group.size() or sizes[group.rank()] != _length(x, 0):
        raise ValueError(
            f"a gather expects a split size for each of {group.size()} ranks, with {len(x)} for "
            f"rank {group.rank()}, but got {list(sizes)}"
        )
    whole = _empty_rows(x, sum(sizes), reuse)
    dist.all_gather(shares(whole, group, 0, sizes), x.contiguous(), group=group)
    return whole


def gather_last(x: Tensor, group: Any) -> Tensor:
    return torch.cat(shares(gather_first(x, group), group, 0), dim=-1)


def reduce_scatter_first(x: Tensor, group: Any, sizes: Sizes = None, reuse: bool = False) -> Tensor:
    x = x.contiguous()
    parts = shares(x, group, 0, sizes)
    own = _empty_rows(x, len(parts[group.rank()]), reuse)
    if sizes is None:
        _reduce_scatter(own, x, group=group)
    else:
        dist.reduce_scatter(own, parts, group=group)
    return own


def reduce_scatter_last(x: Tensor, group: Any) -> Tensor:
    return reduce_scatter_first(torch.cat(shares(x, group, -1)), group)


def all_to_all(x: Tensor, group: Any, received: Sizes, sent: Sizes) -> Tensor:
    shares(x, group, 0, sent)
    output = _empty_rows(x, len(x) if received is None else sum(received), reuse=False)
    dist.all_to_all_single(output, x.contiguous(), received, sent, group=group)
    return output


def shares(x: Tensor, group: Any, dim: int, sizes: Sizes = None) -> list[Tensor]:
    """Split `x` along `dim` into a view for each rank."""
    length, ranks = _length(x, dim), group.size()
    if sizes is None:
        if length % ranks:
            raise ValueError(
                f"a mapping expects dimension {dim} to divide among {ranks} ranks, "
                f"but got shape {tuple(x.shape)}"
            )
        sizes = [length // ranks] * ranks
    if len(sizes) != ranks or sum(sizes) != length:
        raise ValueError(
            f"a mapping expects {ranks} split sizes that add up to {length}, but got {list(sizes)}"
        )
    return list(x.split_with_sizes(list(sizes), dim))


def _length(x: Tensor, dim: int) -> int:
    if x.dim() == 0:
        raise ValueError("this mapping works along a dimension, but got a scalar")
    return x.shape[dim]


def _empty_rows(like: Tensor, rows: int, reuse: bool) -> Tensor:
    shape = [rows, *like.shape[1:]]
    if not reuse:
        return like.new_empty(shape)
    shared: Tensor = get_global_memory_buffer().get_tensor(shape, like.dtype, "mpu")
    return shared
