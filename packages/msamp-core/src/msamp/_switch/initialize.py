"""`msamp.initialize`: one call for a model, its optimizer and its gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from msamp._formats import Dtypes
from msamp._policy import patterns
from msamp._policy.switch import Switch, serials, switch_of
from msamp._switch import watch
from msamp._switch.enable import put_on
from msamp.ddp import _wrappers
from msamp.nn import LinearReplacer
from msamp.nn._linear import Gemm
from msamp.nn._replace import is_linear
from msamp.optim import _convert, _shards

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer | Sequence[Optimizer] | None)


def initialize(
    model: _Model,
    optimizer: _Optimizer = None,  # type: ignore[assignment]
    opt_level: str = "O1",
    use_te: bool = False,
    *,
    gemm: Gemm = "auto",
    keep_dtype: bool = True,
    exclude_traffic: patterns.Patterns = None,
) -> tuple[_Model, _Optimizer]:
    """Switch msamp on for one model and its optimizer. Both are changed in place, and returned.

    The model may be wrapped in DistributedDataParallel or FSDP before or after this call. FSDP's
    gathered weights stay exact: `msamp.enable` compresses those too.

    Args:
        optimizer: One, or a list. They may be wrapped by Accelerate or Lightning.
        opt_level: "O1": FP8 linear layers, and compressed gradients. "O2": also low-bit
            Adam and Muon.
        use_te: Leave Transformer Engine's modules, with their contents, to do their own matmuls.
        gemm: As for `msamp.nn.FP8Linear`.
        keep_dtype: False: at O2, cast the linear layers' weights to bfloat16.
        exclude_traffic: Names or patterns of parameters or modules whose gradients stay exact.
    """
    level = _checked_level(opt_level)
    optimizers = _checked_operands(model, optimizer)
    narrows = level == "O2" and not keep_dtype
    if narrows and any(map(_shards.is_sharded, model.parameters())):
        raise ValueError(
            "O2 cannot change the dtype of a model that is sharded: leave out keep_dtype=False"
        )
    low_bit = list(filter(_convert.can_be_low_bit, optimizers)) if level == "O2" else []
    if level == "O2" and optimizers and not low_bit:
        raise TypeError(
            "O2 expects torch.optim.Adam, AdamW or Muon, DeepSpeed's FusedAdam, or one of "
            "msamp.optim, but got "
            f'{type(_convert.unwrapped(optimizers[0])).__name__}: use opt_level="O1" to keep it'
        )
    conversions = [_convert.prepare(each) for each in low_bit]
    exact = patterns.match(model, exclude_traffic).parameters

    theirs = _is_transformer_engine if use_te else lambda name, module: False
    LinearReplacer.replace(model, gemm=gemm, exclude=theirs)
    if narrows:
        # Another optimizer would round the small updates of a bfloat16 weight away.
        adams = [each for each in low_bit if not _convert.is_muon(each)]
        others = _layers_of_other_optimizers(model, adams, optimizers)
        LinearReplacer.replace(
            model,
            Dtypes.kbfloat16,
            gemm=gemm,
            exclude=lambda name, module: module in others or theirs(name, module),
        )
    for convert in conversions:
        convert()

    switch = switch_of(watch.unwrapped(model)) or Switch(weights=False, yields=True)
    switch = dataclasses.replace(switch, excluded=switch.excluded | exact, serial=next(serials))
    if not put_on(model, switch).is_found and not any(map(_shards.is_sharded, model.parameters())):
        _wrappers.announce_to_come(model)
    return model, optimizer


def _checked_level(opt_level: object) -> str:
    level = str(opt_level).upper()
    if level == "O3":
        raise ValueError(
            'O3 rounds gathered weights, so it belongs to DeepSpeed ("msamp": {"enabled": '
            'true, "opt_level": "O3"} in its config) and to FSDP (msamp.enable). Use "O1" or "O2"'
        )
    if level not in ("O1", "O2"):
        raise ValueError(
            f'opt_level must be "O1" or "O2", with the letter O, but got {opt_level!r}'
        )
    return level


def _checked_operands(model: object, optimizer: Any) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    odd = [each for each in optimizers if not isinstance(each, Optimizer | None)]
    if odd or not isinstance(model, nn.Module):
        raise TypeError(
            "initialize expects a torch.nn.Module, and a torch.optim.Optimizer, a list of them or "
            f"None, but got {type(model).__name__} and {type([*odd, optimizer][0]).__name__}"
        )
    _wrappers.check()
    return [each for each in dict.fromkeys(optimizers) if each is not None]


def _layers_of_other_optimizers(
    model: nn.Module, adams: list[Optimizer], optimizers: list[Optimizer]
) -> set[nn.Module]:
    def trained_by(some: list[Optimizer]) -> set[torch.Tensor]:
        return {p for each in some for group in each.param_groups for p in group["params"]}

    ours = trained_by(adams) - trained_by([each for each in optimizers if each not in adams])
    layers: list[Any] = [module for module in model.modules() if optimizers and is_linear(module)]
    return {layer for layer in layers if layer.weight.requires_grad and layer.weight not in ours}


def _is_transformer_engine(name: str, module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformer_engine.") for kind in type(module).__mro__)
