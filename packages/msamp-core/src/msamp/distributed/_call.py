"""What every collective does between its arguments and its algorithm."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp import _stats
from msamp._formats import FLOAT_DTYPES, Recipe, check_recipe
from msamp._kernels import backends, seeds
from msamp.distributed import _agreement, _ops
from msamp.distributed._algorithms import Algorithm
from msamp.distributed._channels import Job, channel_for
from msamp.distributed._parts import ExactPart, Fp8Part, OneScalePart, Part
from msamp.distributed._pipeline import Sent
from msamp.distributed._work import Work

EXACT = Recipe(min_numel=sys.maxsize)
"""The recipe of a call that was not asked for FP8."""

round_in_a_group_of_one = False
"""Tests and benchmarks set this, to run the FP8 path on a single GPU."""


class GroupProxy:
    """Something that stands for a process group, and can be passed in its place."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group


def real_group(group: Any) -> ProcessGroup:
    """Return the process group that `group` stands for: the default one for None."""
    if isinstance(group, GroupProxy):
        return group._group
    if group is None:
        dist.get_rank()  # Raises torch's own error if there is no default group.
        group = dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that this rank belongs to, but got {group!r}"
        )
    return group


def is_outsider(group: Any, name: str) -> bool:
    """Return whether this rank is outside `group`. As in torch, it is warned and does nothing."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn(
            f"{name} does nothing on rank {dist.get_rank()}: not in the group", stacklevel=3
        )
        return True
    return False


def check_tensor(name: str, tensor: Tensor, role: str, written: bool) -> None:
    """Raise unless a collective can read `tensor`, and write to it if it has to."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} expects {role} to be a tensor, but got {type(tensor).__name__}")
    if tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(
            f"{name} expects {role} to be a plain dense tensor, but got a {type(tensor).__name__} "
            f"with layout {tensor.layout}"
        )
    if written and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if any(length > 1 and not stride for length, stride in steps):
            raise ValueError(f"{name} cannot write to {role}: it is an expanded tensor")


class Call:
    """Gathers one collective's tensors and parts, checks them, and launches it."""

    def __init__(
        self, name: str, group: Any, recipe: Recipe = Recipe(), kind: str | None = None
    ) -> None:
        check_recipe(recipe)
        self.name = name
        self.kind = kind or name
        self.recipe = recipe
        self.group = real_group(group)
        self.rank, self.size = self.group.rank(), self.group.size()
        self.op: str | None = None
        self.facts: dict[str, object] = {"the collective": name, "recipe": recipe}
        """What all ranks must agree on."""
        self.after: list[Callable[[], object]] = []
        """What to do once the algorithm has run."""
        self.tensors: list[Tensor] = []
        self._sample = _stats.start_sample(self.kind)

    def reduce_with(self, op: Any, dtypes: Iterable[torch.dtype]) -> str:
        """Make this call a reduction, and return its operator's name."""
        self.facts["op"] = self.op = _ops.op_name(op)
        for dtype in dtypes:
            _ops.check_op(self.op, dtype)
        return self.op

    def root(self, role: str, global_rank: int | None, group_rank: int | None) -> int:
        """Return the group rank of `src` or `dst`, which is given in one of torch's two ways."""
        if (global_rank is None) == (group_rank is None):
            raise ValueError(f"{self.name} expects exactly one of {role} and group_{role}")
        if global_rank is None:
            role, given, choices = f"group_{role}", group_rank, list(range(self.size))
        else:
            given, choices = global_rank, dist.get_process_group_ranks(self.group)
        if given not in choices:
            raise ValueError(
                f"{self.name} expects {role} to be one of {choices}, but got {given!r}"
            )
        self.facts["root"] = root = choices.index(given)
        return root

    def reads(self, tensor: Tensor, role: str, written: bool = False) -> Tensor:
        """Return the values of an input, flat and contiguous."""
        check_tensor(self.name, tensor, role, written)
        if self.tensors and tensor.device != self.tensors[0].device:
            raise ValueError(
                f"{self.name} expects its tensors on one device, but got {self.tensors[0].device} "
                f"and {tensor.device}"
            )
        tensor = tensor.detach()
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        if written and dense is not tensor:
            self.tensors.append(tensor)
            self.after.append(lambda: tensor.copy_(dense))
        # A tensor of one value or none counts as contiguous whatever its stride, which views mind.
        self.tensors.append(dense.as_strided((dense.numel(),), (1,)))
        return self.tensors[-1]

    def writes(self, tensor: Tensor, role: str) -> Tensor:
        """Like `reads`, and what is written to the result ends up in `tensor`."""
        return self.reads(tensor, role, written=True)

    def why_exact(self, dtype: torch.dtype, numel: int) -> str | None:
        """Return why `numel` values in this call do not travel as FP8, or None if they do."""
        if self.recipe is EXACT:
            return "not an FP8 qtype"
        if dtype not in FLOAT_DTYPES:
            return f"dtype {str(dtype).removeprefix('torch.')}"
        if self.op not in (None, *_ops.SUMS):
            return f"op {self.op}"
        if self.size == 1 and not round_in_a_group_of_one:
            return "group of one"
        return "below min_numel" if numel < self.recipe.min_numel else None

    def part(
        self,
        source: Tensor,
        target: Tensor,
        exact_because: str | None,
        seed: int | None,
        differences: bool = False,
    ) -> Part:
        """Return the part that takes `source` to `target`, by the recipe or exactly."""
        if exact_because:
            return ExactPart(source, target, (source if self.op else target).dtype, exact_because)
        fp8 = OneScalePart if self.recipe.block_size is None else Fp8Part
        return fp8(
            source,
            target,
            self.recipe,
            seed=seed,
            rank=self.rank,
            differences=differences,
            sample=self._sample,
        )

    def draw_seed(self) -> int | None:
        return seeds.draw(self.recipe)

    def launch(
        self,
        algorithm: Algorithm,
        own: Iterable[Part],
        results: list[Tensor],
        async_op: bool,
        splits: _agreement.Splits | None = None,
    ) -> Work | None:
        """Run `algorithm`. `own` are the parts that `stats()` counts: this rank's contribution."""
        device = self.tensors[0].device if self.tensors else torch.device("cpu")
        exact: Counter[str] = Counter()
        for part in own:
            if part.exact_because:
                exact[part.exact_because] += part.numel
        backends.backend(device)  # A missing library is reported here, before anything is sent.
        if _agreement.enabled():
            _agreement.check(self.group, self.facts, splits)

        def finish(sent: Sent) -> None:
            for step in self.after:
                step()
            _stats.record(self.kind, sent.nbytes, sent.exact_nbytes, exact, self._sample)

        work = Work(self.name, results, device)
        with torch.profiler.record_function(f"msamp::{self.name}"):
            job = Job(self.group, algorithm, self.tensors, finish, work)
            if self.tensors:
                channel_for(self.group, device).submit(job, async_op)
            else:  # No rank has any, and there is no telling which device the group serves.
                work.finish()
            if async_op:
                return work
            work.wait()
        return None
