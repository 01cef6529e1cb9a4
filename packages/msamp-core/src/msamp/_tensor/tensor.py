"""`ScalingTensor`, and the two ways to make one from real values."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msamp._formats import (
    FLOAT_DTYPES,
    FORMATS,
    INT2,
    Dtypes,
    QType,
    Recipe,
    block_count,
    check_recipe,
    code_bytes,
    refuse_block_format,
    refuse_feedback,
)
from msamp._kernels import codec
from msamp._kernels.coded import Coded
from msamp._kernels.seeds import Seeds
from msamp._tensor import scaling
from msamp._tensor.meta import ScalingMeta

_seeds = Seeds()


class ScalingTensor:
    """Stored values and their `ScalingMeta`. It is storage, and takes no part in autograd.

    Args:
        value: The stored values: uint8 codes for the low-bit formats. They are shared, not copied.
        meta: Their scale. With blocks, these run over `value` in row-major order.
        shape: That of the real values, if it is not `value`'s: "e2m1" has two codes in a byte.
    """

    __module__ = "msamp"  # Saved files name the public path.

    _shape: tuple[int, ...] | None = None

    def __init__(
        self, value: Tensor, meta: ScalingMeta, *, shape: Sequence[int] | None = None
    ) -> None:
        if not isinstance(value, Tensor) or not isinstance(meta, ScalingMeta):
            raise TypeError(
                "ScalingTensor expects a tensor and a ScalingMeta, but got "
                f"{type(value).__name__} and {type(meta).__name__}"
            )
        dtype = Dtypes.get_dtype_from_qtype(meta.qtype)
        if value.dtype != dtype:
            raise TypeError(f"{meta.qtype} is stored as {dtype}, but got {value.dtype}")
        format, given = (
            FORMATS.get(meta.qtype.value),
            torch.Size(value.shape if shape is None else shape),
        )
        if format and format.code_bits < 8:
            fits, self._shape = value.numel() == code_bytes(given.numel(), format), tuple(given)
        else:
            fits = given == value.shape
        if not fits:
            raise ValueError(
                f"{meta.qtype} stored as {tuple(value.shape)} cannot have shape={tuple(given)}"
            )
        scales = block_count(given.numel(), meta.block_size)
        if meta.scale_inv.numel() != scales:
            raise ValueError(
                f"{given.numel()} values with block_size={meta.block_size} need {scales} scales, "
                f"but got {meta.scale_inv.numel()}"
            )
        meta._move(value.device)
        self.value = value
        self.meta = meta

    @property
    def qtype(self) -> QType:
        return self.meta.qtype

    @property
    def shape(self) -> torch.Size:
        return self.value.shape if self._shape is None else torch.Size(self._shape)

    @property
    def device(self) -> torch.device:
        return self.value.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the stored values: uint8 for codes."""
        return self.value.dtype

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-dimensional ScalingTensor has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Whatever its length.

    def is_floating_point(self) -> bool:
        """False, as in MS-AMP: its stored values must not be cast."""
        return False

    def t(self) -> "ScalingTensor":
        """Return the transpose, which shares the stored values and the scale."""
        if self.meta.block_size is not None:
            raise ValueError(
                "t() expects one scale, since blocks run along the rows: use float().t()"
            )
        return ScalingTensor(self.value.t(), self.meta)

    def contiguous(self) -> "ScalingTensor":
        if self.value.is_contiguous():
            return self
        return ScalingTensor(self.value.contiguous(), self.meta.clone(), shape=self._shape)

    def zero_(self) -> "ScalingTensor":
        """Make every value zero, also after an overflow."""
        self.value.zero_()
        self.meta.scale_inv.nan_to_num_(1.0, 1.0, 1.0)
        self.meta.amax[0] = 0
        return self

    def max(self) -> Tensor:
        return self.dequantize().max()

    def min(self) -> Tensor:
        return self.dequantize().min()

    def dequantize(self, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """Return the real values, in `out` if it is given. The default dtype is float32."""
        if out is None:
            out = torch.empty(self.shape, dtype=dtype or torch.float32, device=self.device)
        if not out.is_floating_point():
            raise TypeError(f"dequantize expects a floating dtype, but got {out.dtype}")
        if (out.shape, out.dtype, out.device) != (self.shape, dtype or out.dtype, self.device):
            raise ValueError(
                f"dequantize expects out to be {dtype or out.dtype} of shape {tuple(self.shape)} "
                f"on {self.device}, but got {out.dtype} of shape {tuple(out.shape)} on {out.device}"
            )
        with torch.no_grad():
            if self.qtype.value not in FORMATS:
                out.copy_(self.value.float() * self.meta.scale_inv.reshape(()))
            elif out.is_contiguous() and out.dtype in FLOAT_DTYPES:
                codec.decode(self._coded(), out.view(-1))
                torch.autograd.graph.increment_version(out)
            else:
                out.copy_(codec.decoded(self._coded(), numel=self.numel()).view(self.shape))
        return out

    def cast(self, qtype: QType) -> "ScalingTensor":
        """Return these values stored as `qtype`, as `msamp.cast` gives them."""
        other = cast(self.dequantize(), qtype)
        other.meta.group = self.meta.group
        return other

    def mul_(self, number: Tensor | float) -> "ScalingTensor":
        """Multiply by a number. Only the scale changes, so no value is rounded again.

        E2M1's scales are bfloat16, so there the factor can be off by 0.4%.
        """
        number = _one_number("mul_", number)
        self.meta.scale_inv *= self._for_scales(number)
        self.meta.amax *= _magnitude(number)
        return self

    def div_(self, number: Tensor | float) -> "ScalingTensor":
        """Divide by a number. Only the scale changes, as in `mul_`."""
        number = _one_number("div_", number)
        self.meta.scale_inv /= self._for_scales(number)
        self.meta.amax /= _magnitude(number)
        return self

    def _for_scales(self, number: Tensor | float) -> Tensor | float:
        """A scale's sign marks a rotated block, so in that format the codes take the number's."""
        if self.qtype is not QType.kint8_rotated:
            return number
        self.value.view(torch.int8).mul_(1 - 2 * (number < 0))
        return _magnitude(number)

    def clone(self) -> "ScalingTensor":
        return ScalingTensor(self.value.clone(), self.meta.clone(), shape=self._shape)

    def to(self, device: torch.device | str | int | torch.dtype, non_blocking: bool = False) -> Any:
        """Return these values on `device`: this same object if they are there.

        Given a floating dtype instead, return them as a plain tensor, as `dequantize` does.
        """
        if isinstance(device, torch.dtype):
            return self.dequantize(device)
        if isinstance(device, QType):
            raise TypeError(f"to() expects a device or a dtype, but got {device}: use cast()")
        value = self.value.to(device, non_blocking=non_blocking)
        if value is self.value:
            return self
        return ScalingTensor(value, self.meta._to(value.device, non_blocking), shape=self._shape)

    def has_inf_or_nan(self) -> bool:
        """Return whether any real value is inf or NaN. On a GPU this waits for the device."""
        return not codec.amax(self.dequantize()).isfinite()

    def half(self) -> Tensor:
        return self.dequantize(torch.float16)

    def bfloat16(self) -> Tensor:
        return self.dequantize(torch.bfloat16)

    def float(self) -> Tensor:
        return self.dequantize(torch.float32)

    def _coded(self) -> Coded:
        codes, scales = self.value.contiguous().view(-1), self.meta.scale_inv.contiguous().view(-1)
        return Coded(codes, scales, FORMATS[self.qtype.value], self.meta.block_size)

    def __repr__(self) -> str:
        shape, block_size = tuple(self.shape), self.meta.block_size
        return f"ScalingTensor({self.qtype}, {shape=}, {block_size=})"


def quantize(
    x: Tensor, recipe: Recipe = Recipe(), *, out: ScalingTensor | None = None
) -> ScalingTensor:
    """Round `x` to `recipe.format`, as the collectives do.

    `out`, an earlier result for the same shape and recipe, is overwritten and returned.
    """
    check_recipe(recipe)
    refuse_feedback("quantize", recipe)
    if recipe.format == INT2.name:
        raise ValueError('quantize cannot take "int2", which is for gradients on the wire')
    real = _flat_real("quantize", x)
    qtype = QType(recipe.format)
    if out is None:
        codes, scales, *_ = codec.empty(
            len(real), FORMATS[recipe.format], recipe.block_size, x.device
        )
        scales = scales.view(()) if recipe.block_size is None else scales
        meta = ScalingMeta(qtype, scale_inv=scales, block_size=recipe.block_size)
        packed = FORMATS[recipe.format].code_bits < 8
        out = ScalingTensor(codes if packed else codes.view(x.shape), meta, shape=x.shape)
    elif not (
        isinstance(out, ScalingTensor)
        and (out.shape, out.qtype, out.meta.block_size) == (x.shape, qtype, recipe.block_size)
        and out.value.is_contiguous()
        and out.meta.scale_inv.is_contiguous()
    ):
        raise ValueError(
            f"quantize expects out to be a contiguous ScalingTensor({qtype}, "
            f"shape={tuple(x.shape)}, block_size={recipe.block_size}), but got {out!r}"
        )
    codec.encode(real, out._coded(), seed=_seeds.next(recipe))
    return out


def cast(
    x: Tensor, qtype: QType, meta: ScalingMeta | None = None, sync: bool = False
) -> ScalingTensor:
    """Store `x` as `qtype` under one power-of-two scale. inf or NaN makes the scale NaN.

    Args:
        meta: Gets `x`'s amax in its history, and the new scale, which fits the whole window. The
            result has a copy, so a later cast with the same `meta` leaves it as it is.
        sync: Take the largest amax in `meta.group`, so that its ranks get the same scale.
    """
    refuse_block_format("cast", qtype, "it has one scale, so use msamp.quantize")
    real = _flat_real("cast", x)
    if meta is None:  # Made on the device: a copy from the host would wait for it.
        meta = ScalingMeta(qtype, scale_inv=x.new_ones((), dtype=torch.float32))
    if meta.qtype != qtype or meta.block_size is not None:
        raise ValueError(f"cast expects a meta for {qtype} without blocks, but got {meta!r}")
    meta._move(x.device)
    meta.amax = torch.cat([codec.amax(real).view(1), meta.amax[:-1]])
    if sync and dist.is_initialized():
        # MAX may drop NaN, but it keeps inf.
        meta.amax = meta.amax.nan_to_num(nan=torch.inf, posinf=torch.inf)
        dist.all_reduce(meta.amax, dist.ReduceOp.MAX, meta.group)
    # An overflow spoils its own cast, and not the ones that follow it in the window.
    amax = torch.maximum(meta.amax[0], meta.amax.nan_to_num(nan=0.0, posinf=0.0).max())
    meta.scale_inv = scaling.power_of_two_scale(amax, qtype)
    value = torch.empty(x.shape, dtype=Dtypes.get_dtype_from_qtype(qtype), device=x.device)
    scaling.store(real, meta.scale_inv, qtype, value.view(-1))
    return ScalingTensor(value, meta.clone())


def _flat_real(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES or x.layout != torch.strided:
        got = f"{x.dtype} ({x.layout})" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"{name} expects a dense float32, bfloat16 or float16 tensor, but got {got}"
        )
    return x.detach().resolve_neg().contiguous().view(-1)


def _magnitude(number: Tensor | float) -> Tensor | float:
    return number.abs() if isinstance(number, Tensor) else abs(number)


def _one_number(name: str, number: Tensor | float) -> Tensor | float:
    if isinstance(number, Tensor) and number.numel() == 1:
        return number.reshape(())
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} expects a number or a tensor of one, but got {number!r}")
    return number


torch.serialization.add_safe_globals([ScalingMeta, ScalingTensor])
