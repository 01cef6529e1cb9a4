"""The one rule for which parameters travel as FP8. Every integration follows it.

Gradients are compressed, and so are gathered linear weights and stacks of experts. Other weights
stay exact. A logit or a routing score is a small difference between large sums, which a rounded
weight can swamp. And FP8 would give all of a norm's gains one value.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from msamp._formats import Recipe, check_recipe
from msamp._policy import roles
from msamp._policy.evaluation import EVAL_MODE, Evaluation
from msamp._policy.exact import suspended
from msamp._policy.on_demand import OnDemand

__all__ = ["EVAL_MODE", "Decision", "Evaluation", "OnDemand", "announce", "decide", "suspended"]

Patterns = str | Iterable[str] | None
Users = Sequence[tuple[nn.Module, str]]
"""Each module that holds a parameter, with the name that it has there."""

EXCLUDED, REPLICATED = "excluded", "replicated"
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

_announced: weakref.WeakKeyDictionary[nn.Module, dict[str, "Decision"]]
_announced = weakref.WeakKeyDictionary()


class Decision(NamedTuple):
    """Why a parameter's weight and its gradient stay exact on the wire. None: it is rounded."""

    weight: str | None
    gradient: str | None


def decide(
    model: nn.Module,
    recipe: Recipe = Recipe(),
    *,
    exclude_traffic: Patterns = None,
    partial: bool = False,
) -> dict[Tensor, Decision]:
    """Apply the rule to each of a model's parameters.

    Args:
        exclude_traffic: Parameters to leave exact, weight and gradient: names or glob patterns that
            match the end of a parameter's dotted name, or of a module's that it is in.
        partial: The model is one stage of a pipeline. A pattern that matches nothing is then a
            warning, and not an error.
    """
    check_recipe(recipe)
    rule = Rule(model, matching(model, exclude_traffic, "warn" if partial else "raise"))
    # Under ZeRO 3 a parameter is empty, and has its shape in an attribute.
    return {
        parameter: rule.decide(users, getattr(parameter, "ds_shape", parameter.shape), recipe)
        for parameter, users in users_of(model).items()
    }


def excluded(model: nn.Module, patterns: Patterns) -> set[Tensor]:
    """Return the parameters that `exclude_traffic` names."""
    return {getattr(module, name) for module, name in matching(model, patterns)}


def announce(model: nn.Module, decisions: Mapping[Tensor, Decision] | None) -> None:
    """Make `msamp.decisions` list what an integration does with a model. None withdraws that."""
    for parameter, users in users_of(model).items():
        announce_for(users, None if decisions is None else decisions.get(parameter))


def announce_for(users: Users, decision: Decision | None) -> None:
    for module, name in users:
        known = _announced.setdefault(module, {})
        known.pop(name, None) if decision is None else known.update({name: decision})


def announced(module: nn.Module) -> Mapping[str, Decision]:
    """Return the decisions on a module's own parameters."""
    return _announced.get(module, {})


class Rule:
    """The rule, for one model. It needs only the modules, since FSDP1 may hide the parameters."""

    def __init__(self, model: nn.Module, excluded: set[tuple[nn.Module, str]]) -> None:
        self._heads, self._routers = roles.heads(model), roles.routers(model)
        named = roles.named_modules(model)
        self._experts = {m for name, m in named if "expert" in name or roles.is_a(m, "Expert")}
        self._excluded = excluded

    def decide(self, users: Users, shape: torch.Size, recipe: Recipe) -> Decision:
        """Judge a parameter whole, however it is cut into shards."""
        if not self._excluded.isdisjoint(users):
            return Decision(EXCLUDED, EXCLUDED)
        small = "below min_numel" if shape.numel() < max(recipe.min_numel, 1) else None
        return Decision(self._why_weight_is_exact(users, shape) or small, small)

    def _why_weight_is_exact(self, users: Users, shape: torch.Size) -> str | None:
        modules, dimensions = {module for module, _ in users}, sum(n > 1 for n in shape)
        if dimensions < 2:
            return "one-dimensional"
        if any(map(roles.is_embedding, modules)):
            return "embedding"
        if modules & self._heads:
            return "output head"
        if modules & self._routers:
            return "router"
        multiplied = all(self._is_multiplied(module, name, dimensions) for module, name in users)
        return None if multiplied else "not a linear weight"

    def _is_multiplied(self, module: nn.Module, name: str, dimensions: int) -> bool:
        if isinstance(module, nn.MultiheadAttention):
            return name in _ATTENTION_WEIGHTS
        if roles.is_linear(module):
            return name.startswith("weight")
        stacked = dimensions == 3 or module in self._experts
        other = "bias" in name or roles.is_a(module, "ConvNd", "Norm", "Parametrization")
        return stacked and not other


def users_of(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            users[parameter].append((module, name))
    return users


def as_patterns(patterns: Patterns, argument: str = "exclude_traffic") -> tuple[str, ...]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed: tuple[Any, ...] = (*patterns,) if several else () if patterns is None else (patterns,)  # type: ignore[misc]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} expects names or patterns, but got {pattern!r}")
    return listed


def matching(
    model: nn.Module,
    patterns: Patterns,
    if_unmatched: Literal["raise", "warn", "ignore"] = "raise",
    argument: str = "exclude_traffic",
) -> set[tuple[nn.Module, str]]:
    """Return each parameter that the patterns name, as its module and its name there."""
    found: set[tuple[nn.Module, str]] = set()
    for pattern in as_patterns(patterns, argument):
        text = pattern.strip()
        matched = {
            (module, own)
            for name, module in roles.named_modules(model)
            for own in _tensor_names(module)
            if roles.matches(f"{name}.{own}", text) or roles.matches(f"{name}.{own}", f"{text}.*")
        }
        problem = f"{argument} has {pattern!r}, which names no parameter of"
        if not matched and if_unmatched == "raise":
            raise ValueError(f"{problem} the model")
        if not matched and if_unmatched == "warn":
            warnings.warn(f"{problem} this pipeline stage", stacklevel=2)
        found |= matched
    return found


def _tensor_names(module: nn.Module) -> list[str]:
    """FSDP1 can turn parameters into plain attributes."""
    attributes = vars(module) | module._parameters
    return [name for name, value in attributes.items() if isinstance(value, Tensor)]
