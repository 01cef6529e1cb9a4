"""The settings of local steps, which all ranks must share, and the schedule that they give."""

import math
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from msamp._formats import Recipe, check_recipe
from msamp._wire.planning.topology import digest
from msamp.optim import _shards

EVERY, FRAGMENTS = 30, 6
_LEAST = 2
"""The interval and the delay as a warm-up begins. An island learns late that it has skipped."""


class Settings(NamedTuple):
    every: int
    recipe: Recipe
    outer_lr: float
    outer_momentum: float
    fragments: int
    delay: int
    warm_up: int

    def interval_at(self, step: int) -> int:
        """Return how many steps lie between two exchanges of a weight."""
        grown = self.every * step // self.warm_up if self.warm_up else self.every
        return min(self.every, max(_LEAST, grown))

    def delay_at(self, step: int) -> int:
        return min(self.delay, max(_LEAST, self.delay * self.interval_at(step) // self.every))


def checked(
    every: Any,
    recipe: Recipe,
    outer_lr: Any,
    outer_momentum: Any,
    fragments: Any,
    delay: Any,
    warm_up: Any,
) -> Settings:
    check_recipe(recipe)
    every = _count("every", every, 1)
    fragments = min(every, FRAGMENTS) if fragments is None else fragments
    fragments = _count("fragments", fragments, 1, every)
    delay = min(every // fragments, every - 1) if delay is None else delay
    delay, warm_up = _count("delay", delay, 0, every - 1), _count("warm_up", warm_up, 0)
    if not (isinstance(outer_lr, int | float) and 0 < outer_lr < math.inf):
        raise ValueError(f"local_steps expects a positive outer_lr, but got {outer_lr!r}")
    if not (isinstance(outer_momentum, int | float) and 0 <= outer_momentum < 1):
        raise ValueError(
            f"local_steps expects outer_momentum in [0, 1), but got {outer_momentum!r}"
        )
    outer = float(outer_lr), float(outer_momentum)
    return Settings(every, recipe, *outer, fragments, delay, warm_up)


def check_alike(model: nn.Module, settings: Settings, island: object) -> None:
    weights = shapes(model), [(p.dtype, p.requires_grad) for p in model.parameters()]
    own = {**settings._asdict(), "the parameters": digest(str(weights)), "island": island is None}
    dist.all_gather_object(everyone := [own] * dist.get_world_size(), own)
    for name, first in everyone[0].items():
        if odd := [rank for rank, theirs in enumerate(everyone) if theirs[name] != first]:
            values = f": {everyone[odd[0]][name]} and {first}" * (name in Settings._fields)
            raise ValueError(
                f"local_steps expects all ranks to agree on {name}, but ranks {odd} differ "
                f"from rank 0{values}"
            )


def shapes(model: nn.Module) -> list[Any]:
    """Return each parameter's shape and strides, since its values travel in the order of memory."""
    return [[list(p.shape), list(p.stride())] for p in model.parameters()]


def check_dense(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        local = _shards.local(parameter) if parameter.requires_grad else None
        if local is not None and not local.permute(local.dim_order()).is_contiguous():
            raise ValueError(
                f"local_steps cannot take {name}, which has gaps in its memory: make it contiguous"
            )


def _count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if type(value) is not int or not least <= value <= most:
        span = f"from {least}" + f" to {most}" * (most < math.inf)
        raise ValueError(f"local_steps expects {name} as a whole number {span}, but got {value!r}")
    return value
