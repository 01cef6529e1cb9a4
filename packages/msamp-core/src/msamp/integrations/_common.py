"""What the callbacks share."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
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
        """Return what all ranks share, which the trainer saves from one of them."""
        return {} if self.handle is None else self.handle._switch.seeds.state_dict()

    def _save_own(self, folder: str | os.PathLike[str]) -> None:
        """Write what only this rank has, if anything. Gathering it would flood one host."""
        if self.handle is not None and (state := self.handle.state_dict())["residuals"]:
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(state, _own_file(folder))

    def _load_own(self, folder: str | os.PathLike[str] | None) -> None:
        if self.handle is not None and folder and _own_file(folder).exists():
            self.handle.load_state_dict(torch.load(_own_file(folder), weights_only=True))


def _own_file(folder: str | os.PathLike[str]) -> Path:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return Path(folder) / f"msamp_rank_{rank}_of_{ranks}.pt"
