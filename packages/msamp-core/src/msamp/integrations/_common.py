"""What the callbacks share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from msamp._decisions import decisions
from msamp._formats import Recipe
from msamp._switch.enable import Handle, checked_options, enable
from msamp.distributed.policy import Patterns


class Switching:
    """A callback's options, and the state of the switch that it has put on."""

    def __init__(
        self,
        recipe: Recipe = Recipe(),
        *,
        gradients: bool = True,
        weights: bool = True,
        exclude: Patterns = None,
    ) -> None:
        patterns = checked_options(recipe, gradients, weights, exclude)
        self._chosen: dict[str, Any] = {
            "recipe": dataclasses.asdict(recipe),
            "gradients": gradients,
            "weights": weights,
            "exclude": list(patterns),
        }
        self._handle: Handle | None = None

    def _switch_on(
        self, model: nn.Module, saved: Mapping[str, Any] | None, **changed: bool
    ) -> None:
        if hasattr(type(model), "zero_optimization_stage") and decisions(model):
            # It is a DeepSpeed engine, whose config has switched compression on.
            defaults = Switching()._chosen
            if given := [name for name, value in self._chosen.items() if value != defaults[name]]:
                raise ValueError(
                    f"under DeepSpeed, FP8Callback cannot apply its {' and '.join(given)}: set "
                    'them in the "msamp" section of the config, and give the callback no arguments'
                )
            return
        options: dict[str, Any] = {**self._chosen, **changed}
        self._handle = enable(model, Recipe(**options.pop("recipe")), **options)
        if saved:
            self._handle.load_state_dict(saved)

    def _saved(self) -> dict[str, Any]:
        return {} if self._handle is None else self._handle.state_dict()
