"""The one matcher for the names and patterns with which users exclude parts of a model."""

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from msamp._policy import roles

Patterns = str | Iterable[str] | None
Use = tuple[nn.Module, str]
"""A module that holds a parameter, and the name that it has there."""


class Matched(NamedTuple):
    modules: set[nn.Module]
    """Those that are named, with all that is in them."""
    parameters: set[Use]


def listed(patterns: Patterns, argument: str = "exclude_traffic") -> tuple[str, ...]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found: tuple[Any, ...] = (*patterns,) if several else () if patterns is None else (patterns,)  # type: ignore[misc]
    for pattern in found:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} expects names or patterns, but got {pattern!r}")
    return found


def match(
    model: nn.Module,
    patterns: Patterns,
    argument: str = "exclude_traffic",
    if_unmatched: Literal["raise", "warn", "ignore"] = "raise",
) -> Matched:
    """A pattern matches the end of a dotted name, with or without what torch's wrappers add."""
    found = Matched(set(), set())
    for pattern in listed(patterns, argument):
        named = {*roles.named_modules(model), *model.named_modules(remove_duplicate=False)}
        glob = f"*.{pattern.strip()}"
        outer = [module for name, module in named if fnmatch.fnmatchcase(f".{name}", glob)]
        modules = {inner for module in outer for inner in module.modules()}
        parameters = {
            (module, own)
            for name, module in named
            for own in _tensor_names(module)
            if module in modules or fnmatch.fnmatchcase(f".{name}.{own}", glob)
        }
        problem = f"{argument} has {pattern!r}, which names no module or parameter of"
        if not (modules or parameters) and if_unmatched == "raise":
            raise ValueError(f"{problem} the model")
        if not (modules or parameters) and if_unmatched == "warn":
            warnings.warn(f"{problem} this pipeline stage", stacklevel=2)
        found.modules.update(modules)
        found.parameters.update(parameters)
    return found


def _tensor_names(module: nn.Module) -> list[str]:
    """FSDP1 can turn parameters into plain attributes."""
    attributes = vars(module) | module._parameters
    return [name for name, value in attributes.items() if isinstance(value, Tensor)]
