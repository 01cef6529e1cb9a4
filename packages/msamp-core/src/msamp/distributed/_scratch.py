"""Buffers for messages, reused from round to round and from call to call."""

import collections

import torch
from torch import Tensor

ROUND_BYTES = 8 << 20
"""The size of a round on the CPU. Each message costs thread switches, so smaller is slower."""

_SLACK_BYTES = 1 << 20  # Messages are rounded up to whole blocks.
_idle: collections.deque[Tensor] = collections.deque(maxlen=8)


class Scratch:
    """The memory of one round of a collective.

    On the CPU it comes from a pool, since fresh pages cost as much as encoding into them. Other
    devices have a caching allocator, which also knows when their streams are done with a buffer.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._used = 0
        self._buffer = _pooled_buffer() if device.type == "cpu" else None

    def take(self, nbytes: int) -> Tensor:
        """Return `nbytes` of uninitialised memory, valid until `release`."""
        start, stop = self._used, self._used + nbytes
        if self._buffer is None or stop > self._buffer.numel():
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        self._used = stop
        return self._buffer[start:stop]

    def release(self) -> None:
        if self._buffer is not None:
            _idle.append(self._buffer)


def _pooled_buffer() -> Tensor:
    try:
        return _idle.pop()
    except IndexError:
        return torch.empty(ROUND_BYTES + _SLACK_BYTES, dtype=torch.uint8, device="cpu")
