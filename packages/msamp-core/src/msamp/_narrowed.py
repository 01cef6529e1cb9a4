"""Watches over *narrowed* weights: those that O2 has turned from float32 to bfloat16.

bfloat16 loses any change below 0.2% of a value. Low-bit Adam rounds stochastically, so its updates
add up. Whatever else adds small amounts to such a weight, its gradient or a copy of it stops or
warns here. Pickled models name the mark and the two forward hooks.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from msamp._engine.guards import runs_while_compiling
from msamp.nn import _replace
from msamp.nn._linear import NARROWED
from msamp.optim import LBAdam, _shards

_REMEDY = "pass keep_dtype=True to msamp.initialize, which gives low-bit Adam with float32 weights"
_MOST_MICRO_BATCHES = 100
_MARK, _LAYOUT = NARROWED, "_msamp_layout"

_weights = WeakIdKeyDictionary()
"""Each narrowed weight's `_Accumulation`."""
_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_steps = 0


def watch(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Start watching the layers of `model` whose weights have just been narrowed."""
    layers = list(layers)
    for layer in layers:
        vars(layer)[_MARK] = _Mark()
    for module, hook in ((model, _check_layout), *((m, _check_autocast) for m in layers[:1])):
        if layers and hook not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook)
    if layers:
        vars(model)[_LAYOUT] = _Layout(model)


class _Mark:
    """Marks a narrowed layer. It warns when the layer is deep-copied, as for an EMA."""

    def __deepcopy__(self, memo: dict[Any, Any]) -> "_Mark":
        if _MARK not in memo:
            memo[_MARK] = True
            _warn(
                "this copy has O2's bfloat16 weights. If it is for a weight average (EMA), it will "
                f"lose the small updates and stop following the model: {_REMEDY}"
            )
        return _Mark()

    def taken_by_fsdp(self, layer: Any) -> None:
        for model in [model for model in _models if layer in model.modules()]:
            _widen_if_mixed(model, with_frozen=not _shards.is_sharded(layer.weight))


def _widen_if_mixed(model: nn.Module, with_frozen: bool) -> None:
    """FSDP1 wants one dtype for a unit's parameters, and FSDP2 for those that train."""
    counted = (p for p in model.parameters() if with_frozen or p.requires_grad)
    dtypes = {p.dtype for p in counted if p.is_floating_point()}
    if len(dtypes) == 2 and torch.bfloat16 in dtypes:
        (wide,) = dtypes - {torch.bfloat16}
        for layer in model.modules():
            if vars(layer).pop(_MARK, None) is not None:
                layer.to(wide)
        _warn(
            f"FSDP needs one dtype in a unit, so O2's bfloat16 weights are {wide} again, though "
            f"rounded. Cast the whole model to bfloat16 first, or {_REMEDY}"
        )


class _Accumulation:
    """Counts the backward passes that add to one gradient."""

    def __init__(self) -> None:
        self._gradient: Any = lambda: None
        self._count = self._step = 0
        self.is_retired = False

    def __call__(self, weight: Tensor) -> None:
        if torch.compiler.is_compiling() or weight.grad is None:
            return
        if self._gradient() is not weight.grad or self._step != _steps:
            self._gradient, self._count, self._step = weakref.ref(weight.grad), 0, _steps
        self._count += 1
        if self._count == _MOST_MICRO_BATCHES + 1 and weight.grad.dtype == torch.bfloat16:
            _warn(
                f"over {_MOST_MICRO_BATCHES} micro-batches have been summed in O2's bfloat16 "
                f"gradients, which lose more of each further one: {_REMEDY}"
            )


class _Layout:
    """Which modules and parameters a model has, in a form that is quick to compare."""

    def __init__(self, model: nn.Module) -> None:
        _hook_optimizers()
        _models.add(model)
        self._slots = [
            (holder, name, id(value))
            for module in model.modules()
            for holder in (module._modules, module._parameters)
            for name, value in holder.items()
        ]
        self.bfloat16 = _bfloat16(model.parameters())
        for layer in model.modules():
            if _MARK in vars(layer):
                for weight in _bfloat16(layer.parameters(recurse=False)):
                    _add(weight)

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model makes its own.

    def holds(self) -> bool:
        return all(id(holder.get(name)) == known for holder, name, known in self._slots)


def _bfloat16(parameters: Iterable[Tensor]) -> list[Tensor]:
    """`functional_call` puts other tensors in their places."""
    return [p for p in parameters if isinstance(p, nn.Parameter) and p.dtype == torch.bfloat16]


def _add(weight: Tensor) -> None:
    if weight not in _weights:
        _weights[weight] = _Accumulation()
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(_weights[weight])


def _check_layout(model: nn.Module, args: object = ()) -> None:
    """Follow layers that were replaced, resized or tied since. They may be bfloat16 too."""
    if torch.compiler.is_compiling():
        _check_all_layouts()
        return
    _follow_changes(model)


@runs_while_compiling
def _check_all_layouts() -> None:
    for model in list(_models):
        _follow_changes(model)


def _follow_changes(model: nn.Module) -> None:
    if (old := vars(model).get(_LAYOUT)) is not None:
        if old.holds():
            return
        known, present = set(old.bfloat16), set(model.parameters())
        for weight in known | present:
            if weight in _weights:
                _weights[weight].is_retired = weight not in present
        for name, module in model.named_modules():
            own = _bfloat16(module.parameters(recurse=False))
            if _MARK not in vars(module) and any(p not in known or p in _weights for p in own):
                _adopt(name, module)
    vars(model)[_LAYOUT] = _Layout(model)


def _adopt(name: str, module: nn.Module) -> None:
    vars(module)[_MARK] = _Mark()
    if not _replace.make_casting(module):
        _warn(
            f"{name} has got a bfloat16 parameter from O2, so it computes in bfloat16. Replace, "
            f"resize or tie layers before msamp.initialize, or {_REMEDY}"
        )


def _check_autocast(layer: Any, args: object) -> None:
    if torch.compiler.is_compiling() or layer.weight.dtype != torch.bfloat16:
        return
    kind = layer.weight.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind) and torch.is_grad_enabled()
    if casts and torch.get_autocast_dtype(kind) == torch.float16:
        _warn(
            "float16 autocast needs a GradScaler, which on CUDA cannot unscale O2's bfloat16 "
            f"gradients. Use bfloat16 autocast and no scaler, or {_REMEDY}"
        )


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    global _steps
    if torch.compiler.is_compiling() or not _weights:
        return
    _steps += 1
    _check_all_layouts()  # In case a model's own forward is never called.
    held = (p for group in optimizer.param_groups for p in group["params"])
    narrowed = [p for p in held if p.dtype == torch.bfloat16 and p in _weights]
    if any(_weights[weight].is_retired and weight.requires_grad for weight in narrowed):
        _warn(
            "this optimizer has a weight that its model has since replaced, so it does not train "
            "the new one. Replace, resize or tie layers before you make the optimizer"
        )
    wraps = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
    if isinstance(optimizer, LBAdam) or wraps or not any(p.requires_grad for p in narrowed):
        return
    problem = (
        f"{type(optimizer).__name__} would round away the small updates of the weights that O2 "
        "keeps in bfloat16. Use msamp.optim.LBAdamW (in Trainer, through optimizer_cls_and_kwargs)"
        f", or {_REMEDY}"
    )
    if type(optimizer).__module__.startswith("torch.optim"):
        raise RuntimeError(problem)
    _warn(f"unless it rounds stochastically or keeps a master copy, {problem}")


def _warn(message: str) -> None:
    warnings.warn(f"msamp: {message}", stacklevel=1)
