"""`msamp.enable`: one call that compresses a model's traffic, whatever wraps it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from msamp._formats import Recipe
from msamp._policy import patterns, roles, rule
from msamp._policy.patterns import Patterns
from msamp._policy.switch import Switch, switch_of, switches_in
from msamp._switch import stages, watch
from msamp._wire.running.channel import rest_all
from msamp.ddp import _wrappers

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage

FORMAT_VERSION = 2
"""Format 1 had no residuals."""

OTHER_SWITCHES = {
    "deepspeed.runtime": "a DeepSpeed model: install msamp-deepspeed, and add "
    '"msamp": {"enabled": true, "opt_level": "O1"} to its config',
    "megatron.core": "a Megatron model: install msamp-megatron, and call "
    "msamp_megatron.enable_fp8(model)",
}


class Handle:
    """What `enable` returns. Dropping it leaves compression on."""

    def __init__(self, model: nn.Module, stage: object = None) -> None:
        self._model, self._stage = model, stage

    @property
    def _switch(self) -> Switch:
        return switch_of(watch.unwrapped(self._model)) or Switch()

    def disable(self) -> None:
        """Restore stock behaviour. Call it on every rank, between steps."""
        watch.stop(self._model)
        if self._stage is not None:
            stages.switch_off(self._stage)
        rest_all()

    def state_dict(self) -> dict[str, Any]:
        """Return what a run needs to resume to the bit. Residuals are each rank's own."""
        switch = self._switch
        residuals = switch.residuals.state_dict() if switch.may_feed else {}
        return {"version": FORMAT_VERSION, "draws": switch.seeds.draws, **residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. Residuals that are missing or do not fit start at zero."""
        if (version := state.get("version")) not in (1, FORMAT_VERSION):
            raise ValueError(f"a handle reads format 1 or {FORMAT_VERSION}, but got {version!r}")
        draws = int(state["draws"])
        self._switch.residuals.load_state_dict(state)
        self._switch.seeds.draws = draws


def enable(
    model: "nn.Module | PipelineStage",
    recipe: Recipe = Switch.recipe,
    *,
    gradients: bool = Switch.gradients,
    weights: bool = Switch.weights,
    exclude: Patterns = None,
) -> Handle:
    """Compress a model's traffic under DDP or FSDP, and change nothing else.

    Call it on every rank, between steps, before or after the model is wrapped. A later call
    replaces an earlier one. On one process it does nothing.

    Args:
        model: A module, or a stage of `torch.distributed.pipelining`. A stage also compresses the
            activations and their gradients that it sends to its neighbours.
        gradients: Whether to compress the gradients of parameters.
        weights: Whether to compress the weights that FSDP gathers.
        exclude: Names or patterns of parameters or modules whose traffic stays exact.
    """
    stage: Any = model if stages.is_stage(model) else None
    module: Any = model if stage is None else stage.submod
    if remedy := other_switch(module):
        raise TypeError(f"msamp.enable is not the switch for {remedy}")
    switch = Switch(recipe, gradients, weights, exclude, warns=stage is None)
    checked_switch("enable", module, switch, "exclude", is_partial=stage is not None)
    put_on(module, switch)
    if stage is not None:
        stages.switch_on(stage, recipe)
    return Handle(module, stage)


def checked_switch(
    front: str,
    model: object,
    switch: Switch,
    argument: str = "exclude_traffic",
    is_partial: bool = False,
) -> Switch:
    """Find what the switch's patterns name in the model, which it does not change."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{front} expects a torch.nn.Module, but got {type(model).__name__}")
    switch.patterns = patterns.listed(switch.patterns, argument)
    found = patterns.match(model, switch.patterns, argument, "warn" if is_partial else "raise")
    switch.excluded = found.parameters
    return switch


def put_on(model: nn.Module, switch: Switch) -> watch.Watch:
    """What `enable` and its fronts do, once they have checked their arguments."""
    _wrappers.check()
    for earlier in switches_in(model).values():
        switch.excluded |= earlier.excluded if earlier.yields else set()
    if (replaced := switch_of(watch.unwrapped(model))) is not None:
        switch.seeds, switch.warned_of = replaced.seeds, replaced.warned_of
        if switch.recipe == replaced.recipe:
            switch.residuals = replaced.residuals
    return watch.start(model, switch)


def other_switch(model: object) -> str | None:
    """Return what switches on a model of another framework, if it is one."""
    chunks = model if isinstance(model, list | tuple) else [model]
    modules = (m for chunk in chunks if isinstance(chunk, nn.Module) for m in chunk.modules())
    packages = {kind.__module__ for module in modules for kind in type(module).__mro__}
    found = (how for name, how in OTHER_SWITCHES.items() for p in packages if p.startswith(name))
    return next(found, None)


def decisions(model: nn.Module) -> dict[str, rule.Decision]:
    """Return, by each parameter's name, why its weight and gradient are not rounded on the wire.

    None means rounded. A parameter that no integration handles is left out. Where `stats()` says
    that a whole group is not compressed, nothing on it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"decisions expects a torch.nn.Module, but got {type(model).__name__}")
    watch.examine(model)
    _wrappers.announce_those_in(model)
    return {
        f"{prefix}.{name}".removeprefix("."): decision
        for prefix, module in roles.named_modules(model)
        for name, decision in rule.announced(module).items()
    }
