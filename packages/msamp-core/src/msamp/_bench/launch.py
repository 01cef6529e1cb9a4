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

from msamp._bench.usage import UsageError

MOST_RANKS = 1 << 20


def launched_ranks() -> int | None:
    """Return the number of ranks, if a launcher such as torchrun started this process."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _number("WORLD_SIZE", 1, MOST_RANKS)
    return None


def local_ranks() -> int:
    """Return how many ranks the launcher has started on this host."""
    name = next(filter(os.environ.get, ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")), None)
    return 1 if name is None else _number(name, 1, MOST_RANKS)


def device_of_this_rank() -> torch.device:
    """Return a GPU if each rank can have its own, and otherwise the CPU."""
    if (gpus := torch.cuda.device_count()) < local_ranks():
        return torch.device("cpu")
    return torch.device(
        "cuda", _number("LOCAL_RANK", 0, gpus - 1) if "LOCAL_RANK" in os.environ else 0
    )


@contextlib.contextmanager
def joined(init_method: str = "env://") -> Iterator[torch.device]:
    """Be in the launcher's group, if there is one, and yield this rank's device."""
    ranks, device = launched_ranks(), device_of_this_rank()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks is None:
        yield device
        return
    rank, backend = _number("RANK", 0, ranks - 1), "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, init_method, world_size=ranks, rank=rank)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"RANK is set, but the ranks could not meet: {str(error).splitlines()[0]}"
        ) from error
    yield device
    dist.barrier()
    dist.destroy_process_group()


def _number(variable: str, least: int, most: int) -> int:
    text = os.environ[variable].strip()
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise UsageError(f"{variable} must be a number from {least} to {most}, but is {text!r}")
    return int(text)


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


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
