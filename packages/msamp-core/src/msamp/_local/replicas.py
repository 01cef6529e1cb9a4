"""Making what ranks hold of a model equal, and sending only what differs."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._wire import calls, gate
from msamp._wire.fingerprint import fingerprint

KIND = "local_steps_sync"
_EXACT = gate.Exact(reason="making replicas equal")


def copy_the_first(tensors: Sequence[Tensor], group: ProcessGroup, device: torch.device) -> None:
    """Give all ranks the tensors of the group's first."""
    for tensor in _differing(tensors, group, device):
        own = tensor.to(device)
        calls.broadcast(_call(group), [own], 0)
        tensor.copy_(own)


def average(tensors: Sequence[Tensor], group: ProcessGroup, device: torch.device) -> None:
    """Give all ranks the mean of those whose tensor is finite. Of counts, they get the largest."""
    for tensor in _differing(tensors, group, device):
        if not tensor.is_floating_point():
            calls.all_reduce(_call(group), [own := tensor.to(device)], dist.ReduceOp.MAX)
            tensor.copy_(own)
            continue
        own = tensor.to(device, torch.float64, copy=True)
        finite = own.isfinite().all().double()
        calls.all_reduce(
            _call(group), [own.masked_fill_(finite == 0, 0), finite], dist.ReduceOp.SUM
        )
        tensor.copy_(own / finite)


def fingerprints(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack([fingerprint([each, each.flatten()[1::2]]).to(device) for each in tensors])


def _differing(
    tensors: Sequence[Tensor], group: ProcessGroup, device: torch.device
) -> list[Tensor]:
    if not tensors:
        return []
    own = fingerprints(tensors, device)
    dist.all_reduce(bounds := torch.stack([own, ~own]), dist.ReduceOp.MAX, group)
    differs = (bounds[0] != ~bounds[1]).tolist()
    return [tensor for tensor, does in zip(tensors, differs, strict=True) if does]


def _call(group: ProcessGroup) -> calls.Call:
    return calls.Call("local_steps", group, _EXACT, KIND)
