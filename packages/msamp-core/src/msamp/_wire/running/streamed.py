"""The scheduler for GPUs, where waiting for a transfer only orders streams: a call queues it all.

A job passes from the caller's stream through an *entry* stream, the lanes' streams and an *exit*
stream. Each lane has its own, so one call's first chunk is encoded while the last one's is sent.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.futures import Future

from msamp._wire.planning.steps import Tuning
from msamp._wire.running import overlaps, torch_groups
from msamp._wire.running.job import Job
from msamp._wire.running.pipeline import Lane, Pipeline
from msamp._wire.running.transports import Transport
from msamp._wire.running.work import Work, broken_by


class Streams:
    """A device's streams. Those of a CPU do nothing, and each step then blocks."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"
        self._module: Any = torch.cuda if self._on_gpu else torch.cpu

    def new(self) -> Any:
        # High priority, or our small kernels would queue behind the matmuls that they overlap.
        return self._module.Stream(self.device, priority=-1) if self._on_gpu else self.current()

    def event(self) -> Any:
        return self._module.Event()

    def future(self) -> Future[Any]:
        """Return a future that makes its user's stream wait for the one that has completed it."""
        return Future(devices=[self.device] * self._on_gpu)

    def current(self) -> Any:
        return self._module.current_stream(self.device)

    def use(self, stream: Any) -> None:
        if self._on_gpu:
            self._module.set_stream(stream)

    @contextlib.contextmanager
    def restored(self) -> Iterator[Any]:
        """Yield the current stream, and make it and the current device current again afterwards."""
        caller = self.current()
        with self._module.device(self.device) if self._on_gpu else contextlib.nullcontext():
            try:
                yield caller
            finally:
                self.use(caller)


class _StreamLane(Lane):
    def __init__(self, streams: Streams, full_bytes: int, entry: Any, exit: Any) -> None:
        super().__init__(streams.device, full_bytes)
        self._streams, self._stream, self._entry, self._exit = streams, streams.new(), entry, exit

    def enter(self) -> None:
        self._streams.use(self._stream)

    def start(self) -> None:
        self._stream.wait_stream(self._entry)

    def finish(self) -> None:
        self._exit.wait_stream(self._stream)


class _Queued(NamedTuple):
    """A job that the device may still be working on, and whose memory must not be reused yet."""

    done: Any
    extents: list[overlaps.Extent]
    held: list[Any]


class StreamScheduler:
    _OVERLAPPING = 2
    """A job may overlap this many before it."""

    def __init__(self, transport: Transport, tuning: Tuning, streams: Streams) -> None:
        self._transport, self._streams, self._tuning = transport, streams, tuning
        self._entry, self._exit, self._for_graphs = streams.new(), streams.new(), streams.new()
        self._in_graphs: list[Any] = []
        """What graphs use. Nothing tells when one is gone."""
        self._idle: deque[Lane] = deque(
            _StreamLane(streams, tuning.lane_bytes, self._entry, self._exit)
            for _ in range(tuning.lanes)
        )
        self._queued: deque[_Queued] = deque()
        self._unfinished: Pipeline | None = None
        self._lock = threading.RLock()
        self._error: BaseException | None = None

    def submit(self, job: Job, finishes_at_wait: bool) -> None:
        """With `finishes_at_wait`, what follows the long transfers is queued at a later call.

        A GPU with one hardware queue starts kernels in the order of their launches. A decode that
        waits for its transfer would hold up every matmul that was launched after it.
        """
        torch_groups.refuse_coalescing(job.work.name)
        with self._lock, self._streams.restored() as caller, torch.inference_mode():
            if self._error is not None:
                raise broken_by(self._error)
            if job.captured:
                self._capture(job, caller)
                return
            self._complete()
            with self._fatal(job):
                self._unfinished = self._begin(job, caller)
            job.work.before_waiting = self._flush
            job.work.on_streams(self._streams, self._exit, [job.tensors, job.originals])
            self._complete(partly=finishes_at_wait)

    def rest(self) -> None:
        """Give up the scratch until the next job. Only its own lane's stream can reuse it."""
        with self._lock:
            for lane in self._idle:
                lane.free()
            while self._queued and self._queued[0].done.query():
                self._queued.popleft()

    def _capture(self, job: Job, caller: Any) -> None:
        """A graph may be replayed at any time, so it shares no scratch and no event with others.

        One stream serves all lanes. Their transfers still overlap the kernels.
        """
        streams, stream, (lanes, lane_bytes, _) = self._streams, self._for_graphs, self._tuning
        with self._fatal(job):
            stream.wait_stream(caller)
            streams.use(stream)
            idle = deque(Lane(streams.device, lane_bytes) for _ in range(lanes))
            Pipeline(job, self._transport, idle).run()
            job.end()
            (done := streams.event()).record(stream)
        self._in_graphs.append([job.temporaries, job.tensors, job.originals])
        job.work.on_streams(streams, stream, [job.tensors, job.originals])
        job.work.finish(done=done)

    def _begin(self, job: Job, caller: Any) -> Pipeline:
        queued = self._queued
        while queued and queued[0].done.query():
            queued.popleft()
        self._entry.wait_stream(caller)
        for age, earlier in enumerate(reversed(queued)):
            if age == self._OVERLAPPING or overlaps.collide(job.extents, earlier.extents):
                self._entry.wait_event(earlier.done)  # Those before it are done by then too.
                break
        self._streams.use(self._entry)
        pipeline = Pipeline(job, self._transport, self._idle)
        for lane, _ in zip(self._idle, pipeline.waiting, strict=False):
            lane.make_room(job.plan.scratch_bytes)
        return pipeline

    def _flush(self, work: Work) -> None:
        with self._lock:
            if self._unfinished is not None and self._unfinished.job.work is work:
                with self._streams.restored(), torch.inference_mode():
                    self._complete()

    def _complete(self, partly: bool = False) -> None:
        if (pipeline := self._unfinished) is None:
            return
        job = pipeline.job
        with self._fatal(job):
            pipeline.run(partly)
            if pipeline.flights:
                return
            self._unfinished = None
            self._exit.wait_stream(self._entry)
            self._streams.use(self._exit)
            job.end()
            done = self._streams.event()
            done.record(self._exit)
        self._queued.append(
            _Queued(done, job.extents, [job.temporaries, job.tensors, job.originals])
        )
        job.work.finish(done=done)

    @contextlib.contextmanager
    def _fatal(self, job: Job) -> Iterator[None]:
        """A rank that went on, say after running out of memory, would be one call ahead."""
        try:
            yield
        except BaseException as error:
            self._unfinished, self._error = None, error
            self._transport.abort()
            job.work.finish(error)
            raise
