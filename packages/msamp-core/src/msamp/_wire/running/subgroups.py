"""The groups that the engine makes of some of a user's group's ranks. Only those ranks call."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from msamp._wire.running import torch_groups


def can_subdivide(group: ProcessGroup, device: torch.device) -> bool:
    """Return whether torch can make more groups like this one. MPI would need every rank."""
    is_torchs = type(group) is ProcessGroup and group in c10d._world.pg_map
    return is_torchs and torch_groups.backend_name(group, device) != "mpi"


def make(
    group: ProcessGroup, device: torch.device, name: str, ranks: Sequence[int], place: int
) -> ProcessGroup:
    """Return a group with `group`'s back end, options and time-out, made as torch makes its own.

    So it has torch's health check and flight recorder, and torch aborts it together with the
    others. This is the function behind `new_group`, which needs every rank of the job, or else
    names a group by a count that its members may not share. So does `split_group`.
    """
    global_ranks = dist.get_process_group_ranks(group)
    members = [global_ranks[rank] for rank in ranks]
    backend = dist.BackendConfig(dist.get_backend_config(group)).device_backend_map[device.type]  # type: ignore[arg-type]
    on_gpu_links = device.type != "cpu" and not torch_groups.goes_through_the_host(group, device)
    with _without_splitting():
        made: Any = c10d._new_process_group_helper(
            len(members),
            place,
            members,
            backend,
            group.get_group_store(),
            name,  # type: ignore[arg-type]
            _options_like(group, device) if on_gpu_links else None,
            torch_groups.timeout_of(group, device),
            device_id=device if on_gpu_links else None,
            group_desc="msamp",
        )[0]
    c10d._world.pg_group_ranks[made] = {rank: index for index, rank in enumerate(members)}
    return made  # type: ignore[no-any-return]


def twin(group: ProcessGroup, device: torch.device, name: str) -> ProcessGroup:
    """Return a Gloo group of the same ranks that torch does not list, so any thread may make it."""
    store = dist.PrefixStore(f"{name}/", group.get_group_store())
    rank, size, kind = group.rank(), group.size(), ProcessGroup.BackendType.GLOO
    backend = c10d.ProcessGroupGloo(store, rank, size, torch_groups.timeout_of(group, device))
    made = ProcessGroup(store, rank, size)
    made._set_default_backend(kind)
    made._register_backend(device, kind, backend)
    return made


def end(groups: Sequence[ProcessGroup], device: torch.device, aborted: bool) -> None:
    """End those that torch has not ended along with its default group."""
    listed = [group for group in groups if group in c10d._world.pg_map]
    if aborted:
        torch_groups.abort_together(listed, device)
    for group in listed:
        dist.destroy_process_group(group)


def _options_like(group: ProcessGroup, device: torch.device) -> Any:
    options: Any = getattr(torch_groups.backend_of(group, device), "options", None)
    if not hasattr(options, "split_from"):  # Only NCCL's reach a new group.
        return None
    options = copy.copy(options)
    options.split_from = None
    if network := options.config.net_name:  # Some versions of NCCL free it, so each needs its own.
        options.config.net_name = network
    return options


@contextlib.contextmanager
def _without_splitting() -> Iterator[None]:
    """torch splits a default group that has a device, for which all of its ranks must call."""
    world = c10d._get_default_group()
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device
