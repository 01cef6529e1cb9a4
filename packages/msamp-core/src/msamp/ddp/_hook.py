"""The communication hook and its state."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.futures import Future

from msamp import _stats
from msamp._formats import Recipe, check_recipe
from msamp._kernels import seeds
from msamp.ddp._feedback import Residuals
from msamp.distributed import _algorithms
from msamp.distributed._call import Call, real_group
from msamp.distributed._parts import Fp8Part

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

    call = Call("ddp", state.process_group, state.recipe)
    flat = call.writes(buffer, "the bucket")
    op = call.reduce_with(dist.ReduceOp.AVG, [flat.dtype])
    parameters = bucket.parameters()
    # DDP holds a complex gradient as pairs of real values.
    sizes = [p.numel() * (2 if p.is_complex() and not flat.is_complex() else 1) for p in parameters]
    call.facts |= {"size": sizes, "dtype": flat.dtype}
    seed = state._step if state.recipe.rounding == "stochastic" else None
    parts = []
    for parameter, gradient in zip(parameters, flat.split_with_sizes(sizes), strict=True):
        index = state._indices.setdefault(id(parameter), len(state._indices))
        because = call.why_exact(gradient.dtype, len(gradient))
        part = call.part(gradient, gradient, because, seeds.derive(seed, index))
        if state.error_feedback and isinstance(part, Fp8Part):
            part = state._residuals.feed(index, part, call.size)
        parts.append(part)
    if state.error_feedback:
        call.after.append(lambda: state._residuals.observe(flat))
    # An owner keeps the residual of its sums, so then it must be the same one in any bucket.
    algorithm = partial(_algorithms.all_reduce, parts, op, None, fixed_owners=state.error_feedback)
    work = call.launch(algorithm, parts, [buffer], async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def _check_version(state: dict[str, Any]) -> None:
    if (version := state.get("version")) != FORMAT_VERSION:
        raise ValueError(f"FP8HookState reads format {FORMAT_VERSION}, but got {version!r}")


def _average_sparse(gradient: Tensor, group: ProcessGroup) -> Future[Tensor]:
    _stats.record("ddp", 0, 0, {"sparse gradient": gradient._values().numel()})
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


torch.serialization.add_safe_globals([FP8HookState])
