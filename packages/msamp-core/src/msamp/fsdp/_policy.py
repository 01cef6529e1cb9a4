"""Which parameters travel as FP8. Each is judged whole, however it is cut into shards."""

from collections.abc import Sequence

import torch
from torch import nn

from msamp._formats import Recipe
from msamp.nn._replace import is_linear

Users = Sequence[tuple[nn.Module, str]]
"""Each module that holds a parameter, with the name that it has there."""

FULL_PARAMETERS = "full parameters"
"""Why a gather is exact when its result is read or saved, rather than trained with."""

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def why_weight_is_exact(users: Users, shape: torch.Size, recipe: Recipe) -> str | None:
    """Return why a parameter is gathered exact, or None if it is gathered as FP8."""
    if len(shape) < 2:
        return "one-dimensional"
    if not all(_is_linear_weight(module, name) for module, name in users):
        return "not a linear weight"
    return why_gradient_is_exact(shape, recipe)


def why_gradient_is_exact(shape: torch.Size, recipe: Recipe) -> str | None:
    """Return why a parameter's gradient is reduced exact, or None if it is reduced as FP8."""
    return "below min_numel" if shape.numel() < max(recipe.min_numel, 1) else None


def _is_linear_weight(module: nn.Module, name: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return name in _ATTENTION_WEIGHTS
    return name == "weight" and is_linear(module)
