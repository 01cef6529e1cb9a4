"""Gradient accumulation with a reduction in every backward pass.

`.grad` then holds the sum so far, which is the same on all ranks, plus this rank's new gradient.
Rounding both would round the sum anew for each micro-batch, and lose what is small beside it. So
the sum is taken out before the reduction, and added back afterwards.
"""

import weakref

import torch
from torch import Tensor


class RunningSum:
    """One parameter's. It takes memory only in a backward that adds to a reduced gradient."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._gradient: weakref.ref[Tensor] | None = None
        self._version: int | None = None
        self._copy: Tensor | None = None

    def note_reduced(self) -> None:
        """All ranks now hold the same gradient."""
        gradient = getattr(self._parameter(), "grad", None)
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version = getattr(gradient, "_version", None)

    def save(self) -> None:
        """Before a backward pass adds to it: copy the gradient, if nothing has touched it since."""
        gradient = self._same_gradient()
        if gradient is not None and gradient._version == self._version and not gradient.is_sparse:
            copy = torch.empty_like(gradient).copy_(gradient.detach())
            self._copy = copy.as_strided((copy.numel(),), (1,))
        self._version = None

    def take(self) -> Tensor | None:
        """Return that copy, flat in the order of memory, if there is one."""
        copy, self._copy = self._copy, None
        return None if copy is None or self._same_gradient() is None else copy

    def _same_gradient(self) -> Tensor | None:
        gradient = self._gradient and self._gradient()
        return gradient if gradient is getattr(self._parameter(), "grad", None) else None
