"""Switches on each DDP and FSDP model of this process, just before it first computes.

By then the script has wrapped it, and given it any hook or switch of its own. No hook of torch's
tells of that moment, so `run` is the one place where msamp wraps methods of torch's classes.
"""

import os
import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel

from msamp._cli.run import copies
from msamp._cli.run.methods import before
from msamp._cli.run.references import References
from msamp._formats import Recipe
from msamp._policy import patterns
from msamp._policy.switch import Switch, switch_of, switches_in
from msamp._switch import watch
from msamp._switch.enable import Handle, other_switch, put_on

_LAUNCHERS = "LOCAL_RANK", "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
_HAS_A_HOOK = "The script has registered a communication hook, which took the place of msamp's"
_HAS_A_REFERENCE = (
    "FSDP's weights stayed exact, and are in none of these figures: the script holds another "
    "model, which may be a reference. If it is none, pass --weights"
)


class Models:
    def __init__(self, recipe: Recipe, exclude: Sequence[str], weights: bool | None) -> None:
        self.recipe, self._exclude, self._weights = recipe, tuple(exclude), weights
        self._references = References()
        self.switches: weakref.WeakKeyDictionary[nn.Module, Switch] = weakref.WeakKeyDictionary()
        """The models that this has switched on."""
        self.seen: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """All the outermost wrappers, in the order of their first forwards."""
        self.notes: dict[str, None] = {}
        """Why others were left as they are."""
        self._made: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._inside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._own: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = (
            weakref.WeakKeyDictionary()
        )
        """The modules of each model that this has switched on."""
        self._is_launched = any(name in os.environ for name in _LAUNCHERS)
        self._rank = int(os.environ.get("RANK", "0").strip() or 0)
        for kind in (DistributedDataParallel, FullyShardedDataParallel):
            before(kind, "__init__", self._made.add)
        before(DistributedDataParallel, "_pre_forward", self._see)
        before(DistributedDataParallel, "join_hook", self._see)
        before(DistributedDataParallel, "register_comm_hook", self._make_way)
        before(FullyShardedDataParallel, "forward", self._see)
        before(FSDPState, "_lazy_init", lambda state: [*map(self._see, state._modules)])
        copies.leave_msamp_out(self._holds_ours)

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

    def _holds_ours(self, root: nn.Module) -> bool:
        """The script may since have put on a switch of its own, which copies keep."""
        return any(
            module in own
            for model, own in self._own.items()
            if switch_of(watch.unwrapped(model)) in (None, self.switches.get(model))
            for module in root.modules()
        )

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
            if not switches_in(model):
                self._switch_on(model)
            elif self.recipe != Recipe() or self._exclude or self._weights is not None:
                raise ValueError(
                    "this script switches msamp on itself, so --format, --exclude and --weights "
                    "cannot apply: give those settings in the script"
                )

    def _switch_on(self, model: nn.Module) -> None:
        wrappers = [m for m in (*self._made, *watch.sharded_modules()) if "_modules" in vars(m)]
        if not self.switches:
            patterns.match(nn.ModuleList([model, *wrappers]), self._exclude, "--exclude")
        weights = self._weights is not False
        if self._weights is None and self._references.may_score(model, wrappers):
            weights, self.notes[_HAS_A_REFERENCE] = False, None
        self.switches[model] = Switch(self.recipe, weights=weights, patterns=self._exclude)
        self._own[model] = weakref.WeakSet(model.modules())
        put_on(model, self.switches[model])

    def _make_way(self, ddp: DistributedDataParallel) -> None:
        """DDP takes only one hook. While msamp registers its own, the wrapper has none."""
        if ddp._comm_hooks and ddp in self.switches:
            del self.switches[ddp]
            Handle(ddp).disable()
            self.notes[_HAS_A_HOOK] = None
