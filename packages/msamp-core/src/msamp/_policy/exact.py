"""`msamp.exact`: which modules and parameters are not to be rounded at the moment."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

REASON = "msamp.exact"

_blocks: list[set[object]] = []
"""The modules and parameters of each open block."""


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
    block: set[object] = {*model.modules(), *model.parameters()}
    _blocks.append(block)
    try:
        yield
    finally:
        _blocks[:] = [other for other in _blocks if other is not block]


def suspended(owners: Iterable[object]) -> str | None:
    """Return the reason if `msamp.exact` now covers one of these modules or parameters."""
    return REASON if _blocks and any(o in block for o in owners for block in _blocks) else None


def any_block() -> str | None:
    """Return the reason if any model is inside `msamp.exact`."""
    return REASON if _blocks else None
