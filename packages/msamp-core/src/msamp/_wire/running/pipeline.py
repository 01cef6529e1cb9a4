"""Takes a job's chunks through their steps, several at once, so that kernels overlap transfers.

The order in which a job posts and awaits its transfers depends only on its plan, never on timing.
So all ranks keep the same order, and none can wait for a message that another has yet to reach.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from msamp._kernels.seeds import derive
from msamp._wire.planning.steps import Chunk, Launch, Step, Transfer
from msamp._wire.running.job import Job
from msamp._wire.running.transports import Transport

_NAN_CHECKS = ("TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK")


class _Posting(threading.local):
    job: Job | None = None


posting = _Posting()
"""Tells `msamp.audit` which job, if any, this thread's transfer belongs to."""


class Lane:
    """Room for one chunk in flight."""

    def __init__(self, device: torch.device, full_bytes: int) -> None:
        self._device, self._full_bytes = device, full_bytes
        self._is_checked = "1" in map(os.environ.get, _NAN_CHECKS)
        self.free()

    def free(self) -> None:
        self.scratch, self._nbytes = torch.empty(0, dtype=torch.uint8, device=self._device), 0

    def make_room(self, nbytes: int) -> None:
        """There are only two sizes, since the allocator keeps every buffer that is outgrown."""
        if nbytes > self._nbytes:
            small = self._full_bytes // 16
            self.enter()
            size = small if nbytes <= small else max(nbytes, self._full_bytes)
            self.scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._nbytes = size
        if self._is_checked:  # The gaps between values would hold old codes, some of them NaN.
            self.enter()
            self.scratch.zero_()

    def enter(self) -> None:
        """Called before each run of steps."""

    def start(self) -> None:
        """Called before a chunk's first step."""

    def finish(self) -> None:
        """Called after a chunk's last step."""


class _Flight:
    __slots__ = ("early", "first", "lane", "steps", "works")

    def __init__(self, chunk: Chunk, lane: Lane) -> None:
        self.steps: Iterator[Step] = iter(chunk.steps)
        self.lane, self.early, self.first = lane, chunk.early_transfers, True
        self.works: Sequence[Any] = ()


class Pipeline:
    """One job's chunks. They take their lanes from `idle`, and put them back there."""

    def __init__(self, job: Job, transport: Transport, idle: deque[Lane]) -> None:
        self.job, self._transport, self._idle = job, transport, idle
        self.waiting = deque(job.begin())
        self.flights: deque[_Flight] = deque()

    def start_chunks(self) -> None:
        """Take a chunk to its first transfer on each idle lane. It never waits."""
        while self.waiting and self._idle:
            lane = self._idle.popleft()
            lane.make_room(self.job.plan.scratch_bytes)
            lane.start()
            self._run(_Flight(self.waiting.popleft(), lane))

    def wait(self) -> None:
        """Wait for the next transfer that is due. Another thread may start chunks meanwhile."""
        flight = self.flights[0]
        for work in flight.works:
            work.wait()
        flight.works = ()

    def advance(self) -> None:
        """Wait for that transfer, and take its chunk to the following one."""
        self._run(self.flights.popleft())

    def run(self, only_to_the_link: bool = False) -> None:
        """Take every chunk to its end, or only as far as its long transfer."""
        self.start_chunks()
        while self.flights and not (only_to_the_link and self._is_on_the_link()):
            self.advance()
            self.start_chunks()

    def _is_on_the_link(self) -> bool:
        return not self.waiting and all(flight.early <= 0 for flight in self.flights)

    def _run(self, flight: _Flight) -> None:
        job, lane = self.job, flight.lane
        scratch: Tensor = lane.scratch
        lane.enter()
        for work in flight.works:
            work.wait()
        for step in flight.steps:
            if type(step) is Launch:
                seed = (
                    None if job.seed is None or step.noise is None else derive(job.seed, step.noise)
                )
                step.kernel(job.bound, scratch, seed)
            elif type(step) is Transfer:
                flight.works = ()
                if step.kind != "idle":
                    flight.works = self._post(step, scratch, flight.first)
                flight.first, flight.early = False, flight.early - 1
                # Taken in turn, all lanes would be inside the domain at once, and the link idle.
                self.flights.insert(1 if step.team.in_domain else len(self.flights), flight)
                return
            else:
                step(scratch)  # type: ignore[operator]
        lane.finish()
        self._idle.append(lane)

    def _post(self, transfer: Transfer, scratch: Tensor, first: bool) -> Sequence[Any]:
        job = posting.job = self.job
        try:
            sent, received = job.view(transfer.sent, scratch), job.view(transfer.received, scratch)
            return self._transport.post(transfer, sent, received, scratch, first)
        finally:
            posting.job = None
