"""Whether the script holds a model that may score the one that it trains, as in DPO.

If FSDP rounded the weights of only one of the two, their difference would start as noise.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from msamp._cli.run.methods import before
from msamp.fsdp._fsdp2_internals import sharded_units


class References:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """All that have been given a parameter, copied or loaded."""
        register_module_parameter_registration_hook(self._see)
        before(nn.Module, "__setstate__", self._see)

    def may_score(self, model: nn.Module, wrappers: list[nn.Module]) -> bool:
        """The ranks vote, since one alone may hold a copy."""
        if isinstance(model, DistributedDataParallel):
            return False
        sharded = [each for each in wrappers if not isinstance(each, DistributedDataParallel)]
        inner = {module for each in sharded for module in each.modules() if module is not each}
        roots = [each for each in sharded if each not in inner]
        found = _one_is_frozen(roots) or 2 * self._values_outside(roots) >= _values_in(model)
        for group, device in _groups(model).items():
            vote = torch.full((), float(found), device=device)
            dist.all_reduce(vote, group=group)
            found = bool(vote)
        return found

    def _see(self, module: nn.Module, *parameter: object) -> None:
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _values_outside(self, sharded: list[nn.Module]) -> int:
        whole = (module for module in self._modules.values() if "_modules" in vars(module))
        others = {p for module in whole for p in module.parameters()}
        others -= {p for each in sharded for p in _sharded_parameters(each)}
        return sum(p.numel() for p in others if not (p.is_meta or nn.parameter.is_lazy(p)))


def _one_is_frozen(roots: list[nn.Module]) -> bool:
    trains = [each.training and any(p.requires_grad for p in each.parameters()) for each in roots]
    return len(roots) > 1 and not all(trains)


def _values_in(model: nn.Module) -> int:
    shards = model.world_size if isinstance(model, FullyShardedDataParallel) else 1
    return shards * sum(p.numel() for p in _sharded_parameters(model))


def _sharded_parameters(model: nn.Module) -> set[nn.Parameter]:
    if isinstance(model, FullyShardedDataParallel):
        return set(model.parameters()) - model._ignored_params
    users = (user for unit in sharded_units(model) for p in unit.parameters for user in p.users)
    return {getattr(*user) for user in users}


def _groups(model: nn.Module) -> dict[Any, Any]:
    """Return the device of each group: first those of the shards, then those of the replicas."""
    if isinstance(model, FullyShardedDataParallel):
        groups = model.process_group, getattr(model, "_inter_node_pg", None)
        return {group: model.compute_device for group in groups if group is not None}
    units = sharded_units(model)
    shards = {unit.shard_group: unit.device for unit in units if unit.shards > 1}
    return shards | {unit.replica_group: unit.device for unit in units if unit.has_replicas}
