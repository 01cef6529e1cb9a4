"""What a call moves, without addresses: a table with a row for each piece.

A *piece* is a run of one tensor's values that one rank owns. Blocks start anew in each piece.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._formats import FLOAT_DTYPES, Codec, Recipe, round_up
from msamp._kernels.segments import CODED, NONE, Column
from msamp._wire import gate

DTYPES = tuple(
    dict.fromkeys([*FLOAT_DTYPES, *(v for v in vars(torch).values() if type(v) is torch.dtype)])
)
"""A *type* is an index into this, or one of the kernels' negative types."""

TYPE_OF = {dtype: index for index, dtype in enumerate(DTYPES)}
FLOAT32 = TYPE_OF[torch.float32]
ITEMSIZE = np.array([dtype.itemsize for dtype in DTYPES] + [1] * -NONE)

Signature = tuple[tuple[torch.dtype, int], ...]
"""The dtype and the number of values of each of a call's tensors."""


def is_real(types: Column) -> Column:
    """Return where a type is one that the kernels compute with."""
    return (types >= 0) & (types < len(FLOAT_DTYPES))


class Pieces(NamedTuple):
    """A column for each field. Tensors are given by index, and offsets in bytes."""

    owner: Any
    """In an all-to-all: the rank at the other end."""
    numel: Any
    wire: Any
    """The type that it travels in."""
    plain: Any
    """The type that it would travel in if it were exact."""
    reason: Any = 0
    """Why it is exact or has 8 bits, as an index into the layout's `reasons`."""
    source: Any = 0
    source_at: Any = 0
    source_type: Any = NONE
    """NONE if this rank has nothing to send. CODED if the tensor holds codes already."""
    target: Any = 0
    target_at: Any = 0
    target_type: Any = NONE
    """NONE if this rank gets no result. CODED if the tensor takes the codes as they are."""
    source_scales: Any = 0
    target_scales: Any = 0
    target_scales_at: Any = 0
    power_of_two: Any = 0
    residual: Any = 0
    """The tensor that collects what this rank's roundings lose, or 0."""
    residual_at: Any = 0
    """Where the piece's value 0 would be in that."""
    residual_scales_at: Any = 0
    waits: Any = 0
    """This rank will round the piece's sum too, and its residual is fed only then."""
    noise: Any = 0
    """Pieces that differ in this are rounded with unrelated random bits."""
    number: Any = 0
    """The piece's row in the layout. With `first`, it says where a segment was cut from."""
    first: Any = 0

    def filled(self) -> "Pieces":
        """Return these pieces with numbers turned into columns, and without the empty ones."""
        table = np.empty((len(self), len(self.numel)), np.int64)
        for row, column in zip(table, self, strict=True):
            row[:] = column
        pieces = Pieces(*table.compress(self.numel > 0, axis=1))
        return pieces._replace(number=np.arange(len(pieces.numel)))

    def take(self, index: Column) -> "Pieces":
        """Return the rows that a mask or a list of indices selects."""
        if (
            index.dtype == bool and index.all()
        ):  # The usual case, and a third of a small plan's time.
            return self
        return Pieces(*[column[index] for column in self])

    def nbytes(self, codec: Codec) -> Column:
        """Return the size of each on the wire."""
        plain = round_up(self.numel * ITEMSIZE[self.wire])
        return np.asarray(np.where(self.wire == CODED, codec.nbytes(self.numel), plain))

    @property
    def nbytes_if_exact(self) -> Column:
        nbytes: Column = self.numel * ITEMSIZE[self.plain]
        return nbytes

    @property
    def are_rounded(self) -> Column:
        """Where the collective itself chooses to round: the tensors at both ends hold values."""
        stored = (self.source_type == CODED) | (self.target_type == CODED)
        rounded: Column = (self.wire == CODED) & ~stored
        return rounded


class Region(NamedTuple):
    """Bytes of one of a call's tensors, or of the scratch."""

    tensor: int
    start: int
    stop: int


class Context(NamedTuple):
    """What a layout depends on, besides its own arguments."""

    signature: Signature
    recipe: Recipe
    op: str | None
    rank: int
    ranks: int
    width: int = 0
    off: str | None = None
    """Why the call goes through stock's collective."""

    @property
    def codec(self) -> Codec:
        return Codec.of(self.recipe, self.ranks).by_rows(self.width)


class Layout(NamedTuple):
    pieces: Pieces
    reasons: Sequence[str | None]
    """The first is None."""
    codec: Codec
    dense: tuple[Region, Region] | None = None
    """An input and an output on which one stock collective would do the whole job, if any."""

    def parts(self) -> list[tuple[Pieces, Codec]]:
        """Return the pieces with their codec: apart, those that have 8 bits in place of two."""
        pieces = self.pieces
        eight = np.array([*map(gate.is_eight_bits, self.reasons)])[pieces.reason]
        if not eight.any():
            return [(pieces, self.codec)]
        parts = (pieces.take(~eight), self.codec), (pieces.take(eight), gate.EIGHT_BITS)
        return [part for part in parts if len(part[0].numel)]


def expand(counts: Column) -> tuple[Column, Column]:
    """Give row i `counts[i]` children. Return each child's row, and its index among that row's."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
