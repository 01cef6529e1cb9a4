"""What one collective costs: ours from the engine's own plan, and a stock one as a ring."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._cli.forecast.cluster import Group
from msamp._formats import Recipe
from msamp._kernels import segments
from msamp._kernels.segments import CODED, Column, Stage
from msamp._wire.planning import layouts
from msamp._wire.planning.cuts import Cut, Span
from msamp._wire.planning.draft import Site
from msamp._wire.planning.layout import ITEMSIZE, Context
from msamp._wire.planning.plan import Plan, Request
from msamp._wire.planning.steps import Launch, Transfer
from msamp._wire.planning.topology import Topology
from msamp._wire.running.channel import for_collectives

_DTYPE = torch.bfloat16
_LARGEST_GROUP, _LARGEST_CALL = Group(8, 8), 1 << 28
"""Anything larger is scaled up from a plan of this size, so that planning stays quick."""


class Cost(NamedTuple):
    """One call's, in bytes and counts."""

    leaving: float = 0
    """What this group's ranks in one domain together send to other domains."""
    inside: float = 0
    """What one rank sends inside its domain."""
    memory: float = 0
    """What one rank's kernels read and write."""
    launches: float = 0
    collectives: float = 0


def of_stock(collective: str, numel: int, group: Group, two_levels: bool = False) -> Cost:
    """One ring through all ranks, or with `two_levels` the least that bf16 needs."""
    nbytes = numel * _DTYPE.itemsize * (2 if collective == "all_reduce" else 1)
    members = group.domains if two_levels else group.size
    leaving = nbytes * _others(members) * (group.domains > 1)
    return Cost(leaving, nbytes * _others(group.per_domain), collectives=group.size > 1)


def of_ours(collective: str, numel: int, group: Group, recipe: Recipe, exact: bool) -> Cost:
    if group.domains == 1:  # One NVLink domain, where compression is off.
        return of_stock(collective, numel, group)
    small, planned = Group(*map(min, group, _LARGEST_GROUP)), min(numel, _LARGEST_CALL)
    cost = Cost(*np.multiply(_planned(collective, planned, small, recipe, exact), numel / planned))
    if not cost.inside and small.per_domain > 1:  # The plan has chosen stock's collective.
        return of_stock(collective, numel, group)
    return cost._replace(
        leaving=cost.leaving * _others(group.domains) / _others(small.domains),
        inside=cost.inside and cost.inside * _others(group.per_domain) / _others(small.per_domain),
    )


def _others(members: int) -> float:
    return 1 - 1 / members


@functools.cache
def _planned(collective: str, numel: int, group: Group, recipe: Recipe, exact: bool) -> Cost:
    """Plan the call on the GPU's schedule, as the first rank would, and add up its steps."""
    share, spans = -(-numel // group.size), (Span(exact_because="exact" if exact else None),)
    if collective == "all_reduce":
        signature: tuple[tuple[torch.dtype, int], ...] = ((_DTYPE, numel),)
        request = Request(collective, layouts.in_place, ((Cut(spans),), True, True), "AVG")
    else:
        gathers, signature = collective == "all_gather", ((_DTYPE, share * group.size),)
        arguments = (Cut(spans, share),), (0,), gathers
        request = Request(collective, layouts.sharded, arguments, None if gathers else "AVG")
    topology = Topology(np.arange(group.size) // group.per_domain, rank=0)
    plan = Plan(request, Context(signature, recipe, request.op, 0, group.size), _Kernels)
    plan.compile(Site(topology, for_collectives(), _Kernels, torch.device("cpu")))
    steps = [step for chunk in plan.chunks or () for step in chunk.steps]
    kernels: list[Any] = [step.kernel for step in steps if isinstance(step, Launch)]
    transfers = [s for s in steps if isinstance(s, Transfer) and len(s.team.ranks) > 1]
    inside = sum(each.nbytes for each in transfers if each.team.in_domain)
    leaving = (sum(each.nbytes for each in transfers) - inside) * group.per_domain
    memory = sum(kernel.nbytes for kernel in kernels)
    return Cost(leaving, inside, memory, len(kernels) + 1, len(transfers))


class _Kernels:
    """Stands for a back end. Each launch knows how many bytes it would read and write."""

    def __init__(self, table: Column, stage: Stage, device: torch.device) -> None:
        def nbytes(operand: int) -> float:
            types = segments.Operand(*table[:, operand : operand + 4].T).type
            sizes = np.where(types == CODED, stage.codec.bytes_a_value, ITEMSIZE[types])
            return float(table[:, segments.NUMEL] @ sizes)

        self.nbytes = stage.rows * nbytes(segments.SOURCE) + nbytes(segments.TARGET)

    @classmethod
    def load_table(cls, table: Column, stage: Stage, device: torch.device) -> "_Kernels":
        return cls(table, stage, device)
