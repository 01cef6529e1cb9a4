"""Gives DistributedDataParallel the hook and takes it away, by DDP's private names."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msamp._policy import rule
from msamp._policy.switch import Switch, switches_in
from msamp._wire.running_sums import BucketSums
from msamp.ddp._hook import NEEDS_BUCKETS, FP8HookState, fp8_compress_hook

HOOK_LINE = "ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)"
_DDP_NAMES = (
    "_get_active_ddp_module",
    "_get_ddp_logging_data",
    "_remove_autograd_hooks",
    "_build_debug_param_to_name_mapping",
    "_ddp_init_helper",
)


def check() -> None:
    """Raise unless this torch's DDP has the names that are used here."""
    for name in _DDP_NAMES:
        if not hasattr(DistributedDataParallel, name):
            raise RuntimeError(
                f"msamp needs DistributedDataParallel.{name}, which torch {torch.__version__} "
                "lacks. It is tested with torch 2.11 to 2.16"
            )


def running() -> DistributedDataParallel | None:
    """Return the wrapper whose forward is under way."""
    ddp: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return ddp


def switch_on(root: nn.Module, model: nn.Module, switch: Switch) -> bool:
    """Apply `switch` to the wrappers of `model` that are in `root`. Return whether it has any."""
    wrappers = _wrappers(root, model)
    for ddp in wrappers:
        _follow_dtypes(ddp)
        _switch_on(ddp, switch)
    return bool(wrappers)


def switch_off(root: nn.Module, model: nn.Module) -> None:
    for ddp in _wrappers(root, model):
        _remove_own_hook(ddp)
        if (state := _state_of(ddp)) and state._switch is None:
            warnings.warn(
                "msamp: disable() leaves this DistributedDataParallel the fp8_compress_hook that "
                "you registered, so its gradients are still rounded",
                stacklevel=1,
            )


def announce_those_in(model: nn.Module) -> None:
    """Announce the decisions of each wrapper in `model` that has the hook."""
    for ddp in _wrappers(model, model):
        if (state := _state_of(ddp)) and _hook_name(ddp) and not state._is_off:
            rule.announce(ddp, _decisions(ddp, state))


def announce_to_come(model: nn.Module) -> None:
    """Announce the decisions of a wrapper that `model` does not have yet."""
    state = FP8HookState()
    state._excluded = _excluded(model)
    rule.announce(model, _decisions(model, state))


def _wrappers(root: nn.Module, model: nn.Module) -> list[Any]:
    found = (m for m in root.modules() if isinstance(m, DistributedDataParallel))
    return [ddp for ddp in found if model in ddp.modules() or ddp in model.modules()]


def _switch_on(ddp: Any, switch: Switch) -> None:
    hook, state = _hook_name(ddp), _state_of(ddp)
    if state and state._switch is None:  # The user's own state stays in charge.
        if not hook:  # This is a copy, which has the state but no hook.
            ddp._comm_hooks.clear()
            state.process_group = ddp.process_group
            ddp.register_comm_hook(state, fp8_compress_hook)
        if not switch.yields and (switch.recipe != state.recipe or not switch.gradients):
            warnings.warn(
                "msamp.enable leaves this DistributedDataParallel the FP8HookState that it has, "
                f"with {state.recipe}",
                stacklevel=1,
            )
        state._excluded |= _excluded(ddp)
    elif getattr(ddp, "_use_python_reducer", False):
        return switch.warn(NEEDS_BUCKETS)
    elif hook and not state:
        rule.announce(ddp, None)
        problem = f"DistributedDataParallel already has the communication hook {hook}"
        return switch.warn(f"{problem}. Leave that out, or in its place add\n    {HOOK_LINE}")
    elif not any(each.gradients for each in (switch, *switches_in(ddp).values())):
        _remove_own_hook(ddp)
        return switch.warn("DistributedDataParallel sends only gradients, and gradients=False")
    else:
        if not hook or not state:
            ddp._comm_hooks.clear()
            ddp.register_comm_hook(state := FP8HookState(ddp.process_group), fp8_compress_hook)
            state._switch = Switch(yields=True, serial=-1)
        if switch.gradients and switch.replaces(state._switch):
            state._switch, state.recipe = switch, switch.recipe
        state._ddp, state._excluded = weakref.ref(ddp), _excluded(ddp) | _uncovered(ddp, switch)
        state._names = {
            parameter: (each, name)
            for model, each in (switches_in(ddp) or {ddp: switch}).items()
            for parameter, name in rule.parameter_names(model).items()
        }
    state._follow(ddp)
    rule.announce(ddp, decisions := _decisions(ddp, state))
    return switch.check(ddp, (each for p, each in decisions.items() if p.requires_grad))


def _remove_own_hook(ddp: Any) -> None:
    if (state := _state_of(ddp)) and state._switch is not None:
        rule.announce(ddp, None)
        state._running_sums = BucketSums()  # The old ones take their hooks off the parameters.
        # A new static graph would fail if its first iteration came under `no_sync`.
        may_start_over = not (ddp.static_graph and state._indices)
        with _frozen_as_when_wrapped(ddp, state):
            if may_start_over and _can_rebuild(ddp):
                ddp._comm_hooks.clear()
                _rebuild(ddp)
            else:  # The hook has to stay, and makes stock all-reduces.
                state._switch = Switch(gradients=False, yields=True, serial=-1)


@contextlib.contextmanager
def _frozen_as_when_wrapped(ddp: Any, state: FP8HookState) -> Iterator[None]:
    """DDP reduces what trained when it was made. The hook has seen which, if it has seen all."""
    parameters = list(ddp.parameters())
    knows = sum(id(p) in state._indices for p in parameters) == _count_reduced(ddp)
    changed = [p for p in parameters if knows and p.requires_grad != (id(p) in state._indices)]
    for parameter in changed:
        parameter.requires_grad ^= True
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad ^= True


def _hook_name(ddp: Any) -> str | None:
    """DDP's log knows the built-in hooks too, and none of those that a copy has lost."""
    return ddp._get_ddp_logging_data().get("comm_hook") or None


def _state_of(ddp: Any) -> FP8HookState | None:
    return next((state for hook, state in ddp._comm_hooks if hook is fp8_compress_hook), None)


def _excluded(root: nn.Module) -> set[torch.Tensor]:
    switches = switches_in(root).items()
    return {getattr(*each) for model, switch in switches for each in switch.excluded_in(model)}


def _uncovered(ddp: Any, switch: Switch) -> set[torch.Tensor]:
    """Return the parameters of no model that wants its gradients rounded."""
    switches = switches_in(ddp)
    if switch not in switches.values() or any(each.yields for each in switches.values()):
        return set()  # The wrapper lies inside the model, or `initialize` has asked for all of it.
    covered = {p for model, each in switches.items() if each.gradients for p in model.parameters()}
    return set(ddp.parameters()) - covered


def _decisions(model: nn.Module, state: FP8HookState) -> dict[torch.Tensor, rule.Decision]:
    return {p: rule.Decision(rule.REPLICATED, state._why_exact(p)) for p in model.parameters()}


def _follow_dtypes(ddp: Any) -> None:
    """Make DDP's buckets anew if the weights have been cast since."""
    nbytes = sum(parameter.nbytes for parameter in _reduced(ddp)[0])
    if ddp._get_ddp_logging_data()["total_parameter_size_bytes"] != nbytes and _can_rebuild(ddp):
        _rebuild(ddp)


def _can_rebuild(ddp: Any) -> bool:
    """A new reducer would never reduce a parameter that has been frozen for the time being."""
    return _count_reduced(ddp) == len(_reduced(ddp)[0])


def _count_reduced(ddp: Any) -> int:
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def _reduced(ddp: Any) -> tuple[list[torch.Tensor], list[bool]]:
    """Return the parameters that DDP reduces, and whether each one's gradient is sparse."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    return build()  # type: ignore[no-any-return]


def _rebuild(ddp: Any) -> None:
    """Make DDP's reducer anew, as unpickling does. There is no other way to take a hook off."""
    parameters, sparse = _reduced(ddp)
    ddp._remove_autograd_hooks()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False  # Or the next line would do nothing.
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
