"""The collectives behind `DistOp`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from msamp._formats import FORMATS, QType
from msamp.distributed import _algorithms
from msamp.distributed._call import Call
from msamp.distributed._stored_parts import CodesPart, reduce_stored_with

CODE_DTYPES = (torch.uint8, torch.int8, *(format.dtype for format in FORMATS.values()))


def reduce(
    call: Call, tensors: Sequence[Tensor], qtype: QType, op: Any, dst: int | None, async_op: bool
) -> Work | None:
    """Reduce the codes in place: on every rank, or on group rank `dst`."""
    name = reduce_stored_with(call, op)
    flatten = call.writes if dst in (None, call.rank) else call.reads
    flats = [_codes(call, flatten(tensor, "tensor"), qtype) for tensor in tensors]
    call.facts["size"] = [len(flat) for flat in flats]
    parts = [CodesPart(flat, flat, qtype) for flat in flats]
    return call.launch(
        partial(_algorithms.all_reduce, parts, name, dst), parts, list(tensors), async_op
    )


def reduce_scatter(
    call: Call, output: Tensor, inputs: Sequence[Tensor], qtype: QType, op: Any
) -> Work | None:
    """Start reducing `inputs`, laid end to end, and give each rank its share."""
    name = reduce_stored_with(call, op)
    target = _codes(call, call.writes(output, "output"), qtype)
    sources = [_codes(call, call.reads(tensor, "input"), qtype) for tensor in inputs]
    shares = sources[0].tensor_split(call.size) if len(sources) == 1 else sources
    if (
        len(shares) != call.size
        or len(shares[call.rank]) != len(target)
        or (len(sources) == 1 and len(sources[0]) % call.size)
    ):
        raise ValueError(
            f"{call.name} expects a share of the input for each of {call.size} ranks, this "
            f"rank's of {len(target)} values, but got sizes {[len(source) for source in sources]}"
        )
    call.facts["size"] = [len(share) for share in shares]
    parts = [
        CodesPart(s, target if rank == call.rank else s, qtype) for rank, s in enumerate(shares)
    ]
    algorithm = partial(_algorithms.reduce_scatter, [[part] for part in parts], name)
    return call.launch(algorithm, parts, [output], async_op=True)


def _codes(call: Call, flat: Tensor, qtype: QType) -> Tensor:
    allowed = (torch.uint8, torch.int8, FORMATS[qtype.value].dtype)
    if flat.dtype not in allowed:
        raise TypeError(
            f"{call.name} expects {qtype} codes as one of {allowed}, but got {flat.dtype}"
        )
    call.facts["dtype"] = qtype
    return flat.view(torch.uint8)
