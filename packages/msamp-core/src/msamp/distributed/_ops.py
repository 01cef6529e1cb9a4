"""Reduction operators, applied to the rows that a rank has received."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "MAX": torch.maximum,  # Unlike Gloo's, these two keep NaN.
    "MIN": torch.minimum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
SUMS = ("SUM", "AVG")


def op_name(op: Any) -> str:
    """Return the name of a `ReduceOp`, which is how the operator is passed around inside."""
    kind = getattr(op, "op", op)
    if not isinstance(kind, ReduceOp.RedOpType):
        raise TypeError(f"op must be a torch.distributed.ReduceOp, but got {op!r}")
    return str(kind.name)


def check_op(op: str, dtype: torch.dtype) -> None:
    """Raise unless `op` is defined for `dtype`."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise TypeError(f"cannot reduce {dtype}: use DistOp for tensors that hold FP8 codes")
    if dtype.is_complex:
        allowed = [*SUMS]
    elif dtype.is_floating_point:
        allowed = [*SUMS, "MAX", "MIN", "PRODUCT"]
    else:
        allowed = [name for name in _COMBINE if name != "AVG"]
    if op not in allowed:
        raise ValueError(f"op must be one of {allowed} for {dtype}, but got {op}")


def row_weight(op: str, rows: int) -> float:
    """Return the factor on each of `rows` terms of a SUM or an AVG."""
    return 1 / rows if op == "AVG" else 1.0


def reduce_rows(rows: Tensor | Sequence[Tensor], op: str, *, reuse_first: bool = False) -> Tensor:
    """Reduce rows in order. Real numbers are summed in float32 or wider.

    With `reuse_first`, the result may overwrite the first row rather than take new memory.
    """
    first, *others = rows
    wide = torch.promote_types(first.dtype, torch.float32)
    total: Tensor = first.to(
        wide if first.is_floating_point() else first.dtype, copy=not reuse_first
    )
    if op != "AVG":
        for row in others:
            _COMBINE[op](total, row, out=total)
        return total
    shrink, divisor = average_factors(len(rows))
    total *= shrink
    for row in others:
        total.add_(row, alpha=shrink)
    return total if divisor == 1 else total.div_(divisor)


def average_factors(count: int) -> tuple[float, float]:
    """Return what to multiply each of `count` terms by, and what to divide their sum by.

    The first is a power of two: it is exact, and keeps an average that fits from overflowing.
    """
    shrink = 0.5 ** (count - 1).bit_length()
    return shrink, count * shrink
