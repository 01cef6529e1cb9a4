"""Phase 2 of a reduction, and all of a gather: each owner's message reaches the other ranks."""

import numpy as np

from msamp._formats import Codec
from msamp._wire.planning.draft import Draft, Site, scratch
from msamp._wire.planning.messages import Messages
from msamp._wire.planning.steps import IDLE, Transfer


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
        self._sizes = self.placement.sizes[:, topology.seat]
        self._rail_at = self.placement.rail_bytes * topology.seat
        self.own_at = self._rail_at + self._sizes[:, : topology.domain].sum(1)
        self.own_bytes = self._sizes[:, topology.domain]
        self._own_if_exact = segments.nbytes_if_exact[segments.owner == topology.rank].sum()

    def spread(self, spare_at: int) -> None:
        """Bring every owner's message to every rank, and unpack them."""
        rail, domains = self._topology.own_rail, self._topology.domains
        self._draft.add(
            (
                Transfer(
                    "all_gather",
                    rail,
                    scratch(own_at, sizes[rail.place]),
                    scratch(rail_at, sum(sizes)),
                    receive_sizes=sizes if min(sizes) < max(sizes) else None,
                    spare=scratch(spare_at, sizes[rail.place] * domains),
                )
                if any(sizes)
                else IDLE
                for own_at, rail_at, sizes in zip(
                    self.own_at, self._rail_at, self._sizes.tolist(), strict=True
                )
            ),
            if_exact=self._own_if_exact * (domains - 1),
        )
        self._finish(in_domain=True)

    def deliver(self, own_at: int, dst: int) -> None:
        """The same for `dst` alone. This rank's message is at `own_at`."""
        topology = self._topology
        home = topology.domain_of[dst]
        here, to_dst = bool(topology.domain == home), np.arange(topology.domains) == home
        self._draft.add(
            (
                Transfer(
                    "all_to_all",
                    topology.own_rail,
                    scratch(own_at, sizes[topology.domain]),
                    scratch(rail_at, sizes.sum() * here),
                    (to_dst * sizes[topology.domain]).tolist(),
                    (sizes * here).tolist(),
                )
                if sizes.any()
                else IDLE
                for rail_at, sizes in zip(self._rail_at, self._sizes, strict=True)
            ),
            if_exact=self._own_if_exact * (not here),
        )
        self._finish(in_domain=here)

    def _finish(self, in_domain: bool) -> None:
        topology, segments = self._topology, self._messages.segments
        if topology.two_level:
            relayed = segments.nbytes_if_exact[np.isin(segments.owner, topology.own_rail.ranks)]
            self._draft.add(
                (
                    Transfer(
                        "all_gather",
                        topology.after_link,
                        scratch(part * topology.seat, part),
                        scratch(0, part * topology.seats),
                    )
                    if in_domain
                    else IDLE._replace(team=topology.after_link)
                    for part in self.placement.rail_bytes.tolist()
                ),
                if_exact=relayed.sum() * (topology.seats - 1) * in_domain,
            )
        self._draft.unpack(self._messages, self.placement.at, self._codec, self._differences)
