"""What MS-AMP patches into torch when it is imported. Here that takes an explicit call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, QType
from msamp._tensor import ScalingTensor, cast


class TorchOverider:
    """The spelling is MS-AMP's."""

    @staticmethod
    def override() -> None:
        """Add `Tensor.cast` and `Tensor.qtype`, and let some functions take a `ScalingTensor`.

        They are `zeros_like`, `ones_like`, `is_floating_point` and `GradScaler`'s unscaling. None
        of torch's own attributes is replaced.
        """
        Tensor.cast = cast  # type: ignore[attr-defined]
        Tensor.qtype = property(_qtype)  # type: ignore[attr-defined]
        ScalingTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]


def _qtype(tensor: Tensor) -> QType:
    if tensor.dtype not in FLOAT_DTYPES:
        raise AttributeError(f"a tensor of {tensor.dtype} has no qtype")
    return QType(str(tensor.dtype).removeprefix("torch."))


def _torch_function(
    cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if function in (torch.zeros_like, torch.ones_like):
        like = args[0].value.new_empty(()).expand(args[0].shape)
        return function(like, *args[1:], **kwargs or {})
    if function is torch.is_floating_point:
        return args[0].is_floating_point()
    if function is torch._amp_foreach_non_finite_check_and_unscale_:
        return _unscale(*args, **kwargs or {})
    return NotImplemented


def _unscale(
    gradients: Sequence[Tensor | ScalingTensor], found_inf: Tensor, inv_scale: Tensor
) -> None:
    for gradient in gradients:
        values = gradient.float() if isinstance(gradient, ScalingTensor) else gradient
        torch._amp_foreach_non_finite_check_and_unscale_([values], found_inf, inv_scale)
        if isinstance(gradient, ScalingTensor):
            gradient.mul_(inv_scale.reshape(()))
