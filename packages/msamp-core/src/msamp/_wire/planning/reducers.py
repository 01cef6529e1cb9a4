"""Reduction operators, applied to the rows that a rank has received."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from msamp._wire.gate import SUMS

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


OPERATORS = {
    **dict.fromkeys((torch.complex32, torch.complex64, torch.complex128), SUMS),
    **dict.fromkeys(_FLOATS, (*SUMS, "MAX", "MIN", "PRODUCT")),
    **dict.fromkeys(_INTEGERS, ("MAX", "MIN", *_COMBINE)),
}
"""Those that are defined for each dtype. Inside, an operator goes by the name of its `ReduceOp`."""


class Reducer(Protocol):
    """Makes a reduction that the kernels do not. It is part of a plan's key, so it is hashable."""

    def __call__(
        self, rows: Tensor, out: Tensor, *, wire: Any, payloads: Sequence[Sequence[int]]
    ) -> None:
        """Reduce `rows` of bytes, each a message, to `out`, which may be the first of them.

        `wire` is their dtype, or None for codes. `payloads` has each one's offset and its number
        of values.
        """


class ByTorch(NamedTuple):
    """Reduces exact values of one dtype."""

    op: str

    def __call__(
        self, rows: Tensor, out: Tensor, *, wire: Any, payloads: Sequence[Sequence[int]]
    ) -> None:
        out.view(wire).copy_(reduce_rows(rows.view(wire), self.op))


def reduce_rows(rows: Tensor, op: str) -> Tensor:
    """Reduce rows. Real numbers are summed in order, in float32 or wider."""
    if op in ("MAX", "MIN"):  # Unlike Gloo's and NCCL's, these keep NaN.
        return rows.amax(dim=0) if op == "MAX" else rows.amin(dim=0)
    if op == "SUM" and rows.dtype in _INTEGERS:
        return rows.sum(dim=0, dtype=rows.dtype)
    first, *others = rows
    wide = torch.promote_types(first.dtype, torch.float32)
    total: Tensor = first.to(wide if first.is_floating_point() else first.dtype, copy=True)
    if op != "AVG":
        for row in others:
            _COMBINE[op](total, row, out=total)
        return total
    shrink, divisor = average_factors(op, len(rows))
    total *= shrink
    for row in others:
        total.add_(row, alpha=shrink)
    return total if divisor == 1 else total.div_(divisor)


def average_factors(op: str, count: float) -> tuple[float, float]:
    """Return what to multiply each of `count` terms by, and what to divide their sum by.

    The first is a power of two: it is exact, and keeps an average that fits from overflowing.
    """
    if op != "AVG":
        return 1.0, 1.0
    shrink = 0.5 ** (math.ceil(count) - 1).bit_length()
    return shrink, count * shrink
