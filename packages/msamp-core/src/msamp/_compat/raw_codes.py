"""The collectives behind `DistOp`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from msamp._compat.stored import RawCodes, stored_op
from msamp._formats import FP8_FORMATS, QType
from msamp._wire import calls
from msamp._wire.calls import Call, check_tensors
from msamp._wire.planning.cuts import UNCOUNTED, Cut, Span

CODE_DTYPES = (torch.uint8, torch.int8, *(format.dtype for format in FP8_FORMATS.values()))


_CODES = Cut((Span(exact_because=UNCOUNTED),))


def reduce(
    call: Call, tensors: Sequence[Tensor], qtype: QType, op: Any, dst: int | None
) -> Work | None:
    """Reduce the codes in place: on every rank, or on group rank `dst`."""
    reducer, codes = RawCodes(stored_op(call.name, op), qtype), _codes(call, tensors, qtype)
    cuts = [_CODES] * len(codes)
    return calls.all_reduce(call, codes, op, cuts, dst=dst, reducer=reducer, results=list(tensors))


def reduce_scatter(
    call: Call, output: Tensor, inputs: Sequence[Tensor], qtype: QType, op: Any
) -> Work | None:
    """Reduce `inputs`, laid end to end, and give each rank its share."""
    reducer, size, rank = (
        RawCodes(stored_op(call.name, op), qtype),
        call.group.size(),
        call.group.rank(),
    )
    target, *sources = _codes(call, [output, *inputs], qtype)
    sizes, share = [source.numel() for source in sources], target.numel()
    shards: list[Tensor | None] = [target]
    if sizes == [size * share]:
        cuts = [_CODES._replace(shard_numel=share)]
    elif len(sizes) == size and sizes[rank] == share:
        cuts, shards = (
            [_CODES._replace(owner=owner) for owner in range(size)],
            [None] * rank + shards,
        )
    else:
        raise ValueError(
            f"{call.name} expects a share of the input for each of {size} ranks, this rank's of "
            f"{share} values, but got sizes {sizes}"
        )
    return calls.reduce_scatter(call, shards, sources, cuts, op, reducer=reducer, results=[output])


def _codes(call: Call, tensors: Sequence[Tensor], qtype: QType) -> list[Tensor]:
    check_tensors(call.name, tensors)
    allowed = (torch.uint8, torch.int8, FP8_FORMATS[qtype.value].dtype)
    for tensor in tensors:
        if tensor.dtype not in allowed:
            raise TypeError(
                f"{call.name} expects {qtype} codes as one of {allowed}, but got {tensor.dtype}"
            )
    return [tensor.detach().view(torch.uint8) for tensor in tensors]
