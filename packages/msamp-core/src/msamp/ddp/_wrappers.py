"""Finds a model's DistributedDataParallel and gives it the hook, by DDP's private names."""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msamp.ddp._hook import FP8HookState, fp8_compress_hook
from msamp.nn._linear import runs_while_compiling

_HOOK_LINE = "ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)"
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
    if not hook:
        ddp.register_comm_hook(FP8HookState(ddp.process_group), fp8_compress_hook)
    elif hook != fp8_compress_hook.__qualname__:
        _warn(f"DistributedDataParallel already has the communication hook {hook}. In its place")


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
