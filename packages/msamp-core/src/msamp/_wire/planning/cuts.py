"""Where parameters lie in a flat tensor, and how they are cut at the boundaries of its shards."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._kernels.segments import Column
from msamp._wire.planning.layout import expand

ALL = -1
"""As a span's `numel`: the whole tensor."""

UNCOUNTED = ""
"""As a reason: exact only in that it is low-bit already, so that `stats()` does not list it."""


class Span(NamedTuple):
    """One parameter in a tensor."""

    start: int = 0
    numel: int = ALL
    exact_because: str | None = None
    dtype: torch.dtype | None = None
    """Its own, if the tensor holds bytes. `start` then counts those."""
    noise: int | None = None
    """What names its random bits. None: its place in the call."""
    kept: bool = False
    """Its shard is a tensor of its own, and it is left as a payload rather than decoded."""
    power_of_two: bool = False
    has_residual: bool = False


class Cut(NamedTuple):
    """The parameters in one tensor, and who owns them."""

    spans: tuple[Span, ...] = (Span(),)
    shard_numel: int = 0
    """Rank r owns the r-th run of this many elements. Zero: `owner` has them all."""
    owner: int = 0
    in_every_shard: bool = False
    """Each shard has all of the spans, as in FSDP2."""
    may_be_short: bool = False
    """A rank's tensor for its shard may leave out the padding at the end."""


WHOLE = Cut()


def cut_at_shards(start: Column, numel: Column, shard_numel: Column) -> tuple[Column, ...]:
    """Return, for each piece: its span's index, its shard, its start and its length."""
    low = start // shard_numel
    span, nth = expand(np.where(numel > 0, (start + numel - 1) // shard_numel - low + 1, 0))
    shard, length = low[span] + nth, shard_numel[span]
    first = np.maximum(start[span], shard * length)
    return span, shard, first, np.minimum((start + numel)[span], (shard + 1) * length) - first


class Piece(NamedTuple):
    """The values of one parameter that one rank owns."""

    parameter: int
    """Its index in `spans`."""
    owner: int
    in_parameter: slice
    in_flat: slice
    in_shard: slice


class Shards:
    """A flat tensor that holds parameters, and is cut into a shard of equal length for each rank.

    Args:
        shard_numel: The length of a shard. The last shards may be short or empty.
        spans: Where each parameter lies, in order. What lies between them is padding.
        exact: For each parameter, None to round it, or the reason why it travels exact.
    """

    __module__ = "msamp.distributed.sharded"

    def __init__(
        self, shard_numel: int, spans: Iterable[slice], exact: Iterable[str | None] | None = None
    ) -> None:
        spans = list(spans)
        reasons = [None] * len(spans) if exact is None else list(exact)
        if len(reasons) != len(spans):
            raise ValueError(
                f"Shards expects {len(spans)} entries in exact, but got {len(reasons)}"
            )
        edges: list[Any] = [0, *(edge for span in spans for edge in (span.start, span.stop))]
        if (
            not all(isinstance(edge, int) for edge in edges)
            or any(span.step not in (None, 1) for span in spans)
            or any(before > after for before, after in itertools.pairwise(edges))
        ):
            raise ValueError(f"Shards expects slices of integers in order, but got {spans}")
        if not isinstance(shard_numel, int) or shard_numel < (edges[-1] > 0):
            raise ValueError(f"Shards expects a positive shard_numel, but got {shard_numel!r}")
        self._cut = Cut(
            tuple(
                Span(span.start, span.stop - span.start, reason or None)
                for span, reason in zip(spans, reasons, strict=True)
            ),
            max(shard_numel, 1),
            may_be_short=True,
        )

    def pieces(self) -> list[Piece]:
        """Return the parameters, cut where a shard ends, in order. Blocks start anew in each."""
        spans, length = self._cut.spans, self._cut.shard_numel
        start, numel = np.array([span[:2] for span in spans], np.int64).reshape(-1, 2).T
        columns = cut_at_shards(start, numel, np.full_like(start, length))
        return [
            Piece(
                index,
                owner,
                in_parameter=_run(first - spans[index].start, count),
                in_flat=_run(first, count),
                in_shard=_run(first - owner * length, count),
            )
            for index, owner, first, count in np.transpose(columns).tolist()
        ]


def _run(start: int, count: int) -> slice:
    return slice(start, start + count)
