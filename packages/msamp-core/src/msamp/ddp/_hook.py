"""The communication hook and its state."""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from msamp import _stats
from msamp._formats import Recipe, check_recipe
from msamp._kernels.seeds import Seeds
from msamp._policy import patterns, rule
from msamp._policy.exact import suspended
from msamp._policy.switch import Switch
from msamp._wire import calls, gate
from msamp._wire.calls import real_group
from msamp._wire.carry import Carry
from msamp._wire.feedback import Residuals
from msamp._wire.guards import is_in_backward, outside_compiler
from msamp._wire.planning.cuts import Cut, Span
from msamp._wire.running.channel import channel_for
from msamp._wire.running_sums import Agreement, BucketSums

FORMAT_VERSION = 1

NEEDS_BUCKETS = (
    'optimize_ddp="python_reducer" has no buckets to compress: set torch._dynamo.config.'
    'optimize_ddp to "ddp_optimizer", its default'
)


class FP8HookState:
    """The settings of `fp8_compress_hook`, and what it carries from step to step, for one model.

    Args:
        process_group: The group that DDP was given. None: the default one.
        recipe: How to round. `min_numel` applies to each parameter.
        error_feedback: Add what rounding lost to the next step's gradient. It costs 4 bytes a
            parameter.
        model, exclude_traffic: Names or patterns of that model's parameters or modules whose
            gradients stay exact.
    """

    __module__ = "msamp.ddp"  # Saved files name the public path.

    def __init__(
        self,
        process_group: ProcessGroup | None = None,
        recipe: Recipe = Recipe(),
        error_feedback: bool = False,
        *,
        model: nn.Module | None = None,
        exclude_traffic: patterns.Patterns = None,
    ) -> None:
        check_recipe(recipe)
        if exclude_traffic and not isinstance(model, nn.Module):
            raise TypeError("FP8HookState needs model= to find the names in exclude_traffic")
        named = () if model is None else patterns.match(model, exclude_traffic).parameters
        self._excluded: set[Tensor] = {getattr(*each) for each in named}
        self._excluded_indices: set[int] = set()  # Those of a pickled state.
        self._running_sums = BucketSums()
        self._agreement: Agreement | None = None
        self.process_group = process_group
        self.recipe = recipe
        self.error_feedback = error_feedback
        self._step = 0
        self._residuals = Residuals()
        # DDP regroups its buckets after the first step, and again after a resume. But it always
        # shows the parameters in the same order the first time, so that order names them.
        self._indices: dict[int, int] = {}
        self._last_bucket: int | None = None
        self._unpickled_from: tuple[int, int] | None = None
        # Set if a switch has made this state, and not the user.
        self._switch: Switch | None = None
        self._ddp: weakref.ref[Any] | None = None
        self._seed: int | None = None
        self._join_factor: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. With error feedback, each rank has to save its own."""
        self._residuals.settle()
        residuals = _copied(self._residuals.values)
        return {
            "version": FORMAT_VERSION,
            "step": self._step,
            "residuals": residuals,
            "norms": _copied(self._residuals.norms),
            "rank": self._rank() if residuals else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict()`."""
        _check_version(state)
        if state["residuals"] and not self.error_feedback:
            raise ValueError(
                "the saved state has residuals: make the FP8HookState with error_feedback=True"
            )
        self._check_rank(state["rank"])
        self._restore(state)

    def __getstate__(self) -> dict[str, Any]:
        """As with torch's own hook states, the group is left out, and becomes the default one."""
        if self._switch is not None:  # The copy of the switch makes a state of its own.
            return {"version": FORMAT_VERSION, "of_a_switch": True}
        excluded = {self._indices.get(id(p)) for p in self._excluded if p.requires_grad}
        if None in excluded:
            raise ValueError(
                "before its first step, a pickled FP8HookState would lose exclude_traffic: "
                "save its state_dict() instead"
            )
        return self.state_dict() | {
            "excluded": list(excluded | self._excluded_indices),
            "recipe": vars(self.recipe),
            "error_feedback": self.error_feedback,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state)
        if state.get("of_a_switch"):
            FP8HookState.__init__(self)
            self._switch = Switch(yields=True, serial=-1)
            return
        FP8HookState.__init__(self, None, Recipe(**state["recipe"]), state["error_feedback"])
        self._restore(state)
        self._excluded_indices = set(state.get("excluded", ()))
        self._unpickled_from = state["rank"]  # Checked at the first step: it needs a group.

    def __deepcopy__(self, memo: dict[Any, Any]) -> "FP8HookState":
        wrappers = any(isinstance(each, DistributedDataParallel) for each in memo.values())
        if wrappers and self._switch is None:
            warnings.warn(
                "msamp: a copy of DistributedDataParallel loses its communication hook, and so "
                "exchanges gradients exactly. Call msamp.enable on the copy",
                stacklevel=1,
            )
        copy = FP8HookState()
        copy.__setstate__(self.__getstate__())
        return copy

    @property
    def _is_off(self) -> bool:
        return self._switch is not None and not self._switch.gradients

    def _why_exact(self, parameter: Tensor, ranks: int = 2) -> str | None:
        index = self._indices.get(id(parameter))
        excluded = parameter in self._excluded or index in self._excluded_indices
        if excluded:
            return rule.EXCLUDED
        return gate.why_exact(self.recipe, parameter.dtype, parameter.numel(), ranks=ranks)

    def _see_bucket(self, index: int) -> None:
        """Start a step where the buckets' indices start over. DDP may skip any, the first too."""
        if self._last_bucket is None or index <= self._last_bucket:
            self._check_rank(self._unpickled_from)
            self._step += 1
            self._agreement = None
            self._residuals.settle()
            seeds = Seeds(self._step - 1) if self._switch is None else self._switch.seeds
            self._seed = seeds.next(self.recipe) if self.recipe.rounding == "stochastic" else None
            self._join_factor = self._count_ranks_with_batches()
        self._last_bucket = index

    def _count_ranks_with_batches(self) -> Tensor | None:
        """Return what turns a mean over all ranks into one over those, if `join()` asks for it."""
        ddp = None if self._ddp is None else self._ddp()
        if ddp is None or not ddp._join_config.enable or ddp._divide_by_initial_world_size:
            return None
        count = torch.full((), float(is_in_backward()), device=ddp.device)
        dist.all_reduce(count, group=ddp.process_group)
        factor: Tensor = ddp.process_group.size() / count
        return factor

    def _check_rank(self, saved: tuple[int, int] | None) -> None:
        if saved is not None and tuple(saved) != self._rank():
            raise ValueError(
                f"residuals belong to one rank: these are from (rank, ranks) = {saved}, but this "
                f"is {self._rank()}. Save a state on each rank, or resume with a new one"
            )

    def _restore(self, state: dict[str, Any]) -> None:
        self._step, self._last_bucket = state["step"], None
        self._residuals = Residuals(_copied(state["residuals"]), _copied(state.get("norms", {})))

    def _rank(self) -> tuple[int, int]:
        return dist.get_rank(self.process_group), dist.get_world_size(self.process_group)


def fp8_compress_hook(state: FP8HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Average a bucket of gradients by the state's recipe, while backward goes on.

    Blocks, seeds and residuals follow the parameters and not the buckets, so a step's result does
    not depend on how DDP has grouped them.
    """
    if not isinstance(state, FP8HookState):
        raise TypeError(
            f"fp8_compress_hook expects an FP8HookState as its state, but got {state!r}"
        )
    if isinstance(bucket, tuple):
        raise ValueError(f"fp8_compress_hook cannot run: {NEEDS_BUCKETS}")
    state._see_bucket(bucket.index())
    state._running_sums.see(bucket)
    buffer = bucket.buffer()
    if buffer.is_sparse:
        if state._join_factor is not None:
            buffer.mul_(state._join_factor)
        return _average_sparse(buffer, real_group(state.process_group))

    return _average(state, bucket, buffer).then(lambda done: done.value()[0])


@outside_compiler
def _average(state: FP8HookState, bucket: dist.GradBucket, buffer: Tensor) -> Future[list[Tensor]]:
    group, parameters, known = real_group(state.process_group), bucket.parameters(), state._indices
    off = "disabled" if state._is_off else suspended(parameters)
    links_off = channel_for(group, buffer.device).why_off() if group.size() > 1 else None
    if links_off and state._switch is not None and not off:
        state._switch.check_group(links_off)
    if state._agreement is None and not (off or links_off):
        state._agreement = state._running_sums.agree(group, buffer.device)
    feedback = state._residuals if state.error_feedback else None
    carry, spans, start = Carry(buffer, state._agreement, feedback, state._join_factor), [], 0
    for place, parameter in enumerate(parameters):
        index = known.setdefault(id(parameter), len(known))
        # DDP holds a complex gradient as pairs of real values.
        numel = parameter.numel() * (1 + (parameter.is_complex() and not buffer.is_complex()))
        why = state._why_exact(parameter, group.size())
        # Without their indices, buckets of equal layers share a plan.
        spans.append(Span(start, numel, why, noise=0 if state._seed is None else index))
        state._running_sums.follow(parameter, not (why or links_off))
        running_sum = state._running_sums.take(parameter)
        if not (why or links_off or off) and (feedback or running_sum is not None):
            gradient = buffer[start : start + numel]
            if running_sum is not None:
                carry.running_sums.append((gradient, running_sum))
            if feedback:
                carry.fed[index], carry.residuals[place] = (
                    gradient,
                    feedback.prepare(index, gradient),
                )
        start += numel
    call = calls.Call("ddp", group, state.recipe, "ddp", True, state._seed, off=off)
    carries = carry.running_sums or feedback or carry.factor is not None
    cuts = [Cut(tuple(spans))]
    work = calls.all_reduce(
        call, [buffer], dist.ReduceOp.AVG, cuts, carry=carry if carries else None
    )
    assert work is not None
    return work.get_future()


def _copied(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {index: tensor.clone() for index, tensor in tensors.items()}


def _check_version(state: dict[str, Any]) -> None:
    if (version := state.get("version")) != FORMAT_VERSION:
        raise ValueError(f"FP8HookState reads format {FORMAT_VERSION}, but got {version!r}")


def _average_sparse(gradient: Tensor, group: ProcessGroup) -> Future[Tensor]:
    _stats.record("ddp", 0, 0, {"sparse gradient": gradient._values().numel()})
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


torch.serialization.add_safe_globals([FP8HookState])
