"""What lets our states pass through torch.distributed.checkpoint.

It keeps one rank's value for a key that several ranks have. Its planner refuses a key that the
checkpoint lacks, and has no hook.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

_OWN = "msamp_rank_"

Fit = Callable[[Any, dict[str, Any]], None]
"""Takes the planner, whose `state_dict` it may change, and what the checkpoint has by key."""


def before_each_load(fit: Fit) -> None:
    """Extend torch's planner, if it is in use. `fit` must leave the keys of others alone."""
    if module := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _extend(module.DefaultLoadPlanner, fit)


def own_name() -> str:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return f"{_OWN}{rank}_of_{ranks}"


def own_entry(state: dict[str, Any]) -> dict[str, Any]:
    """Return the entry of a state dict for what only this rank has. torch stores a tuple whole."""
    before_each_load(_empty_those_missing)
    return {own_name(): (state,)}


def own_part(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what `own_entry` was given on this rank, or else on another, or nothing."""
    keys = (key for key in (own_name(), *state) if key.startswith(_OWN) and key in state)
    return next((state[key][0] for key in keys), {})


def _empty_those_missing(planner: Any, stored: dict[str, Any]) -> None:
    from torch.distributed.checkpoint._traverse import set_element

    for key in [key for key in planner.state_dict if key not in stored]:
        if key.rpartition(".")[2] == own_name():
            del planner.state_dict[key]
            set_element(planner.original_state_dict, planner.mappings[key], ({},))


@functools.cache
def _extend(planner: Any, fit: Fit) -> None:
    stock = planner.set_up_planner

    @functools.wraps(stock)
    def set_up_planner(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.metadata is not None and self.flatten_state_dict:
            fit(self, self.metadata.state_dict_metadata)

    planner.set_up_planner = set_up_planner
