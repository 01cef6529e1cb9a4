"""The communication hook and its state."""

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.futures import Future
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from msamp import _checkpoints, _stats
from msamp._formats import INT2, Recipe, check_recipe
from msamp._kernels.seeds import Seeds
from msamp._policy import patterns, rule
from msamp._policy.exact import suspended
from msamp._policy.switch import Switch
from msamp._wire import calls, gate
from msamp._wire.calls import real_group
from msamp._wire.carry import Carry
from msamp._wire.feedback import Feedback, Residuals
from msamp._wire.guards import is_in_backward, outside_compiler
from msamp._wire.planning.cuts import Cut, Span
from msamp._wire.running.channel import channel_for
from msamp._wire.running_sums import Agreement, BucketSums

FORMAT_VERSION = 2
"""In format 1 a residual was bfloat16, and had all of its parameter's values."""

NEEDS_BUCKETS = (
    'optimize_ddp="python_reducer" has no buckets to compress: set torch._dynamo.config.'
    'optimize_ddp to "ddp_optimizer", its default'
)


class FP8HookState:
    """The settings of `fp8_compress_hook`, and what it carries from step to step, for one model.

    Args:
        process_group: The group that DDP was given. None: the default one.
        recipe: How to round. `min_numel` applies to each parameter.
        error_feedback: True is the same as in the recipe.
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
        self.error_feedback = error_feedback or bool(recipe.error_feedback)
        self._step = 0
        self._residuals = Residuals()
        self._owed: dict[int, Tensor] = {}
        """Residuals in format 1, until each has been added to a gradient."""
        self._names: dict[Tensor, tuple[Switch, str]] = {}
        """A wrapper may hold several models, each with a switch and names of its own."""
        self._in_eight_bits: dict[Tensor, str] = {}
        self._search: RemovableHandle | None = None
        if model is not None:
            self._follow(model)
        elif recipe.format == INT2.name:
            self._search = register_module_forward_pre_hook(
                functools.partial(_look_for, weakref.ref(self))
            )
            weakref.finalize(self, self._search.remove)
        # DDP regroups its buckets after the first step, and again after a resume. But it always
        # shows the parameters in the same order the first time, so that order names them.
        self._indices: dict[int, int] = {}
        self._last_bucket: int | None = None
        self._owed_by: tuple[int, int] | None = None
        """The rank that saved `_owed`, and the number of ranks."""
        # Set if a switch has made this state, and not the user.
        self._switch: Switch | None = None
        self._ddp: weakref.ref[Any] | None = None
        self._seed: int | None = None
        self._join_factor: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. With error feedback, each rank has to save its own."""
        owed = {"owed": _copied(self._owed), "rank": self._owed_by}
        residuals = self._residuals.state_dict() if self.error_feedback else {}
        return {"version": FORMAT_VERSION, "step": self._step, **owed, **residuals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict()`. Another rank's residuals start at zero."""
        _check_version(state)
        has_residuals = state.get("residuals") or _checkpoints.own_part(state).get("residuals")
        if has_residuals and not self.error_feedback:
            raise ValueError(
                "the saved state has residuals: make the FP8HookState with error_feedback=True"
            )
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
        exact = gate.why_exact(self.recipe, parameter.dtype, parameter.numel(), ranks=ranks)
        return exact or self._in_eight_bits.get(parameter)

    def _follow(self, model: nn.Module) -> None:
        """Learn the roles of a model's parameters. They matter only to int2."""
        if self._search is not None:
            self._search.remove()
            self._search = None
        decisions = rule.decide(model, self.recipe) if self.recipe.format == INT2.name else {}
        reasons = ((parameter, each.gradient or "") for parameter, each in decisions.items())
        self._in_eight_bits = {p: reason for p, reason in reasons if gate.is_eight_bits(reason)}

    def _residual_of(self, parameter: Tensor, index: int) -> str | None:
        """Return its name, if the parameter has one."""
        if self._switch is None:
            return str(index) if self.error_feedback else None
        switch, name = self._names.get(parameter) or (self._switch, str(index))
        is_possible = self.recipe.error_feedback or switch.residuals.chosen  # A quick way out.
        if not (is_possible and switch.feeds(name) and self._switch.may_feed):
            return None
        return name if switch is self._switch else f"{name} {index}"

    def _pay_what_is_owed(self, gradient: Tensor, index: int) -> None:
        owed = self._owed.pop(index)
        if tuple(self._owed_by or ()) == self._rank() and owed.shape == gradient.shape:
            gradient.add_(owed.to(gradient.device))

    def _see_bucket(self, index: int) -> None:
        """Start a step where the buckets' indices start over. DDP may skip any, the first too."""
        if self._search is not None:
            raise ValueError(
                "with int2, this FP8HookState needs model= to find the embeddings and the head: "
                "it sees no wrapper from inside another hook, or in a compiled or direct forward"
            )
        if self._last_bucket is None or index <= self._last_bucket:
            self._step += 1
            self._agreement = None
            seeds = Seeds(self._step - 1) if self._switch is None else self._switch.seeds
            self._seed = seeds.next(self.recipe) if self.recipe._is_random else None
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

    def _restore(self, state: dict[str, Any]) -> None:
        self._step, self._last_bucket, self._owed_by = state["step"], None, state["rank"]
        self._owed = _copied(state.get("residuals" if state["version"] == 1 else "owed", {}))
        self._residuals.load_state_dict(state)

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
    carry, spans, fed, start = Carry(buffer, state._agreement, state._join_factor), [], [], 0
    for parameter in parameters:
        index = known.setdefault(id(parameter), len(known))
        # DDP holds a complex gradient as pairs of real values.
        numel = parameter.numel() * (1 + (parameter.is_complex() and not buffer.is_complex()))
        why = state._why_exact(parameter, group.size())
        is_rounded = not links_off and (not why or gate.is_eight_bits(why))
        state._running_sums.follow(parameter, is_rounded)
        if (
            (running_sum := state._running_sums.take(parameter)) is not None
            and is_rounded
            and not off
        ):
            carry.running_sums.append((buffer[start : start + numel], running_sum))
        if index in state._owed and not off:
            state._pay_what_is_owed(buffer[start : start + numel], index)
        if residual := state._residual_of(parameter, index):
            fed.append(residual)
        # Without their indices, buckets of equal layers share a plan.
        noise = 0 if state._seed is None else index
        spans.append(Span(start, numel, why, noise=noise, has_residual=bool(residual)))
        start += numel
    residuals = state._residuals if state._switch is None else state._switch.residuals
    feedback = Feedback(residuals, fed) if fed else None
    call = calls.Call(
        "ddp", group, state.recipe, "ddp", True, state._seed, off=off, feedback=feedback
    )
    carries = carry.running_sums or carry.factor is not None
    cuts = [Cut(tuple(spans))]
    work = calls.all_reduce(
        call, [buffer], dist.ReduceOp.AVG, cuts, carry=carry if carries else None
    )
    assert work is not None
    return work.get_future()


def _look_for(known: "weakref.ref[FP8HookState]", module: nn.Module, args: object) -> None:
    """A hook is not told its model, so one that needs it waits for its wrapper's first forward."""
    if not torch.compiler.is_compiling():
        module = getattr(module, "_orig_mod", module)
        for _, state in vars(module).get("_comm_hooks", ()):
            if isinstance(state, FP8HookState) and state is known():
                state._follow(module)


def _copied(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {index: tensor.clone() for index, tensor in tensors.items()}


def _check_version(state: dict[str, Any]) -> None:
    if (version := state.get("version")) not in (1, FORMAT_VERSION):
        raise ValueError(f"FP8HookState reads format 1 or {FORMAT_VERSION}, but got {version!r}")


def _average_sparse(gradient: Tensor, group: ProcessGroup) -> Future[Tensor]:
    _stats.record("ddp", 0, 0, {"sparse gradient": gradient._values().numel()})
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


torch.serialization.add_safe_globals([FP8HookState])
