"""Tells the running sums when DDP has reduced, and when the next backward pass begins."""

import torch
import torch.distributed as dist
from torch import Tensor

from msamp._wire.guards import is_in_backward
from msamp._wire.running_sums import RunningSums, after_backward


class BucketSums(RunningSums):
    def __init__(self) -> None:
        super().__init__()
        self._hooked: set[tuple[int, torch.dtype]] = set()

    def follow(self, parameter: Tensor, is_rounded: bool) -> None:
        """Every parameter is followed, since any may be the first that a backward pass reaches."""
        key = id(parameter), parameter.dtype  # A cast gives a parameter a new node.
        if key not in self._hooked and parameter.requires_grad and is_in_backward():
            self._hooked.add(key)
            if is_rounded:
                self.watch(parameter)
            # Unlike a hook on the tensor, this one is not run by `torch.autograd.grad`.
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            node.register_prehook(lambda _: self.before_accumulating())

    def see(self, bucket: dist.GradBucket) -> None:
        # Under `join()`, a rank that has run out of batches calls the hook outside backward.
        if is_in_backward() and bucket.is_last():
            # DDP writes the gradients in a callback that it queues next, so ours queues another.
            after_backward(lambda: after_backward(self.note_reduced))
