"""What the callbacks share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from msamp._formats import Recipe
from msamp._policy.patterns import Patterns, listed
from msamp._policy.switch import Switch
from msamp._switch.enable import Handle, decisions, enable


class Switching:
    """A callback's options, and the state of the switch that it has put on."""

    def __init__(
        self,
        recipe: Recipe = Switch.recipe,
        *,
        gradients: bool = Switch.gradients,
        weights: bool = Switch.weights,
        exclude: Patterns = None,
    ) -> None:
        Switch(recipe, gradients, weights)  # It checks them.
        self._chosen: dict[str, Any] = {
            "recipe": dataclasses.asdict(recipe),
            "gradients": gradients,
            "weights": weights,
            "exclude": list(listed(exclude, "exclude")),
        }
        self.handle: Handle | None = None
        """What `msamp.enable` has returned, once training has begun."""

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
        self.handle = enable(model, Recipe(**options.pop("recipe")), **options)
        if saved:
            self.handle.load_state_dict(saved)

    def _saved(self) -> dict[str, Any]:
        return {} if self.handle is None else self.handle.state_dict()
