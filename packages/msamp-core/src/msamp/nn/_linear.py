"""`FP8Linear`, and its choice of matmul."""

import abc
from typing import Any, Literal

import torch
from torch import Tensor, nn

from msamp._formats import FLOAT_DTYPES, FORMATS, Dtypes, QType
from msamp.nn import _auto
from msamp.nn._matmul import fp8_linear, plain_linear

Gemm = bool | Literal["auto"]


class FP8Linear(nn.Linear, metaclass=abc.ABCMeta):
    """`nn.Linear` with FP8 matmuls. Its weight and bias are ordinary parameters.

    The output has the input's dtype, or autocast's, whatever the weight is stored in.

    Args:
        gemm: "auto": FP8 matmuls in train mode under `torch.compile`, where the device has them,
            and otherwise the ordinary one. True: FP8 arithmetic always. False: never.
        use_bias: MS-AMP's name for `bias`.
        weight_qtype: Store the weight as `Dtypes.kbfloat16`, `kfloat16` or `kfloat32`.
    """

    __module__ = "msamp.nn"  # Saved files name the public path.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gemm: Gemm = "auto",
        use_bias: bool = True,
        weight_qtype: QType | None = None,
    ) -> None:
        check_gemm(gemm)
        if isinstance(device, QType):
            raise TypeError(
                f"FP8Linear's fourth argument is the device: pass weight_qtype={device}"
            )
        stored = weight_dtype(weight_qtype)
        super().__init__(in_features, out_features, bias and use_bias, device, dtype)
        self.weight.data = self.weight.data.to(stored)
        self.gemm = gemm

    def forward(self, input: Tensor) -> Tensor:
        return linear(self, input, self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemm={self.gemm!r}"


class CastingLinear(nn.Linear):
    """An output head whose weight is stored in another dtype than its input. It never uses FP8.

    Pickled models name this class, so it keeps its name and module.
    """

    def forward(self, input: Tensor) -> Tensor:
        return plain_linear(input, self.weight, self.bias)


def linear(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Apply a layer's [out, in] weight with the matmul that its `gemm` asks for."""
    gemm = layer.gemm
    if gemm == "auto":
        gemm = layer.training and x.dtype in FLOAT_DTYPES and _auto.uses_fp8(layer, x.device)
    return (fp8_linear if gemm else plain_linear)(x, weight, layer.bias)


def may_use_fp8_matmul(gemm: Gemm, device: torch.device) -> bool:
    """Return whether `gemm` can mean FP8 matmuls on `device`."""
    return _auto.has_fp8_matmuls(device) if gemm == "auto" else gemm


def check_gemm(gemm: object) -> None:
    """Raise unless `gemm` is "auto", True or False."""
    if not isinstance(gemm, bool) and gemm != "auto":
        raise ValueError(f'gemm must be "auto", True or False, but got {gemm!r}')


def weight_dtype(qtype: QType | None) -> torch.dtype | None:
    """Return the dtype that a `weight_qtype` stands for."""
    if isinstance(qtype, QType) and qtype.value in FORMATS:
        raise ValueError(
            f"weight_qtype={qtype} would round the master weights. The matmul's copy is FP8 "
            "already: store them as Dtypes.kbfloat16, kfloat16 or kfloat32"
        )
    return None if qtype is None else Dtypes.get_dtype_from_qtype(qtype)
