"""`FP8Linear`, and its choice of matmul."""

import abc
import functools
import logging
from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from msamp._formats import FLOAT_DTYPES
from msamp.nn._matmul import fp8_linear, plain_linear

Gemm = bool | Literal["auto"]

_Function = TypeVar("_Function", bound=Callable[..., object])
_logger = logging.getLogger("msamp")


class FP8Linear(nn.Linear, metaclass=abc.ABCMeta):
    """`nn.Linear` with FP8 matmuls. Its weight and bias are ordinary parameters.

    The output has the input's dtype, or autocast's, whatever the weight is stored in.

    Args:
        gemm: "auto": FP8 matmuls where the device has them, and the ordinary one elsewhere. True:
            FP8 arithmetic on any device. False: never.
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
    ) -> None:
        check_gemm(gemm)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.gemm = gemm

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.gemm)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemm={self.gemm!r}"


class CastingLinear(nn.Linear):
    """An output head whose weight is stored in another dtype than its input. It never uses FP8."""

    def forward(self, input: Tensor) -> Tensor:
        return plain_linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gemm: Gemm) -> Tensor:
    """Apply an [out, in] weight with the matmul that `gemm` asks for."""
    if gemm == "auto":
        gemm = x.dtype in FLOAT_DTYPES and _auto_uses_fp8(x.device)
    return fp8_linear(x, weight, bias) if gemm else plain_linear(x, weight, bias)


def uses_fp8_matmul(gemm: Gemm, device: torch.device) -> bool:
    """Return whether `gemm` means FP8 matmuls on `device`."""
    return _has_fp8_matmuls(device) if gemm == "auto" else gemm


def check_gemm(gemm: object) -> None:
    """Raise unless `gemm` is "auto", True or False."""
    if not isinstance(gemm, bool) and gemm != "auto":
        raise ValueError(f'gemm must be "auto", True or False, but got {gemm!r}')


def runs_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler with msamp."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_compiling
def _auto_uses_fp8(device: torch.device) -> bool:
    return _has_fp8_matmuls(device)


@functools.cache
def _has_fp8_matmuls(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    has_them = nvidia and torch.cuda.get_device_capability(device) >= (8, 9)
    choice = "FP8 matmuls" if has_them else "the ordinary matmul, since it has no FP8 matmuls"
    _logger.info("on %s, FP8Linear uses %s", device, choice)
    return has_them
