"""Which ranks of a group share a node."""

import os
import socket
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# By hand, then torchrun, deepspeed and Slurm. torchrun may run inside a Slurm job, not the reverse.
_NODE_VARIABLES = ("MSAMP_NODE", "GROUP_RANK", "CROSS_RANK", "SLURM_NODEID")


def node_name() -> str:
    """Return a name that this process shares with those on its node, and with no others."""
    for variable in _NODE_VARIABLES:
        if value := os.environ.get(variable):
            return f"{variable}={value}"
    return f"host={socket.gethostname()}"


@dataclass(frozen=True)
class Topology:
    """A group's ranks as a grid, with a row for each node.

    A column is a *rail*: one rank from each node. FP8 crosses between nodes along the rails. A
    *flat* topology treats every rank as a node, and so has one rail.
    """

    nodes: tuple[tuple[int, ...], ...]

    @classmethod
    def flat(cls, ranks: int) -> "Topology":
        return cls(tuple((rank,) for rank in range(ranks)))

    @classmethod
    def of(cls, node_of_rank: Sequence[Hashable]) -> "Topology":
        """Return the grid, or a flat topology if there is one node or their sizes differ."""
        nodes = defaultdict(list)
        for rank, node in enumerate(node_of_rank):
            nodes[node].append(rank)
        if len(nodes) == 1 or len({len(ranks) for ranks in nodes.values()}) > 1:
            return cls.flat(len(node_of_rank))
        return cls(tuple(map(tuple, nodes.values())))

    @property
    def size(self) -> int:
        return len(self.nodes) * len(self.nodes[0])

    @property
    def two_level(self) -> bool:
        return len(self.nodes[0]) > 1

    @property
    def rails(self) -> list[tuple[int, ...]]:
        return list(zip(*self.nodes, strict=True))

    def node_of(self, rank: int) -> tuple[int, ...]:
        return next(node for node in self.nodes if rank in node)

    def rail_of(self, rank: int) -> tuple[int, ...]:
        return self.rails[self.node_of(rank).index(rank)]

    def without(self, node: tuple[int, ...]) -> "Topology":
        return Topology(tuple(other for other in self.nodes if other != node))
