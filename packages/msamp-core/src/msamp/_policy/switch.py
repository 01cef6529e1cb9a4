"""A switch: what `msamp.enable` has been asked for, by the user or by one of its fronts."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from msamp._formats import FLOAT_DTYPES, FORMATS, Recipe, check_recipe
from msamp._kernels.seeds import Seeds
from msamp._policy import patterns
from msamp._policy.rule import Decision, Rule, Users, parameter_names
from msamp._wire import gate
from msamp._wire.feedback import Residuals

_MARK = "_msamp_switch"
OUTSIDE = "outside the model"
serials = itertools.count()

Decide = Callable[[Users, torch.Size], Decision]


@dataclass(eq=False)
class Switch:
    """Its defaults are those of every front. Pickled models name it, so new fields get defaults."""

    recipe: Recipe = Recipe()
    gradients: bool = True
    weights: bool = True
    patterns: Any = ()
    """What is excluded. They also apply to layers that are added later."""
    excluded: set[tuple[nn.Module, str]] = field(default_factory=set)
    """What the patterns named at first. PEFT may give those parameters other names."""
    yields: bool = False
    """It is `msamp.initialize`'s, and never replaces another kind of switch."""
    keeps_inner: bool = False
    """FSDP1 units inside the model that have a switch keep their recipe."""
    warns: bool = True
    """Whether it is still to warn if nothing is compressed."""
    warned_of: str | None = None
    serial: int = field(default_factory=lambda: next(serials))
    seeds: Seeds = field(default_factory=Seeds)
    residuals: Residuals = field(default_factory=Residuals)

    def __post_init__(self) -> None:
        check_recipe(self.recipe)
        for name in ("gradients", "weights"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, but got {flag!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {"seeds": Seeds(state.pop("draws", None) or 0), "residuals": Residuals()}, **state
        )

    def feeds(self, name: str) -> bool:
        """Return whether the parameter of that name has error feedback."""
        asked = self.recipe.error_feedback
        return name in self.residuals.chosen if asked is None else asked

    @property
    def may_feed(self) -> bool:
        asked = self.recipe.error_feedback
        return FORMATS[self.recipe.format].code_bits < 8 if asked is None else asked

    def see_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        """Muon gives each direction the same step, also those that hold only rounding noise."""
        residuals, groups = self.residuals, optimizer.param_groups
        if self.may_feed and residuals.seen.get(optimizer) != len(groups):
            residuals.seen[optimizer] = len(groups)
            is_muon = any("Muon" in kind.__name__ for kind in type(optimizer).__mro__)
            own = {p for group in groups if group.get("use_muon", is_muon) for p in group["params"]}
            residuals.chosen |= {name for p, name in parameter_names(model).items() if p in own}

    def replaces(self, other: "Switch | None") -> bool:
        return other is None or (other.yields, self.serial) > (self.yields, other.serial)

    def excluded_in(self, model: nn.Module) -> set[tuple[nn.Module, str]]:
        named = self.excluded | patterns.match(model, self.patterns, "exclude", "ignore").parameters
        return {each for module, name in named for each in _sources(module, name)}

    def rule(self, model: nn.Module) -> Decide:
        """Return the rule for `model` under this switch. A wrapper may hold other modules too."""
        rule, inside = Rule(model, self.excluded_in(model)), set(model.modules())

        def decide(users: Users, shape: torch.Size) -> Decision:
            weight, gradient = rule.decide(users, shape, self.recipe)
            if not any(module in inside for module, _ in users):
                weight, gradient = OUTSIDE, gradient if self.yields else OUTSIDE
            return Decision(
                weight if self.weights else "weights=False",
                gradient if self.gradients else "gradients=False",
            )

        return decide

    def check(self, model: nn.Module, decisions: Iterable[Decision]) -> None:
        """Warn if these decisions leave all of a model that trains exact."""
        reasons = {reason for decision in decisions for reason in decision}
        dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
        if dtypes and None not in reasons and not any(map(gate.is_eight_bits, reasons)):
            self.warn(f"every parameter stays exact ({', '.join(sorted(map(str, reasons)))})")
        elif dtypes and dtypes.isdisjoint(FLOAT_DTYPES):
            self.warn(f"its parameters are {' and '.join(sorted(map(str, dtypes)))}")

    def check_group(self, off: str | None) -> None:
        if off:
            self.warn(f"its group is left exact ({off})")

    def warn(self, reason: str) -> None:
        if self.warns and reason != self.warned_of:
            self.warns, self.warned_of = False, reason
            warnings.warn(f"msamp compresses nothing of this model: {reason}", stacklevel=1)


def _sources(module: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """Return the parameters of which a weight is now made, as after `weight_norm` or pruning."""
    if parametrize.is_parametrized(module, name):
        holder = module.get_submodule(f"parametrizations.{name}")
        return [(each, own) for each in holder.modules() for own in _own_names(each)]
    if name in module._parameters:
        return [(module, name)]
    parts = [f"{name}_{part}" for part in ("orig", "g", "v")]
    return [(module, own) for own in _own_names(module) if own in parts] or [(module, name)]


def _own_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False)]


def switch_of(model: nn.Module) -> Switch | None:
    """Return the switch that is on this very module. A copy of the module has a copy of it."""
    return vars(model).get(_MARK)


def set_switch(model: nn.Module, switch: Switch | None) -> None:
    vars(model).pop(_MARK, None) if switch is None else vars(model).update({_MARK: switch})


def switches_in(root: nn.Module) -> dict[nn.Module, Switch]:
    return {module: switch for module in root.modules() if (switch := switch_of(module))}
