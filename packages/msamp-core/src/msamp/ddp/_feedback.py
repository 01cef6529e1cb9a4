"""Error feedback: what rounding took from one step's gradient is added to the next one's."""

import torch
from torch import Tensor

from msamp._kernels import codec


class Residuals:
    """Each parameter's residual, by its index.

    bfloat16 suffices: it adds 0.4% to a residual that is 3% of the gradient.

    A step's residuals count only if all its gradients were finite. Otherwise the optimizer skips
    the step, and the residuals from before it are still owed.
    """

    def __init__(self, settled: dict[int, Tensor] | None = None) -> None:
        self._settled = settled or {}
        self._pending: dict[int, Tensor] = {}
        self._amaxes: list[Tensor] = []

    def feed(self, index: int, gradient: Tensor) -> Tensor:
        """Add a parameter's residual to its gradient, and return zeros that collect the next."""
        if index not in self._settled:
            self._settled[index] = torch.zeros_like(gradient, dtype=torch.bfloat16)
        residual = self._settled[index] = self._settled[index].to(gradient.device)
        if residual.shape != gradient.shape:
            raise ValueError(
                f"the hook's state has a residual of {len(residual)} values where the model has a "
                f"parameter of {len(gradient)}: it is from another model or other DDP settings"
            )
        gradient.add_(residual)
        self._pending[index] = torch.zeros_like(residual)
        return self._pending[index]

    def observe(self, averaged: Tensor) -> None:
        """Note whether a bucket came out finite, without reading it back from the device."""
        self._amaxes.append(codec.amax(averaged))

    def settle(self) -> dict[int, Tensor]:
        """End the step, if one is open, and return the residuals that the next one starts from."""
        if self._amaxes:
            finite = torch.stack(self._amaxes).isfinite().all()
            for index, pending in self._pending.items():
                torch.where(finite, pending, self._settled[index], out=self._settled[index])
        self._pending, self._amaxes = {}, []
        return self._settled
