"""What the callbacks share."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from msamp import _checkpoints
from msamp._formats import Recipe
from msamp._local import steps
from msamp._local.optimizers import parameters_of, tensors_of
from msamp._policy.patterns import Patterns, listed
from msamp._policy.switch import Switch, switches_in
from msamp._switch.enable import Handle, decisions, enable, put_on
from msamp.optim import _convert

_of_callbacks: "weakref.WeakSet[Switch]" = weakref.WeakSet()


class Switching:
    """A callback's options, and the state of the switch that it has put on."""

    def __init__(
        self,
        recipe: Recipe = Switch.recipe,
        *,
        gradients: bool = Switch.gradients,
        weights: bool = Switch.weights,
        exclude: Patterns = None,
        local_steps: int | Mapping[str, Any] | None = None,
    ) -> None:
        Switch(recipe, gradients, weights)  # It checks them.
        self._chosen: dict[str, Any] = {
            "recipe": dataclasses.asdict(recipe),
            "gradients": gradients,
            "weights": weights,
            "exclude": list(listed(exclude, "exclude")),
        }
        is_short = local_steps is not None and not isinstance(local_steps, Mapping)
        self._local_options: Any = {"every": local_steps} if is_short else local_steps
        if self._local_options is not None:
            steps.check_options(self._local_options)  # type: ignore[arg-type]
        self._local: steps.LocalSteps | None = None
        self.handle: Handle | None = None
        """What `msamp.enable` has returned, once training has begun."""

    def _switch_on(
        self, model: nn.Module, saved: Mapping[str, Any] | None, **changed: bool
    ) -> None:
        defaults = Switching()._chosen
        given = [name for name, value in self._chosen.items() if value != defaults[name]]
        if hasattr(type(model), "zero_optimization_stage") and decisions(model):
            # It is a DeepSpeed engine, whose config has switched compression on.
            if given:
                raise ValueError(
                    f"under DeepSpeed, FP8Callback cannot apply its {' and '.join(given)}: set "
                    'them in the "msamp" section of the config, and give the callback no arguments'
                )
            return
        options: dict[str, Any] = {**self._chosen, **changed}
        own = {m: s for m, s in switches_in(model).items() if not (s.yields or s in _of_callbacks)}
        if own and not given:  # The script has called `enable`, and those settings hold.
            first = next(iter(own.values()))
            excluded = {each for inner, switch in own.items() for each in switch.excluded_in(inner)}
            weights = first.weights and options["weights"]
            put_on(model, Switch(first.recipe, first.gradients, weights, first.patterns, excluded))
            self.handle = Handle(model)
        else:
            self.handle = enable(model, Recipe(**options.pop("recipe")), **options)
            _of_callbacks.add(self.handle._switch)
        if saved:
            self.handle.load_state_dict(saved)

    def _take_local_steps(
        self, model: nn.Module, optimizers: list[Any], trainer: Any, *methods: str
    ) -> None:
        """Sync before each of the trainer's methods that read the model, until training ends."""
        if self._local_options is None:
            return
        last: Any = optimizers[-1] if optimizers else None
        if not (local := steps.local_steps(model, last, **self._local_options))._is_on:
            return
        self._local = local
        self._optimizers, self._undo = [*map(_convert.unwrapped, optimizers)], ExitStack()
        self._undo.callback(local._end)
        for name in methods if trainer is not None else ():
            vars(trainer)[name] = _after(local.sync, getattr(trainer, name))
            self._undo.callback(vars(trainer).pop, name)

    def _end_local_steps(self) -> None:
        if self._local is not None:
            self._local = None
            self._undo.close()

    def _saved(self) -> dict[str, Any]:
        """Return what all ranks share, which the trainer saves from one of them."""
        return {} if self.handle is None else self.handle._switch.seeds.state_dict()

    def _save_own(self, folder: str | os.PathLike[str]) -> None:
        """Write what only this rank has, if anything. Gathering it would flood one host."""
        state = {} if self.handle is None else self.handle.state_dict()
        if self._local is not None:
            # Each island's optimizer has a state of its own, and a trainer saves only one.
            inner = {
                key: each.detach().cpu() for key, each in _state_tensors(self._optimizers).items()
            }
            state |= {"local_steps": self._local.state_dict(), "optimizer": inner}
        if _checkpoints.own_part(state).get("residuals") or self._local is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(state, _own_file(folder))

    def _load_own(self, folder: str | os.PathLike[str] | None) -> None:
        found = folder and _own_file(folder).exists()
        state = torch.load(_own_file(folder), weights_only=True) if folder and found else {}
        if self.handle is not None and state:
            self.handle.load_state_dict(state)
        if self._local is not None:  # All ranks call it, also one whose file is missing.
            self._local.load_state_dict(state.get("local_steps", {"version": steps.FORMAT_VERSION}))
            self._local._take_in_loads()  # The weights are here, so a later load is of others.
            for key, tensor in _state_tensors(self._optimizers).items():
                if (
                    saved := state.get("optimizer", {}).get(key)
                ) is not None and saved.shape == tensor.shape:
                    tensor.copy_(saved)


def _state_tensors(optimizers: list[Any]) -> dict[str, torch.Tensor]:
    states = (each.state.get(p, {}) for each in optimizers for p in parameters_of(each))
    return {
        f"{index} {name}": tensor
        for index, state in enumerate(states)
        for name, tensor in tensors_of(state).items()
    }


def _after(first: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return both


def _own_file(folder: str | os.PathLike[str]) -> Path:
    return Path(folder) / f"{_checkpoints.own_name()}.pt"
