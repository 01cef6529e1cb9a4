"""`msamp.enable`: one call that compresses a model's traffic, whatever wraps it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from msamp._formats import Recipe, check_recipe
from msamp._policy.switch import Switch, switch_of, switches_in
from msamp._switch import stages, watch
from msamp.ddp import _wrappers
from msamp.distributed import policy

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage

FORMAT_VERSION = 1

_OTHER_SWITCHES = {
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
        return switch_of(watch.unwrapped(self._model)) or Switch(draws=0)

    def disable(self) -> None:
        """Restore stock behaviour. Call it on every rank, between steps."""
        watch.stop(self._model)
        if self._stage is not None:
            stages.switch_off(self._stage)

    def state_dict(self) -> dict[str, Any]:
        """Return what stochastic rounding needs to resume to the bit. All ranks have the same."""
        return {"version": FORMAT_VERSION, "draws": self._switch.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`."""
        if (version := state.get("version")) != FORMAT_VERSION:
            raise ValueError(f"enable's handle reads format {FORMAT_VERSION}, but got {version!r}")
        self._switch.draws = int(state["draws"])


def enable(
    model: "nn.Module | PipelineStage",
    recipe: Recipe = Recipe(),
    *,
    gradients: bool = True,
    weights: bool = True,
    exclude: policy.Patterns = None,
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
    patterns = checked_options(recipe, gradients, weights, exclude)
    stage: Any = model if stages.is_stage(model) else None
    module = model if stage is None else stage.submod
    _refuse_other_frameworks(module)
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"enable expects a torch.nn.Module or a pipeline stage, but got {type(model).__name__}"
        )
    _wrappers.check()
    excluded = policy.matching(module, patterns, "raise" if stage is None else "warn", "exclude")
    for earlier in switches_in(module).values():
        excluded |= earlier.excluded if earlier.yields else set()
    switch = Switch(recipe, gradients, weights, patterns, excluded, draws=0, warns=stage is None)
    if (replaced := switch_of(watch.unwrapped(module))) is not None:
        switch.draws, switch.warned_of = replaced.draws or 0, replaced.warned_of
    watch.start(module, switch)
    if stage is not None:
        stages.switch_on(stage, recipe)
    return Handle(module, stage)


def checked_options(
    recipe: Recipe, gradients: bool, weights: bool, exclude: policy.Patterns
) -> tuple[str, ...]:
    """Raise unless these can be `enable`'s options. Return the patterns of `exclude`."""
    check_recipe(recipe)
    for name, flag in (("gradients", gradients), ("weights", weights)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, but got {flag!r}")
    return policy.as_patterns(exclude, "exclude")


def _refuse_other_frameworks(model: object) -> None:
    chunks = model if isinstance(model, list | tuple) else [model]
    modules = (m for chunk in chunks if isinstance(chunk, nn.Module) for m in chunk.modules())
    packages = {kind.__module__ for module in modules for kind in type(module).__mro__}
    for prefix, remedy in _OTHER_SWITCHES.items():
        if any(package.startswith(prefix) for package in packages):
            raise TypeError(f"msamp.enable is not the switch for {remedy}")
