"""Switches on each DDP and FSDP model of this process, just before it first computes.

By then the script has wrapped it, and given it any hook or switch of its own. No hook of torch's
tells of that moment, so this is the one place where msamp wraps methods of torch's classes.
"""

import os
import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel

from msamp._cli.run.methods import before
from msamp._formats import Recipe
from msamp._policy import patterns
from msamp._policy.switch import Switch, switches_in
from msamp._switch import watch
from msamp._switch.enable import Handle, other_switch, put_on

_LAUNCHERS = "LOCAL_RANK", "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"


class Models:
    def __init__(self, recipe: Recipe, exclude: Sequence[str]) -> None:
        self.recipe, self._exclude = recipe, tuple(exclude)
        self.switches: weakref.WeakKeyDictionary[nn.Module, Switch] = weakref.WeakKeyDictionary()
        """The models that this has switched on."""
        self.seen: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """All the outermost wrappers, in the order of their first forwards."""
        self.notes: dict[str, None] = {}
        """Why others were left as they are."""
        self._made: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._inside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_launched = any(name in os.environ for name in _LAUNCHERS)
        self._rank = int(os.environ.get("RANK", "0").strip() or 0)
        for kind in (DistributedDataParallel, FullyShardedDataParallel):
            before(kind, "__init__", self._made.add)
        before(DistributedDataParallel, "_pre_forward", self._see)
        before(DistributedDataParallel, "join_hook", self._see)
        before(FullyShardedDataParallel, "forward", self._see)
        before(FSDPState, "_lazy_init", lambda state: [*map(self._see, state._modules)])

    def rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else self._rank

    def turn(self, model: nn.Module, on: bool) -> None:
        if on:
            old = self.switches[model]
            self.switches[model] = Switch(old.recipe, True, old.weights, old.patterns, old.excluded)
            self.switches[model].seeds, self.switches[model].warns = old.seeds, False
            self.switches[model].residuals = old.residuals
            put_on(model, self.switches[model])
        else:
            Handle(model).disable()

    def _see(self, model: nn.Module) -> None:
        if model in self._inside:
            return
        self._inside.update(model.modules())
        self._rank = self.rank()
        if dist.get_world_size() == 1:
            return
        if not self._is_launched and "LOCAL_RANK" in os.environ:
            self.notes["The script starts its own ranks, which would not follow. Use torchrun"] = (
                None
            )
        elif remedy := other_switch(model):
            self.notes[f"This is {remedy}"] = None
        else:
            self.seen[model] = None
            if switches_in(model):
                return
            wrappers = [m for m in (*self._made, *watch.sharded_modules()) if "_modules" in vars(m)]
            if not self.switches:
                patterns.match(nn.ModuleList([model, *wrappers]), self._exclude, "--exclude")
            self.switches[model] = Switch(
                self.recipe, weights=not _has_a_reference(wrappers), patterns=self._exclude
            )
            put_on(model, self.switches[model])


def _has_a_reference(wrappers: list[nn.Module]) -> bool:
    """Return whether a sharded model only scores another, which then must not be rounded alone."""
    sharded = [each for each in wrappers if not isinstance(each, DistributedDataParallel)]
    inner = {module for each in sharded for module in each.modules() if module is not each}
    roots = [each for each in sharded if each not in inner]
    trains = [each.training and any(p.requires_grad for p in each.parameters()) for each in roots]
    return len(roots) > 1 and not all(trains)
