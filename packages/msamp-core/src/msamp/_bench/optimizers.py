"""The optimizer steps that `msamp bench` compares."""

from collections.abc import Callable

import torch

from msamp.optim import LBAdamW


def contenders(
    numel: int, device: torch.device, exp_avg_sq_dtype: torch.dtype = torch.float16
) -> dict[str, Callable[[], object]]:
    """Return one step of fused AdamW and one of LBAdamW, each on its own float32 parameter."""
    generator = torch.Generator(device).manual_seed(0)
    values, gradient = (torch.randn(numel, generator=generator, device=device) for _ in range(2))
    stock, low_bit = torch.nn.Parameter(values), torch.nn.Parameter(values.clone())
    stock.grad, low_bit.grad = gradient, gradient.clone()
    ours = LBAdamW([low_bit], exp_avg_sq_dtype=exp_avg_sq_dtype)
    return {"stock": torch.optim.AdamW([stock], fused=True).step, "msamp": ours.step}
