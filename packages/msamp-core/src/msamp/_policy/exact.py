"""`msamp.exact`: which modules, parameters and groups are not to be rounded at the moment."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from msamp._wire.calls import GroupProxy

REASON, MARK = "msamp.exact", "_msamp_exact"


class OwnHook:
    """A module's hook that does nothing in a copy of the module."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> None:
        self._call(*arguments)

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)


def _nothing(*arguments: Any) -> None:
    """Pickled models name this function."""


class _Block:
    """An open block. Its modules have it as their `MARK`, which compiled code can guard on."""

    def __init__(self, owners: Iterable[object]) -> None:
        self.owners = {id(owner): owner for owner in owners}  # A group equals its real one.
        self.depths: dict[int, int] = {}
        """For each thread, how many of the modules' forwards are under way."""

    def __reduce__(self) -> Any:
        return type(None), ()

    def step(self, change: int, *arguments: object) -> None:
        if not torch.compiler.is_compiling():
            thread = threading.get_ident()
            self.depths[thread] = self.depths.get(thread, 0) + change


_blocks: list[_Block] = []


@contextlib.contextmanager
def exact(model: Any) -> Iterator[None]:
    """Round nothing of `model` on the wire inside the block. Enter it on every rank.

    It may be a module, a pipeline stage or an `FP8Group`. Mappings, sends and calls on an
    `FP8Group` belong to the model in whose forward they are made.
    """
    model = model if isinstance(model, nn.Module | GroupProxy) else getattr(model, "submod", model)
    if not isinstance(model, nn.Module | GroupProxy):
        raise TypeError(f"exact expects a torch.nn.Module, but got {type(model).__name__}")
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    groups = (each for m in modules for each in vars(m).values() if isinstance(each, GroupProxy))
    block = _Block(
        [model, *modules, *groups, *(p for m in modules for p in m._parameters.values())]
    )
    enter, leave = (OwnHook(functools.partial(block.step, change)) for change in (1, -1))
    with contextlib.ExitStack() as undo:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule) and not vars(module).get(MARK):
                vars(module)[MARK] = block
                undo.callback(vars(module).pop, MARK)
                undo.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                undo.enter_context(module.register_forward_hook(leave, always_call=True))
        _blocks.append(block)
        undo.callback(_blocks.remove, block)
        yield


def suspended(owners: Iterable[object]) -> str | None:
    """Return the reason if `msamp.exact` now covers one of these modules or parameters."""
    is_covered = _blocks and any(id(each) in block.owners for each in owners for block in _blocks)
    return REASON if is_covered else None


def of_caller(group: object = None, is_compiled: bool = False) -> str | None:
    """Return the reason if a call that knows no model is made by one inside `msamp.exact`.

    A group that such a model has used stays exact in backward. Compiled code cannot tell whose
    forward it is, and is exact inside any block.
    """
    for block in _blocks:
        if is_compiled or block.depths.get(threading.get_ident()):
            if isinstance(group, GroupProxy):
                block.owners[id(group)] = group
            return REASON
    return None if group is None else suspended([group])
