"""The bytes that a call would put on the slowest link: ours, and those of stock's ring.

They are counted out of the busiest domain, from what all ranks know, so that all choose alike.
"""

import numpy as np

from msamp._formats import Codec
from msamp._kernels.segments import Column
from msamp._wire.planning.draft import Site
from msamp._wire.planning.layout import Pieces
from msamp._wire.planning.summing import Reduction, Summing
from msamp._wire.planning.topology import Topology

TOLERATED_BYTES = 16 << 10
"""So few take less than a message's latency. Small exact sums therefore stay in float32."""


def of_ours(collective: str, pieces: Pieces, codec: Codec, site: Site, root: int | None) -> float:
    if collective == "broadcast":
        return float(pieces.nbytes(codec).sum())
    topology = site.topology
    if collective == "all_gather":
        return float(_spread(_owned(pieces, codec, topology), topology).max())
    summing = Summing(pieces, codec, site, Reduction("SUM"))
    if collective == "reduce_scatter":
        return float(_collected(_owned(summing.pieces, codec, topology), summing.topology).max())
    owners = np.bincount(topology.real_domain_of[topology.on_rails])
    owned = summing.pieces.nbytes(codec).sum() * owners / owners.sum()
    if root is None:
        onward = _spread(owned, topology)
    else:
        onward = owned * (np.arange(len(owned)) != topology.real_domain_of[root])
    return float((_collected(owned, summing.topology) + onward).max())


def of_stock(collective: str, pieces: Pieces, codec: Codec, site: Site, root: int | None) -> float:
    """A ring leaves each domain once, and needs shares of one size."""
    nbytes, ranks = pieces._replace(wire=pieces.plain).nbytes(codec), site.topology.size
    if root is not None:
        return float(nbytes.sum())
    all_reduce = float(2 * nbytes.sum() * (ranks - 1) / ranks)
    shares = float(np.bincount(pieces.owner, nbytes).max() * (ranks - 1))
    if collective == "all_gather":
        return shares
    # Gloo's reduce-scatter is an all-reduce.
    scatters = collective == "reduce_scatter" and site.tuning.collectives
    return min(shares, all_reduce) if scatters else all_reduce


def _owned(pieces: Pieces, codec: Codec, topology: Topology) -> Column:
    """Return the bytes that each domain owns."""
    domain_of = topology.real_domain_of
    return np.bincount(domain_of[pieces.owner], pieces.nbytes(codec), domain_of.max() + 1)


def _collected(owned: Column, topology: Topology) -> Column:
    """Each row of the grid sends all that other domains own."""
    leaving: Column = _rows(topology) * (owned.sum() - owned)
    return leaving


def _spread(owned: Column, topology: Topology) -> Column:
    """A domain sends what it owns to each row of the grid outside it."""
    leaving: Column = owned * (topology.domains - _rows(topology))
    return leaving


def _rows(topology: Topology) -> Column:
    """Return how many rows of the grid each domain has: one, unless the grid is flattened."""
    return np.bincount(topology.real_domain_of[topology.grid[:, 0]])
