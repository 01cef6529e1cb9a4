"""MSAMP_CHECK=1: before each collective, the ranks compare what they were asked to do."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

Splits = tuple[Sequence[int], Sequence[int]]
"""How many values a rank sends to each rank, and expects from each."""


def enabled() -> bool:
    value = os.environ.get("MSAMP_CHECK", "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"MSAMP_CHECK must be 0 or 1, but is {value!r}")
    return value in ("1", "true")


def check(group: ProcessGroup, facts: Mapping[str, object], splits: Splits | None) -> None:
    """Raise the same ValueError on every rank, unless all have the same `facts`."""
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, ({k: str(v) for k, v in facts.items()}, splits), group)
    ranks = dist.get_process_group_ranks(group)
    problems = _differences([facts for facts, _ in gathered], ranks)
    if not problems and splits is not None:
        problems = _unmatched([splits for _, splits in gathered], ranks)
    if problems:
        raise ValueError("MSAMP_CHECK: " + "; ".join(problems))


def _differences(facts: Sequence[Mapping[str, str]], ranks: Sequence[int]) -> list[str]:
    problems = []
    for name in dict.fromkeys(name for of_rank in facts for name in of_rank):
        holders = defaultdict(list)
        for rank, of_rank in zip(ranks, facts, strict=True):
            holders[of_rank.get(name)].append(rank)
        if len(holders) > 1:
            sides = " but ".join(f"{value} on ranks {who}" for value, who in holders.items())
            problems.append(f"the ranks disagree on {name}: {sides}")
    return problems


def _unmatched(splits: Sequence[Splits], ranks: Sequence[int]) -> list[str]:
    return [
        f"the ranks disagree on size: rank {ranks[a]} sends {splits[a][0][b]} values to rank "
        f"{ranks[b]}, which expects {splits[b][1][a]}"
        for a, b in itertools.product(range(len(ranks)), repeat=2)
        if splits[a][0][b] != splits[b][1][a]
    ]
