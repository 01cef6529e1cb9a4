"""Tells each parameter's `RunningSum` when DDP has reduced, and when the next backward begins."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msamp._engine.guards import is_in_backward
from msamp.distributed._running_sum import RunningSum


class RunningSums:
    def __init__(self) -> None:
        self._sums: dict[tuple[int, torch.dtype], RunningSum | None] = {}
        self._are_reduced = False

    def watch(self, parameter: Tensor, is_rounded: bool) -> Tensor | None:
        """Return what a rounded gradient held before this backward pass, if that was reduced.

        Every parameter is watched, since any may be the first that a backward pass reaches.
        """
        key = id(parameter), parameter.dtype  # A cast gives a parameter a new node.
        if key not in self._sums and parameter.requires_grad and is_in_backward():
            self._sums[key] = RunningSum(parameter) if is_rounded else None
            # Unlike a hook on the tensor, this one is not run by `torch.autograd.grad`.
            torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(self._save)
        return running.take() if (running := self._sums.get(key)) else None

    def see(self, bucket: dist.GradBucket) -> None:
        # Under `join()`, a rank that has run out of batches calls the hook outside backward.
        if is_in_backward() and bucket.is_last():
            # DDP writes the gradients in a callback that it queues next, so ours queues another.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._note_reduced))

    def _note_reduced(self) -> None:
        for running in filter(None, self._sums.values()):
            running.note_reduced()
        self._are_reduced = True

    def _save(self, gradients: Any) -> None:
        """All at once: a rank may not use every parameter, but it must take out the same sums."""
        if self._are_reduced:
            self._are_reduced = False
            for running in filter(None, self._sums.values()):
                running.save()
