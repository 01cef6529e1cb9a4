"""The arguments that all collectives share."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from msamp._formats import Recipe, check_recipe, refuse_feedback
from msamp._policy import exact
from msamp._wire.calls import Call, GroupProxy, real_group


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
    refuse_feedback(name, recipe)
    call = Call(name, real_group(group), recipe, kind or name, async_op, seed, of_activations)
    if isinstance(group, GroupProxy):
        off = exact.of_caller(group) or (group.exact_if and group.exact_if())
        return call._replace(finishes_at_wait=group.finishes_at_wait, off=off)
    return call


def by_rows(call: Call, tensors: Sequence[Tensor]) -> Call:
    """Keep a call's blocks inside the last dimension of these tensors, which all ranks know.

    The scratch has to hold a row for each rank, and a row too long for that is no token.
    """
    width = math.gcd(*(t.shape[-1] for t in tensors if isinstance(t, Tensor) and t.dim() > 1))
    return call._replace(width=width) if width * call.group.size() <= 1 << 24 else call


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
