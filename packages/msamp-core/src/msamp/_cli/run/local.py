"""`msamp run --local-steps`. The script never calls `sync()`, so this finds the moments for it.

They are copying or pickling the model, taking or loading a state dict, a forward in eval mode, and
the end. All but the last may come on one rank alone, so the ranks meet first. Those that wait for
it in a barrier come too.
"""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from msamp._cli.run.methods import before
from msamp._local.optimizers import parameters_of
from msamp._local.steps import LocalSteps, local_steps
from msamp._policy.exact import OwnHook
from msamp._policy.meeting import Meeting
from msamp._switch.watch import unwrapped
from msamp._wire.calls import real_group
from msamp._wire.guards import outside_compiler

if TYPE_CHECKING:
    from msamp._cli.run.models import Models


class Local:
    def __init__(self, models: "Models", every: int, warm_up: int) -> None:
        self._models, self._every, self._warm_up, self._is_apart = models, every, warm_up, False
        self._handles: dict[nn.Module, LocalSteps] = {}
        self._meeting: Meeting | None = None
        self._syncs = 0
        register_optimizer_step_post_hook(self._after_step)
        for kind in (nn.Module, DistributedDataParallel):
            before(kind, "__getstate__", self._before_copy)
        barrier, destroy = dist.barrier, dist.destroy_process_group

        @functools.wraps(barrier)
        def serving_barrier(
            group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any
        ) -> Any:
            if async_op or not self._is_apart or self._meeting is None:
                return barrier(group, async_op, *args, **kwargs)
            work, pause = barrier(group, True, *args, **kwargs), 1e-4
            while work is not None and not work.is_completed():
                if self._meeting.is_awaited():
                    self._sync_if_all_come()
                time.sleep(pause := min(2 * pause, 0.05))
            return work and work.wait() and None

        @functools.wraps(destroy)
        def destroy_at_the_end(group: Any = None) -> None:
            if group in (None, dist.group.WORLD):
                self._finish(sys.exc_info()[1])
            destroy(group)

        vars(dist).update(barrier=serving_barrier, destroy_process_group=destroy_at_the_end)

    @contextlib.contextmanager
    def until_the_end(self) -> Iterator[None]:
        process = os.getpid()
        try:
            yield
        except SystemExit as end:
            if os.getpid() == process:
                self._finish(end)
            raise
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        """Stay until all have ended. While others take steps, this island joins their exchanges.

        It waits in the store, since one rank may go on alone for longer than a collective waits.
        """
        has_failed = error.code if isinstance(error, SystemExit) else error
        if self._meeting is None or has_failed:
            return
        while not self._have_all_ended():
            self._meeting.all_come()
            self._sync()
        dist.barrier()  # The store may be in a rank's process.
        self._handles, self._meeting = {}, None

    def _have_all_ended(self) -> bool:
        """Return False as soon as a rank has taken a step since the last sync."""
        store, pause = self._store(), 1e-4
        ended = not self._is_apart and store.add("ended", 1)
        while not (self._is_apart or store.check(["apart"])):
            if ended == dist.get_world_size():
                return True
            time.sleep(pause := min(2 * pause, 0.05))
            ended = store.add("ended", 0)
        return False

    def _store(self) -> dist.Store:
        world = real_group(None).get_group_store()
        return dist.PrefixStore(f"msamp-run/{self._syncs}/", world)

    @outside_compiler
    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        for model in [model for model in self._models.seen if model not in self._handles]:
            if not set(parameters_of(optimizer)).isdisjoint(model.parameters()):
                self._begin(model, optimizer)
        if self._handles and not self._is_apart:
            self._is_apart = True
            self._store().set("apart", "yes")

    def _begin(self, model: nn.Module, optimizer: Any) -> None:
        for module in {model, unwrapped(model)}:
            module.register_forward_pre_hook(OwnHook(self._before_forward), prepend=True)
        for module in model.modules():  # Before the handle's own hooks.
            module.register_state_dict_pre_hook(OwnHook(self._before_state_dict))
            module.register_load_state_dict_pre_hook(OwnHook(self._before_load))
        self._handles[model] = local_steps(model, optimizer, self._every, warm_up=self._warm_up)
        if self._meeting is None and (trainers := sys.modules.get("transformers.trainer")):
            # All ranks call it, but one alone takes the state dict, and no barrier follows.
            before(trainers.Trainer, "save_model", lambda _: self._sync_if_all_come())
        self._meeting = self._meeting or Meeting(None, "local steps")

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if not module.training and not torch.compiler.is_compiling():
            self._sync_if_all_come()

    def _before_copy(self, module: nn.Module) -> None:
        if any(module is each for model in self._handles for each in (model, unwrapped(model))):
            self._sync_if_all_come()

    def _before_state_dict(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not prefix:
            self._sync_if_all_come()

    def _before_load(self, module: nn.Module, state: object, prefix: str, *rest: object) -> None:
        if not prefix:
            self._sync_if_all_come()

    def _sync_if_all_come(self) -> None:
        if not self._is_apart or self._meeting is None:
            return
        if self._meeting.all_come():
            self._sync()
        else:
            warnings.warn(
                "msamp: this rank saves or evaluates alone, so its model lacks the other islands' "
                f"last {self._every} steps at most. Let the others wait in a barrier meanwhile",
                stacklevel=1,
            )

    def _sync(self) -> None:
        self._is_apart, self._syncs = False, self._syncs + 1
        for handle in self._handles.values():
            handle.sync()
