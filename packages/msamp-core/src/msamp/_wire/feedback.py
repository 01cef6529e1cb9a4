"""Error feedback: what rounding took from one step's gradient is added to the next one's."""

import torch
from torch import Tensor

from msamp._kernels import codec

_SPIKE = 2
"""A residual is dropped if the gradient that left it was over this many times the next one.

Clipping or a skipped step has dealt with such a spike, and 3% of it could swamp the next gradient.
"""


class Residuals:
    """Each parameter's residual, by its index, and the norm of the gradient that left it.

    bfloat16 suffices: it adds 0.4% to a residual that is 3% of the gradient.

    A step's residuals count only if all its gradients were finite. Otherwise the optimizer skips
    the step, and the residuals from before it are still owed.
    """

    def __init__(
        self, values: dict[int, Tensor] | None = None, norms: dict[int, Tensor] | None = None
    ) -> None:
        self.values, self.norms = values or {}, norms or {}
        self._new_values: dict[int, Tensor] = {}
        self._new_norms: dict[int, Tensor] = {}
        self._finite: list[Tensor] = []

    def prepare(self, index: int, gradient: Tensor) -> Tensor:
        """Return zeros that collect a parameter's next residual."""
        if index not in self.values:
            self.values[index] = torch.zeros_like(gradient, dtype=torch.bfloat16)
        residual = self.values[index] = self.values[index].to(gradient.device)
        if residual.shape != gradient.shape:
            raise ValueError(
                f"the hook's state has a residual of {len(residual)} values where the model has a "
                f"parameter of {len(gradient)}: it is from another model or other DDP settings"
            )
        norm = self._new_norms[index] = gradient.new_zeros((), dtype=torch.float32)
        self.norms[index] = self.norms.get(index, norm.clone()).to(norm.device)
        self._new_values[index] = torch.zeros_like(residual)
        return self._new_values[index]

    def feed(self, index: int, gradient: Tensor) -> None:
        """Add a parameter's residual to its gradient."""
        norm = self._new_norms[index].copy_(_norm(gradient))
        gradient.addcmul_(self.values[index], self.norms[index] <= _SPIKE * norm)

    def observe(self, bucket: Tensor, averaged: dict[int, Tensor]) -> None:
        """Note a bucket's results, without reading them back from the device."""
        self._finite.append(codec.amax(bucket).isfinite())
        for index, gradient in averaged.items():  # An owner's residual has others' spikes too.
            self._new_norms[index].clamp_(min=_norm(gradient))

    def settle(self) -> None:
        """End the step, if one is open."""
        if self._finite:
            finite = torch.stack(self._finite).all()
            for settled, new in ((self.values, self._new_values), (self.norms, self._new_norms)):
                for index, tensor in new.items():
                    torch.where(finite, tensor, settled[index], out=settled[index])
        self._new_values, self._new_norms, self._finite = {}, {}, []


def _norm(gradient: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(gradient, dtype=torch.float32)
    return norm
