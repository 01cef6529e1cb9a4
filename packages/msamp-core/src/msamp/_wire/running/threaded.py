"""The scheduler for the CPU, where waiting for a transfer blocks: a thread drives the pipelines."""

import queue
import threading
from collections import deque

import torch

from msamp._wire.running import overlaps
from msamp._wire.running.job import Job
from msamp._wire.running.pipeline import Lane, Pipeline
from msamp._wire.running.settings import Tuning
from msamp._wire.running.transports import Transport
from msamp._wire.running.work import Work, broken_by


def _may_wait(job: Job) -> bool:
    """Return whether starting a job can wait for other ranks, as making stock's group does."""
    job.compile()
    return job.plan.is_uncompressed or job.plan.exceeds_stock or job.before is not None


class ThreadScheduler:
    """Runs a group's jobs in the order in which they were submitted.

    Only the oldest job ever waits. The next ones start on the lanes that it no longer needs, which
    keeps the link busy from one to the next. They must not wait too: another rank may not make its
    next call until it has the oldest one's result. While the driving thread waits, the thread
    that submits a job starts it.
    """

    def __init__(self, transport: Transport, tuning: Tuning) -> None:
        self._transport = transport
        self._idle = deque(
            Lane(torch.device("cpu"), tuning.lane_bytes) for _ in range(tuning.lanes)
        )
        self._queued: deque[Job] = deque()
        self._started: deque[Pipeline] = deque()
        self._driving = threading.RLock()
        self._driver: int | None = None
        self._driver_waits, self._starting = False, threading.Lock()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._hiring = threading.Lock()
        self._error: BaseException | None = None

    def submit(self, job: Job, async_op: bool, finishes_at_wait: bool) -> None:
        job.work.before_waiting = self._help
        alone = not (self._queued or self._started)
        self._queued.append(job)
        if self._driver == threading.get_ident():
            self._drive(job.work)  # From a future's callback, which may go on to wait for it.
        elif not async_op and alone and self._driving.acquire(blocking=False):
            try:  # Without two thread switches.
                self._drive(job.work)
            finally:
                self._driving.release()
        else:
            self._start_beside_the_driver()
            with self._hiring:
                if self._worker is None:
                    # A daemon, and no executor: that takes no work once the main thread has ended.
                    self._worker = threading.Thread(target=self._serve, name="msamp", daemon=True)
                    self._worker.start()
            self._wake.put(True)

    def close(self) -> None:
        """Let the worker finish the jobs that it has, and end."""
        with self._hiring:
            worker, self._worker = self._worker, None
        if worker is not None:
            self._wake.put(False)
            if worker is not threading.current_thread():
                worker.join()

    def _help(self, work: Work) -> None:
        """A callback that waits for a later job has to drive it."""
        if self._driver == threading.get_ident():
            self._drive(work)

    def _serve(self) -> None:
        while self._wake.get():
            with self._driving:
                self._drive(None)

    def _drive(self, until: Work | None) -> None:
        """Run jobs until that work has finished, or until there are none."""
        outer, self._driver = self._driver, threading.get_ident()
        try:
            while (self._queued or self._started) and not (until and until.is_finished):
                error = self._error and broken_by(self._error)
                if error is None:
                    try:
                        with torch.inference_mode():  # It may write to any tensor.
                            self._finish_oldest()
                    except BaseException as raised:
                        error = raised
                        self._fail(raised)
                job = self._started.popleft().job if self._started else self._queued.popleft()
                job.work.finish(error)  # Callbacks run here, and may submit jobs.
        finally:
            self._driver = outer

    def _finish_oldest(self) -> None:
        self._start_what_can()
        oldest = self._started[0]
        while oldest.flights:
            self._driver_waits = True
            try:
                oldest.wait()
            finally:
                with self._starting:
                    self._driver_waits = False
            if self._error is not None:
                raise broken_by(self._error)
            oldest.advance()
            self._start_what_can()
        oldest.job.end()

    def _start_beside_the_driver(self) -> None:
        with self._starting:
            if self._driver_waits and self._error is None:
                try:
                    with torch.inference_mode():
                        self._start_what_can()
                except BaseException as raised:
                    self._fail(raised)

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._transport.abort()

    def _start_what_can(self) -> None:
        started, queued = self._started, self._queued
        if started:
            started[-1].start_chunks()
        while queued and self._idle:
            if started and _may_wait(queued[0]):
                return
            if any(overlaps.collide(queued[0].extents, each.job.extents) for each in started):
                return
            started.append(Pipeline(queued[0], self._transport, self._idle))
            queued.popleft()
            started[-1].start_chunks()
