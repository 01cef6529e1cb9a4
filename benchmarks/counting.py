"""The bytes of one step, on the busiest rank."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from msamp import audit, reset_stats, stats


def counted_bytes(step: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """Run `step` once. Return the bytes that `stats()` counts on the busiest rank, and if exact."""
    reset_stats()
    step()
    kinds = stats().values()
    totals = [sum(kind[key] for kind in kinds) for key in ("bytes_sent", "bytes_if_exact")]
    most = torch.tensor(totals, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most[0]), int(most[1])


def audited_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Run `step` once. Return the bytes that `audit()` counts on the busiest rank."""
    with audit() as report:
        step()
    most = torch.tensor(report.as_dict()["bytes"], device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
