"""Finds the wrappers of a model that has a switch, whenever they come, and applies it to them.

A module does not know its parents. So the model and each container that is seen get a forward
pre-hook, which looks for DDP and FSDP in them. torch's global hooks show the containers: a new one
when it takes the model, and an older one when it is called. A compiled graph or a direct call of
a method skips forward hooks, so each optimizer step has another look.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from msamp._policy import rule
from msamp._policy.switch import Switch, set_switch, switch_of, switches_in
from msamp._wire.guards import runs_while_compiling
from msamp.ddp import _wrappers

_UNWRAPPED = (
    'it is training outside DistributedDataParallel and FSDP. DeepSpeed needs an "msamp" section '
    "in its config, and Megatron msamp_megatron.enable_fp8. For a wrapper that msamp cannot see, "
    f"add\n    {_wrappers.HOOK_LINE}"
)
_WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "module")

_watches: "weakref.WeakKeyDictionary[nn.Module, Watch]" = weakref.WeakKeyDictionary()
_global_hooks: list[RemovableHandle] = []
"""They go with the last watch."""


class Watch:
    """The forward pre-hook for one model's switch. Pickled models name this class."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.is_found = weakref.ref(model), False
        self.roots = weakref.WeakSet([model])
        self._search: RemovableHandle | None = None
        self._in_backward: RemovableHandle | None = None
        _watches[model] = self
        if not _global_hooks:
            _global_hooks.append(
                all_modules.register_module_module_registration_hook(_on_new_child)
            )
            _global_hooks.append(register_optimizer_step_pre_hook(_before_step))

    def __reduce__(self) -> Any:
        return Watch, (self._model(),)

    def __call__(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            _examine_all()
        elif not self.is_found and (model := self._model()) is not None:
            self.examine(module)
            if not (self.is_found or self._in_backward) and torch.is_grad_enabled():
                trained = [p for p in model.parameters() if p.requires_grad and p.is_leaf]
                self._in_backward = torch.autograd.graph.register_multi_grad_hook(
                    [p for p in trained if not nn.parameter.is_lazy(p)],
                    self.warn_if_unwrapped,
                    mode="any",
                )

    def hook(self, module: nn.Module) -> None:
        self.roots.add(module)
        self.is_found = False
        if self not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(self)
            vars(module)["__prepare_scriptable__"] = BeforeScript(module)
            if isinstance(module, DistributedDataParallel):
                vars(module)["join_hook"] = BeforeJoin(module)

    def examine(self, *seen: nn.Module | None) -> None:
        """Apply the switch to the wrappers that have come since."""
        model = self._model()
        if self.is_found or model is None or not _has_several_ranks():
            return
        for root in (*seen, _wrappers.running(), *sharded_modules()):
            if root is not None and root not in self.roots and model in root.modules():
                if getattr(getattr(root, "_join_config", None), "enable", False):
                    self.warn("under join(), call msamp.enable on the wrapper itself")
                    return
                self.hook(root)
        self.apply()

    def apply(self) -> None:
        if (model := self._model()) is not None and (switch := switch_of(model)):
            roots = [root for root in self.roots if model in root.modules()]
            outer = [r for r in roots if not any(r is not o and r in o.modules() for o in roots)]
            found = [kind.switch_on(root, model, switch) for root in outer for kind in _kinds()]
            self.is_found = any(found)
        if self.is_found:
            self.end_search()

    def search(self) -> None:
        """Look at each module that is called, until one is or contains the model."""

        def look(module: nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling() and self._model() in (None, *module.modules()):
                self.end_search()
                self.is_found = False
                self.examine(module)

        self._search = self._search or all_modules.register_module_forward_pre_hook(look)

    def end_search(self) -> None:
        for hook in filter(None, (self._search, self._in_backward)):
            hook.remove()
        self._search = self._in_backward = None

    def warn_if_unwrapped(self, gradient: object = None) -> None:
        if not self.is_found and _has_several_ranks():
            self.warn(_UNWRAPPED)

    def warn(self, reason: str) -> None:
        if (model := self._model()) is not None and (switch := switch_of(model)):
            switch.warn(reason)

    def close(self) -> None:
        self.end_search()
        for module in self.roots:
            _unhook(module, [self])


class _Method:
    """Stands in a module's attributes for one of its methods. Pickled models name each kind."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)

    def __reduce__(self) -> Any:
        return type(self), (self._module(),)


class BeforeJoin(_Method):
    """DDP's `join_hook`. A rank with no batches runs no forward, yet needs the hook."""

    def __call__(self, **options: Any) -> Any:
        examine(ddp := self._module())
        return type(ddp).join_hook(ddp, **options)


class BeforeScript(_Method):
    """TorchScript cannot take a `Watch`. A later wrapper or optimizer step finds the model anew."""

    def __call__(self) -> Any:
        _unhook(module := self._module(), _watches.values())
        return module


def unwrapped(model: nn.Module) -> nn.Module:
    """Return what is inside torch's wrappers: the module that carries the switch."""
    for name in _WRAPPED_AS:
        inner = model._modules.get(name)
        if inner is not None and (name != "module" or isinstance(model, DistributedDataParallel)):
            return unwrapped(inner)
    return model


def start(outer: nn.Module, switch: Switch) -> Watch:
    """Put `switch` on a model, and apply it to the wrappers that it has."""
    model = unwrapped(outer)
    for inner, old in switches_in(model).items():
        if inner is model or not (switch.yields or switch.keeps_inner):
            _retire(inner, old, keeps_watch=inner is model)
    set_switch(model, switch)
    watch = _watches.get(model) or Watch(model)
    for module in outer.modules():
        if module in (outer, model) or model in module._modules.values():
            watch.hook(module)
    for child in model.children() if _is_never_called(model) else ():
        watch.hook(child)
    watch.examine()
    has_inner_units = any("_fsdp_wrapped_module" in module._modules for module in model.modules())
    if _has_several_ranks() and (not watch.is_found or (has_inner_units and outer is model)):
        watch.search()
    return watch


def stop(outer: nn.Module) -> None:
    """Take the switches off a model, and give its wrappers their stock behaviour back."""
    model = unwrapped(outer)
    known = (root for watch in _watches.values() for root in watch.roots)
    around = {outer, *(root for root in known if model in root.modules())}
    for inner, switch in switches_in(model).items():
        _retire(inner, switch)
    for root in around:
        for kind in _kinds():
            kind.switch_off(root, model)
    rule.announce(model, None)
    for watch in _watches.values():  # Another model may share a wrapper with this one.
        watch.is_found &= around.isdisjoint(watch.roots)
    while _global_hooks and not _watches:
        _global_hooks.pop().remove()


def examine(root: nn.Module) -> None:
    for model in switches_in(root):
        (_watches.get(model) or _adopted(model)).examine(root)


def before_forward(module: nn.Module, args: object) -> None:
    """The hook in models that 0.2.0 pickled. It hands over to a `Watch`."""
    if not torch.compiler.is_compiling():
        examine(module)


def _adopted(model: nn.Module) -> Watch:
    (watch := Watch(model)).hook(model)
    return watch


def _retire(model: nn.Module, switch: Switch, keeps_watch: bool = False) -> None:
    set_switch(model, None)
    switch.warns, switch.serial = False, -sys.maxsize  # An unpickled one may have had any serial.
    if not keeps_watch and model in _watches:
        _watches.pop(model).close()


@runs_while_compiling
def _examine_all() -> None:
    for watch in list(_watches.values()):
        watch.examine()


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        for model, watch in list(_watches.items()):
            if switch := switch_of(model):
                switch.see_optimizer(model, optimizer)
            if not watch.is_found and _trains(optimizer, model):
                watch.end_search()
                watch.examine()
                watch.warn_if_unwrapped()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or isinstance(parent, torch.jit.ScriptModule):
        return
    for model, watch in list(_watches.items()):
        wraps = name in _WRAPPED_AS and model in child.modules()
        if wraps or (child in watch.roots and model in child.modules()):
            watch.hook(child)
            watch.hook(parent)
            if wraps:  # No older wrapper is left to be found, and the compiler minds global hooks.
                watch.end_search()
        elif parent is model and _is_never_called(model):
            watch.hook(child)


def _is_never_called(model: nn.Module) -> bool:
    """Lightning calls `training_step`, which may go straight to a child."""
    return hasattr(type(model), "training_step") or type(model).forward is nn.Module.forward


def _kinds() -> Iterator[ModuleType]:
    yield _wrappers
    if "torch.distributed.fsdp" in sys.modules:  # It is slow to import.
        from msamp.fsdp import _flat, _fully_shard

        yield from (_flat, _fully_shard)


def sharded_modules() -> list[nn.Module]:
    """`fully_shard` makes no new container, but torch lists the modules that it has changed."""
    states = sys.modules.get("torch.distributed._composable_state")
    return list(getattr(states, "_module_state_mapping", ()))


def _unhook(module: nn.Module, watches: Iterable[Watch]) -> None:
    hooks, gone = module._forward_pre_hooks, list(watches)
    for key in [key for key, hook in hooks.items() if hook in gone]:
        del hooks[key]
    if not any(isinstance(hook, Watch) for hook in hooks.values()):
        vars(module).pop("join_hook", None)
        vars(module).pop("__prepare_scriptable__", None)


def _trains(optimizer: Any, model: nn.Module) -> bool:
    stepped = {p for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    return not stepped.isdisjoint(model.parameters())


def _has_several_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
