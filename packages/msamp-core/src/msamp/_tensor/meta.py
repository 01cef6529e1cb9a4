"""`ScalingMeta`: what turns stored values into real ones."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._formats import FORMATS, QType, check_block_size, check_qtype, needs_blocks

FORMAT_VERSIONS = (1, 2)
"""Of a pickled `ScalingMeta`, and so of the `ScalingTensor` that holds it.

Version 2 adds the formats "int8" and "e2m1", and only they are written with it.
"""


class ScalingMeta:
    """The scale of a `ScalingTensor`, where real = value * scale_inv.

    Args:
        qtype: How the values are stored: a member of `Dtypes`.
        scale: The reciprocal of `scale_inv`, and another way to give it.
        scale_inv: One float32 number (default 1), or one for each block: in "e2m1", bfloat16.
        amax: The largest magnitudes of the last `window_size` casts, the newest first.
        window_size: How many casts a scale takes into account.
        group: Where `cast(sync=True)` agrees on the scale. It is not saved.
        block_size: How many consecutive values share a scale. None: all of them.
    """

    __module__ = "msamp"  # Saved files name the public path.

    def __init__(
        self,
        qtype: QType,
        scale: Tensor | float | None = None,
        scale_inv: Tensor | float | None = None,
        amax: Tensor | float | None = None,
        window_size: int = 1,
        group: ProcessGroup | None = None,
        *,
        block_size: int | None = None,
    ) -> None:
        check_qtype(qtype)
        if not isinstance(window_size, int) or window_size < 1:
            raise ValueError(f"window_size must be a positive integer, but got {window_size!r}")
        if block_size is not None and (block_size < 1 or qtype.value not in FORMATS):
            raise ValueError(
                f"block_size must be positive and for codes, but got {block_size} for {qtype}"
            )
        if needs_blocks(qtype):
            check_block_size(FORMATS[qtype.value], block_size)
        self.qtype = qtype
        self.window_size = window_size
        self.group = group
        self.block_size = block_size
        if scale_inv is None:
            self.scale = _float32(1.0 if scale is None else scale)
        else:
            # It is changed in place, so one number that several metas are made from is copied.
            self.scale_inv = self._scales(scale_inv) if block_size else _float32(scale_inv).clone()
        if amax is None:
            self.amax = self.scale_inv.new_zeros(window_size, dtype=torch.float32)
        else:
            self.amax = _float32(amax).reshape(-1).to(self.scale_inv.device, copy=True)
        if len(self.amax) != window_size:
            raise ValueError(
                f"amax must have window_size={window_size} values, but has {len(self.amax)}"
            )

    @property
    def scale(self) -> Tensor:
        """1 / `scale_inv`, computed when it is read. To change it, assign to it."""
        return self.scale_inv.reciprocal()

    @scale.setter
    def scale(self, scale: Tensor | float) -> None:
        self.scale_inv = self._scales(_float32(scale).reciprocal())

    def _scales(self, numbers: Tensor | float) -> Tensor:
        format = FORMATS.get(self.qtype.value)
        dtype = format.scale_dtype if format else torch.float32
        return torch.as_tensor(numbers, dtype=dtype).detach()

    def clone(self) -> "ScalingMeta":
        """Return a copy with tensors of its own, and the same group."""
        return self._to(self.scale_inv.device)

    def _to(self, device: torch.device, non_blocking: bool = False) -> "ScalingMeta":
        other = copy.copy(self)
        other.group = self.group
        other.scale_inv = self.scale_inv.to(device, non_blocking=non_blocking, copy=True)
        other.amax = self.amax.to(device, non_blocking=non_blocking, copy=True)
        return other

    def _move(self, device: torch.device) -> None:
        self.scale_inv, self.amax = self.scale_inv.to(device), self.amax.to(device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ScalingMeta":
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSIONS[needs_blocks(self.qtype)],
            "qtype": self.qtype.value,
            "scale_inv": self.scale_inv,
            "amax": self.amax,
            "window_size": self.window_size,
            "block_size": self.block_size,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in FORMAT_VERSIONS:
            raise ValueError(
                f"this msamp reads ScalingMeta formats {FORMAT_VERSIONS}, but the file has format "
                f"{state['version']}: upgrade msamp"
            )
        self.qtype = QType(state["qtype"])
        self.scale_inv, self.amax = state["scale_inv"], state["amax"]
        self.window_size, self.block_size = state["window_size"], state["block_size"]
        self.group = None

    def __repr__(self) -> str:
        return (
            f"ScalingMeta({self.qtype}, scale_inv={self.scale_inv}, amax={self.amax}, "
            f"window_size={self.window_size}, block_size={self.block_size})"
        )


def _float32(numbers: Any) -> Tensor:
    return torch.as_tensor(numbers, dtype=torch.float32).detach()
