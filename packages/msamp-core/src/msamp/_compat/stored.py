"""Reductions of values that are low-bit already. They travel as stored, and are rounded once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from msamp._formats import FP8_FORMATS, Codec, Dtypes, QType
from msamp._kernels import codec as kernels
from msamp._kernels import reference
from msamp._kernels.coded import Coded
from msamp._kernels.segments import CODED, FIRST_TENSOR
from msamp._tensor import scaling
from msamp._wire.calls import operator
from msamp._wire.gate import SUMS
from msamp._wire.planning.layout import TYPE_OF, Context, Layout, Pieces
from msamp._wire.planning.reducers import average_factors, reduce_rows

_OPS = (*SUMS, "MAX", "MIN")

Payloads = Sequence[Sequence[int]]


def stored_op(name: str, op: Any) -> str:
    """Return the name of an operator, if stored values can be reduced with it."""
    if (found := operator(op)) not in _OPS:
        raise ValueError(
            f"{name} expects op to be one of {_OPS} for low-bit values, but got {found}"
        )
    return found


class RawCodes(NamedTuple):
    """Reduces bare FP8 codes. With no scale to change, a sum out of range saturates."""

    op: str
    qtype: QType

    def __call__(self, rows: Tensor, out: Tensor, *, wire: Any, payloads: Payloads) -> None:
        ones = torch.ones(len(rows), dtype=torch.float32, device=rows.device)
        total = _reduce_codes(scaling.one_scale(rows, ones, self.qtype), self.op)
        kernels.encode(total, scaling.one_scale(out, ones[0], self.qtype), keep_scales=True)


class Scaled(NamedTuple):
    """Reduces `ScalingTensor`s.

    Where a tensor has one scale, a payload's "scale" is a header: that scale and the tensor's amax.
    The ranks' amaxes bound the result, so all owners find the same new scale by themselves.
    """

    op: str
    qtype: QType
    block_size: int | None

    @property
    def codec(self) -> Codec:
        format = FP8_FORMATS.get(
            self.qtype.value, FP8_FORMATS["e4m3"]
        )  # The kernels only copy bytes.
        bits = 8 * Dtypes.get_dtype_from_qtype(self.qtype).itemsize
        return Codec(format, self.block_size, bits, scale_bytes=4 if self.block_size else 8)

    def __call__(self, rows: Tensor, out: Tensor, *, wire: Any, payloads: Payloads) -> None:
        codec, dtype = self.codec, Dtypes.get_dtype_from_qtype(self.qtype)
        for at, numel in payloads:
            stored, result = (
                t[..., at : at + codec.codes_nbytes(numel)].view(dtype) for t in (rows, out)
            )
            at += codec.scales_at(numel)
            scales, new = (
                t[..., at : at + codec.scales_nbytes(numel)].view(torch.float32)
                for t in (rows, out)
            )
            if self.block_size:
                total = _reduce_codes(Coded(stored, scales, codec.format, self.block_size), self.op)
                kernels.encode(total, Coded(result, new, codec.format, self.block_size))
            else:
                self._with_one_scale(stored, scales, result, new)

    def _with_one_scale(
        self, stored: Tensor, headers: Tensor, result: Tensor, header: Tensor
    ) -> None:
        scales, amaxes = headers.unbind(dim=1)
        if Dtypes.is_fp8_qtype(self.qtype):
            total = _reduce_codes(scaling.one_scale(stored, scales, self.qtype), self.op)
        else:
            total = reduce_rows(stored.float() * scales[:, None], self.op)
        bound = reduce_rows(amaxes, self.op if self.op in SUMS else "MAX")
        scale_inv = scaling.power_of_two_scale(bound, self.qtype)
        scaling.store(total, scale_inv, self.qtype, result)
        torch.stack([scale_inv, bound], out=header)


def scaled_layout(context: Context, how: Scaled, count: int) -> Layout:
    """The tensors are `count` of values, then their scales, then the new scales unless in place."""
    values = FIRST_TENSOR + np.arange(count)
    pieces = Pieces(
        owner=0,
        numel=np.array([numel for _, numel in context.signature[:count]]),
        wire=CODED,
        plain=TYPE_OF[context.signature[0][0]],
        reason=not Dtypes.is_fp8_qtype(how.qtype),
        source=values,
        source_type=CODED,
        target=values,
        target_type=CODED,
        source_scales=values + count,
        target_scales=values + len(context.signature) - count,
    )
    return Layout(pieces.filled(), [None, f"stored as {how.qtype.value}"], how.codec)


def _reduce_codes(rows: Coded, op: str) -> Tensor:
    """Reduce rows of codes as numbers, in float32."""
    if op not in SUMS:
        return reduce_rows(reference.decoded_rows(rows), op)
    shrink, divisor = average_factors(op, len(rows.codes))
    total = kernels.decoded(rows, weight=shrink)
    return total if divisor == 1 else total.div_(divisor)
