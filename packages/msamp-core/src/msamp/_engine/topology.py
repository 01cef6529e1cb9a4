"""Which ranks of a group share a node, or an NVLink domain."""

import hashlib
import os
import socket
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msamp._engine.steps import Team

# Checked in order, the user's override first. torchrun precedes Slurm because it can run inside a
# Slurm job. CROSS_RANK is deepspeed's.
_NODE_VARIABLES = ("MSAMP_NODE", "GROUP_RANK", "CROSS_RANK", "SLURM_NODEID")


def node_name() -> str:
    """Return a name that this process shares with those on its node, and with no others."""
    for variable in _NODE_VARIABLES:
        if value := os.environ.get(variable):
            return f"{variable}={value}"
    return f"host={socket.gethostname()}"


class Topology:
    """A group's ranks as a grid, with a row for each node, as one rank sees it.

    A column is a *rail*: one rank from each node. FP8 crosses between nodes along the rails. A
    *flat* topology treats every rank as a node, and so has one rail.
    """

    def __init__(self, nodes: ArrayLike, rank: int, nvlinked: bool = False) -> None:
        self.grid = np.array(nodes)
        self.rank, self.size = rank, self.grid.size
        self.nodes, self.rails = self.grid.shape
        self.two_level = self.rails > 1
        self.nvlinked = nvlinked
        """Whether all ranks lie in one NVLink domain."""
        self.node, self.rail = self.place_of(rank)
        self.everyone = Team("everyone", range(self.size), rank)
        self.own_rail = Team("rail", self.grid[:, self.rail].tolist(), self.node)
        # Two teams of the same ranks, or one chunk's sum would queue behind the last one's gather.
        self.node_for_sums = Team("node_sums", self.grid[self.node].tolist(), self.rail, True)
        self.node_for_gathers = self.node_for_sums._replace(name="node_gathers")

    @classmethod
    def of(cls, node_of_rank: Sequence[Hashable], rank: int, nvlinked: bool = False) -> "Topology":
        """Return the grid, or a flat topology if there is one node or their sizes differ."""
        nodes = defaultdict(list)
        for each, node in enumerate(node_of_rank):
            nodes[node].append(each)
        if len(nodes) == 1 or len({len(ranks) for ranks in nodes.values()}) > 1:
            return cls(np.arange(len(node_of_rank))[:, None], rank, nvlinked)
        return cls(list(nodes.values()), rank, nvlinked)

    def place_of(self, rank: int) -> tuple[int, int]:
        """Return a rank's node and rail."""
        return divmod(int((self.grid == rank).argmax()), int(self.rails))

    def flattened(self) -> "Topology":
        return Topology(np.arange(self.size)[:, None], self.rank) if self.two_level else self

    def as_one_node(self) -> "Topology":
        return Topology([range(self.size)], self.rank)


class Introduction(NamedTuple):
    """What each rank tells the others at a group's first call, as a 63-bit digest of each field."""

    node: int
    nvlink_domain: int
    """Zero if it is in none."""
    settings: int
    nonce: int


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(os.fsencode(text), digest_size=8).digest(), "little") >> 1
