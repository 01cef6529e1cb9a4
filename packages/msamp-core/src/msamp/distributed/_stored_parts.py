"""Parts for values that are low-bit already. They travel as stored, and a sum is rounded once."""

import functools
from typing import Any

import torch
from torch import Tensor

from msamp._formats import Dtypes, QType, Recipe
from msamp._kernels import codec
from msamp._kernels.coded import Coded
from msamp._tensor import ScalingMeta, scaling
from msamp.distributed._call import Call
from msamp.distributed._ops import SUMS, average_factors, reduce_rows
from msamp.distributed._parts import ALIGNMENT, Fp8Part, Part, aligned, values_in

_OPS = (*SUMS, "MAX", "MIN")


def reduce_stored_with(call: Call, op: Any) -> str:
    """Make `call` a reduction of stored values, and return its operator's name."""
    name = call.reduce_with(op, [])
    if name not in _OPS:
        raise ValueError(
            f"{call.name} expects op to be one of {_OPS} for low-bit values, but got {name}"
        )
    return name


class _StoredPart(Part):
    """A payload starts with the stored values."""

    def __init__(self, source: Tensor, target: Tensor, qtype: QType) -> None:
        super().__init__(source, target)
        self.qtype = qtype
        if not Dtypes.is_fp8_qtype(qtype):
            self.exact_because = f"stored as {qtype.value}"

    def nbytes(self, count: int) -> int:
        return aligned(count * self.exact_itemsize)

    def pack(self, span: slice, payload: Tensor) -> None:
        self._stored(span, payload).copy_(self.source[span])

    def unpack(self, span: slice, payload: Tensor) -> None:
        self.target[span].copy_(self._stored(span, payload))

    def _stored(self, span: slice, payload: Tensor) -> Tensor:
        return values_in(payload, span, self.target.dtype)


class CodesPart(_StoredPart):
    """Bare FP8 codes. With no scale to change, a sum beyond the format's range saturates."""

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        ones = torch.ones(len(rows), dtype=torch.float32, device=rows.device)
        total = _reduce_codes(scaling.one_scale(self._stored(span, rows), ones, self.qtype), op)
        target = scaling.one_scale(self._stored(span, payload), ones[0], self.qtype)
        codec.encode(total, target, keep_scales=True)


class ScaledPart(_StoredPart):
    """A `ScalingTensor` with one scale. Each payload ends with that scale and the tensor's amax.

    The ranks' amaxes bound the result, so all owners find the same new scale by themselves.
    """

    def __init__(self, value: Tensor, meta: ScalingMeta, amax: Tensor) -> None:
        super().__init__(value, value, meta.qtype)
        self._meta = meta
        self.header = torch.stack([meta.scale_inv.reshape(()), amax])

    def nbytes(self, count: int) -> int:
        return super().nbytes(count) + ALIGNMENT

    def pack(self, span: slice, payload: Tensor) -> None:
        super().pack(span, payload)
        _header(payload).copy_(self.header)

    def unpack(self, span: slice, payload: Tensor) -> None:
        super().unpack(span, payload)
        if span.start == 0:
            scale_inv, amax = _header(payload)
            self._meta.scale_inv.copy_(scale_inv)
            self._meta.amax[0] = amax

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        stored, (scales, amaxes) = self._stored(span, rows), _header(rows).unbind(dim=1)
        if self.exact_because:
            total = reduce_rows(stored.float() * scales[:, None], op)
        else:
            total = _reduce_codes(scaling.one_scale(stored, scales, self.qtype), op)
        bound = reduce_rows(amaxes, op if op in SUMS else "MAX")
        scale_inv = scaling.power_of_two_scale(bound, self.qtype)
        scaling.store(total, scale_inv, self.qtype, self._stored(span, payload))
        torch.stack([scale_inv, bound], out=_header(payload))


class BlockScaledPart(Fp8Part):
    """A `ScalingTensor` with a scale for each block."""

    sums_inside_node = False

    def __init__(self, codes: Tensor, scales: Tensor, meta: ScalingMeta) -> None:
        super().__init__(codes, codes, Recipe(meta.qtype.value, meta.block_size))
        self._scales = scales

    def pack(self, span: slice, payload: Tensor) -> None:
        coded = self.coded(span, payload)
        coded.codes.copy_(self.source[span])
        coded.scales.copy_(self._scales_of(span, coded))

    def unpack(self, span: slice, payload: Tensor) -> None:
        coded = self.coded(span, payload)
        self.target[span].copy_(coded.codes)
        self._scales_of(span, coded).copy_(coded.scales)

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        codec.encode(_reduce_codes(self.coded(span, rows), op), self.coded(span, payload))

    def _scales_of(self, span: slice, coded: Coded) -> Tensor:
        return self._scales.narrow(0, span.start // self.granule, len(coded.scales))


def _header(payload: Tensor) -> Tensor:
    return payload[..., -ALIGNMENT:].view(torch.float32)[..., :2]


def _reduce_codes(rows: Coded, op: str) -> Tensor:
    """Reduce rows of codes as numbers, in float32."""
    if op in SUMS:
        shrink, divisor = average_factors(len(rows.codes)) if op == "AVG" else (1.0, 1.0)
        total = codec.decoded(rows, weight=shrink)
        return total if divisor == 1 else total.div_(divisor)
    extreme = torch.maximum if op == "MAX" else torch.minimum
    each = zip(rows.codes, rows.scales, strict=True)
    return functools.reduce(
        extreme, (codec.decoded(rows._replace(codes=c, scales=s)) for c, s in each)
    )
