"""Gradient accumulation with a reduction in every backward pass.

`.grad` then holds the sum so far, which is the same on all ranks, plus this rank's new gradient.
Rounding both would round the sum anew for each micro-batch, and lose what is small beside it. So a
copy of the sum is taken out before the reduction, and added back afterwards.

That is right only if all ranks have one copy, and precise only if `.grad` still contains it. Other
code may do anything to `.grad`, on any rank, so both are checked by the values themselves. If
either fails, the copy counts as zero on all ranks. The check is one all-reduce of 16 bytes for each
reduction, and only a rank that has a copy waits for it.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._kernels.backends import is_capturing
from msamp._wire.fingerprint import fingerprint, in_memory_order
from msamp._wire.guards import after_backward, is_in_backward


class Agreement:
    """The ranks' comparison of their copies. Making it starts the all-reduce."""

    def __init__(self, own: Tensor, copies: list[Tensor], group: ProcessGroup) -> None:
        self._bounds, self._unchecked = torch.stack([own, ~own]), copies
        self._work = dist.all_reduce(self._bounds, dist.ReduceOp.MAX, group, async_op=True)
        if is_capturing(own.device):  # A graph must wait for all that it starts.
            self._work.wait()

    def check(self) -> None:
        """Call it before a copy is used. The first time, it waits for the other ranks."""
        if self._unchecked:
            self._work.wait()
            high, low = self._bounds
            unusable = (high != ~low) | (high == 0)
            while self._unchecked:
                self._unchecked.pop().masked_fill_(unusable, 0)


class RunningSums:
    """Those of one wrapper. They take memory only while gradients add to reduced ones."""

    def __init__(self) -> None:
        self._parameters: dict[int, weakref.ref[Tensor]] = {}
        self._versions: dict[int, tuple[int, int, int]] = {}
        """After a reduction, by parameter: its version, and its gradient's identity and version."""
        self._copies: dict[int, Tensor] = {}
        self._intact: Tensor | bool = True
        self._left: Tensor | None = None
        """The gradients' fingerprint, as a backward pass with no reduction has left them."""
        self._in_backward: Callable[[], object] = lambda: None
        self._agreed: dict[int, Tensor] = {}

    def watch(self, parameter: Tensor) -> None:
        self._parameters[id(parameter)] = weakref.ref(parameter)

    def note_reduced(self) -> None:
        """The gradients are now averages."""
        self._versions = {id(p): _versions(p, gradient) for p, gradient in self._gradients()}
        self._agreed = {}

    def before_accumulating(self) -> None:
        """Call it in each backward pass, before that adds to any of the gradients."""
        if self._in_backward() or not (self._versions or self._copies):
            return
        if self._versions:
            kept = ((p, g) for p, g in self._gradients() if self._may_hold_a_sum(p, g))
            self._copies = {id(p): in_memory_order(gradient, copy=True) for p, gradient in kept}
            self._versions, self._intact = {}, True
        elif self._left is None:  # The last backward pass has failed half way.
            self._copies = {}
        else:
            self._intact &= self._left == fingerprint(g for _, g in self._gradients())
        self._left = None
        if self._copies:
            # The engine holds the callback for as long as this backward pass lasts.
            after_backward(callback := self._note_left)
            self._in_backward = weakref.ref(callback)

    def agree(self, group: ProcessGroup, device: torch.device) -> Agreement:
        """Call it on every rank, once before a backward pass's gradients are rounded."""
        # A rank that has used no parameter in this pass has not checked its copies.
        copies, self._copies = self._copies if self._in_backward() else {}, {}
        self._versions = {}
        own = torch.zeros((), dtype=torch.int64, device=device)
        if copies:
            own += fingerprint(copies.values()) * self._intact
        self._agreed = copies
        return Agreement(own, list(copies.values()), group)

    def take(self, parameter: Tensor) -> Tensor | None:
        """Return what to take out of a parameter's gradient, flat in the order of memory."""
        return self._agreed.pop(id(parameter), None)

    def _note_left(self) -> None:
        self._in_backward = lambda: None
        if self._copies:
            self._left = fingerprint(gradient for _, gradient in self._gradients())

    def _gradients(self) -> Iterable[tuple[Tensor, Tensor]]:
        parameters = (known() for known in self._parameters.values())
        return [
            (p, p.grad)
            for p in parameters
            if p is not None and p.grad is not None and not p.grad.is_sparse
        ]

    def _may_hold_a_sum(self, parameter: Tensor, gradient: Tensor) -> bool:
        """It only spares a copy of zeros, so ranks need not answer alike."""
        then, now = self._versions.get(id(parameter)), _versions(parameter, gradient)
        if then is None or then[1:] == now[1:]:
            return then is not None
        # After a step the values are not read, which would make the host wait.
        return then[0] == now[0] and bool(gradient.any())


class BucketSums(RunningSums):
    """DDP's, which learn from autograd when a backward pass begins and when it has reduced."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: dict[tuple[int, torch.dtype], Any] = {}
        weakref.finalize(self, _remove, self._hooks)

    def follow(self, parameter: Tensor, is_rounded: bool) -> None:
        """Every parameter is followed, since any may be the first that a backward pass reaches."""
        key = id(parameter), parameter.dtype  # A cast gives a parameter a new node.
        if key not in self._hooks and parameter.requires_grad and is_in_backward():
            if is_rounded:
                self.watch(parameter)
            # Unlike a hook on the tensor, this one is not run by `torch.autograd.grad`.
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            sums = weakref.proxy(self)
            self._hooks[key] = node.register_prehook(lambda _: sums.before_accumulating())

    def see(self, bucket: dist.GradBucket) -> None:
        # Under `join()`, a rank that has run out of batches calls the hook outside backward.
        if is_in_backward() and bucket.is_last():
            # DDP writes the gradients in a callback that it queues next, so ours queues another.
            after_backward(lambda: after_backward(self.note_reduced))


def _remove(hooks: dict[Any, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


def _versions(parameter: Tensor, gradient: Tensor) -> tuple[int, int, int]:
    return parameter._version, id(gradient), gradient._version
