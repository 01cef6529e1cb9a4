"""Finds the wrappers of a model that has a switch, whenever they come, and applies it to them.

The model and each module that contains it get one forward pre-hook. It looks for DDP and FSDP
until it has found them. torch reports each new container, and the older ones are looked up once.
A compiled graph or a direct call of a method skips the hook, so the first backward pass and each
optimizer step have another look.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from msamp._policy.switch import Switch, set_switch, switch_of, switches_in, unclaimed_copies
from msamp._wire.guards import is_in_backward, runs_while_compiling
from msamp.ddp import _wrappers
from msamp.distributed import policy

_UNWRAPPED = (
    'it is training outside DistributedDataParallel and FSDP. DeepSpeed needs an "msamp" section '
    "in its config, and Megatron msamp_megatron.enable_fp8. For a wrapper that msamp cannot see, "
    f"add\n    {_wrappers.HOOK_LINE}"
)

_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Those whose wrappers have been found."""
_wrapped: weakref.WeakSet[Switch] = weakref.WeakSet()
_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
"""For the children of a model that is not called itself, that model."""
_backward_hooks: weakref.WeakKeyDictionary[Switch, list[RemovableHandle]]
_backward_hooks = weakref.WeakKeyDictionary()


def unwrapped(model: nn.Module) -> nn.Module:
    """Return what is inside torch's wrappers: the module that carries the switch."""
    for name in ("_orig_mod", "_fsdp_wrapped_module", "module"):
        inner = model._modules.get(name)
        if inner is not None and (name != "module" or isinstance(model, DistributedDataParallel)):
            return unwrapped(inner)
    return model


def start(outer: nn.Module, switch: Switch) -> bool:
    """Put `switch` on a model. Return whether it is wrapped already."""
    model = unwrapped(outer)
    for inner, old in switches_in(model).items():
        if inner is model or not switch.yields:
            _retire(inner, old)
    set_switch(model, switch)
    _hook_torch()
    _settled.clear()
    _watch(model)
    for module in outer.modules():
        if model in module._modules.values() or module is outer:
            _watch(module)
    for name, child in model.named_children():
        _on_registration(model, name, child)
    found = _apply(outer, model, switch)
    _watch_containers(model)
    _check_at_backward(model, switch)
    return found


def stop(outer: nn.Module) -> None:
    """Take the switches off a model, and give its wrappers their stock behaviour back."""
    model = unwrapped(outer)
    around = [module for module in _watched if model in module.modules()]
    for inner, switch in switches_in(model).items():
        _retire(inner, switch)
    for root in {*around, outer}:
        for kind in _kinds_of_wrapper():
            kind.switch_off(root, model)
    policy.announce(model, None)
    _settled.clear()  # Another model may share a wrapper with this one.
    for module in {*around, *model.modules()}:
        if not switches_in(module):
            _unwatch(module)


def examine(root: nn.Module) -> None:
    """Apply each switch in `root` to the wrappers that have come since."""
    if root in _settled or not _has_several_ranks():
        return
    _hook_torch()  # An unpickled model is the first sign of a switch.
    _watched.add(root)
    owner = _owners[root]() if root in _owners else None
    scope = root if owner is None else owner
    switches = switches_in(scope)
    for model, switch in switches.items():
        ddp = _wrappers.running()
        if ddp is not None and ddp not in _settled and model in ddp.modules():
            _watch(ddp)
            _apply(ddp, model, switch)
        if not _apply(scope, model, switch) and torch.is_grad_enabled() and not is_in_backward():
            _check_at_backward(model, switch)
    if all(switch in _wrapped for switch in switches.values()):
        _settled.add(root)


def before_forward(module: nn.Module, args: object) -> None:
    """Pickled models name this function, so it keeps its name and its module."""
    if torch.compiler.is_compiling():
        examine_all()
    else:
        examine(module)


@runs_while_compiling
def examine_all() -> None:
    _watch_copies()
    for module in list(_watched):
        examine(module)


class BeforeJoin:
    """Stands for DDP's `join_hook`. A rank with no batches runs no forward, yet needs the hook.

    Pickled models name this class.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)

    def __call__(self, **options: Any) -> Any:
        ddp: Any = self._ddp()
        examine(ddp)
        return type(ddp).join_hook(ddp, **options)

    def __reduce__(self) -> Any:
        return BeforeJoin, (self._ddp(),)


def _apply(root: nn.Module, model: nn.Module, switch: Switch) -> bool:
    if not _has_several_ranks():
        return False
    found = [kind.switch_on(root, model, switch) for kind in _kinds_of_wrapper()]
    if any(found):
        _wrapped.add(switch)
        _remove_backward_hooks(switch)
    return any(found)


def _kinds_of_wrapper() -> Iterator[ModuleType]:
    yield _wrappers
    if "torch.distributed.fsdp" in sys.modules:  # It is slow to import.
        from msamp.fsdp import _flat, _fully_shard

        yield from (_flat, _fully_shard)


def _retire(model: nn.Module, switch: Switch) -> None:
    set_switch(model, None)
    _remove_backward_hooks(switch)
    switch.warns, switch.serial = False, -1  # An unpickled one may have had any serial.


def _watch(module: nn.Module) -> None:
    _watched.add(module)
    if not _is_watched(module):
        module.register_forward_pre_hook(before_forward)
        if isinstance(module, DistributedDataParallel):
            vars(module)["join_hook"] = BeforeJoin(module)


def _unwatch(module: nn.Module) -> None:
    _watched.discard(module)
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is before_forward]:
        del hooks[key]
        vars(module).pop("join_hook", None)


def _is_watched(module: nn.Module) -> bool:
    return before_forward in vars(module).get("_forward_pre_hooks", {}).values()


@functools.cache
def _hook_torch() -> None:
    register_module_module_registration_hook(_on_registration)
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: object, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling() and _has_several_ranks():
        _watch_copies()
        for module in [module for module in _watched if module not in _settled]:
            if any(parameter.grad is not None for parameter in module.parameters()):
                examine(module)


def _watch_copies() -> None:
    if unclaimed_copies:
        unclaimed_copies.clear()
        _watched.update(filter(_is_watched, _all_modules()))


def _all_modules() -> list[nn.Module]:
    # `isinstance` would wake the lazy objects of libraries.
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or isinstance(parent, torch.jit.ScriptModule):
        return
    if _is_watched(child) and child not in _owners:
        _watch(parent)
    elif switch_of(parent) and _is_never_called(parent):
        _owners[child] = weakref.ref(parent)
        _watch(child)


def _is_never_called(model: nn.Module) -> bool:
    """Lightning calls `training_step`, which may go straight to a child."""
    return hasattr(type(model), "training_step") or type(model).forward is nn.Module.forward


def _watch_containers(model: nn.Module) -> None:
    """A module does not know its parents, so they are looked for among all modules."""
    modules, children = _all_modules() if _has_several_ranks() else [], {id(model)}
    while children:
        parents = [
            m for m in modules if children & {*map(id, vars(m).get("_modules", {}).values())}
        ]
        children = {id(parent) for parent in parents}
        modules = [module for module in modules if id(module) not in children]
        for parent in parents:
            _watch(parent)


def _check_at_backward(model: nn.Module, switch: Switch) -> None:
    """Warn at the first backward pass, unless a wrapper has been found by then."""
    _remove_backward_hooks(switch)
    if not switch.warns or switch in _wrapped:
        return
    known = weakref.ref(model)

    def after_backward() -> None:
        if (model := known()) is not None and (switch := switch_of(model)):
            _watch_containers(model)
            for module in [module for module in _watched if model in module.modules()]:
                examine(module)
            if switch not in _wrapped:
                switch.warn(_UNWRAPPED)

    def check(parameter: torch.Tensor) -> None:
        if (model := known()) is not None and (switch := switch_of(model)) and _has_several_ranks():
            _remove_backward_hooks(switch)
            # A wrapper finishes in a callback of its own, which may be queued after the first.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(after_backward))

    trained = (p for p in model.parameters() if p.requires_grad and p.is_leaf)
    hooked = [parameter for parameter in trained if not nn.parameter.is_lazy(parameter)]
    _backward_hooks[switch] = [each.register_post_accumulate_grad_hook(check) for each in hooked]


def _remove_backward_hooks(switch: Switch) -> None:
    for handle in _backward_hooks.pop(switch, ()):
        handle.remove()


def _has_several_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
