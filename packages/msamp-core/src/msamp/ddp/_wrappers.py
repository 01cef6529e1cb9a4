"""Finds a model's DistributedDataParallel and gives it the hook, by DDP's private names."""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msamp._engine.guards import runs_while_compiling
from msamp.ddp._hook import NEEDS_BUCKETS, FP8HookState, fp8_compress_hook
from msamp.distributed import policy
from msamp.optim import _shards

_HOOK_LINE = "ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)"
_EXCLUDED = "_msamp_exact_gradients"
_DDP_NAMES = (
    "_get_active_ddp_module",
    "_get_ddp_logging_data",
    "_remove_autograd_hooks",
    "_build_debug_param_to_name_mapping",
    "_ddp_init_helper",
)

_seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def check() -> None:
    """Raise unless this torch's DDP has the names that are used here."""
    for name in _DDP_NAMES:
        if not hasattr(DistributedDataParallel, name):
            raise RuntimeError(
                f"initialize needs DistributedDataParallel.{name}, which torch {torch.__version__} "
                "lacks. It is tested with torch 2.11 to 2.16"
            )


def hook_those_in(model: nn.Module) -> bool:
    """Give the hook to the wrappers in `model`, and return whether there are any."""
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    _seen.clear()  # A wrapper that is out of sight here may have to follow the new dtypes too.
    for ddp in wrappers:
        _exchange_in_fp8(ddp)
    return bool(wrappers)


def keep_exact(model: nn.Module, excluded: set[torch.Tensor]) -> None:
    """Mark parameters whose gradients stay exact under the hook that this module registers.

    The marks are on their modules, so that a copy of the model has them too.
    """
    for module in model.modules():
        if names := [name for name, p in module._parameters.items() if p in excluded]:
            vars(module)[_EXCLUDED] = {*vars(module).get(_EXCLUDED, ()), *names}


def announce_those_in(model: nn.Module) -> None:
    """Announce the decisions of each wrapper in `model` that has the hook."""
    for ddp in (m for m in model.modules() if isinstance(m, DistributedDataParallel)):
        if state := _state_of(ddp):
            announce(ddp, state)


def announce(model: nn.Module, state: FP8HookState | None = None) -> None:
    """Without a `state`, that of a wrapper which is still to come."""
    if any(map(_shards.is_sharded, model.parameters())):
        return  # That is for FSDP to say.
    state = state or _new_state(model, None)
    decisions = {
        parameter: policy.Decision(policy.REPLICATED, state._why_exact(parameter) or small)
        for parameter, (_, small) in policy.decide(model, state.recipe).items()
    }
    policy.announce(model, decisions)


@runs_while_compiling
def hook_the_running_one() -> None:
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None:
        _exchange_in_fp8(ddp)


def check_at_first_backward(model: nn.Module) -> None:
    """Warn if no wrapper has been found by then.

    The forward hook cannot: a direct call of `forward` skips it, and so does a cached graph.
    """

    def check(parameter: torch.Tensor) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            for handle in handles:
                handle.remove()
            if not any(parameter is known for ddp in _seen for known in ddp.parameters()):
                _warn(
                    "this model is training outside DistributedDataParallel's forward, or its "
                    "forward hooks have not run. Unless its wrapper has the hook already"
                )

    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    handles = [parameter.register_post_accumulate_grad_hook(check) for parameter in trained]


def _exchange_in_fp8(ddp: Any) -> None:
    if ddp in _seen:
        return
    _seen.add(ddp)
    _follow_dtypes(ddp)
    hook = ddp._get_ddp_logging_data().get("comm_hook")  # It knows the built-in hooks too.
    if getattr(ddp, "_use_python_reducer", False):
        warnings.warn(f"msamp does not exchange gradients in FP8: {NEEDS_BUCKETS}", stacklevel=2)
    elif not hook:
        ddp.register_comm_hook(state := _new_state(ddp, ddp.process_group), fp8_compress_hook)
        announce(ddp, state)
    elif own := _state_of(ddp):
        own._excluded |= _marked(ddp)
        announce(ddp, own)
    else:
        policy.announce(ddp, None)
        _warn(f"DistributedDataParallel already has the communication hook {hook}. In its place")


def _state_of(ddp: Any) -> FP8HookState | None:
    return next((state for hook, state in ddp._comm_hooks if hook is fp8_compress_hook), None)


def _new_state(model: nn.Module, group: dist.ProcessGroup | None) -> FP8HookState:
    state = FP8HookState(group)
    state._excluded = _marked(model)
    return state


def _marked(model: nn.Module) -> set[torch.Tensor]:
    return {getattr(m, name) for m in model.modules() for name in vars(m).get(_EXCLUDED, ())}


def _warn(reason: str) -> None:
    message = f"msamp does not exchange gradients in FP8: {reason}, add\n    {_HOOK_LINE}"
    warnings.warn(message, stacklevel=2)


def _follow_dtypes(ddp: Any) -> None:
    """Make DDP's buckets anew, as unpickling does, if the weights have been cast since."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    parameters, sparse = build()
    if ddp._get_ddp_logging_data()["total_parameter_size_bytes"] == sum(
        p.nbytes for p in parameters
    ):
        return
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
