"""`msamp.initialize`, and its uses of DistributedDataParallel's private names."""

import warnings
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from msamp._formats import Dtypes
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.nn import LinearReplacer
from msamp.nn._linear import Gemm, runs_while_compiling
from msamp.nn._replace import is_linear
from msamp.optim import _convert, _shards

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer | None)

_HOOK_LINE = "ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)"
_DDP_NAMES = (
    "_get_active_ddp_module",
    "_get_ddp_logging_data",
    "_remove_autograd_hooks",
    "_build_debug_param_to_name_mapping",
    "_ddp_init_helper",
)

_seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def initialize(
    model: _Model,
    optimizer: _Optimizer = None,  # type: ignore[assignment]
    opt_level: str = "O1",
    use_te: bool = False,
    *,
    gemm: Gemm = "auto",
) -> tuple[_Model, _Optimizer]:
    """Switch FP8 on for one model and its optimizer. Both are changed in place, and returned.

    The model may be wrapped in DistributedDataParallel before or after this call.

    Args:
        opt_level: "O1": FP8 linear layers, and FP8 gradient exchange under DDP. "O2": also low-bit
            Adam, and the linear layers' weights stored in bfloat16.
        use_te: Leave Transformer Engine's modules, with their contents, to do their own matmuls.
        gemm: As for `msamp.nn.FP8Linear`.
    """
    level = _checked_level(opt_level)
    _check_operands(model, optimizer, level)
    convert = _convert.prepare(optimizer) if level == "O2" and optimizer is not None else None
    theirs = _is_transformer_engine if use_te else lambda name, module: False
    LinearReplacer.replace(model, gemm=gemm, exclude=theirs)
    if level == "O2":
        # Another optimizer would round the small updates of a bfloat16 weight away.
        others = _layers_of_other_optimizers(model, optimizer)
        LinearReplacer.replace(
            model,
            Dtypes.kbfloat16,
            gemm=gemm,
            exclude=lambda name, module: module in others or theirs(name, module),
        )
    if convert is not None:
        convert()

    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    _seen.clear()  # A wrapper that is out of sight here may have to follow the new dtypes too.
    for ddp in wrappers:
        _exchange_in_fp8(ddp)
    if not wrappers and _watch_for_ddp not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_watch_for_ddp)
        _check_at_first_backward(model)
    return model, optimizer


def _checked_level(opt_level: object) -> str:
    level = str(opt_level).upper()
    if level == "O3":
        raise ValueError(
            'O3 gathers sharded weights as FP8, so it belongs to DeepSpeed ("msamp": {"enabled": '
            'true, "opt_level": "O3"} in its config) and to FSDP (msamp.fsdp). Use "O1" or "O2"'
        )
    if level not in ("O1", "O2"):
        raise ValueError(
            f'opt_level must be "O1" or "O2", with the letter O, but got {opt_level!r}'
        )
    return level


def _check_operands(model: object, optimizer: object, level: str) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "initialize expects a torch.nn.Module, and a torch.optim.Optimizer or None, but got "
            f"{type(model).__name__} and {type(optimizer).__name__}"
        )
    if level == "O2" and any(map(_shards.is_sharded, model.parameters())):
        raise ValueError("O2 cannot change the dtype of a model that is sharded: see msamp.fsdp")
    for name in _DDP_NAMES:
        if not hasattr(DistributedDataParallel, name):
            raise RuntimeError(
                f"initialize needs DistributedDataParallel.{name}, which torch {torch.__version__} "
                "lacks. It is tested with torch 2.11 to 2.16"
            )


def _layers_of_other_optimizers(model: nn.Module, optimizer: Optimizer | None) -> set[nn.Module]:
    if optimizer is None:
        return set()
    ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    layers: list[Any] = [module for module in model.modules() if is_linear(module)]
    return {layer for layer in layers if layer.weight.requires_grad and layer.weight not in ours}


def _is_transformer_engine(name: str, module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)


def _watch_for_ddp(module: nn.Module, args: object) -> None:
    """A forward pre-hook: the first forward is when a model learns that DDP has wrapped it."""
    _find_running_ddp()


@runs_while_compiling
def _find_running_ddp() -> None:
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None:
        _exchange_in_fp8(ddp)


def _check_at_first_backward(model: nn.Module) -> None:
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
