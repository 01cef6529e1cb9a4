"""`msamp.initialize`: one call for a model, its optimizer and its DDP wrapper."""

from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from msamp._formats import Dtypes
from msamp.ddp import _wrappers
from msamp.nn import LinearReplacer
from msamp.nn._linear import Gemm
from msamp.nn._replace import is_linear
from msamp.optim import _convert, _shards

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer | None)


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

    wrapped = _wrappers.hook_those_in(model)
    if not wrapped and _watch_for_ddp not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_watch_for_ddp)
        _wrappers.check_at_first_backward(model)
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
    _wrappers.check()


def _layers_of_other_optimizers(model: nn.Module, optimizer: Optimizer | None) -> set[nn.Module]:
    if optimizer is None:
        return set()
    ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    layers: list[Any] = [module for module in model.modules() if is_linear(module)]
    return {layer for layer in layers if layer.weight.requires_grad and layer.weight not in ours}


def _is_transformer_engine(name: str, module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)


def _watch_for_ddp(module: nn.Module, args: object) -> None:
    """A forward pre-hook: the first forward is when a model learns that DDP has wrapped it.

    Pickled models name this function, so it keeps its name and its module.
    """
    _wrappers.hook_the_running_one()
