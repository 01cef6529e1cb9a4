"""Phase 1 of a reduction: each owner gets its message from every domain, and reduces those rows."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from msamp._formats import Codec, round_up
from msamp._kernels.segments import CODED, Column, Stage
from msamp._wire.gate import SUMS
from msamp._wire.planning import tables
from msamp._wire.planning.draft import Draft, Site, scratch
from msamp._wire.planning.layout import DTYPES, FLOAT32, Pieces, is_real
from msamp._wire.planning.messages import Cutter, Messages, Placement, starts_in_runs
from msamp._wire.planning.reducers import ByTorch, Reducer, average_factors
from msamp._wire.planning.riders import Handover
from msamp._wire.planning.steps import IDLE, Team, Transfer
from msamp._wire.planning.topology import Topology


class Reduction(NamedTuple):
    op: str
    reducer: Reducer | None = None
    """What reduces the rows. None: the kernels, which sum real values."""


class Summing:
    """Phase 1, up to where an owner has a row for each domain."""

    def __init__(self, pieces: Pieces, codec: Codec, site: Site, how: Reduction) -> None:
        topology = site.topology
        longest = max(2048, (256 << 10) // topology.size)
        too_long = (codec.block_size or math.inf) > longest and (pieces.wire == CODED).any()
        if too_long or (how.reducer and not isinstance(how.reducer, ByTorch)):
            # Two levels would round stored codes twice, and cannot fit so long a block's sum.
            topology = topology.flattened
        if (topology.two_level and how.op in SUMS) or how.op == "PRODUCT":
            # A result that travels on in 16 bits could be rounded, or overflow.
            pieces = pieces._replace(wire=np.where(is_real(pieces.wire), FLOAT32, pieces.wire))
        self.pieces, self.topology = pieces, topology
        self._codec, self._site, self._how = codec, site, how
        self._residual_bytes: dict[int, int] = {}

    def cutter(self, owners: Topology) -> Cutter:
        """Phase 2 takes over the scratch of phase 1, and adds one message at most."""
        topology, tuning = self.topology, self._site.tuning
        rails, cost = topology.rails, 2 / topology.rails + 1 / topology.size
        if self._how.reducer:  # With room for torch's float32 temporaries.
            cost += topology.two_level * topology.widest + 12 / rails
        elif topology.two_level:
            coded = (self.pieces.wire == CODED).any()
            widened = max(4 / self._codec.bytes_a_value, 1) if coded else 1
            cost += widened * (
                (1 if tuning.collectives else 2) + topology.has_riders / topology.size
            )
        return Cutter(self._codec, owners, tuning, cost)

    def with_residuals(self, pieces: Pieces, is_rounded_again: bool) -> Pieces:
        """Lay out each residual: the codes of the pieces that this rank rounds, then their scales.

        An owner that rounds its sum has one residual for that and for its own term. The term's loss
        is fed with the sum's, in the same call.
        """
        topology, block = self.topology, self._codec.block_size or 128
        mine = (pieces.residual > 0) & np.isin(pieces.owner, topology.own_rail.ranks)
        if not mine.any():
            return pieces._replace(residual=pieces.residual * 0)
        order = np.lexsort((pieces.first, pieces.owner, pieces.residual))
        blocks, start = -(-pieces.numel // block) * mine, np.empty_like(order)
        start[order] = starts_in_runs(blocks[order], pieces.residual[order])
        totals = np.bincount(pieces.residual, blocks).astype(np.int64)
        scales_at, start = round_up(totals * block), start - pieces.first // block
        self._residual_bytes = dict(enumerate((scales_at + 4 * totals).tolist()))
        return pieces._replace(
            residual=pieces.residual * mine,
            residual_at=start * block,
            residual_scales_at=scales_at[pieces.residual] + 4 * start,
            waits=(pieces.owner == topology.rank) * is_rounded_again,
        )

    def collect(self, draft: Draft, messages: Messages) -> "Rows":
        topology, segments, codec = self.topology, messages.segments, self._codec
        padded, draft.residual_bytes = self._site.tuning.collectives, self._residual_bytes
        placement = messages.place(segments.nbytes(codec), topology, padded)
        sizes = placement.sizes[:, topology.seat]
        relayed = np.isin(segments.owner, topology.own_rail.ranks)

        if not topology.two_level:
            sent_at = draft.reserve_start(placement.nbytes)
            draft.pack(
                messages, sent_at + placement.at, codec, feedback=_weight(topology, self._how)
            )
        else:
            in_domain = self._reduce_in_domain if self._how.reducer else self._sum_in_domain
            sent_at = in_domain(draft, messages, placement, relayed)
            draft.early_transfers = 2
        row_bytes = sizes[:, topology.domain]
        rows_at = draft.reserve(row_bytes * topology.domains)
        draft.add(
            (
                _to_owners(topology.own_rail, sent_at, rows_at, of_chunk)
                for of_chunk in sizes.tolist()
            ),
            if_exact=segments.nbytes_if_exact[relayed & (segments.owner != topology.rank)].sum(),
        )
        own = segments.owner == topology.rank
        return Rows(
            draft,
            segments.take(own),
            messages.chunk[own],
            placement.in_message[own],
            rows_at,
            row_bytes,
            topology,
            codec,
            self._how,
        )

    def _sum_in_domain(
        self,
        draft: Draft,
        messages: Messages,
        placement: Placement,
        relayed: Column,
    ) -> int:
        """Encode the domain's sum of what this rank relays, and return where the payloads are."""
        topology, segments, codec = self.topology, messages.segments, self._codec
        wide = segments._replace(wire=np.full_like(segments.wire, FLOAT32))
        staged = messages.place(wide.nbytes(codec), topology)
        staged_at = draft.reserve_start(staged.nbytes)
        parts, seats, at = staged.rail_bytes, topology.seats, staged_at + staged.at
        own_at = staged_at + parts * topology.seat
        if self._site.tuning.collectives:
            kind, rows, rows_at = "reduce_scatter", 1, own_at
        else:  # Sends deliver a row from each other rank, and the next kernel sums them.
            kind, rows, rows_at = "others_to_all", seats, parts * 0 + draft.reserve(staged.nbytes)
        first_row = (at + (rows_at - own_at)[messages.chunk])[relayed]
        at[relayed] = first_row + (rows > 1) * topology.seat * parts[messages.chunk[relayed]]
        # All domains divide alike, so that each rank has the same weight in an average.
        shrink, divisor = average_factors(self._how.op, topology.widest)
        values = tables.in_scratch(wide, at, codec)
        table = tables.compute(wide, tables.source_of(wide, codec), values, codec)
        draft.launch(table, messages.chunk, Stage(codec, shrink=shrink))
        draft.add(
            Transfer(
                kind,
                topology.before_link,
                scratch(staged_at, part * seats),
                scratch(start, part * rows),
                dtype=DTYPES[FLOAT32],
            )
            for part, start in zip(parts.tolist(), rows_at.tolist(), strict=True)
        )
        sent_at = draft.reserve(placement.rail_bytes)
        chunk, mine = messages.chunk[relayed], segments.take(relayed)
        at = sent_at + placement.at[relayed] - placement.rail_bytes[chunk] * topology.seat
        sums = tables.in_scratch(wide.take(relayed), first_row, codec)
        table = tables.compute(mine, sums, tables.in_scratch(mine, at, codec), codec)
        stage = Stage(codec, rows, divisor=divisor, feedback=_weight(topology, self._how))
        draft.launch(table, chunk, stage, parts * (rows > 1), noise=f"node {topology.domain}")
        return sent_at

    def _reduce_in_domain(
        self,
        draft: Draft,
        messages: Messages,
        placement: Placement,
        relayed: Column,
    ) -> int:
        """The same by an all-gather, since back ends lack some operators and drop NaN in some."""
        topology, reducer = self.topology, self._how.reducer
        assert reducer is not None
        all_at = draft.reserve_start(placement.nbytes * topology.seats)
        sent_at = draft.reserve(placement.rail_bytes)
        parts, row_bytes = placement.rail_bytes.tolist(), placement.rail_bytes * topology.seats
        own_at = all_at + row_bytes * topology.seat
        draft.pack(messages, own_at[messages.chunk] + placement.at, self._codec)
        draft.add(
            Transfer(
                "all_gather",
                topology.before_link,
                scratch(at, size),
                scratch(all_at, size * topology.seats),
            )
            for at, size in zip(own_at, row_bytes, strict=True)
        )
        wire = DTYPES[messages.segments.wire[0]]
        draft.add(
            functools.partial(
                _reduce_rows,
                functools.partial(reducer, wire=wire, payloads=[]),
                (all_at + part * topology.seat, topology.seats, part, part * topology.seats),
                sent_at,
            )
            for part in parts
        )
        return sent_at


class Rows(NamedTuple):
    """The end of phase 1: this rank's own message, as it has come from each domain."""

    draft: Draft
    segments: Pieces
    chunk: Column
    in_message: Column
    at: int
    row_bytes: Column
    topology: Topology
    codec: Codec
    how: Reduction

    def reduce_to_payloads(self, at: Column) -> None:
        """Write each chunk's result to a message at `at`."""
        if self.how.reducer:
            self._call_reducer(at)
            return
        segments = self.segments
        payloads = tables.in_scratch(segments, at[self.chunk] + self.in_message, self.codec)
        self._sum(payloads)

    def reduce_to_targets(self) -> None:
        if not self.how.reducer:
            self._sum(tables.target_of(self.segments, self.codec))
            return
        self._call_reducer(np.full_like(self.row_bytes, self.at))
        payloads = tables.in_scratch(self.segments, self.at + self.in_message, self.codec)
        table = tables.unpack(self.segments, payloads, self.codec)
        self.draft.launch(table, self.chunk, Stage(self.codec))

    def reduce_to_holders(self, messages: Messages, pieces: Pieces) -> None:
        """The same where there are riders. What it holds arrives at the scratch's start."""
        segments, codec = messages.segments, self.codec
        wire = np.where(segments.wire == CODED, FLOAT32, segments.wire)
        messages = messages.with_segments(segments._replace(wire=wire))
        handover = Handover(messages, pieces, messages.segments.nbytes(codec), self.topology)
        at = self.draft.reserve(max(handover.carried_bytes, self.row_bytes.max()))
        if self.how.reducer:
            self._call_reducer(np.full(messages.chunks, at))
        else:
            own = messages.segments.take(segments.owner == self.topology.rank)
            self._sum(tables.in_scratch(own, at + handover.in_carried, codec))
        self.draft.add(handover.to_holders(at, 0))
        self.draft.unpack(messages, handover.in_held, codec)

    def _sum(self, target: tables.Operand) -> None:
        topology = self.topology
        rows = tables.in_scratch(self.segments, self.at + self.in_message, self.codec)
        factors = average_factors(self.how.op, topology.size / topology.widest)
        stage = Stage(self.codec, topology.domains, 0, _weight(topology, self.how), *factors)
        table = tables.compute(self.segments, rows, target, self.codec)
        self.draft.launch(table, self.chunk, stage, self.row_bytes, noise="sum")

    def _call_reducer(self, at: Column) -> None:
        reducer, segments = self.how.reducer, self.segments
        assert reducer is not None
        wire = DTYPES[segments.wire[0]] if len(segments.wire) and segments.wire[0] >= 0 else None
        payloads = np.stack([self.in_message, segments.numel], axis=1)
        self.draft.add(
            functools.partial(
                _reduce_rows,
                functools.partial(
                    reducer, wire=wire, payloads=payloads[self.chunk == index].tolist()
                ),
                (self.at, self.topology.domains, size * len(segments.wire[:1]), size),
                int(at[index]),
            )
            for index, size in enumerate(self.row_bytes.tolist())
        )


def _weight(topology: Topology, how: Reduction) -> float:
    """Return the factor on each domain's row in the result."""
    return 1 / (topology.size / topology.widest) if how.op == "AVG" else 1.0


def _reduce_rows(
    reduce: Callable[[Tensor, Tensor], None], rows: tuple[int, ...], at: int, memory: Tensor
) -> None:
    start, count, length, stride = rows
    if length:
        reduce(memory[start:].as_strided((count, length), (stride, 1)), memory[at : at + length])


def _to_owners(team: Team, sent_at: int, rows_at: int, sizes: list[int]) -> Transfer:
    own, total = sizes[team.place], sum(sizes)
    regions = scratch(sent_at, total), scratch(rows_at, own * len(sizes))
    if min(sizes) < max(sizes):
        return Transfer("all_to_all", team, *regions, sizes, [own] * len(sizes))
    return Transfer("all_to_all", team, *regions) if total else IDLE
