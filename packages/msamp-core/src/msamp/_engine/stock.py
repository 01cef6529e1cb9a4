"""What runs instead of the algorithms where compression is off: the back end's own collectives."""

import numpy as np

from msamp._engine import algorithms
from msamp._engine.draft import Draft, Site, scratch
from msamp._engine.layout import DTYPES, ITEMSIZE, Layout, Pieces
from msamp._engine.messages import Cutter
from msamp._engine.steps import Transfer
from msamp._formats import Codec
from msamp._kernels.segments import NONE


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


def all_reduce(pieces: Pieces, codec: Codec, site: Site, op: str) -> Draft:
    """Reduce pieces that travel in one type, by way of the scratch."""
    draft, messages, placement = algorithms.as_one_message(pieces, codec, site)
    everyone, dtype = site.topology.everyone, DTYPES[pieces.wire[0]]
    draft.pack(messages, placement.at, codec)
    regions = (scratch(0, size) for size in placement.rail_bytes)
    draft.add(
        Transfer("all_reduce", everyone, each, each, dtype=dtype, op=op, stock=True)
        for each in regions
    )
    draft.unpack(messages, placement.at, codec)
    return draft


def reduce_scatter(pieces: Pieces, codec: Codec, site: Site, op: str) -> Draft:
    """The same, with each owner's message padded to the longest."""
    node, dtype = site.topology.as_one_node(), DTYPES[pieces.wire[0]]
    messages = Cutter(codec, node.size, site.tuning, cost=1).by_owner(pieces)
    placement = messages.place(messages.segments.nbytes(codec), node)
    draft = Draft(site, messages.chunks)
    draft.reserve(placement.nbytes)
    draft.pack(messages, placement.at, codec)
    draft.add(
        Transfer(
            "reduce_scatter",
            node.everyone,
            scratch(0, part * node.size),
            scratch(part * node.rank, part),
            dtype=dtype,
            op=op,
            stock=True,
        )
        for part in placement.rail_bytes.tolist()
    )
    draft.unpack(messages, placement.at, codec)
    return draft
