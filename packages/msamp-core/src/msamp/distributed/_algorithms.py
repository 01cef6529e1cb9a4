"""The collective algorithms, written once for every back end, format and topology.

Each rank *owns* a shard of the parts. A reduction has two phases:

1. Every rank packs each shard and sends it to its owner, who sums the payloads in rank order.
2. The owner packs the sum once and sends it to all. Everyone unpacks it, the owner too.

On a two-level topology a shard goes through its *relay*: the rank in each node on the owner's rail.
In phase 1 the relay first sums its node's values exactly, and in phase 2 it hands the payload round
its node. Either way a value is rounded twice at most.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from msamp.distributed._messages import Message
from msamp.distributed._ops import SUMS, reduce_rows
from msamp.distributed._parts import ExactPart, Part, values_in
from msamp.distributed._pipeline import Exchange, Outgoing, Round, Stages
from msamp.distributed._scratch import Scratch
from msamp.distributed._topology import Topology


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its group, and how much scratch a round may take."""

    rank: int
    topology: Topology
    round_bytes: int

    def budget(self, buffers: float) -> int:
        """Return the size of a message, if a round holds `buffers` of them for each rank."""
        return max(1, int(self.round_bytes / (buffers * self.topology.size)))


Algorithm = Callable[[Place], Iterator[Round]]


def all_reduce(
    parts: Sequence[Part], op: str, dst: int | None, place: Place, *, fixed_owners: bool = False
) -> Iterator[Round]:
    """Reduce into the targets on every rank, or only on `dst`.

    With `fixed_owners`, who sums a value depends only on its place in its own part.
    """
    summing = _summing_topology(parts, place)
    parts = _with_room_for_sums(parts, op, summing)

    def stages(shards: Sequence[Message], scratch: Scratch) -> Stages:
        board = _Board(shards, place.topology, scratch)
        rows = yield from _collect(board, op, place.rank, summing, scratch)
        shards[place.rank].combine(rows, op, board.slots[place.rank])
        if dst is None:
            yield from _spread(board, place.rank, place.topology)
        elif place.rank == dst:
            yield Exchange({}, {owner: slot for owner, slot in board.slots.items() if owner != dst})
            board.unpack()
        else:
            yield Exchange({dst: board.outgoing(place.rank)}, {})

    budget = place.budget(_summing_buffers(summing))
    wholes = [Message.of([part]) for part in parts] if fixed_owners else [Message.of(parts)]
    by_owner = zip(*(whole.shards(place.topology.size) for whole in wholes), strict=True)
    return _rounds(stages, [Message.join(shards) for shards in by_owner], budget)


def reduce_scatter(owned: Sequence[Sequence[Part]], op: str, place: Place) -> Iterator[Round]:
    """Reduce `owned[r]` into the targets on rank r. The sum is not rounded to FP8."""
    summing = _summing_topology([part for parts in owned for part in parts], place)

    def stages(shards: Sequence[Message], scratch: Scratch) -> Stages:
        board = _Board(shards, place.topology, scratch)
        rows = yield from _collect(board, op, place.rank, summing, scratch)
        shards[place.rank].reduce(rows, op)

    budget = place.budget(_summing_buffers(summing))
    return _rounds(
        stages, [Message.of(_with_room_for_sums(parts, op, summing)) for parts in owned], budget
    )


def all_gather(owned: Sequence[Sequence[Part]], place: Place) -> Iterator[Round]:
    """Send rank r's `owned[r]` to the targets on every rank."""

    def stages(shards: Sequence[Message], scratch: Scratch) -> Stages:
        board = _Board(shards, place.topology, scratch)
        shards[place.rank].pack(board.slots[place.rank])
        yield from _spread(board, place.rank, place.topology)

    return _rounds(stages, [Message.of(parts) for parts in owned], place.budget(1))


def broadcast(parts: Sequence[Part], src: int, place: Place) -> Iterator[Round]:
    """Send `src`'s parts to the targets on every rank.

    The ranks of the other nodes each get a shard, and gather them among themselves. So the payload
    leaves `src`'s node once, and enters each other node once.
    """
    home = place.topology.node_of(src)
    away = place.topology.without(home)
    if not away.nodes:
        return all_gather([parts], place)
    owners = [rank for node in away.nodes for rank in node]
    shard_of = dict(zip(owners, Message.of(parts).shards(len(owners)), strict=True))

    def stages(shards: Sequence[Message], scratch: Scratch) -> Stages:
        board = _Board(shards, away, scratch)
        if place.rank == src:
            board.whole.message.pack(board.whole.buffer)
            neighbours = {rank: board.whole for rank in home if rank != src}
            sends = {owner: board.outgoing(owner) for owner in owners} | neighbours
            yield Exchange(sends, {}, meanwhile=board.unpack)
        elif place.rank in home:
            yield Exchange({}, {src: board.whole.buffer})
            board.unpack()
        else:
            yield Exchange({}, {src: board.slots[place.rank]})
            yield from _spread(board, place.rank, away)

    shards = [shard_of.get(rank, Message()) for rank in range(place.topology.size)]
    return _rounds(stages, shards, place.budget(1))


def all_to_all(sent: Sequence[Part], received: Sequence[Part], place: Place) -> Iterator[Round]:
    """Send `sent[r]` to rank r, and receive `received[r]` from it."""
    size = place.topology.size

    def stages(messages: Sequence[Message], scratch: Scratch) -> Stages:
        out = _Board(messages[:size], place.topology, scratch)
        back = _Board(messages[size:], place.topology, scratch)
        out.whole.message.pack(out.whole.buffer)
        back.slots[place.rank].copy_(out.slots[place.rank])
        peers = _others(range(size), place.rank)
        yield Exchange({p: out.outgoing(p) for p in peers}, {p: back.slots[p] for p in peers})
        back.unpack()

    return _rounds(stages, [Message.of([part]) for part in (*sent, *received)], place.budget(2))


class _Board:
    """A buffer with a slot for each owner's message. The slots of a rail are adjacent."""

    def __init__(self, messages: Sequence[Message], topology: Topology, scratch: Scratch) -> None:
        self.messages = messages
        self._owners = [owner for rail in topology.rails for owner in rail]
        sizes = [messages[owner].nbytes for owner in self._owners]
        self._buffer = scratch.take(sum(sizes))
        self.slots = dict(zip(self._owners, self._buffer.split_with_sizes(sizes), strict=True))
        self._starts = dict(zip(self._owners, itertools.accumulate(sizes, initial=0), strict=False))

    def outgoing(self, owner: int) -> Outgoing:
        return Outgoing(self.messages[owner], self.slots[owner])

    def run(self, owners: Sequence[int]) -> Outgoing:
        """Return adjacent slots as one message."""
        message = Message.join(self.messages[owner] for owner in owners)
        start = self._starts[owners[0]]
        return Outgoing(message, self._buffer[start : start + message.nbytes])

    @functools.cached_property
    def whole(self) -> Outgoing:
        return self.run(self._owners)

    def unpack(self, owners: Iterable[int] | None = None) -> None:
        for owner in self._owners if owners is None else owners:
            self.messages[owner].unpack(self.slots[owner])


def _rounds(
    stages: Callable[[Sequence[Message], Scratch], Stages], messages: Sequence[Message], budget: int
) -> Iterator[Round]:
    """Cut each message by itself, so that two ranks agree on it whatever else they send."""
    cuts = itertools.zip_longest(
        *(message.rounds(budget) for message in messages), fillvalue=Message()
    )
    return (functools.partial(stages, cut) for cut in cuts)


def _others(ranks: Sequence[int], rank: int) -> list[int]:
    """Return the ranks after `rank`, then those before: not everyone sends to the first at once."""
    index = ranks.index(rank)
    return [*ranks[index + 1 :], *ranks[:index]]


def _summing_topology(parts: Sequence[Part], place: Place) -> Topology:
    if all(part.sums_inside_node for part in parts):
        return place.topology
    return Topology.flat(place.topology.size)


def _with_room_for_sums(parts: Sequence[Part], op: str, topology: Topology) -> Sequence[Part]:
    """A node's sum travels on, and in 16 bits it could be rounded or overflow."""
    if not topology.two_level or op not in SUMS:
        return parts
    return [part.widened() if isinstance(part, ExactPart) else part for part in parts]


def _summing_buffers(topology: Topology) -> float:
    """Return the scratch of phase 1, in boards: one, its rows, and float32 to and from the node."""
    share = 1 / len(topology.nodes[0])
    return 1 + share + 2 * 4 * (1 - share)


def _collect(
    board: _Board, op: str, rank: int, topology: Topology, scratch: Scratch
) -> Generator[Exchange, None, Tensor]:
    """Phase 1. Return the payloads of this rank's shard, as a row for each node."""
    rail = topology.rail_of(rank)
    nbytes = board.messages[rank].nbytes
    rows = scratch.take(len(rail) * nbytes).view(len(rail), nbytes)
    row_of = dict(zip(rail, rows, strict=True))
    peers = _others(rail, rank)
    sends, receives = {p: board.outgoing(p) for p in peers}, {p: row_of[p] for p in peers}
    if topology.two_level:
        buffers = {owner: row_of[rank] if owner == rank else board.slots[owner] for owner in rail}
        yield from _sum_inside_node(board.messages, buffers, op, rank, topology, scratch)
        yield Exchange(sends, receives)
    else:
        for message, buffer in sends.values():
            message.pack(buffer)
        yield Exchange(sends, receives, lambda: board.messages[rank].pack(row_of[rank]))
    return rows


def _sum_inside_node(
    shards: Sequence[Message],
    buffers: dict[int, Tensor],
    op: str,
    rank: int,
    topology: Topology,
    scratch: Scratch,
) -> Stages:
    """Pack the node's exact sum of each shard that this rank relays into its place in `buffers`."""
    node = topology.node_of(rank)
    raw = {
        relay: Message(
            (ExactPart(part.source, part.source, part.source.dtype, "inside a node"), span)
            for owner in rail
            for part, span in shards[owner].spans
        )
        for relay, rail in zip(node, topology.rails, strict=True)
    }
    peers = _others(node, rank)
    sends = {peer: Outgoing(raw[peer], scratch.take(raw[peer].nbytes)) for peer in peers}
    receives = {peer: scratch.take(raw[rank].nbytes) for peer in peers}
    for message, buffer in sends.values():
        message.pack(buffer)
    yield Exchange(sends, receives)
    received = {peer: iter(raw[rank].payloads(buffer)) for peer, buffer in receives.items()}
    for owner, buffer in buffers.items():
        shard = shards[owner]
        for (part, span), payload in zip(shard.spans, shard.payloads(buffer), strict=True):
            rows = [
                part.source[span]
                if peer == rank
                else values_in(next(received[peer]), span, part.source.dtype)
                for peer in node
            ]
            if rank == node[0]:  # The first two commute, and a received row may be overwritten.
                rows[0], rows[1] = rows[1], rows[0]
            part.pack_reduced(span, reduce_rows(rows, op, reuse_first=True), len(node), payload)


def _spread(board: _Board, rank: int, topology: Topology) -> Stages:
    """Phase 2. Fill every slot of the board from its owner's, and unpack them all."""
    peers = _others(topology.rail_of(rank), rank)
    sends, receives = {p: board.outgoing(rank) for p in peers}, {p: board.slots[p] for p in peers}
    yield Exchange(sends, receives, lambda: board.unpack([rank]))
    if not topology.two_level:
        board.unpack(peers)
        return
    rails = dict(zip(topology.node_of(rank), topology.rails, strict=True))
    sends = dict.fromkeys(_others(list(rails), rank), board.run(rails.pop(rank)))
    receives = {relay: board.run(rail).buffer for relay, rail in rails.items()}
    yield Exchange(sends, receives, lambda: board.unpack(peers))
    board.unpack(owner for rail in rails.values() for owner in rail)
