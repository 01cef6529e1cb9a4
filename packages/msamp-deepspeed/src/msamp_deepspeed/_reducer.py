"""One engine's calls of core's collectives."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work

from msamp import Recipe
from msamp.distributed import sharded
from msamp.distributed.policy import Decision, Exact, Seeds, suspended

GRADIENTS = "deepspeed_gradients"
WEIGHTS = "deepspeed_weights"

Decisions = dict[Tensor, Decision]
Gradient = tuple[Tensor, str | None]
"""Values to reduce, and the reason why they travel exact, if they do."""


class Pending(NamedTuple):
    """A reduction in flight."""

    work: Work | None = None
    results: Sequence[Tensor] = ()
    factor: float = 1.0

    def wait(self) -> None:
        """Make the results usable on the current stream."""
        if self.work is not None:
            self.work.wait()
        for result in self.results:
            if self.factor != 1:
                result.mul_(self.factor)
            if result.is_cuda:  # With overlap_comm this is not the stream that allocated it.
                result.record_stream(torch.cuda.current_stream(result.device))


def wait_for(*started: Pending) -> None:
    """Reductions that are all started before the first is waited for overlap."""
    for pending in started:
        pending.wait()


class GradientReducer:
    """Starts sums of gradients by a recipe, in the current stream's order.

    Stochastic rounding is seeded from the step and the call's place in it, so that a run resumes to
    the bit from DeepSpeed's own checkpoints.
    """

    def __init__(self, engine: Any, recipe: Recipe, decisions: Decisions) -> None:
        self.recipe, self._decisions = recipe, decisions
        self._engine = weakref.ref(engine)
        self._step = self._calls = 0
        self.is_repeating = False

    def why_gradient_is_exact(self, parameter: Any) -> str | None:
        return getattr(self._decisions.get(parameter), "gradient", None)

    def why_weight_is_exact(self, parameter: Any) -> str | None:
        return getattr(self._decisions.get(parameter), "weight", "not in the model")

    def recipe_now(self) -> Recipe:
        """Inside `msamp.exact`, or while `is_repeating`, it is one that rounds nothing."""
        engine = self._engine()
        reason = "reduced before" if self.is_repeating else engine and suspended([engine.module])
        return Exact(reason=reason) if reason else self.recipe

    def restart(self) -> None:
        """Begin the step's seeds anew, as after loading a checkpoint."""
        self._calls = 0

    def seed(self, *, same_on_all_stages: bool = False) -> int | None:
        step = getattr(self._engine(), "global_steps", 0)
        if step != self._step:
            self._step, self._calls = step, 0
        self._calls += 1
        return Seeds(step << 32 | (0 if same_on_all_stages else self._calls)).next(self.recipe)

    def all_reduce(
        self, gradients: Sequence[Gradient], group: Any, divisor: float, seed: int | None = None
    ) -> Pending:
        """Replace each gradient with its sum over the group, divided by `divisor`."""
        if not gradients:
            return Pending()
        (op, factor), (tensors, exact) = _averaging(group, divisor), zip(*gradients, strict=True)
        work = sharded.all_reduce(tensors, op, group, exact=exact, **self._settings(seed))
        return Pending(work, tensors, factor)

    def reduce_to_owners(
        self, owned: Sequence[Sequence[Gradient]], group: Any, divisor: float
    ) -> Pending:
        """Like `all_reduce`, but only rank r is sure to get `owned[r]`.

        A bucket of stage 1 or 2 often has one owner. Among many ranks, all of them sending to it
        takes far longer than an all-reduce.
        """
        sizes = [sum(tensor.numel() for tensor, _ in own) for own in owned if own]
        if not sizes or not sharded.suits_reduce_scatter(max(sizes), sum(sizes), group.size()):
            return self.all_reduce([each for own in owned for each in own], group, divisor)
        tensors = [[tensor for tensor, _ in own] for own in owned]
        exact = [[reason for _, reason in own] for own in owned]
        (op, factor), mine = _averaging(group, divisor), tensors[group.rank()]
        work = sharded.reduce_scatter(mine, tensors, op, group, exact=exact, **self._settings())
        return Pending(work, mine, factor)

    def reduce_to_shards(
        self,
        outputs: Sequence[Tensor],
        wholes: Sequence[Tensor],
        shards: Sequence[sharded.Shards],
        group: Any,
        divisor: float,
    ) -> Pending:
        """Like `all_reduce`, but each rank gets only its shard of each tensor, in `outputs`."""
        if not wholes:
            return Pending()
        op, factor = _averaging(group, divisor)
        work = sharded.reduce_scatter_flat(outputs, wholes, shards, op, group, **self._settings())
        return Pending(work, outputs, factor)

    def _settings(self, seed: int | None = None) -> dict[str, Any]:
        seed = self.seed() if seed is None else seed
        return {"async_op": True, "recipe": self.recipe_now(), "kind": GRADIENTS, "seed": seed}


def _averaging(group: Any, divisor: float) -> tuple[Any, float]:
    """Divide inside the float32 sum, where float16 gradients cannot overflow."""
    return (ReduceOp.SUM, 1.0) if divisor == 1 else (ReduceOp.AVG, group.size() / divisor)
