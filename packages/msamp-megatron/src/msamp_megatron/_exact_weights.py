"""Makes the weights exact for a state dict or an evaluation, if all their ranks come for that."""

import functools
from contextlib import ExitStack
from typing import Any

from torch import nn

from msamp.distributed.policy import OnDemand
from msamp_megatron._weights import Weights


def show_on_demand(model: nn.Module, weights: list[Weights], undo: ExitStack) -> None:
    while isinstance(inner := getattr(model, "module", None), nn.Module):  # Float16Module.
        model = inner

    def make_exact() -> None:
        for each in weights:
            each.make_exact()

    groups = [each.group for each in weights]
    demand = OnDemand(model, groups, lambda: [each.settled() for each in weights], make_exact)
    undo.callback(demand.close)
    for each in weights:
        each.on_change = demand.note_trailing
    if hasattr(type(model), "sharded_state_dict"):
        vars(model)["sharded_state_dict"] = _ShardedStateDict(model, demand)
        undo.callback(delattr, model, "sharded_state_dict")


class _ShardedStateDict:
    """That method runs no hook of the model's, and those of many layers."""

    def __init__(self, model: Any, demand: OnDemand) -> None:
        self._model, self._demand = model, demand

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._demand.before_saving()
        with self._demand.paused():
            return type(self._model).sharded_state_dict(self._model, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the model is in no bucket."""
        return functools.partial, (type(self._model).sharded_state_dict, self._model)
