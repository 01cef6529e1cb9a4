"""The matmuls of a linear layer, as torch operations that `torch.compile` can fuse.

A weight is [out, in], of any strides.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, FP8_FORMATS, QType
from msamp._kernels import blocks, codec
from msamp._tensor.scaling import power_of_two_scale
from msamp.nn._coded_weight import CodedWeight, values_of

_ALIGNMENT = 16  # FP8 matmuls on a GPU take only multiples of this.

Scaled = tuple[Tensor, Tensor]
"""An FP8 matrix, padded with zeros to `_ALIGNMENT` both ways, and its scale or scales."""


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
    """Each row of the input has a scale of its own, so that no token's output depends on another.

    The input is saved as FP8. The weight is rounded again in backward, which costs no memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        x8 = _by_rows(x, "e4m3")
        ctx.save_for_backward(weight, *(x8 if ctx.needs_input_grad[1] else ()))
        ctx.x_dtype = x.dtype
        codes, scale = _weight_to_fp8(values_of(weight))
        product = _product(x8, codes.t(), weight.shape[0], dtype) * scale
        output = product if bias is None else product + bias
        # Compiled by torch 2.11, a forward that ends in a cast to the same dtype gets no gradient.
        return output if output.dtype == dtype else output.to(dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        inputs, grad_x, grad_weight = weight.shape[1], None, None
        if ctx.needs_input_grad[0]:
            codes, scale = _weight_to_fp8(values_of(weight, grad))
            product = _product(_by_rows(grad, "e5m2"), codes, inputs, ctx.x_dtype)
            grad_x = (product * scale).to(ctx.x_dtype)
        if ctx.needs_input_grad[1]:
            codes, scales = (
                saved  # This sum runs over the input's rows, so `grad` takes their scales.
            )
            grad8 = _by_rows((grad * scales).t(), "e5m2")
            grad_weight = _product(grad8, codes, inputs, weight.dtype).to(weight.dtype)
        total = grad.sum(dim=0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, total, None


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
            grad @ values_of(weight, grad).to(grad.dtype) if ctx.needs_input_grad[0] else None,
            (grad.t() @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None,
            grad.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def _by_rows(matrix: Tensor, format: str) -> Scaled:
    """Round under a scale for each row. inf or NaN makes that NaN, and so its row of a product."""
    amax = matrix.abs().amax(dim=1, keepdim=True).float()
    scales = blocks.scale_for(amax, FP8_FORMATS[format])
    return _padded(matrix / scales, format), scales


def _weight_to_fp8(values: Tensor) -> Scaled:
    """One power-of-two scale serves both directions, and keeps a gathered weight's codes."""
    scale = power_of_two_scale(codec.amax(values), QType.kfloat8_e4m3)
    return _padded(values.float() / scale, "e4m3"), scale


def _padded(scaled: Tensor, format: str) -> Tensor:
    rows, columns = scaled.shape
    padded = F.pad(scaled, (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT))
    return padded.to(FP8_FORMATS[format].dtype)


def _product(left: Scaled, right: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Return a float32 product, which is precise enough for `dtype`.

    The scales are applied outside the matmul: not every GPU takes them by row in every format.
    """
    codes, scales = left
    one = scales.new_ones(())
    # A GPU wants the left matrix by rows and the right one by columns.
    by_rows, by_columns = codes.contiguous(), right.t().contiguous().t()
    wide = dtype if dtype == torch.bfloat16 else torch.float32  # float16 could overflow.
    autocasts = _autocast_dtype(codes) is not None  # On a CPU, that would reach inside the matmul.
    with torch.autocast(codes.device.type, enabled=False) if autocasts else nullcontext():
        product = torch._scaled_mm(by_rows, by_columns, one, one, out_dtype=wide)
    return product[: len(scales), :columns] * scales


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None
