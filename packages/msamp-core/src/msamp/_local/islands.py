"""Which ranks form an *island*, and keeping a model's gradients inside it."""

import copy
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from msamp._policy.exact import OwnHook
from msamp._switch.enable import other_switch
from msamp._wire.calls import real_group
from msamp._wire.guards import after_backward
from msamp._wire.running import torch_groups
from msamp._wire.running.channel import channel_for
from msamp.ddp import _wrappers
from msamp.distributed import sharded
from msamp.distributed.policy import Exact
from msamp.optim import _shards

INSIDE = "local_steps_inside"
"""The kind of an island's own traffic in `stats()`."""
INSIDE_RECIPE = Exact(reason="inside an island")


def refuse_other_wrappers(model: object) -> None:
    if (framework := other_switch(model)) is not None:
        raise TypeError(f"local_steps cannot take {framework.partition(':')[0]}")
    if isinstance(model, nn.Module) and any(map(_shards.is_of_fsdp1, model.parameters())):
        raise TypeError(
            "local_steps cannot take FSDP1: use fully_shard, with a mesh of two dimensions"
        )


class Islands:
    """Making it is a collective of all ranks, and changes nothing of the model.

    Attributes:
        own: This rank's island.
        between: The ranks that have this one's share of the weights, one from each island. None
            for a rank that has no share, since its island is larger than the smallest.
        everyone: All ranks. Like `between` it is new, so no call of the user's can meet ours.
        shares: Into how many an island cuts weights that each of its ranks has whole.
    """

    def __init__(self, model: nn.Module, island: Any, device: torch.device) -> None:
        self._model, self._ddps = (
            model,
            [m for m in model.modules() if isinstance(m, DistributedDataParallel)],
        )
        self._units = [unit._group for unit in _sharded_units(model)]
        mine, replicas = self._ranks(island, device)
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (mine, replicas))
        islands, lines = (sorted({each[side] for each in gathered}) for side in (0, 1))
        if sorted(rank for each in islands for rank in each) != list(range(len(gathered))):
            raise ValueError(f"local_steps expects each rank in one island, but got {islands}")
        smallest = min(map(len, islands))
        if self._units and smallest != max(map(len, islands)):
            raise ValueError(
                f"local_steps expects FSDP's islands to have one size, but got {islands}"
            )
        self.count, self.shares = len(islands), 1 if self._units else smallest
        self.seat, self.leader = 0 if self._units else mine.index(dist.get_rank()), mine[0]
        self.is_sharded, self._made = bool(self._units), list[ProcessGroup]()
        self.own: Any = self._new_groups(islands, device) if island is None else real_group(island)
        self.between = self._new_groups(
            lines if replicas else list(zip(*islands, strict=False)), device
        )
        self.everyone: Any = self._new_groups([tuple(range(len(gathered)))], device)

    def keep_gradients_inside(self, undo: ExitStack) -> None:
        for group in self._made:
            undo.callback(dist.destroy_process_group, group)
        for ddp in self._ddps:
            undo.callback(_regroup, ddp, ddp.process_group)
            if ddp.process_group is real_group(None):  # A copy still goes back to that group.
                vars(ddp)["_check_default_group"] = OwnHook(lambda: None)
                undo.callback(vars(ddp).pop, "_check_default_group")
            _regroup(ddp, self.own)
        for unit in self._units:
            if hasattr(stock := unit.mesh_info, "replicate_process_group"):
                undo.callback(setattr, unit, "mesh_info", stock)
                # FSDP reduces among replicas only for the class of a mesh that has some.
                unit.mesh_info = copy.copy(stock)
                unit.mesh_info.__class__ = sys.modules[type(stock).__module__].FSDPMeshInfo
        if not (self._ddps or self._units) and self.own.size() > 1:
            trained = [p for p in self._model.parameters() if p.requires_grad]
            hook = torch.autograd.graph.register_multi_grad_hook(
                trained, lambda _: after_backward(self._average_gradients), mode="any"
            )
            undo.callback(hook.remove)

    def check_optimizer(self, optimizer: Any) -> None:
        """`ZeroRedundancyOptimizer` would let each weight learn from one island alone."""
        group = getattr(optimizer, "process_group", self.own)
        if _ranks_of(real_group(group)) != _ranks_of(self.own):
            raise ValueError(
                f"local_steps expects {type(optimizer).__name__} on the ranks of one island: "
                "build it on the group that you give as island"
            )

    def check_wrappers(self) -> None:
        """Raise if a DDP still makes collectives beyond the island. Call it in a forward."""
        ddp = _wrappers.running()
        if ddp and ddp.process_group.size() > self.own.size() and self._model in ddp.modules():
            raise ValueError(
                "this model's DistributedDataParallel still averages over all ranks: give "
                "local_steps the wrapper, and not the module inside it"
            )
        if any(each._join_config.enable for each in self._ddps):
            raise ValueError(
                "local_steps cannot run under join(): leave that out, and call sync() after the "
                "loop. Islands may have unequal numbers of batches, but an island's ranks may not"
            )

    def forget_gathered_weights(self) -> None:
        """FSDP's root stays gathered after a forward with no backward."""
        for unit in self._units:
            unit._to_sharded()

    def _ranks(self, island: Any, device: torch.device) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ranks of this one's island, and under HSDP those of its replicas."""
        given = None if island is None else _ranks_of(real_group(island))
        if self._units:
            mesh = self._units[0].mesh_info
            own, replicas = (
                _ranks_of(mesh.shard_process_group),
                getattr(mesh, "replicate_process_group", None),
            )
            if given not in (None, own) or (replicas is None and given is None):
                raise ValueError(
                    "under FSDP an island is a group of shards: give fully_shard a mesh of two "
                    "dimensions, whose first has the islands, and leave out island"
                )
            return own, () if replicas is None else _ranks_of(replicas)
        for ddp in self._ddps:
            if _ranks_of(ddp.process_group) not in (given, _ranks_of(real_group(None))):
                raise ValueError(
                    "local_steps expects DDP on all ranks, or on the group given as island"
                )
            if (
                _wrappers._hook_name(ddp)
                and not _wrappers._state_of(ddp)
                and ddp.process_group != island
            ):
                raise ValueError(
                    "local_steps cannot move this DDP's communication hook to an island: "
                    "build both on the group that you give as island"
                )
        if given is not None:
            return given, ()
        domains = channel_for(real_group(None), device).topology().real_domain_of
        return tuple(np.flatnonzero(domains == domains[dist.get_rank()]).tolist()), ()

    def _new_groups(self, lists: list[Any], device: torch.device) -> ProcessGroup | None:
        timeout = torch_groups.timeout_of(real_group(None), device)
        made = [dist.new_group(list(ranks), timeout) for ranks in lists]
        own = [group for group in made if isinstance(group, ProcessGroup)]
        self._made += own
        return own[0] if own else None

    def _average_gradients(self) -> None:
        """Under a plain model nothing else does. An average of averages changes nothing."""
        gradients: list[Tensor] = []
        for parameter in (p for p in self._model.parameters() if p.requires_grad):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        sharded.all_reduce(
            gradients, dist.ReduceOp.AVG, self.own, recipe=INSIDE_RECIPE, kind=INSIDE
        )


def _regroup(ddp: Any, group: ProcessGroup) -> None:
    if ddp.process_group is not group:
        ddp.process_group = group
        if (state := _wrappers._state_of(ddp)) is not None:
            state.process_group = group
        _wrappers._rebuild(ddp)


def _ranks_of(group: ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _sharded_units(model: nn.Module) -> list[Any]:
    if "torch.distributed.fsdp" not in sys.modules:  # It is slow to import.
        return []
    from msamp.fsdp._fsdp2_internals import sharded_units

    return sharded_units(model)
