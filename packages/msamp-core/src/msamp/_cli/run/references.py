"""Whether the script holds a model that may score the one that it trains, as in DPO.

If FSDP rounded the weights of only one of the two, their difference would start as noise.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from msamp._cli.run.methods import before
from msamp.fsdp._fsdp2_internals import sharded_units


class References:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """All that have been built of others, copied or loaded."""
        register_module_module_registration_hook(self._see)
        before(nn.Module, "__setstate__", self._see)

    def may_score(self, model: nn.Module, wrappers: list[nn.Module]) -> bool:
        """Ranks that gather together vote, since one alone may hold a copy."""
        if isinstance(model, DistributedDataParallel):
            return False
        sharded = [each for each in wrappers if not isinstance(each, DistributedDataParallel)]
        found = _one_is_frozen(sharded) or 2 * self._values_outside(sharded) > _values_in(model)
        for group, device in _shard_groups(model).items():
            vote = torch.full((), float(found), device=device)
            dist.all_reduce(vote, group=group)
            found = bool(vote)
        return found

    def _see(self, module: nn.Module, *child: object) -> None:
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _values_outside(self, sharded: list[nn.Module]) -> int:
        whole = (module for module in self._modules.values() if "_modules" in vars(module))
        others = {p for module in whole for p in module.parameters()}
        others -= {p for each in sharded for p in each.parameters()}
        return sum(p.numel() for p in others if not (p.is_meta or nn.parameter.is_lazy(p)))


def _one_is_frozen(sharded: list[nn.Module]) -> bool:
    inner = {module for each in sharded for module in each.modules() if module is not each}
    roots = [each for each in sharded if each not in inner]
    trains = [each.training and any(p.requires_grad for p in each.parameters()) for each in roots]
    return len(roots) > 1 and not all(trains)


def _values_in(model: nn.Module) -> int:
    shards = model.world_size if isinstance(model, FullyShardedDataParallel) else 1
    return shards * sum(p.numel() for p in model.parameters())


def _shard_groups(model: nn.Module) -> dict[Any, Any]:
    if isinstance(model, FullyShardedDataParallel):
        return {model.process_group: model.compute_device}
    return {unit.shard_group: unit.device for unit in sharded_units(model) if unit.shards > 1}
