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


def backend_name(group: ProcessGroup, device: torch.device) -> str:
    """Return the name of what serves `device`. `dist.get_backend` may say "cuda:gloo"."""
    try:
        return group._get_backend(device).name().lower()
    except RuntimeError:  # A group that is written in Python has no back ends.
        return group.name().lower()


def goes_through_the_host(group: ProcessGroup, device: torch.device) -> bool:
    """Return whether the back end copies a GPU's tensors to the host, and so never uses NVLink.

    Only Gloo does. Asking this way round is right for each name that NCCL and RCCL go by.
    """
    return backend_name(group, device) == "gloo"


def global_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """A group that torch.distributed has not made knows only its own numbers."""
    return tuple(c10d._world.pg_group_ranks.get(group) or range(group.size()))


def timeout_of(group: ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(backend_of(group, device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def set_timeout(group: ProcessGroup, device: torch.device, timeout: timedelta) -> None:
    backend = backend_of(group, device)
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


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


def hang_up(groups: Sequence[ProcessGroup], device: torch.device, unused_tag: int) -> None:
    """Close the groups' connections, so that ranks who wait for this one raise at once."""
    if backend_name(groups[0], device) != "gloo":
        abort_together(groups, device)
        return
    # Gloo has no call for that, but does it when a receive times out.
    for group in groups:
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                never_sent = backend_of(group, device).recv(
                    [torch.empty(1, device="cpu")], peer, unused_tag
                )
                never_sent.wait(timedelta(milliseconds=1))


def abort_together(groups: Sequence[ProcessGroup], device: torch.device) -> None:
    """Abort in one call of NCCL's, as torch does. One alone could wait for another's kernel."""
    with contextlib.ExitStack() as stack:
        backend: Any = backend_of(groups[0], device) if groups else None
        if hasattr(backend, "_group_start"):  # Up to torch 2.14.
            backend._group_start()
            stack.callback(backend._group_end)
        elif getattr(backend, "supports_coalescing", False):
            stack.enter_context(dist._coalescing_manager(groups[0], device))
        for group in groups:
            group.abort()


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


def backend_of(group: ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
