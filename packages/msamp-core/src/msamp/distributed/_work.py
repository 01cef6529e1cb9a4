"""The handle of an asynchronous collective."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class Work(dist.Work):
    """A `torch.distributed.Work` whose future holds the list of result tensors.

    On a GPU it finishes when the collective has been queued. The future then carries the stream's
    event, so `wait` makes the current stream wait, and not the host.
    """

    def __init__(self, name: str, results: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self._name = name
        self._results = results
        self._error: BaseException | None = None
        self._finished = threading.Event()
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self._device = device
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[device] if self._event else None
        )

    def finish(self, error: BaseException | None = None) -> None:
        """Complete the work. On a GPU, call it on the stream that ran the collective."""
        self._error = error
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))
        self._finished.set()
        if error is None:
            self._future.set_result(self._results)
        else:
            self._future.set_exception(error)  # type: ignore[arg-type]

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the result can be used, and raise what the collective raised."""
        with torch.profiler.record_function(f"msamp::{self._name}::wait"):
            if not self._finished.wait(timeout.total_seconds() if timeout else None):
                raise dist.DistBackendError(f"{self._name} did not finish within {timeout}")
            if self._error is not None:
                raise self._error
            if self._event:
                torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return self._future

    def is_completed(self) -> bool:
        return self._finished.is_set() and (self._event is None or self._event.query())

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
