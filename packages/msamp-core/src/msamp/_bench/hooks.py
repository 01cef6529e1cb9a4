"""torch's own communication hooks, which a user would try instead of ours."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future


def bf16(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """DDP refuses this hook on Gloo by its name alone."""
    return default_hooks.bf16_compress_hook(group, bucket)


def power_sgd(rank: int) -> tuple[Any, Any]:
    """Return a state and a hook. It compresses from the third step on, the earliest that it can."""
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
    return state, _power_sgd_hook


def _power_sgd_hook(state: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    if bucket.buffer().is_cpu:
        # Its callbacks start collectives, which Gloo would mix up with the next bucket's.
        future.wait()
    return future
