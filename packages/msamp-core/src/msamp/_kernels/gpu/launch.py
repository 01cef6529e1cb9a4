"""Starting a kernel, and the form in which tensors and seeds reach it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

TILE = 2048
"""How many values a program takes: 16 for each thread, which makes 128-bit loads of FP8 codes."""

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """Queue `kernel` on the current stream of `device`."""
    # The interpreter computes with NumPy, which would warn of every inf and NaN.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[(programs,)](**arguments, **OPTIONS)


def upload(array: Any, device: torch.device) -> Tensor:
    """From pinned memory, or the host would wait for the stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def memory(tensor: Tensor | None) -> Tensor | None:
    """Pass bfloat16 as int16: the kernels convert it themselves, since the interpreter cannot."""
    return (
        tensor.view(torch.int16)
        if tensor is not None and tensor.dtype == torch.bfloat16
        else tensor
    )


def signed(seed: int) -> int:
    """Return a seed's bits as an int32, so that one compiled kernel serves every seed."""
    return (seed ^ 0x80000000) - 0x80000000
