"""Parts: the tensors of a collective, each with the form that it takes on the wire.

The algorithms move bytes between ranks and know nothing of formats. A *part* turns any `span` of
its values into a *payload* of bytes and back, and reduces `rows`: one payload from each rank.
"""

import abc
import copy
import functools

import torch
from torch import Tensor

from msamp._formats import FORMATS, Recipe, block_count
from msamp._kernels import codec, seeds
from msamp._kernels.coded import DECODED_CEILING, SCALE_FLOOR, Coded
from msamp._stats import Sample
from msamp.distributed._ops import reduce_rows, row_weight

ALIGNMENT = 16
"""Payloads start on a multiple of this, so that any dtype can be read in place, with wide loads."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Part(abc.ABC):
    """One flat tensor of a collective.

    Values are read from `source` and the result goes to `target`. A rank that only receives the
    part, or only sends it, passes the one tensor that it has for both.
    """

    sums_inside_node = False
    """Whether the part has `pack_reduced`, and so can be summed inside a node first."""

    granule = ALIGNMENT
    """A span starts at a multiple of this."""

    exact_because: str | None = None
    """Why the part does not travel as FP8, for `stats()`."""

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self.source = source
        self.target = target
        self.numel = target.numel()
        self.exact_itemsize = target.element_size()

    @abc.abstractmethod
    def nbytes(self, count: int) -> int:
        """Return the size of the payload of `count` values, a multiple of `ALIGNMENT`."""

    @abc.abstractmethod
    def pack(self, span: slice, payload: Tensor) -> None:
        """Write the source's values to `payload`."""

    @abc.abstractmethod
    def unpack(self, span: slice, payload: Tensor) -> None:
        """Write `payload` to the target."""

    @abc.abstractmethod
    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        """Reduce `rows` to one payload."""

    def reduce(self, span: slice, rows: Tensor, op: str) -> None:
        """Reduce `rows` into the target."""
        payload = torch.empty_like(rows[0])
        self.combine(span, rows, op, payload)
        self.unpack(span, payload)

    def pack_reduced(self, span: slice, total: Tensor, ranks: int, payload: Tensor) -> None:
        """Pack the reduction of `ranks` sources as if it were this one."""
        raise NotImplementedError


def values_in(payload: Tensor, span: slice, dtype: torch.dtype) -> Tensor:
    """View the start of a payload, or of each of its rows, as the span's values."""
    return payload.view(dtype)[..., : span.stop - span.start]


class ExactPart(Part):
    """Values that travel as they are, in `dtype`."""

    sums_inside_node = True

    def __init__(self, source: Tensor, target: Tensor, dtype: torch.dtype, because: str) -> None:
        super().__init__(source, target)
        self.dtype = dtype
        self.exact_itemsize = dtype.itemsize
        self.exact_because = because

    def widened(self) -> "ExactPart":
        """Return this part with real numbers travelling in float32 or wider."""
        wide = copy.copy(self)
        if self.dtype.is_floating_point:
            wide.dtype = torch.promote_types(self.dtype, torch.float32)
        return wide

    def nbytes(self, count: int) -> int:
        return aligned(count * self.dtype.itemsize)

    def pack(self, span: slice, payload: Tensor) -> None:
        values_in(payload, span, self.dtype).copy_(self.source[span])

    def unpack(self, span: slice, payload: Tensor) -> None:
        self.target[span].copy_(values_in(payload, span, self.dtype))

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        self.pack_reduced(
            span, reduce_rows(values_in(rows, span, self.dtype), op), len(rows), payload
        )

    def reduce(self, span: slice, rows: Tensor, op: str) -> None:
        self.target[span].copy_(reduce_rows(values_in(rows, span, self.dtype), op))

    def pack_reduced(self, span: slice, total: Tensor, ranks: int, payload: Tensor) -> None:
        values_in(payload, span, self.dtype).copy_(total)


class Fp8Part(Part):
    """Real values that travel as FP8: a payload is the codes, then the scales of their blocks.

    Spans hold whole blocks, so a result does not depend on how the part is cut or who sums it.
    With `differences`, what travels is `source - target`, and it is added to the target.
    """

    sums_inside_node = True

    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        recipe: Recipe,
        *,
        seed: int | None = None,
        rank: int = 0,
        differences: bool = False,
        sample: Sample | None = None,
    ) -> None:
        super().__init__(source, target)
        self.exact_itemsize = (target if differences else source).element_size()
        self.format = FORMATS[recipe.format]
        self.block_size = recipe.block_size
        self.granule = recipe.block_size or ALIGNMENT
        self.differences = differences
        self.sample = sample
        # Ranks round with unrelated noise, or it would add up rather than average out.
        self.own_seed = seeds.derive(seed, rank)
        self.sum_seed = seeds.derive(seed, "sum")

    def nbytes(self, count: int) -> int:
        return aligned(count) + aligned(4 * block_count(count, self.block_size))

    def pack(self, span: slice, payload: Tensor) -> None:
        self._encode(span, self.source[span], self.coded(span, payload))

    def unpack(self, span: slice, payload: Tensor) -> None:
        codec.decode(self.coded(span, payload), self.target[span], add=self.differences)

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        weight, seed = row_weight(op, len(rows)), seeds.advance(self.sum_seed, span.start)
        codec.recode(self.coded(span, rows), self.coded(span, payload), weight=weight, seed=seed)

    def reduce(self, span: slice, rows: Tensor, op: str) -> None:
        codec.decode(self.coded(span, rows), self.target[span], weight=row_weight(op, len(rows)))

    def pack_reduced(self, span: slice, total: Tensor, ranks: int, payload: Tensor) -> None:
        self._encode(span, total, self.coded(span, payload))

    def coded(self, span: slice, payload: Tensor) -> Coded:
        """View a payload, or rows of them, as codes and scales."""
        count = span.stop - span.start
        first = aligned(count) // 4
        scales = payload.view(torch.float32)[
            ..., first : first + block_count(count, self.block_size)
        ]
        return Coded(payload[..., :count], scales, self.format, self.block_size)

    def _encode(self, span: slice, values: Tensor, coded: Coded) -> None:
        minus = self.target[span] if self.differences else None
        seed = seeds.advance(self.own_seed, span.start)
        codec.encode(values, coded, seed=seed, minus=minus, keep_scales=self.block_size is None)
        if self.sample is not None:
            self.sample.add(
                values if minus is None else values.float() - minus, codec.decoded(coded)
            )


class OneScalePart(Fp8Part):
    """An `Fp8Part` with one scale for all its values, of which each payload has a copy."""

    sums_inside_node = False  # The scale of a node's sum would need the whole of that sum.

    @functools.cached_property
    def _scale(self) -> Tensor:
        return codec.tensor_scale(
            self.source, self.format, self.target if self.differences else None
        )

    def pack(self, span: slice, payload: Tensor) -> None:
        self.coded(span, payload).scales.copy_(self._scale)
        super().pack(span, payload)

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        # The ranks' scales bound the sum, and every owner finds the same bound from them.
        bound = reduce_rows(self.coded(span, rows).scales, op)
        target = self.coded(span, payload)
        target.scales.copy_(bound.clamp(SCALE_FLOOR, DECODED_CEILING / self.format.max))
        total = codec.decoded(self.coded(span, rows), weight=row_weight(op, len(rows)))
        codec.encode(total, target, seed=seeds.advance(self.sum_seed, span.start), keep_scales=True)
