"""Tables of segments: all that one launch of the `transcode` kernel does.

A *segment* is a run of values that goes from a source to a target. Their types say what happens:

| source | target | the kernel |
| --- | --- | --- |
| real | CODED | encodes |
| CODED | real | decodes |
| CODED | CODED | decodes and encodes anew |
| real | real | converts |
| real | AMAX | raises the segment's entry in the AMAXES tensor to its largest magnitude |
| BYTES | BYTES | copies `numel` bytes |

A real type is an index into `FLOAT_DTYPES`. A table names tensors by their index and holds no
address, so it serves every call with the same layout. csrc/kernels.h has the same structures.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msamp._formats import Codec

Column = NDArray[Any]

CODED, BYTES, AMAX, NONE = -1, -2, -3, -4
"""The types that are not real."""

SCRATCH, AMAXES, FIRST_TENSOR = 0, 1, 2
"""Indices of tensors. The first is given with each launch, and the others with each call."""

NUMEL, NOISE, AMAX_AT, POWER_OF_TWO, FLOAT16, FEEDS = range(6)
SOURCE, TARGET, OTHER, COLUMNS = range(6, 22, 4)
"""The columns of a table. Each operand takes four."""


class Operand(NamedTuple):
    """A number, or a column of them, for each field. Offsets count bytes."""

    tensor: Any = 0
    at: Any = 0
    type: Any = NONE
    scales_at: Any = 0


def table(
    numel: Column,
    source: Operand,
    target: Operand,
    other: Operand = Operand(),  # noqa: B008
    noise: Any = 0,
    amax_at: Any = 0,
    power_of_two: Any = False,
    float16: Any = False,
    feeds: Any = False,
) -> Column:
    """Return a table with a row for each segment.

    Args:
        other: Earlier values (see `Stage`), or if CODED a residual: see `msamp._kernels.residuals`.
        noise: What is added to the launch's seed for the segment's first value.
        amax_at: Where the largest magnitude of the segment's tensor is, if that has one scale.
        power_of_two: Round new FP8 scales up to powers of two.
        float16: The values end in that dtype, which says when a block is large.
        feeds: Add the residual before encoding, and replace it with what is lost.
    """
    rows = np.empty((len(numel), COLUMNS), np.int64)
    columns = numel, noise, amax_at, power_of_two, float16, feeds, *source, *target, *other
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows


class Stage(NamedTuple):
    """What holds for every segment of a launch."""

    codec: Codec
    rows: int = 1
    """A source is the sum of this many rows, taken in order, which lie `row_bytes` apart."""
    row_bytes: int = 0
    weight: float = 1.0
    """The factor on each row of codes."""
    shrink: float = 1.0
    """The factor on each row of real values, whose sum is then divided by `divisor`."""
    divisor: float = 1.0
    feedback: float = 0.0
    """Where a segment does not feed, what it loses is added to its residual, times this."""
    differences: bool = False
    """Subtract `other`, if there is one, from real sources. Add decoded values to their target."""


Kernel = Callable[[Any, Tensor, int | None], None]
"""A loaded table. It takes what the back end's `bind` returned, the scratch, and a seed."""


def bytes_of(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as flat bytes."""
    # A tensor of one value or none counts as contiguous whatever its stride, which `view` minds.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
