"""Lets torch.distributed.checkpoint load checkpoints whose keys are not those of our state dict.

Its planner refuses a key that the checkpoint lacks, and has no hook. A stock Adam's checkpoint
lacks our own settings, and an unsharded model's from release 0.1.1 has codes in place of values.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msamp.optim import _shards, _state
from msamp.optim._moment_tensor import NAMES
from msamp.optim._settings import OWN_DEFAULTS


def extend() -> None:
    """Teach torch's planner, if it is in use. It changes nothing for other optimizers' keys."""
    if module := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _extend(module.DefaultLoadPlanner)


@functools.cache
def _extend(planner: Any) -> None:
    stock = planner.set_up_planner

    @functools.wraps(stock)
    def set_up_planner(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.metadata is not None and self.flatten_state_dict:
            _fit(self, self.metadata.state_dict_metadata)

    planner.set_up_planner = set_up_planner


def _fit(planner: Any, stored: dict[str, Any]) -> None:
    wanted, fills = planner.state_dict, dict[str, Callable[[], None]]()
    for key in [key for key in wanted if key not in stored]:
        group, _, name = key.rpartition(".")
        if name in OWN_DEFAULTS and f"{group}.msamp_version" in planner.mappings:
            del wanted[key]
        elif name in NAMES and f"{key}.codes" in stored:
            parts, target = {}, wanted.pop(key)
            for part in ("codes", "scales"):
                found = stored[f"{key}.{part}"]
                empty = torch.empty(found.size, dtype=found.properties.dtype, device="cpu")
                wanted[f"{key}.{part}"] = parts[part] = empty
            fills[key] = functools.partial(_fill, target, name, parts)
    if not fills:
        return
    waiting, commit = dict.fromkeys(fills, 2), planner.commit_tensor

    def commit_tensor(item: Any, tensor: Tensor) -> None:
        commit(item, tensor)
        if (key := item.dest_index.fqn.rpartition(".")[0]) in waiting:
            waiting[key] -= 1
            if not waiting[key]:
                fills.pop(key)()

    planner.commit_tensor = commit_tensor


def _fill(target: Any, name: str, parts: dict[str, Tensor]) -> None:
    values = _state.decoded({name: parts}, name).view(target.shape)
    if not hasattr(target, "local_shards"):
        _shards.local(target).copy_(_shards.local_like(values, target))
        return
    for shard in target.local_shards():  # FSDP1's.
        box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        shard.tensor.copy_(values[tuple(slice(start, start + size) for start, size in box)])
