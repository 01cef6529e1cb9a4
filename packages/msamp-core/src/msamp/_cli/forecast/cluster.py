"""A cluster, and which of its links a process group uses."""

from typing import NamedTuple

NVLINK_BITS_A_SECOND, PCIE_BITS_A_SECOND = 8 * 300e9, 8 * 16e9
FASTEST_PCIE = 8 * 70e9


class Group(NamedTuple):
    """A process group: how many domains it spans, and how many of each domain's ranks."""

    domains: int
    per_domain: int

    @property
    def size(self) -> int:
        return self.domains * self.per_domain


class Place(NamedTuple):
    """A group on a cluster. Speeds are in bits a second."""

    group: Group
    out_of_domain: float
    inside_domain: float
    nodes_a_domain: int
    """Zero if the group lies in one node, and so uses no network."""


class Cluster(NamedTuple):
    nodes: int
    per_node: int
    nvlink: int
    """How many GPUs NVLink joins: one for none, and more than a node has for a rack."""
    link_bits_a_second: float
    """What a node can send to the others."""
    node_bits_a_second: float
    """What a GPU can send to any other in its node."""

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    def place(self, nodes: int, per_node: int) -> Place:
        """Return the place of a group with `per_node` ranks in each of that many nodes."""
        inside = self.node_bits_a_second
        if nodes > 1:
            joined = min(max(self.nvlink // self.per_node, 1), nodes)
            group = Group(nodes // joined, per_node * joined)
            return Place(group, self.link_bits_a_second * joined, inside, joined)
        if self.nvlink >= per_node:
            return Place(Group(1, per_node), inside, inside, 0)
        group = Group(per_node // self.nvlink, self.nvlink)
        return Place(group, inside * self.nvlink, NVLINK_BITS_A_SECOND, 0)
