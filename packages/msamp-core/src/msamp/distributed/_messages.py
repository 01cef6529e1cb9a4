"""Messages: spans of parts, laid end to end in one buffer."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from msamp.distributed._parts import Part


class Message:
    """What one rank sends another at one time. Both work out its layout: it has no header."""

    def __init__(self, spans: Iterable[tuple[Part, slice]] = ()) -> None:
        self.spans = list(spans)
        self._sizes = [part.nbytes(span.stop - span.start) for part, span in self.spans]
        self.nbytes = sum(self._sizes)
        self.exact_nbytes = sum(p.exact_itemsize * (s.stop - s.start) for p, s in self.spans)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Message":
        """Return the message that holds all of `parts`."""
        return cls((part, slice(0, part.numel)) for part in parts if part.numel)

    @classmethod
    def join(cls, messages: Iterable["Message"]) -> "Message":
        """Return the message whose buffer is those of `messages`, end to end."""
        return cls(span for message in messages for span in message.spans)

    def payloads(self, buffer: Tensor) -> Sequence[Tensor]:
        """Split a buffer, or rows of them, into the payload of each span."""
        return [buffer] if len(self._sizes) == 1 else buffer.split_with_sizes(self._sizes, dim=-1)

    def pack(self, buffer: Tensor) -> None:
        for (part, span), payload in zip(self.spans, self.payloads(buffer), strict=True):
            part.pack(span, payload)

    def unpack(self, buffer: Tensor) -> None:
        for (part, span), payload in zip(self.spans, self.payloads(buffer), strict=True):
            part.unpack(span, payload)

    def reduce(self, rows: Tensor, op: str) -> None:
        for (part, span), payloads in zip(self.spans, self.payloads(rows), strict=True):
            part.reduce(span, payloads, op)

    def combine(self, rows: Tensor, op: str, buffer: Tensor) -> None:
        fields = zip(self.spans, self.payloads(rows), self.payloads(buffer), strict=True)
        for (part, span), payloads, payload in fields:
            part.combine(span, payloads, op, payload)

    def shards(self, count: int) -> list["Message"]:
        """Cut into `count` messages of about equal size. The last ones may be empty."""
        shards = list(self._cut([-(-self.nbytes // count)] * (count - 1)))
        return shards + [Message()] * (count - len(shards))

    def rounds(self, budget: int) -> Iterator["Message"]:
        """Cut into messages of about `budget` bytes at most.

        Each message costs system calls and thread switches, so most are large. The first and the
        last are small: nothing hides the packing of the one, or the unpacking of the other.
        """
        end = max(1, budget // 6)
        middle = self.nbytes - 2 * end
        if middle < end:
            return self._cut([])
        count = -(-middle // budget)
        return self._cut([end] + [-(-middle // count)] * count)

    def _cut(self, sizes: Iterable[int]) -> Iterator["Message"]:
        """Yield a message of each size, rounded up to whole granules, and one with what is left."""
        rooms = itertools.chain(sizes, itertools.repeat(2 * self.nbytes))
        spans, room = [], next(rooms)
        for (part, span), size in zip(self.spans, self._sizes, strict=True):
            start, count = span.start, span.stop - span.start
            while start < span.stop:
                granules = -(-room * count // (size * part.granule))
                stop = min(span.stop, start + granules * part.granule)
                spans.append((part, slice(start, stop)))
                room -= size * (stop - start) // count
                start = stop
                if room <= 0:
                    yield Message(spans)
                    spans, room = [], next(rooms)
        if spans:
            yield Message(spans)
