"""Lets FSDP2's backward go on during a reduce-scatter on the CPU, which has no stream for that.

FSDP is given zeros for a result, and makes its gradients of those. The real result is added to
them once the next unit's reduction has started, or when backward ends.
"""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.distributed import Work

from msamp._wire.guards import after_backward
from msamp.fsdp._fsdp2_internals import ShardedParameter


class LateGradients:
    """Those of one model. One reduction is late at a time, so it holds one more buffer."""

    def __init__(self) -> None:
        self._last: Callable[[], Callable[[], None] | None] = lambda: None

    def add(self, work: Work, result: Tensor, parameters: list[ShardedParameter]) -> None:
        """Call it in backward, before FSDP makes the gradients of `parameters`."""
        due = [(work, result)]

        def finish() -> None:
            while due:
                work, result = due.pop()
                work.wait()
                shares = result.split([parameter.shard_numel for parameter in parameters])
                for parameter, share in zip(parameters, shares, strict=True):
                    parameter.add_to_gradient(share)

        self.finish()
        # Only backward holds it. If that fails, no later pass gets its gradients.
        after_backward(finish)
        self._last = weakref.ref(finish)

    def finish(self) -> None:
        if (finish := self._last()) is not None:
            finish()
