"""The one rule for which parameters are rounded. Every integration follows it.

Gradients are compressed, and so are gathered linear weights and stacks of experts. Other weights
stay exact. A logit or a routing score is a small difference between large sums, which a rounded
weight can swamp. And rounding would give all of a norm's gains one value.

Under int2 the gradients of those, and of a first layer, have 8 bits. Their values differ widely
inside a block, and a rotation's noise would drown the small ones.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from msamp._formats import INT2, Recipe, check_recipe
from msamp._policy import patterns, roles
from msamp._policy.patterns import Patterns
from msamp._wire import gate

Users = Sequence[tuple[nn.Module, str]]
"""Each module that holds a parameter, with the name that it has there."""

EXCLUDED, REPLICATED = "excluded", "replicated"
_HARMED_BY_TWO_BITS = "embedding", "output head", "router", "first layer", "one-dimensional"
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

_announced: weakref.WeakKeyDictionary[nn.Module, dict[str, "Decision"]]
_announced = weakref.WeakKeyDictionary()


class Decision(NamedTuple):
    """Why a parameter's weight and its gradient stay exact on the wire. None: it is rounded.

    Under int2, a gradient's reason may also be one like "in 8 bits: embedding".
    """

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
    excluded = patterns.match(model, exclude_traffic, if_unmatched="warn" if partial else "raise")
    rule = Rule(model, excluded.parameters)
    # Under ZeRO 3 a parameter is empty, and has its shape in an attribute.
    return {
        parameter: rule.decide(users, getattr(parameter, "ds_shape", parameter.shape), recipe)
        for parameter, users in users_of(model).items()
    }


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
        self._excluded, self._first = excluded, roles.first_layer(model)

    def decide(self, users: Users, shape: torch.Size, recipe: Recipe) -> Decision:
        """Judge a parameter whole, however it is cut into shards."""
        if not self._excluded.isdisjoint(users):
            return Decision(EXCLUDED, EXCLUDED)
        small = gate.why_exact(recipe, torch.float32, shape.numel())
        weight = self._why_weight_is_exact(users, shape)
        role = "first layer" if self._first in dict(users) else weight
        if recipe.format == INT2.name and role in _HARMED_BY_TWO_BITS and not small:
            return Decision(weight, f"{gate.IN_EIGHT_BITS}{role}")
        return Decision(weight or small, small)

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


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """Return a name for each parameter, which is the same under any of torch's wrappers."""
    return {
        parameter: f"{prefix}.{name}".removeprefix(".")
        for prefix, module in roles.named_modules(model)
        for name, parameter in module.named_parameters(recurse=False)
    }


def users_of(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            users[parameter].append((module, name))
    return users
