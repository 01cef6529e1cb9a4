"""`msamp.local_steps` and its handle."""

import inspect
import itertools
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from msamp import _checkpoints
from msamp._formats import Recipe
from msamp._local import fragments as _fragments
from msamp._local import optimizers, replicas
from msamp._local import settings as _settings
from msamp._local.clock import Clock
from msamp._local.exchanges import Exchange, Exchanges
from msamp._local.islands import Islands, refuse_other_wrappers
from msamp._local.settings import EVERY, Settings
from msamp._policy.exact import OwnHook
from msamp._wire.guards import outside_compiler
from msamp.optim import _convert, _shards

FORMAT_VERSION = 1
_COUNTS = "steps", "started", "synced_at", "turns"
_MARK = "_msamp_local_steps"
_handles: "weakref.WeakSet[LocalSteps]" = weakref.WeakSet()


def local_steps(
    model: nn.Module,
    optimizer: Optimizer,
    every: int = EVERY,
    *,
    recipe: Recipe = Recipe("int2"),
    island: ProcessGroup | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
    fragments: int | None = None,
    delay: int | None = None,
    warm_up: int = 0,
    offload: bool = False,
) -> "LocalSteps":
    """Let islands of ranks train apart, and exchange the change of their weights now and then.

    Call it on every rank, between steps, with a plain model, DDP, or FSDP2 on a mesh of two
    dimensions. Call `sync()` on the handle before you evaluate, save or finish.

    Args:
        optimizer: Its steps are counted. All of the model's trained parameters are exchanged.
        every: How many steps lie between two exchanges of a weight.
        recipe: How the changes travel. They have error feedback, unless it says False.
        island: The group that still averages gradients in each step. None: this rank's fast
            domain, or its shards under FSDP, or the rank alone where there is only one domain.
        outer_lr, outer_momentum: Those of the Nesterov step that applies the mean change.
        fragments: How many parts of the model take turns. None: 6, or `every` if that is less.
        delay: How many steps a transfer has before it is applied. None: until the next starts.
        warm_up: Over this many first steps, the steps between two exchanges grow from 2 to `every`.
            From scratch, that takes away most of the cost in loss.
        offload: Keep the anchor and the outer momentum on the host.
    """
    refuse_other_wrappers(model)
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "local_steps expects a torch.nn.Module and a torch.optim.Optimizer, but got "
            f"{type(model).__name__} and {type(optimizer).__name__}"
        )
    settings = _settings.checked(every, recipe, outer_lr, outer_momentum, fragments, delay, warm_up)
    if any(vars(module).get(_MARK) for module in model.modules()):
        raise ValueError("this model takes local steps already: call disable() on its handle first")
    return LocalSteps(model, _convert.unwrapped(optimizer), settings, island, offload)


def check_options(options: Mapping[str, Any]) -> None:
    """Raise unless `local_steps` takes these, for a front that calls it later."""
    bound = inspect.signature(local_steps).bind(None, None, **options)
    bound.apply_defaults()
    _settings.checked(*(bound.arguments[name] for name in Settings._fields))


class LocalSteps:
    """What `local_steps` returns. Dropping it leaves local steps on."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, settings: Settings, island: Any, offload: bool
    ) -> None:
        self._model, self._settings, self._undo = model, settings, ExitStack()
        self._is_on = dist.is_initialized() and dist.get_world_size() > 1
        if not self._is_on:
            return
        self._is_fresh = True
        """Until training goes on, the script may still load weights, also on one rank alone."""
        self._loaded: Mapping[str, Any] | None = None
        self._before_load: Tensor | None = None
        """The fingerprints that the weights had, if the script has loaded some since."""
        self._device = device = _device_of(model)
        self._outer_device = torch.device("cpu") if offload else device
        _settings.check_dense(model)
        _settings.check_alike(model, settings, island)
        self._islands = islands = Islands(model, island, device)
        islands.check_optimizer(optimizer)
        self._holders: Any = islands.between if islands.is_sharded else islands.everyone
        """The ranks that have the same weights as this one."""
        islands.keep_gradients_inside(self._undo)
        self._clock = Clock(
            model, optimizer, self._prepare, self._tick, islands.check_optimizer, self._undo
        )
        self._exchanges = Exchanges(islands, settings, device, self._heal)
        for module in model.modules():
            self._undo.enter_context(
                module.register_load_state_dict_pre_hook(OwnHook(self._note_load))
            )
            self._undo.enter_context(module.register_state_dict_pre_hook(OwnHook(_expect_a_load)))
        _handles.add(self)
        self._undo.callback(_handles.discard, self)
        vars(model)[_MARK] = _Mark()
        self._undo.callback(vars(model).pop, _MARK)
        self._start()

    @outside_compiler
    def sync(self) -> None:
        """Make all replicas equal to the bit, with every island's work. Call it on every rank."""
        if not self._is_on:
            return
        with torch.inference_mode(False), torch.no_grad():
            self._settle()
            self._exchanges.sync()
            if self._has_thawed():
                self._start_from_the_mean()
            replicas.average(self._buffers(), self._islands.everyone, self._device)

    def disable(self) -> None:
        """Sync, and average gradients over all ranks again. Call it on every rank.

        All get the first island's optimizer state, or their weights would drift apart.
        """
        if not self._is_on:
            return
        self._end()
        own = list(self._clock.optimizers)
        is_cut = any(hasattr(optimizer, "process_group") for optimizer in own)
        if (group := self._islands.between if is_cut else self._holders) is not None:
            with torch.no_grad():
                optimizers.copy_the_first(own, self._model, group, self._device)
        if self._clock.may_be_scaled:
            warnings.warn(
                "msamp: the islands' loss scalers may differ by now, and the replicas would drift "
                "apart: load the first rank's scaler.state_dict() on every rank",
                stacklevel=2,
            )

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, with its share of its island's weights, on the host.

        Call it on every rank, between steps.
        """
        if not self._is_on:
            return {"version": FORMAT_VERSION}
        self._settle()
        (exchanges := self._exchanges).wait()
        state = {
            "layout": self._layout(),
            "trained": self._trained,
            **{name: getattr(exchanges, name) for name in _COUNTS},
            "draws": exchanges.seeds.draws,
            "fragments": [[f.read(), f.anchor, f.momentum] for f in exchanges.fragments],
            "under_way": [list(each) for each in exchanges.under_way],
            "buffers": self._buffers(),
        }
        state = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), state)
        own = _checkpoints.own_entry(state | exchanges.residuals.state_dict())
        return {"version": FORMAT_VERSION, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. Call it on every rank, each with its own state.

        With states from other islands or settings, all go on from the first island's model.
        """
        if (version := state.get("version")) != FORMAT_VERSION:
            raise ValueError(f"local_steps reads format {FORMAT_VERSION}, but got {version!r}")
        if not self._is_on:
            return
        own = _checkpoints.own_part(state)
        started = own["started"] if own.get("layout") == self._layout() else -1
        bounds = torch.tensor([started, -started], device=self._device)
        dist.all_reduce(bounds, dist.ReduceOp.MIN, self._islands.everyone)
        if not (fits := 0 <= bounds[0] == -bounds[1]) and len(state) > 1:
            warnings.warn(
                "msamp: this state of local steps is from other ranks or settings, or from unlike "
                "steps, so the outer momentum, the residuals and the warm-up start anew",
                stacklevel=2,
            )
        self._loaded, self._is_fresh = own if fits else None, True
        self._start()

    def _end(self) -> None:
        """Also for a trainer, which is done with its optimizer."""
        self.sync()
        self._is_on = False
        self._undo.close()

    def _settle(self) -> None:
        """Another island would wait for the exchanges of a step that this one has skipped."""
        self._take_in_loads()
        self._clock.catch_up(is_between_steps=True)

    def _prepare(self) -> None:
        self._islands.check_wrappers()
        if self._is_fresh or self._before_load is not None:
            self._take_in_loads()

    @torch.no_grad()
    def _tick(self) -> None:
        self._exchanges.tick()
        if self._exchanges.steps % self._settings.every == 0 and self._has_thawed():
            self.sync()

    def _note_load(self, *arguments: object) -> None:
        if not self._is_fresh and self._before_load is None:
            self._before_load = self._fingerprints()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _take_in_loads(self) -> None:
        """An outer step would take loaded weights for a change, and round or magnify that."""
        before, self._before_load = self._before_load, None
        if self._is_fresh:
            self._start()
            self._is_fresh, self._loaded = False, None
        elif before is not None:
            differ = (self._fingerprints() != before).any().int()
            if self._islands.is_sharded:
                dist.all_reduce(differ, dist.ReduceOp.MAX, self._islands.own)
            if differ:
                self._clock.catch_up()
                self._exchanges.check_that_all_have_loaded()
                self._start_from_the_mean()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _start(self) -> None:
        """Start from the state that was loaded, or else from the first island's weights."""
        if self._loaded is not None:
            return self._restore(self._loaded)
        self._exchanges.wait()
        self._exchanges = Exchanges(self._islands, self._settings, self._device, self._heal)
        self._trained, self._clock.owed = [False] * len(self._weights()), 0
        replicas.copy_the_first(self._weights(), self._holders, self._device)
        replicas.copy_the_first(self._buffers(), self._islands.everyone, self._device)
        return self._anchor()

    def _start_from_the_mean(self) -> None:
        replicas.average(self._weights(), self._holders, self._device)
        self._anchor()

    def _anchor(self) -> None:
        """A parameter that has trained stays in the exchanges: a GAN freezes half in each step."""
        pairs = zip(self._model.parameters(), self._trained, strict=True)
        self._trained = [was or parameter.requires_grad for parameter, was in pairs]
        self._islands.forget_gathered_weights()
        self._exchanges.begin(self._fragments())
        for fragment in self._exchanges.fragments:
            fragment.anchor = fragment.read().to(self._outer_device)

    def _restore(self, state: Mapping[str, Any]) -> None:
        def on(device: torch.device, tensors: Any) -> Any:
            return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), tensors)

        exchanges, self._trained, self._clock.owed = (
            self._exchanges,
            state["trained"],
            0,
        )
        arrived = [Exchange(*each) for each in on(self._device, state["under_way"])]
        exchanges.begin(self._fragments(), arrived)
        vars(exchanges).update({name: state[name] for name in _COUNTS})
        exchanges.seeds.draws = state["draws"]
        exchanges.residuals.load_state_dict(state)
        for fragment, (weights, *outer) in zip(
            exchanges.fragments, state["fragments"], strict=True
        ):
            fragment.write(weights.to(self._device))
            fragment.anchor, fragment.momentum = on(self._outer_device, outer)
        for buffer, saved in zip(self._buffers(), state["buffers"], strict=True):
            buffer.copy_(saved)

    def _heal(self) -> None:
        optimizers.clear_what_is_not_finite(self._clock.optimizers, self._model)

    def _layout(self) -> list[Any]:
        place = dist.get_rank(), dist.get_world_size(), self._islands.leader, self._islands.shares
        every, fragments = self._settings.every, self._settings.fragments
        return [*place, every, fragments, _settings.shapes(self._model)]

    def _has_thawed(self) -> bool:
        pairs = zip(self._model.parameters(), self._trained, strict=True)
        return any(parameter.requires_grad and not trained for parameter, trained in pairs)

    def _fragments(self) -> list[_fragments.Fragment]:
        trained = list(itertools.compress(self._model.parameters(), self._trained))
        runs = _fragments.cut(trained, self._settings.fragments)
        return [_fragments.Fragment(pieces, self._islands, self._device) for pieces in runs]

    def _fingerprints(self) -> Tensor:
        trained = list(itertools.compress(self._weights(), self._trained))
        return replicas.fingerprints(trained, self._device)

    def _weights(self) -> list[Tensor]:
        return [_shards.local(parameter) for parameter in self._model.parameters()]

    def _buffers(self) -> list[Tensor]:
        """Those that a checkpoint has. The others are caches, whose sizes may differ."""
        saved = (
            buffer
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and not _shards.is_sharded(buffer)
        )
        return list(dict.fromkeys(saved))


def _expect_a_load(*arguments: object) -> None:
    """torch.distributed.checkpoint writes into a state dict, before any hook of the model's."""
    _checkpoints.before_each_load(_note_load_everywhere)


def _note_load_everywhere(planner: object, stored: object) -> None:
    for handle in _handles:
        handle._note_load()


class _Mark:
    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model takes no local steps.


def _device_of(model: nn.Module) -> torch.device:
    """FSDP may keep its shards on the host, where NCCL cannot reach them."""
    first = next(model.parameters())
    kind = getattr(getattr(first, "device_mesh", None), "device_type", first.device.type)
    if kind == first.device.type:
        return first.device
    return torch.device(kind, torch.accelerator.current_device_index())
