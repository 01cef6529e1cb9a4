"""A switch: what `msamp.enable`, `msamp.initialize` or `msamp.fsdp` has asked of a model."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from msamp._formats import FLOAT_DTYPES, Recipe
from msamp._kernels import seeds
from msamp.distributed import policy
from msamp.distributed.policy import Decision

_MARK = "_msamp_switch"
OUTSIDE = "outside the model"
_serials = itertools.count()

Decide = Callable[[policy.Users, torch.Size], Decision]


@dataclass(eq=False)
class Switch:
    """Pickled models name this class, so it keeps its name and module. New fields get defaults."""

    recipe: Recipe = Recipe()
    gradients: bool = True
    weights: bool = True
    patterns: tuple[str, ...] = ()
    """What is excluded. They also apply to layers that are added later."""
    excluded: set[tuple[nn.Module, str]] = field(default_factory=set)
    """What the patterns named at first. PEFT may give those parameters other names."""
    yields: bool = False
    """It is `msamp.initialize`'s, and never replaces another kind of switch."""
    draws: int | None = None
    """How many seeds it has given out. None: they come from torch's generator."""
    warns: bool = False
    """Whether it is still to warn if nothing is compressed."""
    warned_of: str | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        unclaimed_copies.add(self)

    def replaces(self, other: "Switch | None") -> bool:
        return other is None or (other.yields, self.serial) > (self.yields, other.serial)

    def next_seed(self) -> int | None:
        if self.draws is None or self.recipe.rounding == "nearest":
            return None
        self.draws += 1
        return seeds.derive(self.draws, "switch")

    def excluded_in(self, model: nn.Module) -> set[tuple[nn.Module, str]]:
        return self.excluded | policy.matching(model, self.patterns, if_unmatched="ignore")

    def rule(self, model: nn.Module) -> Decide:
        """Return the rule for `model` under this switch. A wrapper may hold other modules too."""
        rule, inside = policy.Rule(model, self.excluded_in(model)), set(model.modules())

        def decide(users: policy.Users, shape: torch.Size) -> Decision:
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
        if dtypes and None not in reasons:
            self.warn(f"every parameter stays exact ({', '.join(sorted(map(str, reasons)))})")
        elif dtypes and dtypes.isdisjoint(FLOAT_DTYPES):
            self.warn(f"its parameters are {' and '.join(sorted(map(str, dtypes)))}")

    def warn(self, reason: str) -> None:
        if self.warns and reason != self.warned_of:
            self.warns, self.warned_of = False, reason
            warnings.warn(f"msamp compresses nothing of this model: {reason}", stacklevel=1)


unclaimed_copies: weakref.WeakSet[Switch] = weakref.WeakSet()
"""The switches of copied and unpickled models that nothing watches yet."""


def switch_of(model: nn.Module) -> Switch | None:
    """Return the switch that is on this very module. A copy of the module has a copy of it."""
    return vars(model).get(_MARK)


def set_switch(model: nn.Module, switch: Switch | None) -> None:
    vars(model).pop(_MARK, None) if switch is None else vars(model).update({_MARK: switch})


def switches_in(root: nn.Module) -> dict[nn.Module, Switch]:
    return {module: switch for module in root.modules() if (switch := switch_of(module))}
