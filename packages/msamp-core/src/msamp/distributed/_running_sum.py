"""Gradient accumulation with a reduction in every backward pass.

`.grad` then holds the sum so far, which is the same on all ranks, plus this rank's new gradient.
Rounding both would round the sum anew for each micro-batch, and lose what is small beside it. So
the sum is taken out before the reduction, and added back afterwards.
"""

import warnings
import weakref

import torch
from torch import Tensor


class RunningSum:
    """One parameter's. It takes memory only in a backward that adds to a reduced gradient."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._gradient: weakref.ref[Tensor] | None = None
        self._versions: tuple[int, int] | None = None
        self._copy: Tensor | None = None

    def note_reduced(self) -> None:
        """All ranks now hold the same gradient."""
        parameter = self._parameter()
        if parameter is not None and parameter.grad is not None:
            self._gradient = weakref.ref(parameter.grad)
            self._versions = parameter.grad._version, parameter._version

    def save(self) -> None:
        """Before a backward pass adds to it: copy the gradient, if it still holds that sum."""
        gradient, parameter = self._same_gradient(), self._parameter()
        versions, self._versions = self._versions, None
        if gradient is None or parameter is None or versions is None or gradient.is_sparse:
            return
        if gradient._version != versions[0]:
            # All ranks must decide alike, though perhaps only one has run a clip that changes
            # nothing. So the values decide. After a step they are not read, which would wait.
            if parameter._version != versions[1] or not gradient.any():
                return
            warnings.warn(
                "msamp: gradients were changed in place between reduced micro-batches. "
                "Unless they still match on all ranks, replicas will diverge: use no_sync()",
                stacklevel=1,
            )
        copy = torch.empty_like(gradient).copy_(gradient.detach())
        self._copy = copy.as_strided((copy.numel(),), (1,))

    def take(self) -> Tensor | None:
        """Return that copy, flat in the order of memory, if there is one."""
        copy, self._copy = self._copy, None
        return None if copy is None or self._same_gradient() is None else copy

    def _same_gradient(self) -> Tensor | None:
        gradient = self._gradient and self._gradient()
        return gradient if gradient is getattr(self._parameter(), "grad", None) else None
