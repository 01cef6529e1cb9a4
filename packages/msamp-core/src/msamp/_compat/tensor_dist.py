"""`TensorDist`: broadcast and all-reduce of many tensors, plain or scaled, in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from msamp._compat.stored import Scaled, scaled_layout, stored_op
from msamp._formats import refuse_block_format
from msamp._kernels import codec
from msamp._tensor import ScalingTensor
from msamp._wire import calls
from msamp._wire.calls import Call
from msamp._wire.guards import outside_compiler
from msamp._wire.planning.cuts import UNCOUNTED, Cut, Span
from msamp._wire.planning.plan import Request
from msamp.distributed._call import is_outsider, make_call, root_of

Item = Tensor | ScalingTensor
Items = Item | Iterable[Item | None] | None

_PLAIN, _STORED = (Cut((Span(exact_because=reason),)) for reason in ("plain tensor", UNCOUNTED))


class TensorDist:
    """Collectives on a tensor or a list of them, written in place.

    None entries are skipped, and without a process group nothing happens. Tensors of one dtype are
    put in buckets of up to `bucket_size` bytes, and each bucket is one exchange. Plain tensors
    travel exact, and `ScalingTensor`s as they are stored.
    """

    BROADCAST_BUCKET_SIZE = 512 << 20
    ALL_REDUCE_BUCKET_SIZE = 512 << 20

    @staticmethod
    @outside_compiler
    def broadcast(
        tensors: Items,
        src: int,
        bucket_size: int = BROADCAST_BUCKET_SIZE,
        group: ProcessGroup | None = None,
    ) -> None:
        """Copy the tensors of global rank `src`, with their scales and amax history, to all."""
        for call, bucket in _calls("TensorDist.broadcast", _listed(tensors), bucket_size, group):
            metas = [item.meta for item in bucket if isinstance(item, ScalingTensor)]
            flats = [
                *map(_stored, bucket),
                *(t for meta in metas for t in (meta.scale_inv, meta.amax)),
            ]
            cuts = [_STORED if metas else _PLAIN] * len(flats)
            calls.broadcast(call, flats, root_of(call, "src", src), cuts)

    @staticmethod
    @outside_compiler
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
        for qtype in qtypes:
            remedy = "dequantize it, and use msamp.distributed.all_reduce with that format"
            refuse_block_format("TensorDist.all_reduce", qtype, remedy)
        if len({id(item.meta) for item in scaled}) < len(scaled):
            raise ValueError(
                "TensorDist.all_reduce gives each tensor its own scale, but some share a meta"
            )
        plain = [item for item in items if isinstance(item, Tensor)]
        for call, bucket in _calls("TensorDist.all_reduce", items, bucket_size, group):
            # Checked against all buckets, so that a bad operator fails before the first is sent.
            name = stored_op(call.name, op) if scaled else ""
            calls.operator(op, plain)
            if isinstance(bucket[0], ScalingTensor):
                _reduce_scaled(call, bucket, name)
            else:
                calls.all_reduce(call, [*map(_stored, bucket)], op, [_PLAIN] * len(bucket))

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
    calls.check_tensors(name, stored := [_stored(item) for item in items])
    for tensor in stored:
        if not tensor.is_contiguous():
            calls.check_writable(name, tensor)
    for bucket in _buckets(items, bucket_size):
        yield make_call(name, group), bucket


def _kind(item: Item) -> tuple[object, ...]:
    if isinstance(item, ScalingTensor):
        return item.qtype, item.meta.block_size, item.device
    return item.dtype, item.device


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


def _reduce_scaled(call: Call, bucket: list[Any], op: str) -> None:
    how = Scaled(op, bucket[0].qtype, bucket[0].meta.block_size)
    request = Request("all_reduce", scaled_layout, (how, len(bucket)), op, reducer=how)
    values = [item.value for item in bucket]
    if how.block_size is not None:
        calls.run(call, request, [*values, *(item.meta.scale_inv for item in bucket)], [])
        return
    headers = torch.stack(
        [
            t
            for item in bucket
            for t in (item.meta.scale_inv.reshape(()), codec.amax(item.dequantize()))
        ]
    ).view(-1, 2)
    new = headers.clone()  # Apart, since later chunks still send the old ones.
    calls.run(call, request, [*values, *headers, *new], [])
    for item, (scale_inv, amax) in zip(bucket, new, strict=True):
        if item.numel():
            item.meta.scale_inv.copy_(scale_inv)
            item.meta.amax[0] = amax
