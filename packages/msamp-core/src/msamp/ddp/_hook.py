"""The communication hook and its state."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.futures import Future

from msamp import _stats
from msamp._engine.guards import collective
from msamp._formats import Recipe, check_recipe
from msamp._kernels import seeds
from msamp.ddp._feedback import Residuals
from msamp.distributed import _lists
from msamp.distributed._call import make_call, real_group
from msamp.distributed._cuts import Cut, Span

FORMAT_VERSION = 1


class FP8HookState:
    """The settings of `fp8_compress_hook`, and what it carries from step to step, for one model.

    Args:
        process_group: The group that DDP was given. None: the default one.
        recipe: How to round. `min_numel` applies to each parameter.
        error_feedback: Add what rounding lost to the next step's gradient. It costs 4 bytes a
            parameter.
    """

    __module__ = "msamp.ddp"  # Saved files name the public path.

    def __init__(
        self,
        process_group: ProcessGroup | None = None,
        recipe: Recipe = Recipe(),
        error_feedback: bool = False,
    ) -> None:
        check_recipe(recipe)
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

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. With error feedback, each rank has to save its own."""
        residuals = {index: tensor.clone() for index, tensor in self._residuals.settle().items()}
        return {
            "version": FORMAT_VERSION,
            "step": self._step,
            "residuals": residuals,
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
        return self.state_dict() | {
            "recipe": vars(self.recipe),
            "error_feedback": self.error_feedback,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state)
        FP8HookState.__init__(self, None, Recipe(**state["recipe"]), state["error_feedback"])
        self._restore(state)
        self._unpickled_from = state["rank"]  # Checked at the first step: it needs a group.

    def _see_bucket(self, index: int) -> None:
        """Start a step where the buckets' indices start over. DDP may skip any, the first too."""
        if self._last_bucket is None or index <= self._last_bucket:
            self._check_rank(self._unpickled_from)
            self._step += 1
            self._residuals.settle()
        self._last_bucket = index

    def _check_rank(self, saved: tuple[int, int] | None) -> None:
        if saved is not None and tuple(saved) != self._rank():
            raise ValueError(
                f"residuals belong to one rank: these are from (rank, ranks) = {saved}, but this "
                f"is {self._rank()}. Save a state on each rank, or resume with a new one"
            )

    def _restore(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._residuals = Residuals({index: t.clone() for index, t in state["residuals"].items()})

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
    state._see_bucket(bucket.index())
    buffer = bucket.buffer()
    if buffer.is_sparse:
        return _average_sparse(buffer, real_group(state.process_group))

    return _average(state, bucket, buffer).then(lambda done: done.value()[0])


@collective
def _average(state: FP8HookState, bucket: dist.GradBucket, buffer: Tensor) -> Future[list[Tensor]]:
    stochastic = state.recipe.rounding == "stochastic"
    seed = seeds.derive(state._step, "ddp") if stochastic else None
    call = make_call("ddp", state.process_group, state.recipe, async_op=True, seed=seed)
    parameters, known = bucket.parameters(), state._indices
    indices = [known.setdefault(id(parameter), len(known)) for parameter in parameters]
    # DDP holds a complex gradient as pairs of real values.
    sizes = [
        p.numel() * (2 if p.is_complex() and not buffer.is_complex() else 1) for p in parameters
    ]
    # Without their indices, buckets of equal layers share a plan.
    spans = tuple(
        Span(start, size, noise=index if stochastic else 0)
        for start, size, index in zip(
            itertools.accumulate(sizes, initial=0), sizes, indices, strict=False
        )
    )
    residuals, after = {}, None
    if state.error_feedback and _lists.rounds(call, buffer):
        residuals = {
            place: state._residuals.feed(index, buffer[span.start : span.start + span.numel])
            for place, (index, span) in enumerate(zip(indices, spans, strict=True))
            if span.numel >= state.recipe.min_numel
        }
        after = functools.partial(state._residuals.observe, buffer)
    work = _lists.all_reduce(
        call, [buffer], dist.ReduceOp.AVG, [Cut(spans)], residuals=residuals, after=after
    )
    assert work is not None
    return work.get_future()


def _check_version(state: dict[str, Any]) -> None:
    if (version := state.get("version")) != FORMAT_VERSION:
        raise ValueError(f"FP8HookState reads format {FORMAT_VERSION}, but got {version!r}")


def _average_sparse(gradient: Tensor, group: ProcessGroup) -> Future[Tensor]:
    _stats.record("ddp", 0, 0, {"sparse gradient": gradient._values().numel()})
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


torch.serialization.add_safe_globals([FP8HookState])
