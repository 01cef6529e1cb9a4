"""The state of an island's optimizers, which differs from that of the other islands."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from msamp._local import replicas
from msamp.optim import _shards


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors_of(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A low-bit second moment comes before the first, which is stored relative to it."""
    return {
        name: _shards.unwrapped(value)
        for name, value in sorted(state.items(), reverse=True)
        if isinstance(value, Tensor)
    }


def clear_what_is_not_finite(optimizers: Iterable[Any], model: nn.Module) -> None:
    """In the gradients too, which a second optimizer may not have used yet."""
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    gradients = [_shards.local(p.grad) for p in model.parameters() if p.grad is not None]
    for tensor in gradients + [tensor for state in states for tensor in tensors_of(state).values()]:
        if tensor.is_floating_point():
            tensor.nan_to_num_(0.0, 0.0, 0.0)


def copy_the_first(
    optimizers: Iterable[Any], model: nn.Module, group: ProcessGroup, device: torch.device
) -> None:
    """Give all ranks the states of the group's first. One that some rank lacks starts anew.

    Of two optimizers of a parameter, the later has replaced the earlier.
    """
    holders = {p: optimizer for optimizer in optimizers for p in optimizer.state}
    states: dict[Any, Any] = {
        p: holders[p].state[p] if p in holders else {} for p in model.parameters()
    }
    on_all = torch.tensor([bool(state) for state in states.values()], device=device).int()
    dist.all_reduce(on_all, dist.ReduceOp.MIN, group)
    for (parameter, state), is_on_all in zip(states.items(), on_all.tolist(), strict=True):
        if not is_on_all and state:
            del holders[parameter].state[parameter]
        for tensor in tensors_of(state).values() if is_on_all else ():
            # A low-bit moment is rounded as it is written, so every rank has to write.
            replicas.copy_the_first([values := tensor.clone()], group, device)
            tensor.copy_(values)
