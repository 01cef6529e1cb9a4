"""Makes the weights exact for a state dict or an evaluation, if all their ranks come for that."""

import warnings
from contextlib import ExitStack
from typing import Any

from torch import nn

from msamp.distributed import sharded
from msamp_megatron._weights import Hook, Weights


def show_on_demand(model: nn.Module, weights: list[Weights], undo: ExitStack) -> None:
    while isinstance(inner := getattr(model, "module", None), nn.Module):  # Float16Module.
        model = inner
    to_save = _Demand(weights, "takes a state dict")
    to_evaluate = _Demand(weights, "evaluates")

    def before_forward() -> None:
        if any(module.training for module in model.modules() if module._parameters):
            to_evaluate.is_alone = False
        elif not to_evaluate.is_alone:
            to_evaluate()

    undo.enter_context(model.register_state_dict_pre_hook(Hook([to_save])))
    undo.enter_context(model.register_forward_pre_hook(Hook([before_forward]), prepend=True))
    if hasattr(type(model), "sharded_state_dict"):
        vars(model)["sharded_state_dict"] = _ShardedStateDict(model, Hook([to_save]))
        undo.callback(delattr, model, "sharded_state_dict")


class _ShardedStateDict:
    """That method runs no hook of the model's."""

    def __init__(self, model: Any, before: Hook) -> None:
        self._model, self._before = model, before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before()
        return type(self._model).sharded_state_dict(self._model, *args, **kwargs)


class _Demand:
    def __init__(self, weights: list[Weights], purpose: str) -> None:
        self._weights, self._purpose, self.is_alone = weights, purpose, False
        everyone = max((each.group for each in weights), key=lambda group: group.size())
        self._meeting = sharded.Meeting(everyone, f"megatron {purpose}")

    def __call__(self) -> None:
        if not any(each.trails for each in self._weights):
            return
        self.is_alone = not self._meeting.all_come()
        if self.is_alone:
            warnings.warn(
                f"msamp: this rank {self._purpose} alone, so its weights trail the masters by the "
                "rounding of the last update. For exact ones, do that on every data-parallel rank",
                stacklevel=1,
            )
            return
        for each in self._weights:
            each.make_exact()
