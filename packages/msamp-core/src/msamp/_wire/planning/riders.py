"""Gathers and reduce-scatters among domains of unequal size.

A rider is on no rail, so its pieces are shared out among the ranks of its domain that are. They
own those shares on the link. One all-to-all inside the domain hands the shares over: before the
link in a gather, and after it in a reduce-scatter.
"""

from collections.abc import Iterator

import numpy as np

from msamp._formats import Codec
from msamp._kernels.segments import Column
from msamp._wire.planning.draft import scratch
from msamp._wire.planning.layout import Pieces
from msamp._wire.planning.messages import Messages, shared_out, starts_in_runs
from msamp._wire.planning.steps import Transfer
from msamp._wire.planning.topology import Topology


def on_rails(pieces: Pieces, topology: Topology, codec: Codec) -> Pieces:
    """Return the pieces with no rider for an owner, in the order of their real owners' seats."""
    if not topology.has_riders:
        return pieces
    rides = topology.seat_of[pieces.owner] >= topology.rails
    carried = pieces.take(np.flatnonzero(rides)[np.argsort(pieces.owner[rides], kind="stable")])
    shares = shared_out(carried, topology.rails, codec)
    domain = topology.domain_of[_real_owners(shares, pieces)]
    shares = shares._replace(owner=topology.grid[domain, shares.owner])
    return Pieces(*map(np.concatenate, zip(pieces.take(~rides), shares, strict=True)))


class Handover:
    """Between the message that this rank *carries* on the link, and the segments that it *holds*.

    Args:
        pieces: As they were before `on_rails`.
        nbytes: The size of each segment while it is handed over.
    """

    def __init__(
        self, messages: Messages, pieces: Pieces, nbytes: Column, topology: Topology
    ) -> None:
        holder, carrier = _real_owners(messages.segments, pieces), messages.segments.owner
        held, carried = holder == topology.rank, carrier == topology.rank

        def sizes(mine: Column, other: Column) -> Column:
            table = np.zeros((messages.chunks, topology.seats), np.int64)
            np.add.at(table, (messages.chunk[mine], topology.seat_of[other[mine]]), nbytes[mine])
            return table

        self._held, self._carried = sizes(held, carrier), sizes(carried, holder)
        self._topology = topology
        self.held_bytes = int(self._held.sum(1).max())
        self.carried_bytes = int(self._carried.sum(1).max())
        self.in_held = starts_in_runs(nbytes * held, messages.chunk)
        """For each segment, if this rank holds it: where it is among those of its chunk."""
        self.in_carried = starts_in_runs(nbytes[carried], messages.chunk[carried])

    def to_carriers(self, held_at: int, carried_at: Column) -> Iterator[Transfer]:
        for at, sends, receives in zip(carried_at, self._held, self._carried, strict=True):
            regions = scratch(held_at, sends.sum()), scratch(at, receives.sum())
            team = self._topology.before_link
            yield Transfer("all_to_all", team, *regions, sends.tolist(), receives.tolist())

    def to_holders(self, carried_at: int, held_at: int) -> Iterator[Transfer]:
        for sends, receives in zip(self._carried, self._held, strict=True):
            regions = scratch(carried_at, sends.sum()), scratch(held_at, receives.sum())
            team = self._topology.after_link
            yield Transfer("all_to_all", team, *regions, sends.tolist(), receives.tolist())


def _real_owners(segments: Pieces, pieces: Pieces) -> Column:
    owners: Column = pieces.owner[np.searchsorted(pieces.number, segments.number)]
    return owners
