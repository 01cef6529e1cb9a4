"""The Adam step's one interface: one launch for all tensors whose dtypes are alike.

A launch reads two tables of int64, with a row for each tensor:

- One that lasts for as long as no tensor moves: the number of values, and the addresses of the
  parameter, of each moment's codes and scales, and of AMSGrad's peak.
- One for this step: the gradient's address, the step's number, and the eight `Factors` as float32.

So nothing of a step is an argument of the kernel, and a CUDA graph can replay it. Low-bit moments
and a 16-bit parameter are rounded stochastically, from a hash of the step and the tensor's size.
Its place is left out: copies of one weight, as in two pipeline stages, must be rounded alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from msamp._formats import block_count
from msamp._kernels import backends
from msamp._kernels.codec import check_values
from msamp._kernels.moments import BLOCK_SIZE, FIRST_DTYPES, SECOND_DTYPES, Moment, code_count

Slot = tuple[Tensor, Tensor, Moment, Moment, Tensor | None]
"""A contiguous parameter, its gradient, its two moments, and AMSGrad's peak."""

Kind = tuple[torch.device, torch.dtype, torch.dtype, torch.dtype, torch.dtype, bool]
"""What a launch's slots share: the device, four dtypes, and whether they have a peak."""

Launch = Callable[[Sequence[Slot], Tensor], None]


class Batch:
    """The launch for one kind. It holds addresses but no tensors, so it looks them up each time."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._rows: Sequence[tuple[int, ...]] = []
        self._loaded: tuple[Any, Launch] | None = None
        self._spare: list[Tensor] = []
        self._in_graphs: list[Any] = []

    def prepare(self, slots: Sequence[Slot]) -> None:
        """Check the operands, which the back ends then trust. It changes none of them."""
        rows = [
            (
                p.numel(),
                p.data_ptr(),
                first.data_ptr(),
                0 if first_scales is None else first_scales.data_ptr(),
                second.data_ptr(),
                0 if second_scales is None else second_scales.data_ptr(),
                0 if most is None else most.data_ptr(),
            )
            for p, _, (first, first_scales), (second, second_scales), most in slots
        ]
        device = self._kind[0]
        backend = backends.backend(device)
        if rows == self._rows and self._loaded and self._loaded[0] is backend:
            return
        backends.refuse_capture(
            "low-bit Adam's first step with these tensors", device, "its set-up"
        )
        known = set(self._rows)
        for row, slot in zip(rows, slots, strict=True):
            if row not in known:
                _check(*slot)
        self._rows, self._loaded = rows, (backend, backend.load_adam(np.array(rows), self._kind))

    def step(self, slots: Sequence[Slot], steps: Tensor, factors: Tensor) -> None:
        """Update the slots in place. `steps` and `factors` are on the host, or on their device."""
        device = self._kind[0]
        assert self._loaded is not None
        addresses = torch.from_numpy(np.array([slot[1].data_ptr() for slot in slots]))
        if steps.device != addresses.device:
            addresses = self._pinned(addresses).to(device, non_blocking=True)
        columns = addresses[:, None], steps.long()[:, None], factors.float().view(torch.int64)
        due = torch.cat(columns, dim=1)
        if due.device != device:
            due = (due.pin_memory() if device.type == "cuda" else due).to(device, non_blocking=True)
        self._loaded[1](slots, due)

    def _pinned(self, addresses: Tensor) -> Tensor:
        """A graph reads the host's memory at each replay, and a capture cannot pin any."""
        if not backends.is_capturing(self._kind[0]):
            self._spare += [addresses.pin_memory() for _ in range(4 - len(self._spare))]
            return addresses.pin_memory()
        while self._spare and len(self._spare[-1]) != len(addresses):
            self._spare.pop()
        if not self._spare:
            raise RuntimeError(
                "low-bit Adam needs one more step outside a graph before this capture"
            )
        self._in_graphs += self._loaded, (kept := self._spare.pop().copy_(addresses))
        return kept


def _check(
    parameter: Tensor, gradient: Tensor, exp_avg: Moment, exp_avg_sq: Moment, most: Tensor | None
) -> None:
    flat = parameter.detach().view(-1)
    if len(flat) and not flat.data_ptr() and not flat.is_meta:
        raise ValueError(
            f"the kernels need a tensor's memory, but this {type(flat).__name__} has none"
        )
    for values in (parameter, gradient, *[most] * (most is not None)):
        check_values(values.detach().view(-1), flat)  # type: ignore[union-attr]
    check_moment("exp_avg", exp_avg, FIRST_DTYPES, len(flat), flat.device)
    check_moment("exp_avg_sq", exp_avg_sq, SECOND_DTYPES, len(flat), flat.device)


def check_moment(
    name: str, moment: Moment, dtypes: tuple[torch.dtype, ...], numel: int, device: torch.device
) -> None:
    """Raise unless `moment` is stored as one of `dtypes`, with that many values on `device`."""
    codes, scales = moment
    if codes.dtype not in dtypes:
        raise TypeError(f"expected {name} to be stored as one of {dtypes}, but got {codes.dtype}")
    if (scales is None) != (codes.dtype == torch.float32):
        raise ValueError(
            f"expected {name} as float32 without scales or low-bit with them, but got "
            f"{codes.dtype} {'without' if scales is None else 'with'} scales"
        )
    for part, tensor, dtype, length in (
        ("codes", codes, codes.dtype, code_count(numel, codes.dtype)),
        ("scales", scales, torch.float32, block_count(numel, BLOCK_SIZE)),
    ):
        if tensor is not None and not (
            (tensor.dtype, tensor.shape, tensor.device) == (dtype, (length,), device)
            and tensor.is_contiguous()
        ):
            raise ValueError(
                f"expected the {part} of {name} as {length} contiguous {dtype} on {device}, "
                f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
