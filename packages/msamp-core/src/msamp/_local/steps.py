"""`msamp.local_steps` and its handle."""

import inspect
import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from msamp._formats import Recipe, check_recipe
from msamp._local import fragments as _fragments
from msamp._local import replicas
from msamp._local.clock import Clock
from msamp._local.exchanges import Exchange, Exchanges, Settings
from msamp._local.islands import Islands, refuse_other_wrappers
from msamp._policy.exact import OwnHook
from msamp._wire.guards import outside_compiler
from msamp._wire.planning.topology import digest
from msamp.optim import _convert, _shards

FORMAT_VERSION = 1
EVERY, FRAGMENTS = 30, 6
_MARK = "_msamp_local_steps"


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
        offload: Keep the anchor and the outer momentum on the host.
    """
    refuse_other_wrappers(model)
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "local_steps expects a torch.nn.Module and a torch.optim.Optimizer, but got "
            f"{type(model).__name__} and {type(optimizer).__name__}"
        )
    settings = _checked(every, recipe, outer_lr, outer_momentum, fragments, delay)
    if any(vars(module).get(_MARK) for module in model.modules()):
        raise ValueError("this model takes local steps already: call disable() on its handle first")
    return LocalSteps(model, _convert.unwrapped(optimizer), settings, island, offload)


def check_options(options: Mapping[str, Any]) -> None:
    """Raise unless `local_steps` takes these, for a front that calls it later."""
    bound = inspect.signature(local_steps).bind(None, None, **options)
    bound.apply_defaults()
    _checked(*(bound.arguments[name] for name in Settings._fields))


def _checked(
    every: Any, recipe: Recipe, outer_lr: Any, outer_momentum: Any, fragments: Any, delay: Any
) -> Settings:
    check_recipe(recipe)

    def count(name: str, value: Any, least: int, most: float) -> int:
        if type(value) is not int or not least <= value <= most:
            span = f"from {least}" + f" to {most}" * (most < math.inf)
            raise ValueError(
                f"local_steps expects {name} as a whole number {span}, but got {value!r}"
            )
        return value

    every = count("every", every, 1, math.inf)
    fragments = min(every, FRAGMENTS) if fragments is None else fragments
    fragments = count("fragments", fragments, 1, every)
    delay = count(
        "delay", min(every // fragments, every - 1) if delay is None else delay, 0, every - 1
    )
    if not (isinstance(outer_lr, int | float) and 0 < outer_lr < math.inf):
        raise ValueError(f"local_steps expects a positive outer_lr, but got {outer_lr!r}")
    if not (isinstance(outer_momentum, int | float) and 0 <= outer_momentum < 1):
        raise ValueError(
            f"local_steps expects outer_momentum in [0, 1), but got {outer_momentum!r}"
        )
    return Settings(every, recipe, float(outer_lr), float(outer_momentum), fragments, delay)


class LocalSteps:
    """What `local_steps` returns. Dropping it leaves local steps on."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, settings: Settings, island: Any, offload: bool
    ) -> None:
        self._model, self._settings, self._undo = model, settings, ExitStack()
        self._exchanges: Exchanges | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._is_fresh = True
        """Until training goes on, the script may still load other weights."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        self._device = _device_of(model)
        self._outer_device = torch.device("cpu") if offload else self._device
        _check_alike(model, settings, island)
        self._islands = Islands(model, island, self._device)
        self._holders: Any = (
            self._islands.between if self._islands.is_sharded else self._islands.everyone
        )
        """The ranks that have the same weights as this one."""
        self._islands.keep_gradients_inside(self._undo)
        self._clock = Clock(model, optimizer, self._prepare, self._tick, self._undo)
        for module in model.modules():
            self._undo.enter_context(
                module.register_load_state_dict_post_hook(OwnHook(self._on_load))
            )
        vars(model)[_MARK] = _Mark()
        self._undo.callback(vars(model).pop, _MARK)
        self._begin()

    @outside_compiler
    def sync(self) -> None:
        """Make all replicas equal to the bit, with every island's work. Call it on every rank."""
        if self._exchanges is None:
            return
        with torch.inference_mode(False), torch.no_grad():
            self._begin() if self._is_fresh else self._clock.catch_up()
            self._exchanges.sync()
            if self._trained != self._training():  # A parameter has been frozen or unfrozen.
                late = zip(self._model.parameters(), self._trained, strict=True)
                weights = [_shards.local(p) for p, was_trained in late if not was_trained]
                replicas.average(weights, self._holders, self._device)
                self._begin()
            replicas.average(self._buffers(), self._islands.everyone, self._device)

    def disable(self) -> None:
        """Sync, and average gradients over all ranks again. Call it on every rank."""
        self.sync()
        self._exchanges = None
        self._undo.close()

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, with its share of its island's weights, on the host."""
        if (exchanges := self._exchanges) is None:
            return {"version": FORMAT_VERSION}
        exchanges.wait()
        state = {
            "version": FORMAT_VERSION,
            "layout": self._layout(),
            "counts": [
                exchanges.steps,
                exchanges.started,
                exchanges.synced_at,
                self._clock.owed,
            ],
            "draws": exchanges.seeds.draws,
            "fragments": [[f.read(), f.anchor, f.momentum] for f in exchanges.fragments],
            "under_way": [list(each) for each in exchanges.under_way],
            "buffers": self._buffers(),
        }
        copied: dict[str, Any] = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), state)
        return copied | exchanges.residuals.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. Call it on every rank, each with its own state.

        With states from other islands or settings, all go on from the first island's model.
        """
        if (version := state.get("version")) != FORMAT_VERSION:
            raise ValueError(f"local_steps reads format {FORMAT_VERSION}, but got {version!r}")
        if self._exchanges is None:
            return
        fits = torch.tensor(int(state.get("layout") == self._layout()), device=self._device)
        dist.all_reduce(fits, dist.ReduceOp.MIN, self._islands.everyone)
        if not fits and "layout" in state:
            warnings.warn(
                "msamp: this state of local steps is from other ranks or settings, so the outer "
                "momentum and the residuals start at zero",
                stacklevel=2,
            )
        self._loaded, self._is_fresh = state if fits else None, True
        self._begin()

    def _on_load(self, *arguments: object) -> None:
        self._is_fresh = True

    def _prepare(self) -> None:
        """An outer step would take loaded weights for a change, and magnify that."""
        if self._is_fresh:
            self._begin()
            self._is_fresh, self._loaded = False, None

    @torch.no_grad()
    def _tick(self) -> None:
        assert self._exchanges is not None
        self._exchanges.tick()
        if self._exchanges.steps % self._settings.every == 0 and self._trained != self._training():
            self.sync()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _begin(self) -> None:
        """Start from the state that was loaded, or else from the first island's weights."""
        islands, model = self._islands, self._model
        if self._exchanges is not None:
            self._exchanges.wait()
        self._trained, self._clock.owed = self._training(), 0
        trained = [p for p, trains in zip(model.parameters(), self._trained, strict=True) if trains]
        runs = _fragments.cut(trained, self._settings.fragments)
        parts = [_fragments.Fragment(pieces, islands, self._device) for pieces in runs]
        self._exchanges = Exchanges(parts, islands, self._settings, self._device)
        if self._loaded is not None:
            self._restore(self._exchanges, self._loaded)
            return
        weights = [_shards.local(parameter) for parameter in model.parameters()]
        replicas.copy_the_first(weights, self._holders, self._device)
        replicas.copy_the_first(self._buffers(), islands.everyone, self._device)
        islands.forget_gathered_weights()
        for fragment in parts:
            fragment.anchor = fragment.read().to(self._outer_device)

    def _restore(self, exchanges: Exchanges, state: Mapping[str, Any]) -> None:
        def on(device: torch.device, tensors: Any) -> Any:
            return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), tensors)

        exchanges.steps, exchanges.started, exchanges.synced_at, self._clock.owed = state["counts"]
        exchanges.seeds.draws = state["draws"]
        exchanges.residuals.load_state_dict(state)
        exchanges.resume([Exchange(*each) for each in on(self._device, state["under_way"])])
        for fragment, (weights, *outer) in zip(
            exchanges.fragments, state["fragments"], strict=True
        ):
            fragment.write(weights.to(self._device))
            fragment.anchor, fragment.momentum = on(self._outer_device, outer)
        for buffer, saved in zip(self._buffers(), state["buffers"], strict=True):
            buffer.copy_(saved)

    def _layout(self) -> list[Any]:
        shapes = [list(p.shape) * p.requires_grad for p in self._model.parameters()]
        place = dist.get_rank(), dist.get_world_size(), self._islands.leader, self._islands.shares
        return [*place, self._settings.every, self._settings.fragments, shapes]

    def _training(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._model.parameters()]

    def _buffers(self) -> list[Tensor]:
        """Those that a checkpoint has. The others are caches, whose sizes may differ."""
        saved = (
            buffer
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and not _shards.is_sharded(buffer)
        )
        return list(dict.fromkeys(saved))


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


def _check_alike(model: nn.Module, settings: Settings, island: object) -> None:
    shapes = [(tuple(p.shape), p.dtype, p.requires_grad) for p in model.parameters()]
    own = {**settings._asdict(), "the parameters": digest(str(shapes)), "island": island is None}
    dist.all_gather_object(everyone := [own] * dist.get_world_size(), own)
    for name in own:
        if odd := [
            rank for rank, theirs in enumerate(everyone) if theirs[name] != everyone[0][name]
        ]:
            values = f": {everyone[odd[0]][name]} and {everyone[0][name]}" * (
                name in Settings._fields
            )
            raise ValueError(
                f"local_steps expects all ranks to agree on {name}, but ranks {odd} differ "
                f"from rank 0{values}"
            )
