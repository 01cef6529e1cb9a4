"""Error feedback: what rounding took from one step's gradient is added to the next one's."""

import torch
from torch import Tensor

from msamp._kernels import codec
from msamp.distributed._parts import Fp8Part, Part


class Residuals:
    """Each parameter's residual, by its index. They are bfloat16: a small part of a small error.

    A step's residuals count only if all its gradients were finite. Otherwise the optimizer skips
    the step, and the residuals from before it are still owed.
    """

    def __init__(self, settled: dict[int, Tensor] | None = None) -> None:
        self._settled = settled or {}
        self._pending: dict[int, Tensor] = {}
        self._amaxes: list[Tensor] = []

    def feed(self, index: int, part: Fp8Part, ranks: int) -> Part:
        """Add a parameter's residual to its gradient, and return a part that records the next."""
        gradient = part.source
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
        return _FeedbackPart(part, self._pending[index], ranks)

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


class _FeedbackPart(Part):
    """An averaged FP8 part that adds to `lost` whatever this rank rounds away.

    Rounding an average of n ranks' values loses n times as much as rounding one rank's.
    """

    def __init__(self, part: Fp8Part, lost: Tensor, ranks: int) -> None:
        super().__init__(part.source, part.target)
        self.granule, self.sums_inside_node = part.granule, part.sums_inside_node
        self._part, self._lost, self._ranks = part, lost, ranks

    def nbytes(self, count: int) -> int:
        return self._part.nbytes(count)

    def pack(self, span: slice, payload: Tensor) -> None:
        self._part.pack(span, payload)
        self._record(span, self.source[span], payload, 1)

    def pack_reduced(self, span: slice, total: Tensor, ranks: int, payload: Tensor) -> None:
        self._part.pack_reduced(span, total, ranks, payload)
        self._record(span, total, payload, ranks)

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        self._part.combine(span, rows, op, payload)
        average = codec.decoded(self._part.coded(span, rows), weight=1 / len(rows))
        self._record(span, average, payload, self._ranks)

    def unpack(self, span: slice, payload: Tensor) -> None:
        self._part.unpack(span, payload)

    def _record(self, span: slice, meant: Tensor, payload: Tensor, ranks: int) -> None:
        excess = codec.decoded(self._part.coded(span, payload)).sub_(meant)
        self._lost[span].sub_(excess, alpha=ranks)
