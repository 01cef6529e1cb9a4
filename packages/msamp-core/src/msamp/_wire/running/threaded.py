"""The scheduler for the CPU, where waiting for a transfer blocks: threads drive the pipelines.

The caller's thread only queues a job, so Ctrl-C cannot leave one half done.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable

import torch

from msamp._wire.planning.steps import Tuning
from msamp._wire.running import overlaps
from msamp._wire.running.job import Job
from msamp._wire.running.pipeline import Lane, Pipeline
from msamp._wire.running.transports import Transport
from msamp._wire.running.work import Work, broken_by


class _Worker:
    """Calls a function each time that it is woken. Its thread begins when first needed."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None

    def wake(self, has_work: bool = True) -> None:
        with self._lock:
            if self.thread is None:
                # A daemon, and no executor: that takes no work once the main thread has ended.
                self.thread = threading.Thread(target=self._serve, name="msamp", daemon=True)
                self.thread.start()
            if has_work:
                self._wake.put(True)

    def rest(self) -> None:
        """Let it finish what it has been woken for, and end its thread."""
        if (thread := self.thread) is not None:
            self._wake.put(False)
            if thread is not threading.current_thread():
                thread.join()
                self.thread = None

    def _serve(self) -> None:
        while self._wake.get():
            self._function()


class ThreadScheduler:
    """Runs a group's jobs in the order in which they were submitted.

    Only the oldest job ever waits. The next ones start on the lanes that it no longer needs, which
    keeps the link busy from one to the next. They must not wait too: another rank may not make its
    next call until it has the oldest one's result. While the *driver* waits, a second thread starts
    the jobs that arrive.
    """

    def __init__(self, transport: Transport, tuning: Tuning) -> None:
        self._transport, cpu = transport, torch.device("cpu")
        self._idle = deque(Lane(cpu, tuning.lane_bytes) for _ in range(tuning.lanes))
        self._queued: deque[Job] = deque()
        self._started: deque[Pipeline] = deque()
        self._driver, self._starter = _Worker(self._drive), _Worker(self._start_beside_the_driver)
        self._driver_waits, self._starting = False, threading.Lock()
        self._error: BaseException | None = None

    def submit(self, job: Job, finishes_at_wait: bool) -> None:
        job.work.before_waiting = self._help
        self._queued.append(job)
        self._driver.wake()
        self._starter.wake(bool(self._started))

    def rest(self) -> None:
        """Finish the jobs, and give up the threads and the scratch until the next one."""
        self._driver.rest()
        self._starter.rest()
        for lane in self._idle:
            lane.free()

    def _help(self, work: Work) -> None:
        """A future's callback that waits for a later job has to drive it."""
        if self._driver.thread is threading.current_thread():
            self._drive(work)

    def _drive(self, until: Work | None = None) -> None:
        """Run jobs until that work has finished, or until there are none."""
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
            if started and queued[0].may_wait():
                return
            if any(overlaps.collide(queued[0].extents, each.job.extents) for each in started):
                return
            started.append(Pipeline(queued[0], self._transport, self._idle))
            queued.popleft()
            started[-1].start_chunks()
