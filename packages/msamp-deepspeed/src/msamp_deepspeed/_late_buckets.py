"""Lets backward go on while a bucket of stage 1 or 2 is on the link.

DeepSpeed copies a bucket's results away at once, and then fills the bucket anew. Here those copies
wait until the next bucket has started, and DeepSpeed fills another buffer meanwhile.
"""

import functools
from collections.abc import Callable
from typing import Any

from msamp_deepspeed import _internals

MOST_VALUES = 1 << 26
"""A larger bucket is waited for at once. A second one would cost too much memory, and its first
and last chunks are a small part of its time.
"""

Step = Callable[[], object]


class LateBuckets:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._due: list[Step] = []
        self._late: list[Step] | None = None
        """While a bucket that may be late is reduced: what is left to do for it."""
        _internals.wrap(optimizer, "reduce_ipg_grads", self._reduce)
        _internals.wrap(optimizer, "copy_grads_in_partition", self._copy)

    def when_reduced(self, step: Step) -> None:
        """Take a step that needs the bucket's results: now, or in its turn."""
        if self._late is None:
            self._catch_up()
            step()
        else:
            self._late.append(step)

    def _copy(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.when_reduced(functools.partial(stock, *args, **kwargs))

    def _reduce(self, stock: Callable[..., None], comm_dtype: Any = None) -> None:
        """DeepSpeed names the dtype of a bucket that is full, and none when backward has ended."""
        size = _internals.contiguous_bucket_size(self._optimizer, comm_dtype)
        self._late = [] if 0 < size <= MOST_VALUES else None
        try:
            stock(comm_dtype=comm_dtype)
        finally:
            late, self._late = self._late, None
        with _internals.on_reduction_stream(self._optimizer):
            self._catch_up()
        if late:
            self._due = late
            _internals.renew_bucket(self._optimizer, comm_dtype)

    def _catch_up(self) -> None:
        while self._due:
            self._due.pop(0)()
