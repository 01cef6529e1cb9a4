"""What an unchanged script pickles or copies is a stock model, which loads without msamp."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msamp._switch.watch import BeforeJoin, BeforeScript


def leave_msamp_out(is_switched: Callable[[nn.Module], bool]) -> None:
    for kind in (nn.Module, DistributedDataParallel):

        def state_of(module: nn.Module, stock: Any = kind.__getstate__) -> Any:
            return _without_ours(stock(module)) if is_switched(module) else stock(module)

        kind.__getstate__ = state_of  # type: ignore[method-assign]


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in state.items() if not _is_a_mark(name, value)}
    for name, hooks in kept.items():
        if name == "_comm_hooks":
            kept[name] = [each for each in hooks if not _is_ours(each[1])]
        elif name.endswith("_hooks") and isinstance(hooks, OrderedDict):
            kept[name] = OrderedDict(each for each in hooks.items() if not _is_ours(each[1]))
    return kept


def _is_a_mark(name: str, value: object) -> bool:
    """The script's own attributes stay, also one that holds an optimizer of msamp's."""
    return name.startswith("_msamp_") or isinstance(value, BeforeJoin | BeforeScript)


def _is_ours(value: object) -> bool:
    """torch wraps a hook for loading, and keeps it as `hook`."""
    kinds = type(value), type(vars(value).get("hook") if hasattr(value, "with_module") else None)
    return any(kind.__module__.startswith("msamp.") for kind in kinds)
