"""One engine's calls of core's collectives."""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from msamp import Recipe
from msamp.distributed import sharded

GRADIENTS = "deepspeed_gradients"
WEIGHTS = "deepspeed_weights"


class Link:
    """Sums gradients by a recipe, in the current stream's order.

    Stochastic rounding is seeded from the step and the call's place in it. DeepSpeed's checkpoints
    hold no generator state, so a seed from torch's generator would not resume to the bit.
    """

    def __init__(self, engine: Any, recipe: Recipe) -> None:
        self.recipe = recipe
        self._engine = weakref.ref(engine)
        self._step = self._calls = 0

    def restart(self) -> None:
        """Begin the step's seeds anew, as after loading a checkpoint."""
        self._calls = 0

    def seed(self, *, same_on_all_stages: bool = False) -> int:
        step = getattr(self._engine(), "global_steps", 0)
        if step != self._step:
            self._step, self._calls = step, 0
        self._calls += 1
        return zlib.crc32(f"{step} {0 if same_on_all_stages else self._calls}".encode())

    def all_reduce(
        self, tensors: Sequence[Tensor], group: Any, divisor: float, seed: int | None = None
    ) -> None:
        """Replace each tensor with its sum over the group, divided by `divisor`."""
        if tensors:
            op, factor = _averaging(group, divisor)
            seed = self.seed() if seed is None else seed
            sharded.all_reduce(tensors, op, group, recipe=self.recipe, kind=GRADIENTS, seed=seed)
            _finish(tensors, factor)

    def reduce_to_owners(
        self,
        owned: Sequence[Sequence[Tensor]],
        group: Any,
        divisor: float,
        outputs: Sequence[Tensor] | None = None,
    ) -> None:
        """Like `all_reduce`, but only rank r gets `owned[r]`: in place, or in `outputs`."""
        if any(owned):
            op, factor = _averaging(group, divisor)
            outputs = owned[group.rank()] if outputs is None else outputs
            sharded.reduce_scatter(
                outputs, owned, op, group, recipe=self.recipe, kind=GRADIENTS, seed=self.seed()
            )
            _finish(outputs, factor)


def _averaging(group: Any, divisor: float) -> tuple[Any, float]:
    """Divide inside the float32 sum, where float16 gradients cannot overflow."""
    return (ReduceOp.SUM, 1.0) if divisor == 1 else (ReduceOp.AVG, group.size() / divisor)


def _finish(results: Sequence[Tensor], factor: float) -> None:
    for result in results:
        if factor != 1:
            result.mul_(factor)
        if result.is_cuda:  # With overlap_comm this is not the stream that allocated it.
            result.record_stream(torch.cuda.current_stream(result.device))
