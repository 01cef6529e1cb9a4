"""Gradient clipping for a mix of dtypes."""

from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with the norms of 16-bit gradients taken in float32."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norms = [
        torch.linalg.vector_norm(
            p.grad, float(norm_type), dtype=torch.promote_types(p.grad.dtype, torch.float32)
        )
        for p in parameters
        if p.grad is not None and p.grad.numel()
    ]
    total: Tensor = torch.nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite, foreach)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total
