"""Runs the rounds of a collective, several at a time, so that encoding hides behind the wire.

A collective is cut into *rounds*. A round is a generator that yields an `Exchange` at each of its
stages, and is resumed once that has been sent and received. The order in which exchanges are
posted depends only on the numbers of the round and the stage, never on timing. So two ranks post
their messages to each other in the same order, and need no tags to tell them apart.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.distributed import Work

from msamp.distributed._messages import Message
from msamp.distributed._scratch import Pool, Scratch


class Outgoing(NamedTuple):
    message: Message
    buffer: Tensor


class Exchange(NamedTuple):
    """The messages of one stage, by the other rank. Empty ones are not sent."""

    sends: Mapping[int, Outgoing]
    receives: Mapping[int, Tensor]
    meanwhile: Callable[[], None] | None = None
    """Local work that no message waits for. It runs once they are on their way."""


Stages = Generator[Exchange, None, None]
Round = Callable[[Scratch], Stages]
Post = Callable[[Mapping[int, Tensor], Mapping[int, Tensor]], list[Work]]
"""Starts sends and receives, each given by the other rank."""


@dataclass
class Sent:
    nbytes: int = 0
    exact_nbytes: int = 0


@dataclass
class _InFlight:
    stages: Stages
    scratch: Scratch
    works: list[Work] = field(default_factory=list)


def run(rounds: Iterable[Round], post: Post, pool: Pool) -> Sent:
    """On each tick start a round, and then move every older one on by a stage."""
    sent = Sent()
    waiting = iter(rounds)
    flights: list[_InFlight] = []
    while (start := next(waiting, None)) or flights:
        if start:
            scratch = Scratch(pool)
            flights.insert(0, _InFlight(start(scratch), scratch))
        flights = [flight for flight in flights if _advance(flight, post, sent)]
    return sent


def _advance(flight: _InFlight, post: Post, sent: Sent) -> bool:
    """Run a round's next stage, and return whether it has more."""
    for work in flight.works:
        work.wait()
    exchange = next(flight.stages, None)
    if exchange is None:
        flight.scratch.release()
        return False
    for message, _ in exchange.sends.values():
        sent.nbytes += message.nbytes
        sent.exact_nbytes += message.exact_nbytes
    sends = {peer: buffer for peer, (message, buffer) in exchange.sends.items() if message.nbytes}
    receives = {peer: buffer for peer, buffer in exchange.receives.items() if buffer.numel()}
    flight.works = post(sends, receives) if sends or receives else []
    if exchange.meanwhile:
        exchange.meanwhile()
    return True
