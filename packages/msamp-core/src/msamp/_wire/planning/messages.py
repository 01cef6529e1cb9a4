"""Cuts pieces into segments, and lays those out as messages.

A *message* is the payloads of one owner's segments in one chunk, end to end. It has no header:
every rank works out the same layout. Segments hold whole blocks, so no result depends on the cuts.
"""

from typing import NamedTuple

import numpy as np

from msamp._formats import ALIGNMENT, Codec, round_up
from msamp._kernels.segments import CODED, Column
from msamp._wire.planning.layout import ITEMSIZE, Pieces, expand
from msamp._wire.planning.steps import Tuning
from msamp._wire.planning.topology import Topology

_PLAIN_GRANULE = 16


class Placement(NamedTuple):
    """Each chunk's messages in one buffer.

    As NCCL needs, it has an equal part for each seat: a rail's messages, or nothing for a rider.
    """

    at: Column
    """Where each segment is in the buffer."""
    in_message: Column
    sizes: Column
    """Each message's size, by chunk, seat and domain."""
    rail_bytes: Column
    """The size of a rail's part, by chunk."""

    @property
    def nbytes(self) -> int:
        return int(self.rail_bytes.max() * self.sizes.shape[1])


class Messages:
    def __init__(self, segments: Pieces, chunk: Column, chunks: int, ranks: int) -> None:
        message = chunk * ranks + segments.owner
        order = np.argsort(message, kind="stable")
        self.segments, self.chunk = segments.take(order), chunk[order]
        self._message = message[order]
        self.chunks, self._ranks = chunks, ranks

    def with_segments(self, segments: Pieces) -> "Messages":
        return Messages(segments, self.chunk, self.chunks, self._ranks)

    def place(self, nbytes: Column, topology: Topology, padded: bool = False) -> Placement:
        """Lay out segments of the given sizes.

        With `padded`, a rail's messages get one size where that wastes little: the back end's
        all-gather needs it.
        """
        totals = np.bincount(self._message, nbytes, self.chunks * self._ranks).astype(np.int64)
        in_message = _starts(nbytes) - _starts(totals)[self._message]
        rails = topology.grid.T
        sizes = totals.reshape(self.chunks, -1)[:, rails]
        if padded:
            widest, needed = sizes.max(2, keepdims=True), sizes.sum(2, keepdims=True)
            cheap = widest * topology.domains - needed <= needed // 16 + (64 << 10)
            sizes = np.where(cheap, widest, sizes)
        rail_bytes = sizes.sum(2).max(1)
        starts = np.empty((self.chunks, self._ranks), np.int64)
        rail_starts = rail_bytes[:, None, None] * np.arange(topology.rails)[:, None]
        starts[:, rails] = rail_starts + sizes.cumsum(2) - sizes
        if topology.seats > topology.rails:
            sizes = np.pad(sizes, [(0, 0), (0, topology.seats - topology.rails), (0, 0)])
        return Placement(starts.ravel()[self._message] + in_message, in_message, sizes, rail_bytes)


class Cutter:
    """Cuts pieces into chunks.

    Args:
        cost: The scratch of a chunk, as a multiple of its messages' size, if there are no riders.
    """

    def __init__(self, codec: Codec, topology: Topology, tuning: Tuning, cost: float) -> None:
        self._codec, self._tapered = codec, not tuning.collectives
        self._ranks, self._owners = topology.size, topology.on_rails
        shares = cost * topology.domains * topology.widest
        if self._tapered:  # A CPU's time on a chunk goes by its values, however few bits they have.
            shares /= min(codec.bytes_a_value, 1)
        overshoot = max(codec.nbytes(codec.granule), _PLAIN_GRANULE * 16) + 4 * ALIGNMENT
        self._message_bytes = max(int(tuning.lane_bytes / shares) - overshoot, overshoot)

    def evenly(self, pieces: Pieces) -> Messages:
        """Give each rank on a rail an equal share of each chunk, whoever owned the pieces."""
        nbytes, owners = pieces.nbytes(self._codec), len(self._owners)
        ends = self._edges(int(nbytes.sum()), self._message_bytes * owners)
        edges = ends[:-1, None] + np.diff(ends)[:, None] * np.arange(owners) // owners
        segments, interval = split(pieces, _starts(nbytes), edges.ravel(), self._codec)
        chunk, owner = np.divmod(interval, owners)
        segments = segments._replace(owner=self._owners[owner])
        return Messages(segments, chunk, len(edges), self._ranks)

    def by_owner(self, pieces: Pieces) -> Messages:
        pieces, position, longest = self._lined_up(pieces)
        edges = self._edges(longest, self._message_bytes)[:-1]
        return Messages(*split(pieces, position, edges, self._codec), len(edges), self._ranks)

    def by_pair(self, sent: Pieces, received: Pieces) -> list[Messages]:
        """Cut at fixed sizes, so that two ranks agree whatever each has for the others."""
        sides = [self._lined_up(pieces) for pieces in (sent, received)]
        edges = np.arange(0, max(1, *(side[2] for side in sides)), self._message_bytes)
        return [
            Messages(*split(pieces, position, edges, self._codec), len(edges), self._ranks)
            for pieces, position, _ in sides
        ]

    def _lined_up(self, pieces: Pieces) -> tuple[Pieces, Column, int]:
        """Return the pieces by owner, their positions among their owner's, and the longest line."""
        pieces = pieces.take(np.argsort(pieces.owner, kind="stable"))
        nbytes = pieces.nbytes(self._codec)
        lines = np.bincount(pieces.owner, nbytes, self._ranks).astype(np.int64)
        return pieces, _starts(nbytes) - _starts(lines)[pieces.owner], int(lines.max())

    def _edges(self, total: int, most: int) -> Column:
        """Return where each chunk starts, and then `total`.

        On a CPU the first encode and the last decode are slow, and cannot overlap a transfer. So
        there those chunks are small.
        """
        end = most // 4 if self._tapered and total > most else 0
        count = -(-(total - 2 * end) // most)
        middle = end + (total - 2 * end) * np.arange(count + 1) // count
        return np.concatenate([[0], middle, [total]]) if end else middle


def split(pieces: Pieces, position: Column, edges: Column, codec: Codec) -> tuple[Pieces, Column]:
    """Cut pieces that start at the byte `position` at the first granule after each of `edges`.

    Return the segments, and for each the index of the edge that it follows.
    """
    if len(edges) == 1:  # A small call, whose time is mostly its planning.
        return pieces, position * 0
    coded = pieces.wire == CODED
    density = np.where(coded, codec.bytes_a_value, ITEMSIZE[pieces.wire])
    granule = np.where(coded, codec.granule, _PLAIN_GRANULE)
    low = np.searchsorted(edges, position, "right") - 1
    row, nth = expand(np.searchsorted(edges, position + pieces.numel * density) - low)
    interval = low[row] + nth
    beyond = np.maximum(edges[interval] - position[row], 0)
    first = round_up(np.ceil(beyond / density[row]).astype(np.int64), granule[row])
    segments, kept = _from(pieces, row, first)
    return segments, interval[kept]


def shared_out(pieces: Pieces, ranks: int, codec: Codec) -> Pieces:
    """Cut each piece into a share for each rank, whatever other pieces the call has."""
    nbytes = pieces.nbytes(codec)
    granule = np.where(pieces.wire == CODED, codec.granule, _PLAIN_GRANULE)
    share = np.ceil(-(-nbytes // ranks) * pieces.numel.astype(float) / (nbytes * granule))
    row, owner = expand(np.full(len(nbytes), ranks))
    shares, kept = _from(pieces, row, owner * (share.astype(np.int64) * granule)[row])
    return shares._replace(owner=owner[kept])


def _from(pieces: Pieces, row: Column, first: Column) -> tuple[Pieces, Column]:
    """Return the segments that start at `first` in those rows, and which of them are not empty."""
    numel = pieces.numel[row]
    stop = numel.copy()
    np.minimum(first[1:], numel[:-1], out=stop[:-1], where=row[1:] == row[:-1])
    kept = first < stop
    segments = pieces.take(row[kept])
    return segments._replace(first=segments.first + first[kept], numel=(stop - first)[kept]), kept


def starts_in_runs(sizes: Column, run: Column) -> Column:
    """Lay sizes end to end, and start anew wherever the sorted column `run` changes."""
    starts = _starts(sizes)
    within: Column = starts - starts[np.searchsorted(run, run)]
    return within


def _starts(sizes: Column) -> Column:
    starts: Column = np.cumsum(sizes) - sizes
    return starts
