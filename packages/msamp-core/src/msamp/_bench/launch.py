"""Joining the launcher's group, or starting local ranks."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing


def launched_ranks() -> int | None:
    """Return the number of ranks, if a launcher such as torchrun started this process."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    return None


@contextlib.contextmanager
def joined(init_method: str = "env://") -> Iterator[torch.device]:
    """Be in the launcher's group, if there is one. Yield a GPU if each rank can have its own."""
    ranks = launched_ranks()
    device = torch.device("cpu")
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1")
    if torch.cuda.device_count() >= int(local_ranks):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if ranks is None:
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method, world_size=ranks, rank=int(os.environ["RANK"]))
    yield device
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function: Callable[..., None], ranks: int, *args: Any) -> None:
    """Call `function(device, *args)` in the launcher's group, or else on `ranks` new processes."""
    if launched_ranks():
        with joined() as device:
            function(device, *args)
        return
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        threads = max(1, torch.get_num_threads() // ranks)
        torch.multiprocessing.spawn(_local_rank, (ranks, store, threads, function, args), ranks)


def _local_rank(
    rank: int, ranks: int, store: str, threads: int, function: Callable[..., None], args: Any
) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
    )
    torch.set_num_threads(threads)
    with joined(store) as device:
        function(device, *args)


def gpu_of(rank: int, ranks: int) -> torch.device:
    """Select a GPU for one of this host's ranks. Call it before the process first uses NCCL.

    Where there are too few, ranks share one. NCCL allows that if it takes them for separate hosts.
    """
    if torch.cuda.device_count() < ranks:
        os.environ.update(
            NCCL_HOSTID=f"msamp-{rank}",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_IB_DISABLE="1",
            NCCL_MNNVL_ENABLE="0",
            NCCL_NVLS_ENABLE="0",
        )
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return device


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
