"""`msamp.exact`: which modules and parameters are not to be rounded at the moment."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import nn

REASON = "msamp.exact"


class _Suspension:
    def __init__(self, model: nn.Module, applies: Callable[[], bool]) -> None:
        self.applies = applies
        self._modules = weakref.WeakSet(model.modules())
        # Held strongly: torch cannot move a sharded parameter that has a weak reference.
        self._parameters = set(model.parameters())

    def covers(self, owner: object) -> bool:
        return owner in (self._modules if isinstance(owner, nn.Module) else self._parameters)


_blocks: list[_Suspension] = []
_in_evaluation: weakref.WeakKeyDictionary[nn.Module, _Suspension] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def exact(model: nn.Module) -> Iterator[None]:
    """Round nothing of `model` on the wire inside the block. Enter it on every rank.

    Activations and calls on an `FP8Group` do not know their model, so inside the block they are
    exact for all models.
    """
    if not isinstance(model, nn.Module):
        model = getattr(model, "submod", model)  # A pipeline stage.
    if not isinstance(model, nn.Module):
        raise TypeError(f"exact expects a torch.nn.Module, but got {type(model).__name__}")
    block = _Suspension(model, lambda: True)
    _blocks.append(block)
    try:
        yield
    finally:
        _blocks[:] = [other for other in _blocks if other is not block]


def exact_in_evaluation(model: nn.Module) -> None:
    """Round nothing of `model` while it is in `eval()` mode. It is for trainers without a hook."""
    known = weakref.ref(model)
    _in_evaluation[model] = _Suspension(model, lambda: not getattr(known(), "training", True))


def forget_evaluation(model: nn.Module) -> None:
    for module in model.modules():
        _in_evaluation.pop(module, None)


def suspended(owners: Iterable[object]) -> str | None:
    """Return the reason if `msamp.exact` now covers one of these modules or parameters."""
    active = [each for each in (*_blocks, *_in_evaluation.values()) if each.applies()]
    return REASON if active and any(each.covers(o) for o in owners for each in active) else None


def any_block() -> str | None:
    """Return the reason if any model is inside `msamp.exact`."""
    return REASON if _blocks else None
