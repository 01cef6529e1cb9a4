"""Timing contenders side by side."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

OURS = "msamp"


@dataclass
class Race:
    """Ways to do one job: `OURS` and its peers."""

    name: str
    numel: int
    contenders: Mapping[str, Callable[[], object]]
    reset: Callable[[], object] = lambda: None
    """Restores the inputs, outside the timed part."""
    facts: dict[str, float] = field(default_factory=dict)
    collective: bool = True
    """Whether every rank takes part."""


def measure(race: Race, device: torch.device, repeats: int, warm_ups: int = 2) -> dict[str, Any]:
    """Return the median time of each contender on the slowest rank, and our speed-up over each.

    They take turns, so that whatever else the machine does slows them alike. The default
    warm-ups cover DDP, which regroups its buckets in its second step. The spread has the least and
    the most speed-up that any two turns give, without the fastest and slowest eighth of them.
    """
    samples = torch.zeros(len(race.contenders), warm_ups + repeats, 2, dtype=torch.float64)
    for repeat in range(warm_ups + repeats):
        for index, contender in enumerate(race.contenders.values()):
            race.reset()
            samples[index, repeat] = torch.tensor(_once(contender, device, race.collective))
    samples = samples[:, warm_ups:].contiguous().to(device)
    if race.collective:
        dist.all_reduce(samples, dist.ReduceOp.MAX)
    seconds, sent = (
        dict(zip(race.contenders, row, strict=True))
        for row in samples.median(dim=1).values.T.tolist()
    )
    outliers = repeats // 8
    ordered = samples[..., 0].sort(dim=1).values[:, [outliers, -1 - outliers]].tolist()
    ranges = dict(zip(race.contenders, ordered, strict=True))
    fastest, slowest = ranges.pop(OURS)
    return {
        "name": race.name,
        "numel": race.numel,
        "seconds": seconds,
        "speedup": {name: taken / seconds[OURS] for name, taken in seconds.items() if name != OURS},
        "spread": {name: [low / slowest, high / fastest] for name, (low, high) in ranges.items()},
        **({"link_bytes": sent} if any(sent.values()) else {}),
        **race.facts,
    }


def link_bytes() -> int:
    """Return what has left this node by the interface that LINK_DEV names, or 0 without it."""
    if interface := os.environ.get("LINK_DEV"):
        for line in Path("/proc/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == interface:
                return int(counters.split()[8])
    return 0


def _once(
    contender: Callable[[], object], device: torch.device, collective: bool
) -> tuple[float, int]:
    def settle() -> None:
        if collective:
            dist.barrier()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    sent_before = link_bytes()
    settle()
    start = time.perf_counter()
    contender()
    # A rank can leave a barrier late, and a sender can return early, so the time ends at the next.
    settle()
    return time.perf_counter() - start, link_bytes() - sent_before if collective else 0
