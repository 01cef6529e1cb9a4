"""The arguments that all collectives share."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._formats import Recipe, check_recipe
from msamp._policy import exact as _exact
from msamp._wire.entry import Call

EXACT = Recipe(min_numel=sys.maxsize - 1)
"""The recipe of a call that was not asked for FP8."""


class GroupProxy:
    """Something that stands for a process group, and can be passed in its place."""

    finishes_at_wait = False
    exact_if: Callable[[], str | None] | None = None

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def _why_exact(self) -> str | None:
        """Call it once for each collective."""
        return _exact.any_block() or (self.exact_if and self.exact_if())


def make_call(
    name: str,
    group: Any,
    recipe: Recipe = Recipe(),
    async_op: bool = False,
    kind: str | None = None,
    seed: int | None = None,
    of_activations: bool = False,
) -> Call:
    check_recipe(recipe)
    at_wait = isinstance(group, GroupProxy) and group.finishes_at_wait
    exact = _exact.any_block() if of_activations else None
    if isinstance(group, GroupProxy):
        exact = group._why_exact()
    group = real_group(group)
    return Call(name, group, recipe, kind or name, async_op, seed, of_activations, at_wait, exact)


def by_rows(call: Call, tensors: Sequence[Tensor]) -> Call:
    """Keep a call's blocks inside the last dimension of these tensors, which all ranks know.

    The scratch has to hold a row for each rank, and a row too long for that is no token.
    """
    width = math.gcd(*(t.shape[-1] for t in tensors if isinstance(t, Tensor) and t.dim() > 1))
    return call._replace(width=width) if width * call.group.size() <= 1 << 24 else call


def real_group(group: Any) -> ProcessGroup:
    """Return the process group that `group` stands for: the default one for None."""
    if isinstance(group, GroupProxy):
        return group._group
    if group is None and (group := dist.group.WORLD) is None:
        dist.get_rank()  # Raises torch's own error.
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that this rank belongs to, but got {group!r}"
        )
    return group


def is_outsider(group: Any, name: str) -> bool:
    """Return whether this rank is outside `group`. As in torch, it is warned and does nothing."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn(
            f"{name} does nothing on rank {dist.get_rank()}: not in the group", stacklevel=2
        )
        return True
    return False


def root_of(call: Call, role: str, global_rank: int | None, group_rank: int | None = None) -> int:
    """Return the group rank of `src` or `dst`, which is given in one of torch's two ways."""
    if (global_rank is None) == (group_rank is None):
        raise ValueError(f"{call.name} expects exactly one of {role} and group_{role}")
    if global_rank is None:
        role, given, choices = f"group_{role}", group_rank, list(range(call.group.size()))
    else:
        given, choices = global_rank, dist.get_process_group_ranks(call.group)
    if given not in choices:
        raise ValueError(f"{call.name} expects {role} to be one of {choices}, but got {given!r}")
    return choices.index(given)
