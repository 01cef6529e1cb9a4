"""The handle of a collective."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from msamp._wire.guards import labelled, outside_compiler


def broken_by(error: BaseException) -> Exception:
    """Return the error of a call that follows a failed one."""
    later = dist.DistBackendError(f"an earlier collective on this group failed: {error!r}")
    later.__cause__ = error
    return later


class Work(dist.Work):
    """A `torch.distributed.Work` whose future holds the list of result tensors.

    On a GPU it finishes when the collective has been queued. `wait` and the future then make the
    current stream wait, and not the host.
    """

    def __init__(self, name: str, results: list[Tensor]) -> None:
        super().__init__()
        self.name = name
        self.is_finished = False
        self.before_waiting: Callable[[Work], None] | None = None
        """The scheduler's chance to do what the work still needs."""
        self._results = results
        self._error: BaseException | None = None
        self._future: Future[list[Tensor]] | None = None
        self._streams: Any = None
        self._done: Any = None
        self._lock, self._finished = threading.Lock(), threading.Event()

    def on_streams(self, streams: Any, exit: Any, held: list[Any]) -> None:
        """Make this the work of a job that ends on the stream `exit`.

        `held` keeps its tensors until `wait`. `record_stream` would delay their memory's reuse.
        """
        self._streams, self._exit, self._held = streams, exit, held

    def finish(self, error: BaseException | None = None, done: Any = None) -> None:
        """Complete the work. `done` is the event that marks its end on a stream."""
        with self._lock:
            self._error, self._done, self.is_finished = error, done, True
            future, self.before_waiting = self._future, None
        self._finished.set()
        if future is not None:
            self._complete(future)

    @outside_compiler
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the result can be used, and raise what the collective raised."""
        with labelled(self.name, "::wait"):
            self._prompt()
            seconds = timeout.total_seconds() if timeout else None
            try:
                if not (self.is_finished or self._finished.wait(seconds)):
                    raise dist.DistBackendError(f"{self.name} did not finish within {timeout}")
            except KeyboardInterrupt:  # As with torch's calls, it takes effect after this one.
                self._finished.wait(seconds)
                raise
            if self._error is not None:
                raise self._error
            if self._done is not None:
                self._streams.current().wait_event(self._done)
                for tensors in self._held:
                    tensors.clear()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        if self._streams is not None:
            self._prompt()
        with self._lock:
            if self._future is not None:
                return self._future
            self._future = Future() if self._streams is None else self._streams.future()
            finished = self.is_finished
        if finished:
            self._complete(self._future)
        return self._future

    def is_completed(self) -> bool:
        if self._streams is not None:
            self._prompt()
        return self.is_finished and (self._done is None or self._done.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _prompt(self) -> None:
        if (prompt := self.before_waiting) is not None:
            prompt(self)

    def _complete(self, future: Future[list[Tensor]]) -> None:
        if isinstance(self._error, Exception):
            future.set_exception(self._error)  # type: ignore[arg-type]
        elif self._error is not None:
            future.set_exception(broken_by(self._error))  # type: ignore[arg-type]
        elif self._streams is None:
            future.set_result(self._results)
        else:
            with self._streams.restored():  # The future records its event on the current stream.
                self._streams.use(self._exit)
                future.set_result(self._results)
