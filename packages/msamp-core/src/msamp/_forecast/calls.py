"""What one collective costs: ours from the engine's own plan, and a stock one as a ring."""

from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._engine import settings
from msamp._engine.draft import Site
from msamp._engine.layout import ITEMSIZE, Context
from msamp._engine.plan import Plan, Request
from msamp._engine.steps import Launch, Transfer
from msamp._engine.topology import Topology
from msamp._formats import Recipe
from msamp._kernels import segments
from msamp._kernels.segments import CODED, Column, Stage
from msamp.distributed import _layouts
from msamp.distributed._cuts import Cut, Span

_DTYPE = torch.bfloat16


class Group(NamedTuple):
    """A process group: how many nodes it spans, and how many of each node's ranks."""

    nodes: int
    per_node: int

    @property
    def size(self) -> int:
        return self.nodes * self.per_node


class Cost(NamedTuple):
    """One call's, in bytes and counts."""

    leaving_node: float = 0
    """What this group's ranks in one node together send to other nodes."""
    inside_node: float = 0
    """What one rank sends inside its node."""
    memory: float = 0
    """What one rank's kernels read and write."""
    launches: float = 0
    collectives: float = 0


def of_stock(collective: str, numel: int, group: Group, two_levels: bool = False) -> Cost:
    """One ring through all ranks, or with `two_levels` the least that bf16 needs."""
    nbytes = numel * _DTYPE.itemsize * (2 if collective == "all_reduce" else 1)
    members = group.nodes if two_levels else group.size
    leaving = nbytes * (1 - 1 / members) * (group.nodes > 1)
    return Cost(leaving, nbytes * (1 - 1 / group.per_node), collectives=group.size > 1)


def of_ours(collective: str, numel: int, group: Group, recipe: Recipe, exact: bool) -> Cost:
    """Plan the call on the GPU's schedule, as the first rank would, and add up its steps."""
    if group.nodes == 1:  # One NVLink domain, where compression is off.
        return of_stock(collective, numel, group)
    share, spans = -(-numel // group.size), (Span(exact_because="exact" if exact else None),)
    if collective == "all_reduce":
        signature: tuple[tuple[torch.dtype, int], ...] = ((_DTYPE, numel),)
        request = Request(collective, _layouts.in_place, ((Cut(spans),), True, True, ()), "AVG")
    else:
        gathers, signature = collective == "all_gather", ((_DTYPE, share * group.size),)
        arguments = (Cut(spans, share),), (0,), gathers
        request = Request(collective, _layouts.sharded, arguments, None if gathers else "AVG")
    topology = Topology(np.arange(group.size).reshape(group), rank=0)
    plan = Plan(request, Context(signature, recipe, request.op, 0, group.size), None)
    plan.compile(Site(topology, settings.for_collectives(), _Kernels, torch.device("cpu")))
    steps = [step for chunk in plan.chunks or () for step in chunk.steps]
    kernels: list[Any] = [step.kernel for step in steps if isinstance(step, Launch)]
    transfers = [s for s in steps if isinstance(s, Transfer) and len(s.team.ranks) > 1]
    inside = sum(each.nbytes * _share_inside(each, group.per_node) for each in transfers)
    leaving = (sum(each.nbytes for each in transfers) - inside) * group.per_node
    memory = sum(kernel.nbytes for kernel in kernels)
    return Cost(leaving, inside, memory, len(kernels) + 1, len(transfers))


def _share_inside(transfer: Transfer, per_node: int) -> float:
    """Return the share of a transfer's other ranks that are in the first node."""
    ranks = np.asarray(transfer.team.ranks)
    return float(((ranks < per_node).sum() - 1) / (len(ranks) - 1))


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
