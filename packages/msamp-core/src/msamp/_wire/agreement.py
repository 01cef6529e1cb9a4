"""MSAMP_CHECK=1: before each collective, the ranks compare what they were asked to do."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed import ProcessGroup

from msamp._kernels.segments import NONE
from msamp._wire.planning.layout import DTYPES, Context
from msamp._wire.planning.plan import Request

Splits = tuple[Sequence[int], Sequence[int]]
"""How many values a rank sends to each rank, and expects from each."""


def check(name: str, group: ProcessGroup, request: Request, context: Context) -> None:
    """Raise the same ValueError on every rank, unless all have made the same call."""
    layout = request.describe(context, *request.arguments)
    pieces, splits = layout.pieces, None
    facts: dict[str, object] = {
        "the collective": name,
        "recipe": context.recipe,
        "op": request.op,
        "root": request.root,
        "differences": request.differences,
    }
    if request.collective == "all_to_all":
        outgoing = pieces.source_type != NONE
        splits = [
            np.bincount(pieces.owner, pieces.numel * side, context.ranks).astype(int).tolist()
            for side in (outgoing, ~outgoing)
        ]
        facts["dtype"] = context.signature[0][0]
    else:
        facts |= {
            "size": _listed(pieces.numel.tolist()),
            "dtype": _listed([DTYPES[plain] for plain in pieces.plain]),
            "owners": _listed(pieces.owner.tolist()),
            "what is exact": _listed([layout.reasons[reason] for reason in pieces.reason]),
            "the codec": (layout.codec, request.reducer),
        }
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, ({k: str(v) for k, v in facts.items()}, splits), group)
    ranks = dist.get_process_group_ranks(group)
    problems = _differences([facts for facts, _ in gathered], ranks)
    if not problems and splits is not None:
        problems = _unmatched([splits for _, splits in gathered], ranks)
    if problems:
        raise ValueError("MSAMP_CHECK: " + "; ".join(problems))


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))


def _differences(facts: Sequence[Mapping[str, str]], ranks: Sequence[int]) -> list[str]:
    problems = []
    for name in dict.fromkeys(name for of_rank in facts for name in of_rank):
        holders = defaultdict(list)
        for rank, of_rank in zip(ranks, facts, strict=True):
            holders[of_rank.get(name)].append(rank)
        if len(holders) > 1:
            sides = " but ".join(
                f"{textwrap.shorten(str(value), 300)} on ranks {who}"
                for value, who in holders.items()
            )
            problems.append(f"the ranks disagree on {name}: {sides}")
    return problems


def _unmatched(splits: Sequence[Splits], ranks: Sequence[int]) -> list[str]:
    return [
        f"the ranks disagree on size: rank {ranks[a]} sends {splits[a][0][b]} values to rank "
        f"{ranks[b]}, which expects {splits[b][1][a]}"
        for a, b in itertools.product(range(len(ranks)), repeat=2)
        if splits[a][0][b] != splits[b][1][a]
    ]
