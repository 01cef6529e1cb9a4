"""Which ranks of a group share a *domain*: links that are much faster than those out of it."""

import functools
import hashlib
import os
import socket
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msamp._wire.planning.steps import Team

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
    """A group's ranks as a grid, with a row for each domain, as one rank sees it.

    A rank's *seat* is its index in its domain. A column of the grid is a *rail*: the ranks with one
    seat. Codes cross between domains along the rails. There are as many as the smallest domain has
    seats, and a rank beyond those is a *rider*: the others of its domain carry its values. A *flat*
    topology treats every rank as a domain, and so has one rail.

    Args:
        domain_of: Each rank's domain, numbered from zero.
        nvlinked: Whether all ranks lie in one NVLink domain.
    """

    def __init__(self, domain_of: ArrayLike, rank: int, nvlinked: bool = False) -> None:
        self.domain_of = np.asarray(domain_of)
        self.real_domain_of = self.domain_of
        """It differs where a topology has been flattened."""
        self.rank, self.size, self.nvlinked = rank, len(self.domain_of), nvlinked
        sizes, by_domain = np.bincount(self.domain_of), np.argsort(self.domain_of, kind="stable")
        self.domains, self.rails, self.widest = len(sizes), int(sizes.min()), int(sizes.max())
        self.two_level, self.has_riders = self.widest > 1, self.widest > self.rails
        starts = np.cumsum(sizes) - sizes
        self.seat_of = np.argsort(by_domain) - starts[self.domain_of]
        self.grid = by_domain[starts[:, None] + np.arange(self.rails)]
        self.on_rails = np.sort(self.grid, axis=None)
        self.domain, self.seat = int(self.domain_of[rank]), int(self.seat_of[rank])
        neighbours = np.flatnonzero(self.domain_of == self.domain).tolist()
        self.seats = len(neighbours)
        self.everyone = Team("everyone", range(self.size), rank)
        self.own_rail = (
            Team("rail", self.grid[:, self.seat].tolist(), self.domain)
            if self.seat < self.rails
            else Team("rail", [rank], 0)
        )
        # Two teams of the same ranks. In one, the next call's first transfer would queue behind
        # this call's last, which waits for the link.
        self.before_link = Team("before_link", neighbours, self.seat, in_domain=True)
        self.after_link = self.before_link._replace(name="after_link")

    @classmethod
    def of(cls, nodes: Sequence[Hashable], rank: int, linked: Sequence[int] = ()) -> "Topology":
        """Return the grid whose rows have the slowest links between them.

        Those are the network's, if the ranks have several nodes that no NVLink joins. Otherwise
        they lie between the NVLink domains, such as the pairs of cards in a PCIe machine.

        Args:
            linked: Each rank's NVLink domain, or zero for none.
        """
        fast = [name or (each,) for each, name in enumerate(linked or [0] * len(nodes))]
        for names in (_joined(nodes, fast), fast):
            numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
            if len(numbers) > 1:
                return cls([numbers[name] for name in names], rank)
        return cls(range(len(nodes)), rank, nvlinked=any(linked))

    @functools.cached_property
    def flattened(self) -> "Topology":
        flat = Topology(np.arange(self.size), self.rank, self.nvlinked)
        flat.real_domain_of = self.real_domain_of
        return flat

    @functools.cached_property
    def as_one_domain(self) -> "Topology":
        return Topology(np.zeros(self.size, np.int64), self.rank)


def _joined(nodes: Sequence[Hashable], fast: Sequence[Hashable]) -> list[Hashable]:
    """Name each rank's node, with one name for the nodes that share an NVLink domain."""
    names = {node: node for node in nodes}
    first_nodes: dict[Hashable, Hashable] = {}
    for node, domain in zip(nodes, fast, strict=True):
        old, new = names[node], names[first_nodes.setdefault(domain, node)]
        if old != new:
            names = {each: new if name == old else name for each, name in names.items()}
    return [names[node] for node in nodes]


class Introduction(NamedTuple):
    """What each rank tells the others at a group's first call, as a 63-bit digest of each field."""

    node: int
    nvlink_domain: int
    """Zero if it is in none."""
    settings: int
    nonce: int


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(os.fsencode(text), digest_size=8).digest(), "little") >> 1
