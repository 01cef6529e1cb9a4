"""Buffers for messages, reused from round to round and from call to call."""

import collections

import torch
from torch import Tensor

_MAX_KEPT_BYTES = 16 << 20  # A larger buffer comes from an unusual call, and is let go.
_idle: collections.deque[Tensor] = collections.deque(maxlen=8)


class Scratch:
    """The memory of one round of a collective.

    On the CPU it comes from a pool, since fresh pages cost as much as encoding into them. Other
    devices have a caching allocator, which also knows when their streams are done with a buffer.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._used = 0
        try:
            self._buffer = _idle.pop() if device.type == "cpu" else None
        except IndexError:
            self._buffer = None

    def take(self, nbytes: int) -> Tensor:
        """Return `nbytes` of uninitialised memory, valid until `release`."""
        start, self._used = self._used, self._used + nbytes
        if self._buffer is not None and self._used <= len(self._buffer):
            return self._buffer[start : self._used]
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def release(self) -> None:
        """Hand the memory back, grown to what this round needed."""
        if self._device.type != "cpu":
            return
        if self._buffer is not None and (
            self._used <= len(self._buffer) or self._used > _MAX_KEPT_BYTES
        ):
            _idle.append(self._buffer)
        elif self._used <= _MAX_KEPT_BYTES:
            with_slack = self._used + self._used // 16
            _idle.append(torch.empty(with_slack, dtype=torch.uint8, device=self._device))
