"""The collective algorithms, written once for every transport, format and topology.

A reduction has two phases:

1. Every rank encodes each owner's message and sends it there. The owner sums them in rank order.
2. The owner encodes the sum once and sends it to all. Everyone decodes it, the owner too.

On a two-level topology a message goes through its *relay*: the rank in each domain on the owner's
rail. In phase 1 the relay first gets its domain's float32 sum, and in phase 2 it hands the payloads
round its domain. Either way a value is rounded twice at most.
"""

from collections.abc import Iterator

import numpy as np

from msamp._formats import Codec
from msamp._kernels.segments import NONE
from msamp._wire.planning import riders
from msamp._wire.planning.draft import Draft, Site, scratch
from msamp._wire.planning.gathering import Gathering
from msamp._wire.planning.layout import Pieces
from msamp._wire.planning.messages import Cutter, Messages, Placement, shared_out
from msamp._wire.planning.steps import IDLE, NOWHERE, Team, Transfer
from msamp._wire.planning.summing import Reduction, Rows, Summing
from msamp._wire.planning.topology import Topology

_ALONE = Topology([0], 0)


def all_reduce(
    pieces: Pieces, codec: Codec, site: Site, how: Reduction, dst: int | None = None
) -> Draft:
    """Reduce into the targets on every rank, or only on `dst`."""
    summing = Summing(pieces, codec, site, how)
    topology, cutter = site.topology, summing.cutter(site.topology)
    if pieces.residual.any():  # An owner keeps the residual of its sums, in any bucket.
        shares = shared_out(summing.pieces, len(topology.on_rails), codec)
        shares = shares._replace(owner=topology.on_rails[shares.owner])
        messages = cutter.by_owner(summing.with_residuals(shares, is_rounded_again=True))
    else:
        messages = cutter.evenly(summing.pieces)
    draft = Draft(site, messages.chunks)
    gathering = Gathering(draft, messages, codec, site)
    rows = summing.collect(draft, messages)
    if dst is None:
        rows.reduce_to_payloads(gathering.own_at)
        gathering.spread(spare_at=rows.at)
    else:
        own_at = draft.reserve(gathering.own_bytes)
        rows.reduce_to_payloads(np.full(messages.chunks, own_at))
        gathering.deliver(own_at, dst)
    return draft


def suits_a_swap(pieces: Pieces, codec: Codec, site: Site) -> bool:
    """Return whether a sum is so small, and between so few, that `swap` is the faster way."""
    most = min(2 << 20, site.tuning.lane_bytes // 4)
    return (
        site.topology.size == 2 and not pieces.residual.any() and pieces.nbytes(codec).sum() <= most
    )


def swap(pieces: Pieces, codec: Codec, site: Site, op: str) -> Draft:
    """An all-reduce in one transfer: two ranks swap all their payloads, and both make every sum.

    It sends the same bytes and gives the same bits, as long as rounding is to nearest.
    """
    draft, messages, placement = as_one_message(pieces, codec, site)
    pair, size = site.topology.flattened, placement.nbytes
    rows_at = draft.reserve(2 * size)
    own_at = rows_at + pair.rank * size
    draft.pack(messages, own_at + placement.at, codec)
    regions = scratch(own_at, size), scratch(rows_at, 2 * size)
    draft.add([Transfer("all_gather", pair.everyone, *regions)], pieces.nbytes_if_exact.sum())
    segments, row_bytes = messages.segments, placement.rail_bytes
    rows = Rows(
        draft,
        segments,
        messages.chunk,
        placement.at,
        rows_at,
        row_bytes,
        pair,
        codec,
        Reduction(op),
    )
    rows.reduce_to_payloads(np.zeros(1, np.int64))
    draft.unpack(messages, placement.at, codec)
    return draft


def reduce_scatter(pieces: Pieces, codec: Codec, site: Site, how: Reduction) -> Draft:
    """Reduce each piece into its owner's target. The sum is not rounded."""
    summing = Summing(pieces, codec, site, how)
    topology = summing.topology
    shares = riders.on_rails(summing.pieces, topology, codec)
    messages = summing.cutter(topology).by_owner(summing.with_residuals(shares, False))
    draft = Draft(site, messages.chunks)
    rows = summing.collect(draft, messages)
    if topology.has_riders:
        rows.reduce_to_holders(messages, pieces)
    else:
        rows.reduce_to_targets()
    return draft


def all_gather(pieces: Pieces, codec: Codec, site: Site, differences: bool = False) -> Draft:
    """Send each piece from its owner to the targets on every rank."""
    topology, spares = site.topology, site.tuning.collectives
    cost = 1 + spares / topology.rails + topology.has_riders / topology.domains
    messages = Cutter(codec, topology, site.tuning, cost).by_owner(
        riders.on_rails(pieces, topology, codec)
    )
    draft = Draft(site, messages.chunks)
    gathering = Gathering(draft, messages, codec, site, differences)
    if topology.has_riders:
        handover = riders.Handover(messages, pieces, messages.segments.nbytes(codec), topology)
        held_at = draft.reserve(handover.held_bytes)
        draft.pack(messages, held_at + handover.in_held, codec, differences)
        draft.add(handover.to_carriers(held_at, gathering.own_at))
        draft.early_transfers = 2
    else:
        draft.pack(messages, gathering.placement.at, codec, differences)
    gathering.spread(draft.reserve(gathering.own_bytes * topology.domains * spares))
    return draft


def broadcast(pieces: Pieces, codec: Codec, site: Site, src: int) -> Draft:
    """Send `src`'s pieces to the targets on every rank. The payload enters each domain once."""
    draft, messages, placement = as_one_message(pieces, codec, site)
    sizes = placement.rail_bytes.tolist()
    draft.pack(messages, placement.at, codec)
    if site.tuning.collectives:
        everyone = site.topology.everyone
        regions = (scratch(0, size) for size in sizes)
        draft.add(Transfer("broadcast", everyone, each, each, root=src) for each in regions)
    else:
        for step in zip(*(_relay(size, src, site.topology) for size in sizes), strict=True):
            draft.add(step)
    draft.bytes_if_exact = draft.bytes_sent * int(pieces.nbytes_if_exact.sum()) // sum(sizes)
    draft.unpack(messages, placement.at, codec)
    return draft


def all_to_all(pieces: Pieces, codec: Codec, site: Site) -> Draft:
    """Send the pieces that have a source to their `owner`, and receive those with a target.

    Ranks do not know each other's sizes, so only the first chunk is one that all take part in.
    """
    flat, outgoing = site.topology.flattened, pieces.source_type != NONE
    cutter = Cutter(codec, flat, site.tuning, cost=2)
    sent, received = cutter.by_pair(pieces.take(outgoing), pieces.take(~outgoing))
    out, back = (side.place(side.segments.nbytes(codec), flat) for side in (sent, received))
    draft = Draft(site, sent.chunks)
    out_at, back_at = draft.reserve(out.nbytes), draft.reserve(back.nbytes)
    draft.pack(sent, out_at + out.at, codec)
    sizes = zip(out.sizes[:, 0].tolist(), back.sizes[:, 0].tolist(), strict=True)
    draft.add(
        (
            Transfer(
                "exchange" if chunk else "all_to_all",
                flat.everyone,
                scratch(out_at, sum(sends)),
                scratch(back_at, sum(receives)),
                sends,
                receives,
            )
            for chunk, (sends, receives) in enumerate(sizes)
        ),
        if_exact=pieces.nbytes_if_exact[outgoing & (pieces.owner != flat.rank)].sum(),
    )
    draft.unpack(received, back_at + back.at, codec)
    return draft


def as_one_message(pieces: Pieces, codec: Codec, site: Site) -> tuple[Draft, Messages, Placement]:
    """Start a draft whose chunks have all their segments end to end, at the scratch's start."""
    messages = Cutter(codec, _ALONE, site.tuning, cost=1).evenly(pieces)
    placement = messages.place(messages.segments.nbytes(codec), _ALONE)
    draft = Draft(site, messages.chunks)
    draft.reserve(placement.nbytes)
    return draft, messages, placement


def _relay(nbytes: int, src: int, topology: Topology) -> Iterator[Transfer]:
    """A broadcast by sends. `src` deals the payload out to a rank in each other domain.

    Those share it among themselves, and then hand it round their domains.
    """
    home, whole = int(topology.domain_of[src]), scratch(0, nbytes)
    relays = topology.grid[:, topology.seat_of[src] % topology.rails].tolist()
    relays[home] = src
    rail, others = Team("rail", relays, topology.domain), [*relays[:home], *relays[home + 1 :]]
    relay = relays[topology.domain]
    if relay != topology.rank or not others:
        yield from (IDLE, IDLE)
    else:
        edges = (nbytes * np.arange(len(others) + 1) // len(others)).tolist()
        shares, nothing = np.diff(edges).tolist(), [0] * topology.domains
        if topology.rank == src:
            dealt = [*shares[:home], 0, *shares[home:]]
            yield from (Transfer("exchange", rail, whole, NOWHERE, dealt, nothing), IDLE)
        else:
            team = Team("rail", others, others.index(topology.rank))
            own = scratch(edges[team.place], shares[team.place])
            due = [*nothing[:home], shares[team.place], *nothing[home + 1 :]]
            yield Transfer("exchange", rail, NOWHERE, own, nothing, due)
            yield Transfer("all_gather", team, own, whole, receive_sizes=shares)
    if topology.two_level:
        sizes = [nbytes * (each == relay) for each in topology.after_link.ranks]
        sent = whole if relay == topology.rank else NOWHERE
        yield Transfer("all_gather", topology.after_link, sent, whole, receive_sizes=sizes)
