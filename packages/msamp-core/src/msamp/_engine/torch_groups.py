"""The engine's uses of the private names of torch's process groups."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

CAN_SUBDIVIDE = ("gloo", "nccl")


def backend_name(group: ProcessGroup, device: torch.device) -> str:
    """Return the name of what serves `device`. `dist.get_backend` may say "cuda:gloo"."""
    try:
        return group._get_backend(device).name().lower()
    except RuntimeError:  # A group that is written in Python has no back ends.
        return group.name().lower()


def global_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """A group that torch.distributed has not made knows only its own numbers."""
    return tuple(c10d._world.pg_group_ranks.get(group) or range(group.size()))


def timeout_of(group: ProcessGroup, device: torch.device) -> timedelta:
    return _backend(group, device).options._timeout  # type: ignore[no-any-return]


def set_timeout(group: ProcessGroup, device: torch.device, timeout: timedelta) -> None:
    _backend(group, device)._set_default_timeout(timeout)


def subgroup(
    group: ProcessGroup, device: torch.device, name: str, ranks: Sequence[int], place: int
) -> ProcessGroup:
    """Return a new group of those of `group`'s ranks, with its back end and time-out.

    Only they call this. `dist.new_group` needs all ranks of the job, or else that its members know
    equally many groups, and it would change that number for the user's own calls.
    """
    store = dist.PrefixStore(f"{name}/", group.get_group_store())
    parent, size = _backend(group, device), len(ranks)
    known = parent.options.global_ranks_in_group or range(group.size())
    if backend_name(group, device) == "nccl":
        kind, options = ProcessGroup.BackendType.NCCL, c10d.ProcessGroupNCCL.Options(True)
    else:
        kind, options = ProcessGroup.BackendType.GLOO, c10d.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._threads = parent.options._devices, 2
    options._timeout = parent.options._timeout
    options.global_ranks_in_group = [known[rank] for rank in ranks]
    options.group_name = c10d.GroupName(name) if hasattr(c10d, "GroupName") else name  # type: ignore[assignment]
    made = ProcessGroup(store, place, size)
    made._set_default_backend(kind)
    made._register_backend(
        torch.device(device.type), kind, type(parent)(store, place, size, options)
    )
    made._set_group_name(options.group_name)
    made._set_group_desc("msamp")
    return made


def when_ended(group: ProcessGroup, end: Callable[[bool], None]) -> None:
    """Call `end(aborted)` once `group` is destroyed, aborted or freed, or else at exit.

    torch has no hook for that. But it lets go of the group's store in the first two cases. Only
    the first is orderly: after a crash, a shutdown could wait for ranks that wait for this one.
    """
    owners: list[object] = [group]
    if group in c10d._world.pg_map:
        owners.append(c10d._world.pg_map[group][1])
    ends = [end]

    def notice() -> None:
        for finalizer in finalizers:
            finalizer.detach()
        if ends:
            ends.pop()(not is_called_by("destroy_process_group"))

    finalizers = [weakref.finalize(owner, notice) for owner in owners]


def hang_up(group: ProcessGroup, device: torch.device, unused_tag: int) -> None:
    """Close the group's connections, so that ranks who wait for this one raise at once."""
    if backend_name(group, device) != "gloo":
        group.abort()
        return
    # Gloo has no call for that, but does it when a receive times out.
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            never_sent = _backend(group, device).recv(
                [torch.empty(1, device="cpu")], peer, unused_tag
            )
            never_sent.wait(timedelta(milliseconds=1))


def refuse_coalescing(name: str) -> None:
    """NCCL holds back all of a thread's transfers while any of its groups is coalescing."""
    if c10d._world.pg_coalesce_state:
        raise RuntimeError(
            f"{name} cannot run inside a _coalescing_manager, which would hold back the transfers "
            "that its kernels wait for. Call it outside, or coalesce on an FP8Group"
        )


def batches_sends(group: ProcessGroup, device: torch.device) -> bool:
    """Return whether the back end relies on `batch_isend_irecv` to avoid a deadlock."""
    return bool(group._get_backend(device).supports_coalescing)


def is_called_by(function: str) -> bool:
    """Return whether a function of torch.distributed with that name is on the stack."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals is vars(c10d)):
        frame = frame.f_back
    return frame is not None


def _backend(group: ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
