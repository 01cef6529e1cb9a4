"""Turns a stock Adam or Muon into a low-bit one, in place."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from msamp.optim import _settings
from msamp.optim._adam import DSAdam, LBAdam, LBAdamW
from msamp.optim._low_bit import LowBit
from msamp.optim._muon import LBMuon
from msamp.optim._stepping import check_dtype

_LOW_BIT: dict[type[Optimizer], type[LowBit]] = {
    torch.optim.Adam: LBAdam,
    torch.optim.AdamW: LBAdamW,
    torch.optim.Muon: LBMuon,
}
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside the wrappers of Accelerate, Lightning and Fabric."""
    wrapper: Any = optimizer
    wraps = any(kind.__name__ in _WRAPPERS for kind in type(wrapper).__mro__)
    return unwrapped(wrapper.optimizer) if wraps else optimizer


def is_muon(optimizer: Optimizer) -> bool:
    return isinstance(unwrapped(optimizer), torch.optim.Muon)


def can_be_low_bit(optimizer: Optimizer) -> bool:
    inner = unwrapped(optimizer)
    return isinstance(inner, LowBit) or type(inner) in _LOW_BIT or _is_deepspeeds(inner)


def _is_deepspeeds(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    theirs = kind.__module__.startswith("deepspeed.ops.adam")
    return theirs and kind.__name__ in ("FusedAdam", "DeepSpeedCPUAdam")


def _missing_defaults(optimizer: Any) -> dict[str, Any]:
    """Return the settings of low-bit Adam that a stock one may lack."""
    if is_muon(optimizer):
        return {}
    if not _is_deepspeeds(optimizer):
        return _settings.OWN_DEFAULTS
    like = torch.optim.Adam([torch.empty(0)], decoupled_weight_decay=bool(optimizer.adam_w_mode))
    return _settings.OWN_DEFAULTS | like.defaults


def prepare(given: Optimizer) -> Callable[[], None]:
    """Check that an optimizer can become low-bit, and return the function that makes it so.

    It stays the same object, so its schedulers, hooks and every other reference to it still hold.
    """
    optimizer = unwrapped(given)
    if isinstance(optimizer, LowBit):
        return lambda: None
    if getattr(given, "scaler", None) is not None:
        raise ValueError(
            "Accelerate's GradScaler has kept this optimizer's step: call msamp.initialize "
            "before accelerator.prepare"
        )
    scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if "step" in vars(optimizer) and not scheduled:
        raise ValueError(
            "this optimizer's step has been replaced: call msamp.initialize before that"
        )
    defaults, low_bit = _missing_defaults(optimizer), _LOW_BIT.get(type(optimizer), DSAdam)
    groups = [low_bit._checked(_settings.over(defaults, group)) for group in optimizer.param_groups]
    states = {}
    for group in groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                check_dtype(parameter)
            if optimizer.state.get(parameter):
                states[parameter] = low_bit._states.loaded(
                    optimizer.state[parameter], parameter, group
                )

    def convert() -> None:
        stock, bases = type(optimizer), type(given).__bases__
        optimizer.__class__ = low_bit
        if given is not optimizer and bases[-1] is stock:  # Lightning's imitate what they wrap.
            given.__class__ = type(type(given).__name__, (*bases[:-1], low_bit), {})
        optimizer._patch_step_function()  # As Optimizer.__init__ does: it runs the step hooks.
        optimizer.defaults.update(defaults | optimizer.defaults)
        for old, new in zip(optimizer.param_groups, groups, strict=True):
            old.update(new)
        optimizer.state.update(states)
        # With this, which fused Adam sets, GradScaler would leave unscaling to the step.
        vars(optimizer).pop("_step_supports_amp_scaling", None)
        if scheduled:
            vars(optimizer)["step"] = _step_for_schedulers(weakref.ref(optimizer))

    return convert


def _step_for_schedulers(reference: Callable[[], Any]) -> Callable[..., Any]:
    """A scheduler wraps `step` to learn that it ran, and its wrapper holds the old class's."""

    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer = reference()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step
