"""The communication hook and its state."""

import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from msamp import _stats
from msamp._formats import Recipe, check_recipe, why_dtype_is_exact
from msamp._kernels import seeds
from msamp._policy.switch import Switch
from msamp._wire import calls
from msamp._wire.feedback import Residuals
from msamp._wire.guards import collective, is_in_backward
from msamp._wire.planning.cuts import Cut, Span
from msamp.ddp._accumulation import BucketSums
from msamp.distributed import policy
from msamp.distributed._call import make_call, real_group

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
        exclude_traffic: policy.Patterns = None,
    ) -> None:
        check_recipe(recipe)
        if exclude_traffic and not isinstance(model, nn.Module):
            raise TypeError("FP8HookState needs model= to find the names in exclude_traffic")
        self._excluded = set() if model is None else policy.excluded(model, exclude_traffic)
        self._excluded_indices: set[int] = set()  # Those of a pickled state.
        self._running_sums = BucketSums()
        self._check_sums: Callable[[], None] | None = None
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

    def _why_exact(self, parameter: Tensor) -> str | None:
        index = self._indices.get(id(parameter))
        excluded = parameter in self._excluded or index in self._excluded_indices
        return policy.EXCLUDED if excluded else why_dtype_is_exact(parameter.dtype)

    def _see_bucket(self, index: int) -> None:
        """Start a step where the buckets' indices start over. DDP may skip any, the first too."""
        if self._last_bucket is None or index <= self._last_bucket:
            self._check_rank(self._unpickled_from)
            self._step += 1
            self._check_sums = None
            self._residuals.settle()
            if self._switch is not None and self._switch.draws is not None:
                self._seed = self._switch.next_seed()
            else:
                self._seed = seeds.derive(self._step, "ddp")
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
    """Average a bucket of gradients in FP8, while backward goes on.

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


@collective
def _average(state: FP8HookState, bucket: dist.GradBucket, buffer: Tensor) -> Future[list[Tensor]]:
    stochastic = state.recipe.rounding == "stochastic"
    seed, join_factor = state._seed if stochastic else None, state._join_factor
    call = make_call("ddp", state.process_group, state.recipe, async_op=True, seed=seed)
    call = call._replace(if_uncompressed=state._switch.warn if state._switch else None)
    parameters, known = bucket.parameters(), state._indices
    indices = [known.setdefault(id(parameter), len(known)) for parameter in parameters]
    # DDP holds a complex gradient as pairs of real values.
    sizes = [
        p.numel() * (2 if p.is_complex() and not buffer.is_complex() else 1) for p in parameters
    ]
    starts = itertools.accumulate(sizes, initial=0)
    # Without their indices, buckets of equal layers share a plan.
    spans = tuple(
        Span(start, size, state._why_exact(parameter), noise=index if stochastic else 0)
        for start, size, index, parameter in zip(starts, sizes, indices, parameters, strict=False)
    )
    residuals, fed, earlier = {}, {}, []
    rounds = calls.rounds(call, buffer)
    call = call._replace(
        exact_because="disabled" if state._is_off else policy.suspended(parameters)
    )
    if rounds and not call.exact_because and state._check_sums is None:
        state._check_sums = state._running_sums.agree(call.group, buffer.device)
    check_sums = state._check_sums
    for place, span in enumerate(spans):
        rounded = rounds and not span.exact_because and span.numel >= state.recipe.min_numel
        state._running_sums.follow(parameters[place], rounded)
        running_sum = state._running_sums.take(parameters[place])
        if not rounded or call.exact_because or (running_sum is None and not state.error_feedback):
            continue
        gradient = buffer[span.start : span.start + span.numel]
        if running_sum is not None:
            earlier.append((gradient, running_sum))
        if state.error_feedback:
            fed[indices[place]] = gradient
            residuals[place] = state._residuals.prepare(indices[place], gradient)

    def before() -> None:
        if earlier and check_sums:
            check_sums()
        for gradient, running_sum in earlier:
            gradient.sub_(running_sum)
        for index, gradient in fed.items():
            state._residuals.feed(index, gradient)

    def after() -> None:
        if state.error_feedback and buffer.is_floating_point():
            state._residuals.observe(buffer, fed)
        if join_factor is not None:
            buffer.mul_(join_factor)
        for gradient, running_sum in earlier:
            gradient.add_(running_sum)

    if earlier:
        call = call._replace(before=before)
    else:
        before()
    work = calls.all_reduce(
        call,
        [buffer],
        dist.ReduceOp.AVG,
        [Cut(spans)],
        residuals=residuals,
        after=after,
        held=[each for each in (join_factor, *(s for _, s in earlier)) if each is not None],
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
