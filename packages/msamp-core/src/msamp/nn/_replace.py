"""Turns a model's linear layers into `FP8Linear`."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from msamp._formats import FLOAT_DTYPES, QType
from msamp._policy import patterns, roles
from msamp.nn._linear import CastingLinear, FP8Linear, Gemm, check_gemm, weight_dtype

Exclude = str | Iterable[str] | Callable[[str, nn.Module], bool] | None

_Model = TypeVar("_Model", bound=nn.Module)


class LinearReplacer:
    """Converts linear layers in place, so that parameters, ties, hooks and names all stay."""

    @staticmethod
    def replace(
        model: _Model,
        weight_qtype: QType | None = None,
        src_rank: int | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        gemm: Gemm = "auto",
        exclude: Exclude = None,
        include_head: bool = False,
    ) -> _Model:
        """Make each `nn.Linear` and Hugging Face Conv1D an `FP8Linear`, and return `model`.

        Subclasses are left alone, since they have a `forward` of their own.

        Args:
            weight_qtype: Store the weights as `Dtypes.kbfloat16`, `kfloat16` or `kfloat32`. One
                shared with another kind of layer keeps its dtype. None: all keep theirs.
            src_rank, group: If either is given, copy the weights from that global rank, by default
                the group's first, to the group's other ranks.
            gemm: As for `FP8Linear`.
            exclude: Modules to leave alone, with all that is in them: names or glob patterns, which
                match the end of a module's dotted name, or a function of that name and the module.
            include_head: Give the output head FP8 matmuls too.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
        check_gemm(gemm)
        dtype = weight_dtype(weight_qtype)
        excluded = _excluded(model, exclude)
        layers = [m for m in model.modules() if _is_convertible(m) and m not in excluded]
        heads = set() if include_head else roles.heads(model)
        recast = set() if dtype is None else _store_weights(model, layers, dtype)
        for layer in layers:
            if layer not in heads:
                _set_class(layer, gemm)
            elif layer in recast:
                _make_casting(layer)
        _turn_off_fused_inference(model)
        if dist.is_initialized() and (src_rank, group) != (None, None):
            _broadcast(layers, src_rank, group)
        return model


def _make_casting(layer: nn.Module) -> None:
    """Let a linear layer take inputs of another dtype than its weight."""
    if type(layer) is nn.Linear:
        layer.__class__ = CastingLinear
    elif _is_conv1d(layer):
        _set_class(layer, gemm=False)


def _broadcast(layers: list[Any], src_rank: int | None, group: dist.ProcessGroup | None) -> None:
    if src_rank is None:
        src_rank = dist.get_global_rank(group, 0)  # type: ignore[arg-type]
    for weight in dict.fromkeys(layer.weight for layer in layers):
        dist.broadcast(dense := weight.detach().contiguous(), src_rank, group)
        weight.detach().copy_(dense)


def _is_conv1d(module: nn.Module) -> bool:
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_linear(module: nn.Module) -> bool:
    """Return whether `module` is a linear layer of any kind, converted or not."""
    return isinstance(module, nn.Linear | FP8Linear) or _is_conv1d(module)


def _is_convertible(module: Any) -> bool:
    ours = isinstance(module, FP8Linear | CastingLinear)
    known = ours or type(module) is nn.Linear or _is_conv1d(module)
    # A `forward` set on the instance would go on calling the old class's.
    return known and "forward" not in vars(module) and module.weight.dtype in FLOAT_DTYPES


def _set_class(layer: Any, gemm: Gemm) -> None:
    if _is_conv1d(layer):
        from msamp.nn._conv1d import FP8Conv1D

        layer.__class__ = FP8Conv1D
    elif not isinstance(layer, FP8Linear):
        layer.__class__ = FP8Linear
    layer.gemm = gemm


def _excluded(model: nn.Module, exclude: Exclude) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    if callable(exclude):
        found = [module for name, module in named if exclude(name, module)]
    else:
        modules, parameters = patterns.match(model, exclude, "exclude")
        found = [*modules, *(module for module, _ in parameters if is_linear(module))]
    found += [module for _, module in named if vars(module).get("use_fp32_linear")]
    return {inner for module in found for inner in module.modules()}


def _store_weights(model: nn.Module, layers: list[Any], dtype: torch.dtype) -> set[nn.Module]:
    """Cast the weights that only `layers` use, and return the layers that have one."""
    others = set(model.modules()).difference(layers)
    shared = {parameter for module in others for parameter in module.parameters(recurse=False)}
    owners = [m for m in layers if isinstance(m.weight, nn.Parameter) and m.weight not in shared]
    for layer in owners:
        weight = layer.weight
        if weight.dtype != dtype:
            gradient, weight.grad = weight.grad, None
            weight.data = weight.data.to(dtype)
            weight.grad = None if gradient is None else gradient.to(dtype)
    return set(owners)


def _turn_off_fused_inference(model: nn.Module) -> None:
    """torch's encoder layer has an inference path that reads the weights and skips the layers."""
    for module in model.modules():
        encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if encoder and any(isinstance(m, FP8Linear | CastingLinear) for m in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                vars(module)["activation_relu_or_gelu"] = 0
