"""Phase 2 of a reduction, and all of a gather: each owner's message reaches the other ranks."""

import numpy as np

from msamp._engine.draft import Draft, Site, scratch
from msamp._engine.messages import Messages
from msamp._engine.steps import IDLE, Transfer
from msamp._formats import Codec


class Gathering:
    """Phase 2. The start of the scratch has a place for every owner's message."""

    def __init__(
        self, draft: Draft, messages: Messages, codec: Codec, site: Site, differences: bool = False
    ) -> None:
        self._draft, self._messages, self._codec = draft, messages, codec
        self._topology, self._differences = site.topology, differences
        topology, segments = site.topology, messages.segments
        self.placement = messages.place(segments.nbytes(codec), topology, site.tuning.collectives)
        draft.reserve_start(self.placement.nbytes)
        self._sizes = self.placement.sizes[:, topology.rail]
        self._rail_at = self.placement.rail_bytes * topology.rail
        self.own_at = self._rail_at + self._sizes[:, : topology.node].sum(1)
        self.own_bytes = self._sizes[:, topology.node]
        self._own_if_exact = segments.nbytes_if_exact[segments.owner == topology.rank].sum()

    def spread(self, spare_at: int) -> None:
        """Bring every owner's message to every rank, and unpack them."""
        rail, nodes = self._topology.own_rail, self._topology.nodes
        self._draft.add(
            (
                Transfer(
                    "all_gather",
                    rail,
                    scratch(own_at, sizes[rail.place]),
                    scratch(rail_at, sum(sizes)),
                    receive_sizes=sizes if min(sizes) < max(sizes) else None,
                    spare=scratch(spare_at, sizes[rail.place] * nodes),
                )
                if any(sizes)
                else IDLE
                for own_at, rail_at, sizes in zip(
                    self.own_at, self._rail_at, self._sizes.tolist(), strict=True
                )
            ),
            if_exact=self._own_if_exact * (nodes - 1),
        )
        self._finish(in_node=True)

    def deliver(self, own_at: int, dst: int) -> None:
        """The same for `dst` alone. This rank's message is at `own_at`."""
        topology = self._topology
        node, _ = topology.place_of(dst)
        here, to_dst = topology.node == node, np.arange(topology.nodes) == node
        self._draft.add(
            (
                Transfer(
                    "all_to_all",
                    topology.own_rail,
                    scratch(own_at, sizes[topology.node]),
                    scratch(rail_at, sizes.sum() * here),
                    (to_dst * sizes[topology.node]).tolist(),
                    (sizes * here).tolist(),
                )
                for rail_at, sizes in zip(self._rail_at, self._sizes, strict=True)
            ),
            if_exact=self._own_if_exact * (not here),
        )
        self._finish(in_node=here)

    def _finish(self, in_node: bool) -> None:
        topology, segments = self._topology, self._messages.segments
        if topology.two_level:
            relayed = segments.nbytes_if_exact[np.isin(segments.owner, topology.own_rail.ranks)]
            self._draft.add(
                (
                    Transfer(
                        "all_gather",
                        topology.node_for_gathers,
                        scratch(part * topology.rail, part),
                        scratch(0, part * topology.rails),
                    )
                    if in_node
                    else IDLE._replace(team=topology.node_for_gathers)
                    for part in self.placement.rail_bytes.tolist()
                ),
                if_exact=relayed.sum() * (topology.rails - 1) * in_node,
            )
        self._draft.unpack(self._messages, self.placement.at, self._codec, self._differences)
