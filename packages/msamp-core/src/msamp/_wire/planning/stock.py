"""What runs instead of the algorithms where those gain nothing: the back end's own collectives."""

import numpy as np

from msamp._formats import Codec
from msamp._kernels.segments import NONE
from msamp._wire.planning import algorithms
from msamp._wire.planning.draft import Draft, Site, scratch
from msamp._wire.planning.layout import DTYPES, ITEMSIZE, Layout, Pieces
from msamp._wire.planning.messages import Cutter
from msamp._wire.planning.steps import Transfer


def dense(collective: str, layout: Layout, site: Site, op: str | None, root: int | None) -> Draft:
    """Make one call on the user's own tensors."""
    assert layout.dense is not None
    pieces, everyone = layout.pieces, site.topology.everyone
    transfer = Transfer(collective, everyone, *layout.dense, root=root or 0, stock=True)
    if op is not None:
        transfer = transfer._replace(op=op, dtype=DTYPES[pieces.plain[0]])
    if collective == "all_to_all":
        nbytes, outgoing = pieces.numel * ITEMSIZE[pieces.plain], pieces.source_type != NONE
        sends, receives = (
            np.bincount(pieces.owner, nbytes * side, len(everyone.ranks)).astype(np.int64).tolist()
            for side in (outgoing, ~outgoing)
        )
        transfer = transfer._replace(send_sizes=sends, receive_sizes=receives)
    draft = Draft(site, 1)
    draft.add([transfer])
    return draft


def all_reduce(pieces: Pieces, codec: Codec, site: Site, op: str, dst: int | None = None) -> Draft:
    """Reduce pieces that travel in one type, by way of the scratch: on all ranks, or on `dst`."""
    draft, messages, placement = algorithms.as_one_message(pieces, codec, site)
    kind, dtype = "all_reduce" if dst is None else "reduce", DTYPES[pieces.wire[0]]
    transfer = Transfer(kind, site.topology.everyone, dtype=dtype, op=op, root=dst or 0, stock=True)
    draft.pack(messages, placement.at, codec)
    regions = (scratch(0, size) for size in placement.rail_bytes)
    draft.add(transfer._replace(sent=each, received=each) for each in regions)
    draft.unpack(messages, placement.at, codec)
    return draft


def reduce_scatter(pieces: Pieces, codec: Codec, site: Site, op: str) -> Draft:
    """The same into each owner's targets. Very unequal shares take fewer bytes as an all-reduce."""
    shares = np.bincount(pieces.owner, pieces.numel, site.topology.size)
    if shares.max() > 2 * shares.mean():
        return all_reduce(pieces, codec, site, op)
    dtype, everyone = DTYPES[pieces.wire[0]], site.topology.everyone
    transfer = Transfer("reduce_scatter", everyone, dtype=dtype, op=op, stock=True)
    return _by_shares(pieces, codec, site, transfer)


def all_gather(pieces: Pieces, codec: Codec, site: Site, differences: bool) -> Draft:
    transfer = Transfer("all_gather", site.topology.everyone, stock=True)
    return _by_shares(pieces, codec, site, transfer, differences)


def _by_shares(
    pieces: Pieces, codec: Codec, site: Site, transfer: Transfer, differences: bool = False
) -> Draft:
    """Pad each owner's message to the longest."""
    ring = site.topology.as_one_domain
    messages = Cutter(codec, ring, site.tuning, cost=1).by_owner(pieces)
    placement = messages.place(messages.segments.nbytes(codec), ring)
    draft = Draft(site, messages.chunks)
    draft.reserve(placement.nbytes)
    draft.pack(messages, placement.at, codec, differences)
    parts = placement.rail_bytes.tolist()
    own = [scratch(part * ring.rank, part) for part in parts]
    whole = [scratch(0, part * ring.size) for part in parts]
    ends = (own, whole) if transfer.kind == "all_gather" else (whole, own)
    draft.add(transfer._replace(sent=a, received=b) for a, b in zip(*ends, strict=True))
    draft.unpack(messages, placement.at, codec, differences)
    return draft
