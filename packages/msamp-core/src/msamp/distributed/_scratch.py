"""Buffers for messages, reused from round to round and from call to call."""

import collections

import torch
from torch import Tensor

ROUND_BYTES = 8 << 20
"""The scratch of one round. Five are in flight at most; the kernels' temporaries come on top."""

_SLACK_BYTES = 1 << 20  # Messages are rounded up to whole blocks.


class Pool:
    """Idle buffers of one device.

    On the CPU, fresh pages cost as much as encoding into them. On a GPU, the allocator would hold
    every round's buffer until NCCL has sent it, while the host runs ahead and asks for more. There
    a pool serves one stream, which has waited for a round's messages before it reuses the buffer.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.idle: collections.deque[Tensor] = collections.deque(maxlen=8)


class Scratch:
    """The memory of one round of a collective."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._used = 0
        try:
            self._buffer = pool.idle.pop()
        except IndexError:
            self._buffer = self._allocate(ROUND_BYTES + _SLACK_BYTES)

    def take(self, nbytes: int) -> Tensor:
        """Return `nbytes` of uninitialised memory, valid until `release`."""
        start, stop = self._used, self._used + nbytes
        if stop > self._buffer.numel():
            return self._allocate(nbytes)
        self._used = stop
        return self._buffer[start:stop]

    def release(self) -> None:
        self._pool.idle.append(self._buffer)

    def _allocate(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._pool.device)
