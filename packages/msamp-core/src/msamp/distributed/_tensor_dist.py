"""`TensorDist`: broadcast and all-reduce of many tensors, plain or scaled, in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from msamp._kernels import codec
from msamp._tensor import ScalingTensor
from msamp.distributed import _algorithms
from msamp.distributed._call import Call, check_tensor, is_outsider
from msamp.distributed._parts import ExactPart, Part
from msamp.distributed._stored_parts import BlockScaledPart, ScaledPart, reduce_stored_with

Item = Tensor | ScalingTensor
Items = Item | Iterable[Item | None] | None


class TensorDist:
    """Collectives on a tensor or a list of them, written in place.

    None entries are skipped, and without a process group nothing happens. Tensors of one dtype are
    put in buckets of up to `bucket_size` bytes, and each bucket is one exchange. Plain tensors
    travel exact, and `ScalingTensor`s as they are stored.
    """

    BROADCAST_BUCKET_SIZE = 512 << 20
    ALL_REDUCE_BUCKET_SIZE = 512 << 20

    @staticmethod
    def broadcast(
        tensors: Items,
        src: int,
        bucket_size: int = BROADCAST_BUCKET_SIZE,
        group: ProcessGroup | None = None,
    ) -> None:
        """Copy the tensors of global rank `src`, with their scales and amax history, to all."""
        for call, bucket in _calls("TensorDist.broadcast", _listed(tensors), bucket_size, group):
            root = call.root("src", src, None)
            parts = [_joined(call, [_stored(item) for item in bucket])]
            if metas := [item.meta for item in bucket if isinstance(item, ScalingTensor)]:
                parts.append(
                    _joined(call, [t for meta in metas for t in (meta.scale_inv, meta.amax)])
                )
                parts[0].exact_because = parts[1].exact_because = None
            call.launch(partial(_algorithms.broadcast, parts, root), parts, [], async_op=False)

    @staticmethod
    def all_reduce(
        tensors: Items,
        op: Any,
        bucket_size: int = ALL_REDUCE_BUCKET_SIZE,
        group: ProcessGroup | None = None,
    ) -> None:
        """Reduce the tensors. A `ScalingTensor` gets a new scale that fits, and is rounded once."""
        items = _listed(tensors)
        scaled = [item for item in items if isinstance(item, ScalingTensor)]
        if len(qtypes := {item.qtype for item in scaled}) > 1:
            raise TypeError(
                f"TensorDist.all_reduce expects one qtype, but got {sorted(map(str, qtypes))}"
            )
        if len({id(item.meta) for item in scaled}) < len(scaled):
            raise ValueError(
                "TensorDist.all_reduce gives each tensor its own scale, but some share a meta"
            )
        dtypes = {item.dtype for item in items if isinstance(item, Tensor)}
        for call, bucket in _calls("TensorDist.all_reduce", items, bucket_size, group):
            # Checked against all buckets, so that a bad operator fails before the first is sent.
            name = call.reduce_with(op, dtypes)
            if scaled:
                reduce_stored_with(call, op)
            parts = [_scaled(call, item) for item in bucket if isinstance(item, ScalingTensor)]
            parts = parts or [_joined(call, [_stored(item) for item in bucket])]
            call.launch(
                partial(_algorithms.all_reduce, parts, name, None), parts, [], async_op=False
            )

    @staticmethod
    def all_reduce_sum(
        tensors: Items, bucket_size: int = ALL_REDUCE_BUCKET_SIZE, group: ProcessGroup | None = None
    ) -> None:
        """Sum the tensors over the group."""
        TensorDist.all_reduce(tensors, ReduceOp.SUM, bucket_size, group)

    @staticmethod
    def all_reduce_avg(
        tensors: Items, bucket_size: int = ALL_REDUCE_BUCKET_SIZE, group: ProcessGroup | None = None
    ) -> None:
        """Average the tensors over the group."""
        TensorDist.all_reduce(tensors, ReduceOp.AVG, bucket_size, group)


def _listed(tensors: Items) -> list[Item]:
    """Return the items in order, each once: tied weights must not be summed twice."""
    given = [tensors] if tensors is None or isinstance(tensors, Item) else tensors
    items: dict[object, Item] = {}
    for item in (item for item in given if item is not None):
        if not isinstance(item, Item):
            raise TypeError(
                f"TensorDist expects tensors or ScalingTensors, but got {type(item).__name__}"
            )
        items.setdefault(_identity(item), item)
    return list(items.values())


def _identity(item: Item) -> object:
    """A state dict, for one, holds tied weights as different objects on the same memory."""
    if isinstance(item, ScalingTensor) or item.layout != torch.strided or not item.data_ptr():
        return id(item)
    return item.device, item.data_ptr(), item.dtype, item.shape, item.stride()


def _stored(item: Item) -> Tensor:
    return item.value if isinstance(item, ScalingTensor) else item


def _calls(
    name: str, items: Sequence[Item], bucket_size: int, group: Any
) -> Iterator[tuple[Call, list[Item]]]:
    """Yield a call for each bucket."""
    if bucket_size <= 0:
        raise ValueError(f"{name} expects a positive bucket_size, but got {bucket_size}")
    if not dist.is_initialized() or is_outsider(group, name):
        return
    for item in items:
        check_tensor(name, _stored(item), "tensors", written=True)
    for bucket in _buckets(items, bucket_size):
        call = Call(name, group)
        call.facts["size"] = [item.numel() for item in bucket]
        call.facts["dtype"] = _kind(bucket[0])[0]
        call.facts["block and window sizes"] = [
            (item.meta.block_size, item.meta.window_size)
            for item in bucket
            if isinstance(item, ScalingTensor)
        ]
        yield call, bucket


def _kind(item: Item) -> tuple[object, torch.device]:
    return item.qtype if isinstance(item, ScalingTensor) else item.dtype, item.device


def _buckets(items: Sequence[Item], bucket_size: int) -> list[list[Item]]:
    buckets: list[list[Item]] = []
    filling: dict[object, tuple[list[Item], int]] = {}
    for item in items:
        nbytes = _stored(item).nbytes
        bucket, used = filling.get(_kind(item), ([], 0))
        if not bucket or used + nbytes > bucket_size:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(item)
        filling[_kind(item)] = bucket, used + nbytes
    return buckets


def _joined(call: Call, tensors: Sequence[Tensor]) -> Part:
    """Return one exact part for all of `tensors`. Two copies cost less than a part for each."""
    flats = [call.writes(tensor, "tensors") for tensor in tensors]
    joined = flats[0] if len(flats) == 1 else call.reads(torch.cat(flats), "tensors")
    if len(flats) > 1:
        pieces = joined.split_with_sizes([flat.numel() for flat in flats])
        call.after.insert(0, lambda: torch._foreach_copy_(flats, pieces))
    return ExactPart(joined, joined, joined.dtype, "plain tensor")


def _scaled(call: Call, item: ScalingTensor) -> Part:
    value = call.writes(item.value, "tensors")
    if item.meta.block_size is not None:
        return BlockScaledPart(value, call.writes(item.meta.scale_inv, "scale_inv"), item.meta)
    part = ScaledPart(value, item.meta, codec.amax(item.dequantize()))
    call.tensors.append(part.header)
    return part
