"""The matmuls of a linear layer, as torch operations that `torch.compile` can fuse.

A weight is [out, in], of any strides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, FORMATS, QType
from msamp._kernels import codec
from msamp._tensor.scaling import power_of_two_scale
from msamp.nn._coded_weight import CodedWeight, values_of

_ALIGNMENT = 16  # FP8 matmuls on a GPU take only multiples of this.

Scaled = tuple[Tensor, Tensor]
"""An FP8 matrix, padded with zeros to `_ALIGNMENT` both ways, and its one scale."""


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with E4M3 inputs and weights, and E5M2 output gradients."""
    if x.dtype not in FLOAT_DTYPES or weight.dtype not in FLOAT_DTYPES:
        raise TypeError(
            "FP8 matmuls expect a float32, bfloat16 or float16 input and weight, but got "
            f"{x.dtype} and {weight.dtype}"
        )
    if x.shape[-1:] != weight.shape[1:]:  # The padding could hide it.
        raise ValueError(
            f"this layer expects {weight.shape[1]} features, but got shape {tuple(x.shape)}"
        )
    if not x.numel() or not weight.numel():
        return plain_linear(x, weight, bias)
    dtype = _autocast_dtype(x) or x.dtype
    rows: Tensor = _Fp8Matmul.apply(x.reshape(-1, x.shape[-1]), weight, bias, dtype)
    return rows.reshape(*x.shape[:-1], weight.shape[0])


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the input's dtype, or autocast's, whatever the weight is stored in."""
    coded = isinstance(weight, CodedWeight)
    if not x.is_floating_point() or (_autocast_dtype(x) and not coded):
        return F.linear(x, weight, bias)
    x = x.to(_autocast_dtype(x) or x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    if x.dtype == weight.dtype and not coded:
        return F.linear(x, weight, bias)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    output: Tensor = _CastingMatmul.apply(rows, weight, bias)
    return output.reshape(*x.shape[:-1], weight.shape[0])


class _Fp8Matmul(torch.autograd.Function):
    """Computes fp8(x - mean) @ fp8(weight) + (mean @ weight + bias), with the mean of x's rows.

    What all rows share would otherwise use up mantissa bits, and would turn the weight's rounding
    error into one shift of every output. As a single row it costs little to multiply exactly.

    The input is saved as FP8. The weight is rounded again in backward, which costs no memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        mean = x.mean(dim=0, dtype=torch.float32)
        x8 = _to_fp8(x - mean, QType.kfloat8_e4m3)
        ctx.save_for_backward(weight, *((*x8, mean) if ctx.needs_input_grad[1] else ()))
        ctx.x_dtype = x.dtype
        values = values_of(weight)
        weight8 = _to_fp8(values, QType.kfloat8_e4m3)
        shift = (values * mean).sum(dim=1)  # Not a matmul, which autocast would round.
        product = _product(x8, _transposed(weight8), x.shape[0], weight.shape[0], dtype)
        return product + (shift if bias is None else shift + bias).to(dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        outputs, inputs = weight.shape
        grad8 = _to_fp8(grad, QType.kfloat8_e5m2)
        total = grad.sum(dim=0, dtype=torch.float32)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            weight8 = _to_fp8(values_of(weight), QType.kfloat8_e4m3)
            grad_x = _product(grad8, weight8, grad.shape[0], inputs, ctx.x_dtype)
        if ctx.needs_input_grad[1]:
            codes, scale, mean = saved
            product = _product(_transposed(grad8), (codes, scale), outputs, inputs, weight.dtype)
            grad_weight = torch.addcmul(product, total[:, None], mean).to(weight.dtype)
        return grad_x, grad_weight, total if ctx.needs_input_grad[2] else None, None


class _CastingMatmul(torch.autograd.Function):
    """Saves the weight as it is stored. Autograd would keep a wider copy of it until backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, values_of(weight).to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None,
            (grad.t() @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None,
            grad.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def _to_fp8(matrix: Tensor, qtype: QType) -> Scaled:
    """Round under one scale. inf or NaN makes the scale NaN, and with it the whole product."""
    scale = power_of_two_scale(codec.amax(matrix), qtype)
    rows, columns = matrix.shape
    padded = F.pad(matrix.float() / scale, (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT))
    return padded.to(FORMATS[qtype.value].dtype), scale


def _transposed(matrix: Scaled) -> Scaled:
    return matrix[0].t(), matrix[1]


def _product(left: Scaled, right: Scaled, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    # A GPU wants the left matrix by rows and the right one by columns.
    by_rows, by_columns = left[0].contiguous(), right[0].t().contiguous().t()
    product = torch._scaled_mm(by_rows, by_columns, left[1], right[1], out_dtype=dtype)
    return product[:rows, :columns]


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None
